"""Rows of unequal length, held end to end. Unlike `tf.repeat`, none of this needs rows times longest row to work in."""

from collections.abc import Sequence

import tensorflow as tf

from bert_tf.schema.limits import REPLY_VALUES
from bert_tf.tokenization.size_checks import limited


def indices(condition: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(tf.where(condition), [-1]), tf.int32)


def row_counts(row_splits: tf.Tensor) -> tf.Tensor:
    return row_splits[1:] - row_splits[:-1]


def row_splits(counts: tf.Tensor) -> tf.Tensor:
    return tf.pad(tf.cumsum(counts), [[1, 0]])


def count_true(grid: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(grid, tf.int32), axis=1)


def spread(counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """For each value of rows of these sizes, its row and its place in the row."""
    splits = row_splits(counts)
    values = tf.range(splits[-1])
    rows = tf.searchsorted(splits, values, side="right") - 1
    return rows, values - tf.gather(splits, rows)


def ranges(starts: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """`counts[i]` indices from `starts[i]` on, for each `i`."""
    rows, places = spread(counts)
    return tf.gather(starts, rows) + places


def real_cells(grid: tf.Tensor, counts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The first `counts[i]` cells of each row of `[batch, n]`, end to end, and the counts cut to fit."""
    mask = tf.range(tf.shape(grid)[1]) < counts[:, None]
    return tf.gather_nd(grid, tf.where(mask)), count_true(mask)


def padded(values: tf.Tensor, counts: tf.Tensor, fill: float | None = None) -> tf.Tensor:
    """`[values, ...]` to `[rows, longest, ...]`, at least one wide. The filler is zero or the empty string."""
    width = tf.maximum(tf.reduce_max(counts), 1)
    columns = tf.range(limited(width, REPLY_VALUES, [tf.size(counts), width, *values.shape[1:]]))
    cells = tf.where(columns < counts[:, None], row_splits(counts)[:-1, None] + columns + 1, 0)
    shape = [1, *values.shape[1:]]
    filler = tf.zeros(shape, values.dtype) if fill is None else tf.constant(fill, values.dtype, shape)
    return tf.gather(tf.concat([filler, values], axis=0), cells)


def padded_names(names: Sequence[str], ids: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """`padded` of the names that the ids index. LiteRT can gather strings, but do nothing else with them."""
    return tf.gather(["", *names], padded(ids + 1, counts))
