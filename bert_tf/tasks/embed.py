"""One vector for a whole text."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.checkpoints.pooling_files import POOLINGS, describe_pooling, read_pooling
from bert_tf.data.batching import TOKEN_GRIDS, Features, in_length_groups, mapped
from bert_tf.data.texts import COLUMNS, Columns, text_columns
from bert_tf.errors import InputError, listing
from bert_tf.modeling.dropout import Dropout
from bert_tf.readers.cells import parse_numbers
from bert_tf.tasks.answering import Answerer
from bert_tf.tasks.fitting import Data
from bert_tf.tasks.headless import HeadlessModel
from bert_tf.tasks.metrics import correlations, ranks
from bert_tf.tasks.reports import Report, numeric_mistakes
from bert_tf.tasks.task import Answers, Task
from bert_tf.training.losses import cosent

_NEEDS_PAIRS = "an embedder is trained and scored on pairs of texts, each with a number for how alike they are"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Embedding(Task):
    name = "embed"
    metrics = ("pearson", "spearman")
    inputs = COLUMNS

    pooling: str = "mean"
    normalize: bool = False
    layers: str = "last"

    def __post_init__(self) -> None:
        if self.pooling not in POOLINGS:
            raise InputError(f'pooling "{self.pooling}" is not one of: {listing(POOLINGS)}')

    def columns(self, x: Any) -> Columns:
        if "text_pair" in (columns := super().columns(x)):
            raise InputError(
                "an embedder reads single texts, but was given pairs; on the command line give --text_column"
            )
        return columns

    def labelled_columns(self, x: Any) -> Columns:
        if "text_pair" not in (columns := text_columns(x)):
            raise InputError(_NEEDS_PAIRS)
        return columns

    def truths(self, columns: Columns, y: Sequence[Any]) -> np.ndarray:
        return parse_numbers(y)

    def report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        first, second = (model.all_answers_to({"text": columns[name]})["embedding"] for name in COLUMNS)
        cosines = _cosines(first, second).numpy()
        errors = np.abs(ranks(truths) - ranks(cosines)) / len(truths)
        return Report(
            correlations(truths, cosines) | {"examples": len(truths)}, numeric_mistakes(truths, cosines, errors)
        )


@keras.saving.register_keras_serializable(package="bert_tf")
class TextEmbedder(HeadlessModel):
    """`predict` returns `embedding` and `truncated`. A sentence-transformers model keeps its pooling and length.

    >>> model = bert_tf.TextEmbedder.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    >>> cat, kitten, tax = model.predict(["A cat", "A kitten", "Income tax"])["embedding"]
    >>> bool(cat @ kitten > cat @ tax)
    True
    """

    task_type = Embedding

    @classmethod
    def _published_settings(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        stated, limit = read_pooling(checkpoint.folder), checkpoint.config.max_position_embeddings
        return stated | {"max_length": min(stated.get("max_length", limit), limit)}

    def call(self, inputs: Features, training: bool = False, dropout: Dropout | None = None) -> tf.Tensor:
        """From the tokenizer's output to `[batch, size]`. With `pair_rows`, `[pairs, 2]`, to those rows' cosines."""
        tokens, pooling = {name: inputs[name] for name in TOKEN_GRIDS if name in inputs}, self.task.pooling
        if pooling == "cls":
            tokens["positions"] = tf.zeros_like(inputs["token_ids"][:, :1])
        states = self.encoder(tokens, training=training, dropout=dropout, layers=self.task.layers)["sequence_output"]
        states, mask = tf.cast(states, tf.float32), tf.expand_dims(tf.cast(inputs["padding_mask"], tf.bool), 2)
        if pooling == "cls":
            embedding = states[:, 0]
        elif pooling == "max":
            embedding = tf.reduce_max(tf.where(mask, states, tf.float32.min), axis=1)
        else:
            count = tf.reduce_sum(tf.cast(mask, tf.float32), axis=1)
            embedding = tf.reduce_sum(states, axis=1) / (count if pooling == "mean" else tf.sqrt(count))
        if "pair_rows" in inputs:
            return _cosines(*tf.unstack(tf.gather(embedding, inputs["pair_rows"]), 2, axis=1))
        return tf.nn.l2_normalize(embedding, axis=1) if self.task.normalize else embedding

    def answer_from_tokens(self, features: Features) -> Answers:
        return {"embedding": in_length_groups(self, features, self.size), "truncated": features["truncated"]}

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Losses and metrics get each pair's score and cosine. The default is CoSENT, which compares their orders."""
        super().compile(optimizer=optimizer, loss=loss or cosent, **kwargs)

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        def tokenize(inputs: dict[str, tf.Tensor], *rest: tf.Tensor) -> tuple[Any, ...]:
            if "text_pair" not in inputs:
                raise InputError(_NEEDS_PAIRS)
            features = self.tokenize(text=tf.reshape(tf.stack([inputs[name] for name in COLUMNS], axis=1), [-1]))
            pair_rows = tf.reshape(tf.range(tf.size(features["truncated"])), [-1, 2])
            truncated = tf.reduce_any(tf.gather(features["truncated"], pair_rows), axis=1)
            return (features | {"pair_rows": pair_rows, "truncated": truncated}, *rest)

        return mapped(data.batches(batch_size, shuffle_seed), tokenize)

    def take_features(self, features: Features, rows: tf.Tensor) -> Features:
        token_rows = tf.reshape(tf.gather(features["pair_rows"], rows), [-1])
        pair_rows = tf.reshape(tf.range(tf.size(token_rows)), [-1, 2])
        return {name: tf.gather(features[name], token_rows) for name in TOKEN_GRIDS} | {"pair_rows": pair_rows}

    def _descriptions(self) -> dict[str, Any]:
        if self.task.layers != "last":  # sentence-transformers has no way to say so.
            return super()._descriptions()
        return super()._descriptions() | describe_pooling(
            self.task.pooling, self.task.normalize, self.max_length, self.size
        )


def _cosines(first: Any, second: Any) -> tf.Tensor:
    return tf.reduce_sum(tf.nn.l2_normalize(first, axis=1) * tf.nn.l2_normalize(second, axis=1), axis=1)
