"""Texts in a `tf.data.Dataset`, turned into batches of named columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from bert_tf.data.batching import shuffled
from bert_tf.data.texts import COLUMNS, named_columns
from bert_tf.errors import InputError, listing


def text_batches(
    dataset: tf.data.Dataset, batch_size: int, shuffle_seed: int | None = None, names: Sequence[str] = COLUMNS
) -> tf.data.Dataset:
    """Bring `texts`, `(texts, labels)` or `(texts, labels, weights)` to batches of `(columns, ...)`.

    A data set that is batched already keeps its batches and its order.
    """

    def standardize(*element: Any) -> tuple[Any, ...]:
        texts, *rest = element
        if isinstance(texts, Mapping):
            columns = named_columns(texts, names)
        elif isinstance(texts, tuple):
            columns = list(texts)
        elif texts.shape == [2] and not rest:
            raise InputError(f"elements of two strings could be pairs or batches; yield dicts of {listing(names)}")
        else:
            columns = tf.unstack(texts, axis=-1) if _has_column_axis(texts, rest) else [texts]
        if len(columns) > len(names) or any(column.dtype != tf.string for column in columns):
            raise InputError(f"expected strings for {listing(names)} in each element, not {dataset.element_spec}")
        return (dict(zip(names, columns, strict=False)), *rest)

    elements = dataset.map(standardize)
    if elements.element_spec[0][names[0]].shape.rank != 0:
        return elements
    return shuffled(elements, shuffle_seed).batch(batch_size)


def _has_column_axis(texts: tf.Tensor, rest: list[tf.Tensor]) -> bool:
    return texts.shape.rank == 2 or (texts.shape.rank == 1 and bool(rest) and rest[0].shape.rank == 0)
