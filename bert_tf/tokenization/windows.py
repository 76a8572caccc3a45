"""Overlapping windows, through which the encoder reads a text of any length."""

from typing import NamedTuple

import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.data.size_checks import limited
from bert_tf.tokenization.limits import TOKENS


class Windows(NamedTuple):
    """Each field is `[windows]`. Every text has a window, even an empty one."""

    row: tf.Tensor  # The text.
    first: tf.Tensor  # Among the pieces of the whole batch.
    count: tf.Tensor
    # Each piece is owned by one window, the one in which it is further from an edge. These count within the window.
    owned_from: tf.Tensor
    owned_to: tf.Tensor


def cut_windows(row_splits: tf.Tensor, room: tf.Tensor, overlap: tf.Tensor) -> Windows:
    """`room` and `overlap` are in pieces, for all texts or `[texts]`."""
    counts = ragged.row_counts(limited(row_splits, TOKENS, [row_splits[-1]]))
    room, overlap = room + tf.zeros_like(counts), overlap + tf.zeros_like(counts)
    step = room - overlap
    window_counts = 1 + (tf.maximum(counts - room, 0) + step - 1) // step
    row, number = ragged.spread(window_counts)
    counts, room, step, overlap = (tf.gather(values, row) for values in (counts, room, step, overlap))
    count = tf.minimum(counts - number * step, room)
    is_last = number + 1 == tf.gather(window_counts, row)
    return Windows(
        row=row,
        first=tf.gather(row_splits, row) + number * step,
        count=count,
        owned_from=tf.where(number == 0, 0, overlap // 2),
        owned_to=tf.where(is_last, count, step + overlap // 2),
    )
