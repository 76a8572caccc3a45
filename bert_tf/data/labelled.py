"""Labelled data, in memory or in `tf.data`, as batches of `(inputs, targets)` or `(inputs, targets, weights)`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.data.batching import mapped, own_errors, shuffled
from bert_tf.data.splits import stratified_split
from bert_tf.data.text_datasets import text_batches
from bert_tf.data.texts import LIST_LENGTHS, PREDICT_BATCH_SIZE, Columns, row_count
from bert_tf.errors import InputError


@dataclasses.dataclass(frozen=True)
class Labelled:
    """Checked rows in memory."""

    columns: Columns
    truths: np.ndarray
    weights: np.ndarray | None = None

    def __post_init__(self) -> None:
        rows = row_count(self.columns)
        for name, values in (("labels", self.truths), ("sample weights", self.weights)):
            if values is not None and len(values) != rows:
                raise InputError(f"there are {rows} texts, but {len(values)} {name}")
        if rows == 0:
            raise InputError("there are no texts")

    def batches(self, batch_size: int, shuffle_seed: int | None = None) -> tf.data.Dataset:
        """Inputs come as a signature takes them. Lists of targets are padded with zeros."""
        columns = {name: _Column(values) for name, values in self.columns.items()}
        rest = [_Column(values) for values in (self.truths, self.weights) if values is not None]

        def take(rows: tf.Tensor) -> tuple[Any, ...]:
            lengths = {LIST_LENGTHS[name]: columns[name].lengths(rows) for name in columns if name in LIST_LENGTHS}
            inputs = {name: column.take(rows) for name, column in columns.items()}
            return (inputs | lengths, *(column.take(rows) for column in rest))

        return mapped(shuffled(tf.data.Dataset.range(len(self.truths)), shuffle_seed).batch(batch_size), take)

    def split(self, fraction: float, seed: int) -> list[Self]:
        """Return the part to train on and the part held out. Where truths are classes, each gives its share."""
        strata = self.truths if self.truths.ndim == 1 and self.truths.dtype.kind == "i" else np.zeros(len(self.truths))
        return [self._take(rows) for rows in stratified_split(strata, fraction, seed)]

    def held(self) -> Self:
        return self

    def _take(self, rows: np.ndarray) -> Self:
        columns = {name: column[rows] for name, column in self.columns.items()}
        return type(self)(columns, self.truths[rows], None if self.weights is None else self.weights[rows])


class _Column:
    """An array as tensors. Rows that are lists are held end to end."""

    def __init__(self, values: np.ndarray) -> None:
        self._counts = None
        if values.dtype == object and isinstance(values[0], np.ndarray):
            self._counts = tf.constant(list(map(len, values)))
            self._splits = ragged.row_splits(self._counts)
            values = np.concatenate(list(values))
        self._values = tf.constant(values, tf.string if values.dtype == object else None)

    def lengths(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.gather(self._counts, rows)

    def take(self, rows: tf.Tensor) -> tf.Tensor:
        if self._counts is None:
            return tf.gather(self._values, rows)
        cells = ragged.ranges(tf.gather(self._splits, rows), self.lengths(rows))
        return ragged.padded(tf.gather(self._values, cells), self.lengths(rows))


@dataclasses.dataclass(frozen=True)
class Streamed:
    """A `tf.data.Dataset` of texts and labels, whose labels are checked as they pass."""

    dataset: tf.data.Dataset
    to_truths: Callable[[Any], np.ndarray]
    labelled: bool = True

    @property
    def columns(self) -> dict[str, tf.TensorSpec]:
        return self.batches(1).element_spec[0]

    def batches(self, batch_size: int, shuffle_seed: int | None = None) -> tf.data.Dataset:
        none = self.to_truths(np.zeros(0, object))

        def with_targets(columns: dict[str, tf.Tensor], labels: tf.Tensor, *weights: tf.Tensor) -> tuple[Any, ...]:
            targets = tf.numpy_function(self.to_truths, [labels], tf.as_dtype(none.dtype), stateful=False)
            return (columns, tf.ensure_shape(targets, [None, *none.shape[1:]]), *weights)

        batches = text_batches(self.dataset, batch_size, shuffle_seed)
        if len(batches.element_spec) > 1:
            return batches.map(with_targets)
        if self.labelled:
            raise InputError("a tf.data.Dataset must yield (texts, labels) or (texts, labels, weights) by itself")
        return batches.map(lambda columns: with_targets(columns, columns["text"]))

    def split(self, fraction: float, seed: int) -> list[Self]:
        raise InputError("validation_split needs data in memory; with a tf.data.Dataset give validation_data")

    def held(self) -> Labelled:
        if self.dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise InputError("the data set repeats for ever, so it cannot be scored")
        batches = self.batches(PREDICT_BATCH_SIZE)
        survey(batches)
        return Labelled(*tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches.as_numpy_iterator()))


class Survey(NamedTuple):
    steps: int
    rows: int
    truncated: int
    tokens: int  # Of the texts themselves.
    unknown: int
    # Checksums of the batches' three parts.
    texts: int
    labels: int
    weights: int

    @property
    def checksum(self) -> int:
        return self.texts + self.labels + self.weights


def survey(batches: tf.data.Dataset, unknown_id: int = -1, special_ids: Sequence[int] = (-1,)) -> Survey:
    """Count an epoch, as the schedule needs. The pass also finds bad labels before training starts."""
    if batches.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("the data set repeats for ever, so fit() needs steps_per_epoch")

    def count(totals: tf.Tensor, batch: tuple[Any, ...]) -> tf.Tensor:
        features, targets, *weights = batch
        ids = features.get("token_ids", tf.zeros([0], tf.int32))
        is_text = tf.reduce_all(ids[..., None] != special_ids, -1) & features.get("padding_mask", False)
        marks = (features.get("truncated", False), is_text, is_text & (ids == unknown_id))
        counts = [tf.constant(1, tf.int64), tf.shape(targets, tf.int64)[0], *map(tf.math.count_nonzero, marks)]
        return totals + tf.stack([*counts, *map(_checksum, (features, targets, weights))])

    with own_errors():
        found = Survey(*batches.reduce(tf.zeros([len(Survey._fields)], tf.int64), count).numpy().tolist())
    if found.rows == 0:
        raise InputError("there are no texts")
    return found


def _checksum(tensors: object) -> tf.Tensor:
    digests = [tf.bitcast(tf.fingerprint(values[None])[0, :4], tf.uint32) for values in tf.nest.flatten(tensors)]
    return sum((tf.cast(digest, tf.int64) for digest in digests), tf.constant(0, tf.int64))
