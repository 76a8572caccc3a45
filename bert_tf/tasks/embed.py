"""The model that gives a whole text one vector."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import keras
import numpy as np
import tensorflow as tf

from bert_tf.checkpoints.sentence_transformers import describe_embedder
from bert_tf.errors import InputError
from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.encoder import LayerChoice
from bert_tf.modeling.heads import Head
from bert_tf.modeling.layers import Dropout, first_column, unit_rows
from bert_tf.schema.embed import NEEDS_PAIRS, Embedding
from bert_tf.schema.inputs import COLUMNS
from bert_tf.schema.retrieval import NEGATIVE, QUERY
from bert_tf.settings import Settings, given
from bert_tf.tasks.fitting import CompiledLoss, KerasLoss
from bert_tf.tasks.model import Answers, TaskModel
from bert_tf.tasks.retrieval import (
    check_default_loss,
    grouped,
    passages_of,
    ranking_losses,
    take_groups,
    true_negatives,
)
from bert_tf.tokenization import ragged
from bert_tf.tokenization.tokenizer import TOKEN_GRIDS, Features
from bert_tf.training.batching import Batch, Data, example_batches, mapped, sampled_targets

_SCALE = 20.0  # From a cosine to a logit.


@keras.saving.register_keras_serializable(package="bert_tf")
def cosent(scores: tf.Tensor, cosines: tf.Tensor) -> tf.Tensor:
    """CoSENT (Su 2022): of two pairs, the one with the higher score should have the higher cosine."""
    gaps = _SCALE * (cosines[None, :] - cosines[:, None])
    misordered = tf.where(scores[:, None] > scores[None, :], gaps, -1e4)
    return tf.reduce_logsumexp(tf.concat([[0.0], tf.reshape(misordered, [-1])], axis=0)) + tf.zeros_like(cosines)


class PoolingHead(Head):
    """To `[batch, size]`."""

    def __init__(self, config: BertConfig, task: Embedding, first: int) -> None:
        """The pooling starts at column `first`."""
        super().__init__()
        self.task, self.first, self.layer_choice = task, first, task.layers
        size = config.hidden_size * LayerChoice(task.layers, config.num_hidden_layers).width
        self.size = min(size, task.truncate_dim or size)

    def positions(self, features: Features) -> tf.Tensor | None:
        return tf.zeros_like(features["token_ids"][:, :1]) + self.first if self.task.pooling == "cls" else None

    def call(self, encoded: Features, features: Features, *, dropout: Dropout) -> tf.Tensor:
        embedding = self._pooled(tf.cast(encoded["sequence_output"], tf.float32), features["padding_mask"])
        embedding = unit_rows(embedding) if self.task.normalize else embedding
        return embedding if embedding.shape[1] == self.size else embedding[:, : self.size]

    def _pooled(self, states: tf.Tensor, padding_mask: tf.Tensor) -> tf.Tensor:
        if (pooling := self.task.pooling) == "cls":
            return first_column(states)
        mask = tf.expand_dims(tf.cast(padding_mask, tf.bool), 2)
        if self.first:
            states, mask = states[:, self.first :], mask[:, self.first :]
        if pooling == "max":
            return tf.reduce_max(tf.where(mask, states, tf.float32.min), axis=1)
        count = tf.reduce_sum(tf.cast(mask, tf.float32), axis=1)
        return tf.reduce_sum(states, axis=1) / (count if pooling == "mean" else tf.sqrt(count))


class EmbeddingLoss(CompiledLoss):
    """For scored pairs, the compiled loss on their cosines. For queries, in-batch negatives (Henderson et al. 2017).

    The targets of queries are their `true_negatives`.
    """

    def totals(self, batch: Batch) -> Features:
        _, targets, weights = keras.utils.unpack_x_y_sample_weight(batch)
        return {"targets": targets} | ({} if weights is None else {"weights": tf.cast(weights, tf.float32)})

    def outputs(self, part: Batch, dropout: Dropout) -> tf.Tensor:
        """`[rows, texts, size]`, of length 1."""
        features, groups = part[0], part[0]["groups"]
        with self.model.in_step_precision(dropout):
            whole = self.model.needs_static_shapes
            vectors = self.model.forward(features, dropout)[0] if whole else self._by_length(features, dropout)
        return tf.nn.l2_normalize(tf.gather(vectors, groups), axis=2)

    def batch_loss(self, outputs: tf.Tensor, totals: Features) -> tf.Tensor:
        targets, weights = totals["targets"], totals.get("weights")
        if targets.dtype != tf.bool:
            # Keras divides it by the number of replicas.
            loss = self.model.compute_loss(None, targets, _cosines(outputs), weights)
            return loss * self.model.strategy.num_replicas_in_sync
        others = tf.matmul(outputs[:, 0], tf.reshape(outputs[:, 1:], [-1, self.model.reduced_size]), transpose_b=True)
        losses = ranking_losses(_SCALE * _cosines(outputs), _SCALE * others, targets)
        return tf.reduce_mean(losses if weights is None else losses * weights)

    def share(
        self, part: Batch, real: tf.Tensor | None, totals: Features, dropout: Dropout
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return self.batch_loss(outputs := self.outputs(part, dropout), totals), outputs

    def record(self, part: Batch, outputs: tf.Tensor) -> None:
        if part[1].dtype != tf.bool:
            super().record(part, _cosines(outputs))

    def _by_length(self, features: Features, dropout: Dropout) -> tf.Tensor:
        """The queries, the shorter passages and the longer ones, or attention would mostly work on padding."""
        lengths = ragged.count_true(features["padding_mask"])
        order, queries = tf.argsort(lengths, stable=True), tf.shape(features["groups"])[0]
        middle, parts = (queries + tf.size(order) + 1) // 2, []
        # A batch of two texts has its second twice, so that no group is empty.
        for rows in (order[:queries], order[queries:middle], order[tf.minimum(middle, tf.size(order) - 1) :]):
            width = tf.reduce_max(tf.gather(lengths, rows))
            grids = {name: tf.gather(features[name][:, :width], rows) for name in TOKEN_GRIDS}
            parts.append(self.model.forward(grids, dropout)[0])
        return tf.gather(tf.concat(parts, axis=0), tf.math.invert_permutation(order))


def _cosines(vectors: tf.Tensor) -> tf.Tensor:
    """Of each row's first two."""
    return tf.reduce_sum(vectors[:, 0] * vectors[:, 1], axis=1)


@keras.saving.register_keras_serializable(package="bert_tf")
class TextEmbedder(TaskModel[Embedding]):
    """`predict` returns `embedding` and `truncated`. A sentence-transformers model keeps its settings.

    >>> model = bert_tf.TextEmbedder.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    >>> cat, kitten, tax = model.predict(["A cat", "A kitten", "Income tax"])["embedding"]
    >>> bool(cat @ kitten > cat @ tax)
    True
    """

    task_type = Embedding
    uses_pooler = None

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | Path,
        *,
        max_length: int | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        layers: str | None = None,
        prompt: str | None = None,
        include_prompt: bool | None = None,
        truncate_dim: int | None = None,
        similarity: str | None = None,
        added_tokens: Sequence[str] | None = None,
    ) -> Self:
        """Load any encoder as an embedder. What is left out is as the model's files state it.

        Args:
            name_or_folder: A Hub name, a model folder, or a folder with Google's TF1 checkpoint.
            max_length: Tokens that the encoder reads at once.
            pooling: "mean", "cls", "max" or "mean_sqrt_len_tokens". If the model states none, "mean".
            normalize: Whether to scale each vector to length 1.
            layers: "last", "sum_last_four", "concat_last_four", or numbers to concatenate, as in "0,6,-1".
            prompt: Text to put in front of every text, such as "query: ". "" turns the model's own off.
            include_prompt: Whether the pooling covers the prompt's tokens.
            truncate_dim: Keep only this many numbers of each embedding.
            similarity: How `score` compares two embeddings: "cosine", "dot", "euclidean" or "manhattan".
            added_tokens: Words or markers to add to the vocabulary before training, each as one token.
        """
        settings = given(
            max_length=max_length,
            pooling=pooling,
            normalize=normalize,
            layers=layers,
            prompt=prompt,
            include_prompt=include_prompt,
            truncate_dim=truncate_dim,
            similarity=similarity,
        )
        return cls.from_settings(name_or_folder, settings | given(added_tokens=added_tokens))

    def new_head(self) -> Head:
        prompt = self.task.prompt
        texts = [prompt, prompt.rstrip(), f"{self.task.prompt_gap}a", f"{prompt}a"]
        pieces = self.tokenizer.splitter(tf.constant(texts))
        whole, alone, text, together = np.split(pieces.ids.numpy(), pieces.row_splits[1:-1])
        if [*alone, *text] != [*together]:
            raise InputError(f"the prompt {prompt!r} would run into a text's first word; end it with a space")
        self._prompt_ids = alone
        skipped = len(self.tokenizer.template.start) + len(whole) if prompt and not self.task.include_prompt else 0
        return PoolingHead(self.encoder.config, self.task, skipped)

    @property
    def reduced_size(self) -> int:
        return self.head.size

    def decode(self, values: tf.Tensor, features: Features) -> Answers:
        return {"embedding": values}

    def tokenize(self, **inputs: tf.Tensor) -> Features:
        gap = self.task.prompt_gap
        return self.with_prompt(
            super().tokenize(**{name: gap + text if gap else text for name, text in inputs.items()})
        )

    def tokens_from_ids(self, **ids: tf.Tensor) -> Features:
        return self.with_prompt(super().tokens_from_ids(**ids))

    def with_prompt(self, features: Features) -> Features:
        """The prompt goes in as ids, after `[CLS]`, so that callers of `from_ids` and the flatbuffer get it too."""
        if not (count := len(self._prompt_ids)):
            return features
        if count >= self.tokenizer.template.room(self.max_length, 1):
            raise InputError(f"max_length {self.max_length} leaves no room for text beside a prompt of {count} tokens")
        ids = features["token_ids"]
        prompt = tf.zeros_like(ids[:, :1]) + self._prompt_ids
        length = ragged.count_true(features["padding_mask"]) + count
        start = len(self.tokenizer.template.start)
        ids = tf.concat([ids[:, :start], prompt, ids[:, start:]], axis=1)
        longer = self.tokenizer.from_ids(ids, length, max_length=self.max_length)
        return longer | {"truncated": longer["truncated"] | features.get("truncated", False)}

    def compile(
        self, optimizer: keras.Optimizer | str | None = None, loss: KerasLoss | None = None, **kwargs: object
    ) -> None:
        """Losses and metrics get each pair's score and cosine. The default is CoSENT, which compares their orders."""
        super().compile(optimizer=optimizer, loss=loss or cosent, **kwargs)

    def prepare_for(self, data: Data) -> None:
        if QUERY in data.columns:
            check_default_loss(self, cosent)
        elif self.loss is cosent and len(scores := np.unique(sampled_targets(data))) == 1:
            raise InputError(
                f"every pair has the score {scores[0]:g}, but an embedder learns from the order of the scores;"
                " add pairs that are less alike, such as texts of different rows with the score 0"
            )

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        if shuffle_seed is not None and self.loss is cosent and batch_size < 2 and NEGATIVE not in data.columns:
            raise InputError("an embedder learns by comparing pairs, so a batch needs two or more")

        def tokenize(inputs: dict[str, tf.Tensor], targets: tf.Tensor, *weights: tf.Tensor) -> Batch:
            if QUERY in inputs:
                texts, targets = tf.concat([inputs[QUERY][:, None], passages_of(inputs)], 1), true_negatives(inputs)
            elif "text_pair" in inputs:
                texts = tf.stack([inputs[name] for name in COLUMNS], axis=1)
            else:
                raise InputError(NEEDS_PAIRS)
            return grouped(self.tokenize(text=tf.reshape(texts, [-1])), texts.shape[1]), targets, *weights

        return mapped(example_batches(data, batch_size, shuffle_seed), tokenize)

    def take_features(self, features: Features, rows: tf.Tensor) -> Features:
        return take_groups(features, rows)

    def step_loss(self) -> EmbeddingLoss:
        return EmbeddingLoss(self)

    def build_metrics(self, batch: object) -> None:
        """Losses and metrics get a score and a cosine for each pair."""
        self.build_metrics_for(tf.zeros([2]), tf.zeros([2]))

    def descriptions(self) -> Settings:
        if self.task.layers != "last":  # sentence-transformers has no way to say so.
            return super().descriptions()
        return super().descriptions() | describe_embedder(self.settings(), self.encoder.config.hidden_size)
