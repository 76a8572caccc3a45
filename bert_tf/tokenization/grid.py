"""Lays runs of pieces out as `[CLS] first [SEP]` or `[CLS] first [SEP] second [SEP]`, a row each."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from bert_tf.data.size_checks import limited
from bert_tf.tokenization.limits import REPLY_VALUES

_VALUES_PER_CELL = 3  # An id and two offsets; or, for the encoder, an id, a segment and a mask.


class Segment(NamedTuple):
    """Row `i` gets `ids[first[i] : first[i] + count[i]]`."""

    ids: tf.Tensor
    first: tf.Tensor
    count: tf.Tensor


class Grid:
    """Says, for each cell of `[batch, longest]`, which special token or piece goes there."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.length = tf.add_n([segment.count for segment in segments]) + 1 + len(segments)
        width = tf.maximum(tf.reduce_max(self.length), 1)
        self.columns = tf.range(limited(width, REPLY_VALUES, [tf.size(self.length), width, _VALUES_PER_CELL]))[None]
        self.padding_mask = self.columns < self.length[:, None]
        # Cells index [PAD], [CLS], [SEP] and then the pieces of each segment.
        self._cells = tf.where(self.padding_mask, tf.minimum(self.columns, 1) + 1, 0)
        first_column, first_piece = 1, 3
        for ids, first, count in segments:
            piece = self.columns - first_column
            inside = (piece >= 0) & (piece < count[:, None])
            self._cells = tf.where(inside, first_piece + first[:, None] + piece, self._cells)
            first_column += count[:, None] + 1
            first_piece += tf.size(ids)

    def fill(self, values: list[tf.Tensor], specials: tuple[Any, Any, Any] = (0, 0, 0)) -> tf.Tensor:
        """Place a value for each piece of each segment, and `specials` at padding, `[CLS]` and `[SEP]`."""
        return tf.gather(tf.concat([specials, *values], axis=0), self._cells)
