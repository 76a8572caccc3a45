"""Labelled texts, in memory or in `tf.data`, as batches of `(columns, targets)` or `(columns, targets, weights)`."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from bert_tf.data.splits import stratified_split
from bert_tf.data.texts import text_batches, text_columns
from bert_tf.errors import InputError

ToTargets = Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass(frozen=True)
class LabelledTexts:
    """What a caller passed to `fit` or `evaluate`."""

    texts: Any
    labels: Any = None
    weights: Any = None

    @classmethod
    def of(cls, validation_data: Any) -> Self:
        return cls(validation_data) if isinstance(validation_data, tf.data.Dataset) else cls(*validation_data)

    def batches(self, to_targets: ToTargets, batch_size: int, shuffle_seed: int | None = None) -> tf.data.Dataset:
        if not isinstance(self.texts, tf.data.Dataset):
            return text_batches(tf.data.Dataset.from_tensor_slices(self._arrays(to_targets)), batch_size, shuffle_seed)

        def with_targets(columns: dict[str, tf.Tensor], labels: tf.Tensor, *weights: tf.Tensor) -> tuple[Any, ...]:
            targets = tf.numpy_function(to_targets, [labels], tf.int32, stateful=False)
            return (columns, tf.ensure_shape(targets, [None]), *weights)

        batches = text_batches(self.texts, batch_size, shuffle_seed)
        if self.labels is not None or self.weights is not None or len(batches.element_spec) == 1:
            raise InputError("a tf.data.Dataset must yield (texts, labels) or (texts, labels, weights) by itself")
        return batches.map(with_targets)

    def split(self, to_targets: ToTargets, fraction: float, seed: int) -> list[Self]:
        """Return the part to train on and the part held out, each with its share of every label."""
        if isinstance(self.texts, tf.data.Dataset):
            raise InputError("validation_split needs data in memory; with a tf.data.Dataset give validation_data")
        columns, targets, *weights = self._arrays(to_targets)
        texts = np.stack([column.numpy() for column in columns.values()], axis=1)
        arrays = (texts, np.asarray(self.labels, dtype=object), *weights)
        return [type(self)(*(array[rows] for array in arrays)) for rows in stratified_split(targets, fraction, seed)]

    def _arrays(self, to_targets: ToTargets) -> tuple[Any, ...]:
        if self.labels is None:
            raise InputError("labels are missing: pass them as the second argument")
        columns = text_columns(self.texts)
        arrays = {"labels": to_targets(np.asarray(self.labels, dtype=object))}
        if self.weights is not None:
            arrays["sample weights"] = np.asarray(self.weights, np.float32)
        for name, values in arrays.items():
            if len(values) != len(columns["text"]):
                raise InputError(f"there are {len(columns['text'])} texts, but {len(values)} {name}")
        if len(columns["text"]) == 0:
            raise InputError("there are no texts")
        return (columns, *arrays.values())


class Survey(NamedTuple):
    steps: int
    rows: int
    truncated: int


def survey(batches: tf.data.Dataset, tokenize: Callable[[dict[str, tf.Tensor]], dict[str, tf.Tensor]]) -> Survey:
    """Count an epoch, as the schedule needs. The pass also finds bad labels before training starts."""
    if batches.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise InputError("the data set repeats for ever, so fit() needs steps_per_epoch")

    def count(totals: tf.Tensor, batch: tuple[Any, ...]) -> tf.Tensor:
        truncated = tf.cast(tokenize(batch[0])["truncated"], tf.int64)
        return totals + tf.stack([1, tf.size(truncated, tf.int64), tf.reduce_sum(truncated)])

    try:
        found = Survey(*batches.reduce(tf.zeros([3], tf.int64), count).numpy().tolist())
    except tf.errors.InvalidArgumentError as error:
        # tf.data hands on only the text of an error in its pipeline.
        if ours := re.search(r"InputError: (?:row \d+: )?(.*)", error.message):
            raise InputError(ours[1]) from None
        raise
    if found.rows == 0:
        raise InputError("there are no texts")
    return found
