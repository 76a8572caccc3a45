"""A number for a text or a pair of texts: a rating, a similarity, or a reranker's relevance."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import logging

from bert_tf.checkpoints import names
from bert_tf.checkpoints.folder import Checkpoint, Weights
from bert_tf.checkpoints.heads import stored_labels
from bert_tf.checkpoints.pooling_files import describe_activation, read_activation
from bert_tf.data.batching import Features, in_length_groups
from bert_tf.data.labelled import survey
from bert_tf.data.texts import PREDICT_BATCH_SIZE, Columns
from bert_tf.errors import InputError, listing
from bert_tf.modeling.dropout import Dropout
from bert_tf.readers.cells import parse_numbers
from bert_tf.tasks.answering import Answerer
from bert_tf.tasks.fitting import Data
from bert_tf.tasks.metrics import correlations
from bert_tf.tasks.pooled import TextModel
from bert_tf.tasks.reports import Report, numeric_mistakes
from bert_tf.tasks.task import Answers, TextTask

_SURVEYED_BATCHES = 400
# Each with the lowest and the highest score that it gives.
_ACTIVATIONS = {"identity": (tf.identity, -np.inf, np.inf), "sigmoid": (tf.sigmoid, 0, 1), "tanh": (tf.tanh, -1, 1)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression(TextTask):
    name = "regress"
    metrics = ("pearson", "spearman", "mean_squared_error")

    activation: str = "identity"  # From the head's output to the score.

    def __post_init__(self) -> None:
        if self.activation not in _ACTIVATIONS:
            raise InputError(f'activation "{self.activation}" is not one of: {listing(_ACTIVATIONS)}')

    def truths(self, columns: Columns, y: Sequence[Any]) -> np.ndarray:
        return parse_numbers(y)

    def report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        predicted = model.all_answers_to(columns)["score"]
        errors = np.abs(predicted.astype(float) - truths)
        metrics = {"mean_squared_error": float(np.mean(errors**2)), "examples": len(truths)}
        return Report(correlations(truths, predicted) | metrics, numeric_mistakes(truths, predicted, errors))


@keras.saving.register_keras_serializable(package="bert_tf")
class TextRegressor(TextModel):
    """`predict` returns `score` and `truncated`. A published cross-encoder loads as a regressor of pairs.

    >>> model = bert_tf.TextRegressor.from_pretrained("cross-encoder/ms-marco-MiniLM-L6-v2")
    >>> passages = ["Tea is a drink.", "Paris is the capital of France."]
    >>> int(model.predict([("What is the capital of France?", passage) for passage in passages])["score"].argmax())
    1
    """

    task_type = Regression

    def _build_head(self) -> None:
        self.classifier = self._new_dense(1, "classifier")
        # A new head learns the targets in standard units. At BERT's rates it would never reach values such as prices.
        self.scale = self.add_weight((), "ones", trainable=False, autocast=False, name="scale")
        self.offset = self.add_weight((), "zeros", trainable=False, autocast=False, name="offset")

    def call(self, inputs: Features, training: bool = False, dropout: Dropout | None = None) -> tf.Tensor:
        """From the tokenizer's output to scores, `[batch, 1]`."""
        activation, _, _ = _ACTIVATIONS[self.task.activation]
        return activation(super().call(inputs, training, dropout) * self.scale + self.offset)

    def answer_from_tokens(self, features: Features) -> Answers:
        return {"score": in_length_groups(self, features, 1)[:, 0], "truncated": features["truncated"]}

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """The default loss is the mean squared error, in the targets' own units."""
        super().compile(optimizer=optimizer, loss=loss or "mean_squared_error", **kwargs)

    @classmethod
    def has_head(cls, checkpoint: Checkpoint) -> bool:
        return super().has_head(checkpoint) and len(stored_labels(checkpoint)) == 1

    @classmethod
    def _published_settings(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        activation = read_activation(checkpoint.folder, checkpoint.description)
        return {"pairs": True, "activation": activation} | super()._published_settings(checkpoint)

    def _prepare_for(self, data: Data) -> None:
        super()._prepare_for(data)
        is_new = not self.classifier.bias.numpy().any()  # Only a head that was never trained has a bias of exactly 0.
        if not is_new and self.task.activation == "identity":
            return
        targets = sampled_scores(data)
        _, lowest, highest = _ACTIVATIONS[self.task.activation]
        if targets.min() < lowest or targets.max() > highest:
            logging.warning(
                "The model's %s is removed, as it cannot give scores from %g to %g.",
                *(self.task.activation, targets.min(), targets.max()),
            )
            self.task = dataclasses.replace(self.task, activation="identity")
            self._forget_traces()
        if is_new and self.task.activation == "identity":
            self.offset.assign(targets.mean())
            self.scale.assign(targets.std() or 1.0)

    def _head_weights(self) -> Weights:
        return names.layer_weights("classifier", self.classifier)

    def _stored_head(self) -> dict[str, np.ndarray]:
        """With the units folded in, so that it is the one dense layer that transformers expects."""
        head, scale = super()._stored_head(), self.scale.numpy()
        folded = {
            "weight": head["classifier.weight"] * scale,
            "bias": head["classifier.bias"] * scale + self.offset.numpy(),
        }
        return head | {f"classifier.{name}": tensor for name, tensor in folded.items()}

    def _head_description(self) -> dict[str, Any]:
        # Without a problem_type, the pipeline of transformers applies a sigmoid too.
        problem = {} if self.task.activation == "sigmoid" else {"problem_type": "regression"}
        labels = {"id2label": {0: "LABEL_0"}, "label2id": {"LABEL_0": 0}}
        return problem | labels | describe_activation(self.task.activation)


def sampled_scores(data: Data) -> np.ndarray:
    """The targets; of a large or endless data set, a sample."""
    batches = data.batches(PREDICT_BATCH_SIZE, 0).take(_SURVEYED_BATCHES)
    survey(batches)
    return np.concatenate([batch[1] for batch in batches])
