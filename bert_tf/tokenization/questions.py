"""`[CLS] question [SEP] part of the context [SEP]`, as many times as the context needs."""

import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.tokenization.grid import Grid, Segment
from bert_tf.tokenization.limits import MAX_OVERLAP, MAX_QUESTION_TOKENS, MAX_READ_BYTES
from bert_tf.tokenization.tokenizer import Tokenizer, read_start
from bert_tf.tokenization.windows import cut_windows


class QuestionWindows:
    """The windows of a batch, and the way between their columns and the characters of a context."""

    def __init__(self, tokenizer: Tokenizer, question: tf.Tensor, context: tf.Tensor, max_length: int) -> None:
        asked, self._pieces = tokenizer.wordpiece(read_start(question)), tokenizer.wordpiece(context)
        counts = ragged.row_counts(asked.row_splits)
        kept = tf.minimum(counts, min(MAX_QUESTION_TOKENS, (max_length - 3) // 2))
        self.truncated = (kept < counts) | (tf.strings.length(question) > MAX_READ_BYTES)
        room = max_length - 3 - kept
        self.windows = windows = cut_windows(self._pieces.row_splits, room, tf.minimum(room // 2, MAX_OVERLAP))

        kept = tf.gather(kept, windows.row)
        self._grid = Grid(
            [
                Segment(asked.ids, tf.gather(asked.row_splits, windows.row), kept),
                Segment(self._pieces.ids, windows.first, windows.count),
            ]
        )
        self.features = tokenizer.encoder_inputs(self._grid)
        self._piece_of_column_0 = windows.first - kept - 2

    def characters(self, window: tf.Tensor, first: tf.Tensor, last: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Where these columns start and end in the context. Columns outside it give any value."""
        shift, count = tf.gather(self._piece_of_column_0, window), tf.size(self._pieces.ids)
        start, end = (
            tf.gather(tf.pad(offsets, [[0, 1]]), tf.clip_by_value(shift + column, 0, count))
            for offsets, column in ((self._pieces.start, first), (self._pieces.end, last))
        )
        return start, end

    def columns(self, start: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
        """From a span of characters for each question to `[windows, 2]`: 0, 0 where a window does not hold it all."""
        rows = ragged.spread(ragged.row_counts(self._pieces.row_splits))[0]
        touched = (self._pieces.end > tf.gather(start, rows)) & (self._pieces.start < tf.gather(end, rows))
        pieces, rows = ragged.indices(touched), tf.boolean_mask(rows, touched)
        first, last = (
            tf.gather(extreme(pieces, rows, tf.size(start)), self.windows.row)
            for extreme in (tf.math.unsorted_segment_min, tf.math.unsorted_segment_max)
        )
        inside = (self.windows.first <= first) & (first <= last) & (last < self.windows.first + self.windows.count)
        return tf.where(inside[:, None], tf.stack([first, last], axis=1) - self._piece_of_column_0[:, None], 0)
