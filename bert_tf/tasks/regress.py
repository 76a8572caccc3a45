"""The model that gives a text, or a pair of texts, a number."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import keras
import tensorflow as tf

from bert_tf.checkpoints.sentence_transformers import describe_activation
from bert_tf.errors import log
from bert_tf.modeling.heads import Head, PooledHead
from bert_tf.modeling.layers import Dropout
from bert_tf.schema.inputs import Arrays
from bert_tf.schema.regress import SCORE_RANGES, Regression
from bert_tf.schema.retrieval import QUERY
from bert_tf.settings import Settings, given
from bert_tf.tasks.fitting import CompiledLoss, KerasLoss
from bert_tf.tasks.model import Answers, TaskModel
from bert_tf.tasks.retrieval import check_default_loss, grouped, is_relevant, passages_of, ranking_losses, take_groups
from bert_tf.tokenization.tokenizer import Features
from bert_tf.training.batching import Batch, Data, example_batches, mapped, sampled_targets
from bert_tf.training.linear import Sample

_ACTIVATIONS = {"identity": tf.identity, "sigmoid": tf.sigmoid, "tanh": tf.tanh}
_OTHER_ROWS = 3  # Whose positives a reranker's query is also paired with.


class RegressionLoss(CompiledLoss):
    """The compiled loss; or for queries, a ranking loss. Their targets say which of their other passages count."""

    def share(
        self, part: Batch, real: tf.Tensor | None, totals: tf.Tensor, dropout: Dropout
    ) -> tuple[tf.Tensor, tf.Tensor]:
        features, targets, *weights = part
        if "groups" not in features:
            return super().share(part, real, totals, dropout)
        with self.model.in_step_precision(dropout):
            scores = tf.gather(self.model.before_activation(features, dropout)[0][:, 0], features["groups"])
        losses = ranking_losses(scores[:, 0], scores[:, 1:], targets)
        for factors in (*weights, *([] if real is None else [real])):
            losses *= tf.cast(factors, tf.float32)
        return tf.reduce_sum(losses) / totals, scores

    def record(self, part: Batch, outputs: tf.Tensor) -> None:
        if "groups" not in part[0]:
            super().record(part, outputs)


@keras.saving.register_keras_serializable(package="bert_tf")
class TextRegressor(TaskModel[Regression]):
    """`predict` returns `score` and `truncated`. A published cross-encoder loads as a regressor of pairs.

    >>> model = bert_tf.TextRegressor.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    >>> passages = ["Tea is a drink.", "Paris is the capital of France."]
    >>> int(model.predict([("What is the capital of France?", passage) for passage in passages])["score"].argmax())
    1
    """

    task_type = Regression
    uses_pooler = adapts_defaults = True

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | Path,
        *,
        max_length: int | None = None,
        pairs: bool | None = None,
        activation: str | None = None,
        pooling: str | None = None,
        added_tokens: Sequence[str] | None = None,
    ) -> Self:
        """Load a regressor or a cross-encoder, or a pretrained encoder to fine-tune as one.

        Args:
            name_or_folder: A Hub name, a model folder, or a folder with Google's TF1 checkpoint.
            max_length: Tokens that the encoder reads at once. By default the stored head's, or 512.
            pairs: Whether it reads two texts. If neither this nor the stored head says, `fit` settles it.
            activation: From the head's output to the score: "identity", "sigmoid" or "tanh". By default the model's.
            pooling: "cls" or "mean". By default the stored head's; `fit` chooses for a new one.
            added_tokens: Words or markers to add to the vocabulary before training, each as one token.
        """
        settings = given(max_length=max_length, pairs=pairs, activation=activation, pooling=pooling)
        return cls.from_settings(name_or_folder, settings | given(added_tokens=added_tokens))

    def new_head(self) -> Head:
        head = PooledHead(self.encoder, 1, self.task.pooling)
        # A new head learns the targets in standard units. At BERT's rates it would never reach values such as prices.
        self.scale = self.add_weight((), "ones", trainable=False, autocast=False, name="scale")
        self.offset = self.add_weight((), "zeros", trainable=False, autocast=False, name="offset")
        return head

    def forward(
        self, features: Features, dropout: Dropout, hidden_layers: tuple[int, ...] = ()
    ) -> tuple[tf.Tensor, Features]:
        """Its logits are the scores, `[batch, 1]`."""
        outputs, encoded = self.before_activation(features, dropout, hidden_layers)
        return _ACTIVATIONS[self.task.activation](outputs), encoded

    def before_activation(
        self, features: Features, dropout: Dropout, hidden_layers: tuple[int, ...] = ()
    ) -> tuple[tf.Tensor, Features]:
        outputs, encoded = super().forward(features, dropout, hidden_layers)
        return outputs * self.scale + self.offset, encoded

    def decode(self, values: tf.Tensor, features: Features) -> Answers:
        return {"score": values[:, 0]}

    def compile(
        self, optimizer: keras.Optimizer | str | None = None, loss: KerasLoss | None = None, **kwargs: object
    ) -> None:
        """The default loss is the mean squared error, in the targets' own units."""
        super().compile(optimizer=optimizer, loss=loss or "mean_squared_error", **kwargs)

    def prepare_for(self, data: Data) -> None:
        super().prepare_for(data)
        if QUERY in data.columns:
            return check_default_loss(self, "mean_squared_error")
        is_new = self.head.is_untrained()
        if not is_new and self.task.activation == "identity":
            return
        targets = sampled_targets(data)
        lowest, highest = SCORE_RANGES[self.task.activation]
        if targets.min() < lowest or targets.max() > highest:
            log.warning(
                "The model's %s is removed, as it cannot give scores from %g to %g.",
                *(self.task.activation, targets.min(), targets.max()),
            )
            self.task = dataclasses.replace(self.task, activation="identity")
            self.forget_traces()
        if is_new and self.task.activation == "identity":
            self.offset.assign(targets.mean())
            self.scale.assign(targets.std() or 1.0)

    def can_fit_head(self, data: Data) -> bool:
        return super().can_fit_head(data) and QUERY not in data.columns and self.task.activation == "identity"

    def fit_head(self, inputs: Sample) -> None:
        standard = (inputs.targets - self.offset.numpy()) / self.scale.numpy()
        super().fit_head(dataclasses.replace(inputs, targets=standard))

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        """A query is paired with its positive, its negative, and the positives of the rows after it."""
        if QUERY not in data.columns:
            return super().token_batches(data, batch_size, shuffle_seed)

        def pairs(inputs: dict[str, tf.Tensor], _: tf.Tensor, *weights: tf.Tensor) -> Batch:
            own, rows = passages_of(inputs), tf.size(inputs[QUERY])
            after = tf.range(rows)[:, None] + tf.range(1, _OTHER_ROWS + 1)
            passages = tf.concat([own, tf.gather(own[:, 0], after % rows)], axis=1)
            is_other = ~is_relevant(inputs, passages) & (passages != "")
            queries = tf.repeat(inputs[QUERY], passages.shape[1])
            features = self.tokenize(text=queries, text_pair=tf.reshape(passages, [-1]))
            return grouped(features, passages.shape[1]), is_other[:, 1:], *weights

        self.task.for_data(data.columns)
        return mapped(example_batches(data, batch_size, shuffle_seed), pairs)

    def take_features(self, features: Features, rows: tf.Tensor) -> Features:
        return take_groups(features, rows) if "groups" in features else super().take_features(features, rows)

    def step_loss(self) -> RegressionLoss:
        return RegressionLoss(self)

    def build_metrics(self, batch: object) -> None:
        self.build_metrics_for(tf.zeros([2]), tf.zeros([2, 1]))

    def stored_head(self) -> Arrays:
        """With the units folded in, so that it is the one dense layer that transformers expects."""
        head, scale = super().stored_head(), self.scale.numpy()
        folded = {
            "weight": head["classifier.weight"] * scale,
            "bias": head["classifier.bias"] * scale + self.offset.numpy(),
        }
        return head | {f"classifier.{name}": tensor for name, tensor in folded.items()}

    def descriptions(self) -> Settings:
        # Without a problem_type, the pipeline of transformers applies a sigmoid too.
        problem = {} if self.task.activation == "sigmoid" else {"problem_type": "regression"}
        labels = {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        return {
            "config.json": super().descriptions()["config.json"]
            | problem
            | labels
            | describe_activation(self.task.activation)
        }
