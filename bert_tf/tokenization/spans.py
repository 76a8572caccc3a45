"""Cuts answers and entities out of the caller's text."""

import functools
import sys
import unicodedata

import numpy as np
import tensorflow as tf

from bert_tf.data import ragged


def cut_spans(text: tf.Tensor, row: tf.Tensor, start: tf.Tensor, end: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return `text[row][start:end]` for each span, and `end` moved past any combining marks that follow.

    An uncased vocabulary drops such marks, so a token's offsets leave them out. An empty span stays empty.
    """
    # The added space ends the last run of marks.
    splits, code_points = tf.raw_ops.UnicodeDecode(input=text + " ", input_encoding="UTF-8", Tsplits=tf.int32)
    bases = ragged.indices(tf.searchsorted(_mark_bounds(), code_points, side="right") % 2 == 0)
    offset = tf.gather(splits, row)
    end = tf.where(end > start, tf.gather(bases, tf.searchsorted(bases, offset + end)) - offset, end)
    characters = tf.gather(code_points, ragged.ranges(offset + start, end - start))
    spans = tf.raw_ops.UnicodeEncode(
        input_values=characters, input_splits=ragged.row_splits(end - start), output_encoding="UTF-8"
    )
    return spans, end


@functools.cache
def _mark_bounds() -> np.ndarray:
    """The code points at which runs of combining marks start and stop. Planes 2 to 13 have none."""
    probed = [*range(0x20000), *range(0xE0000, 0xE1000)]
    is_mark = np.zeros(sys.maxunicode + 1, bool)
    is_mark[probed] = [unicodedata.category(chr(code_point))[0] == "M" for code_point in probed]
    return (np.flatnonzero(np.diff(is_mark)) + 1).astype(np.int32)
