"""Reads texts of any length in the graph: their words, overlapping windows, and the way back to their characters."""

import functools
import sys
import unicodedata
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bert_tf.schema.limits import MAX_READ_BYTES, TOKENS
from bert_tf.tokenization import ragged
from bert_tf.tokenization.size_checks import limited
from bert_tf.tokenization.template import Stride, Window
from bert_tf.tokenization.tokenizer import Features, Grid, Segment, Tokenizer, read_start


def cut_windows(row_splits: tf.Tensor, stride: Stride) -> tuple[tf.Tensor, Window]:
    """Each window's text, and its fields as `[windows]`. `first` counts among the pieces of the whole batch."""
    counts = ragged.row_counts(limited(row_splits, TOKENS, [row_splits[-1]]))
    row, number = ragged.spread(stride.window_count(counts, tf))
    counts, *fields = (tf.gather(values + tf.zeros_like(counts), row) for values in (counts, *stride))
    windows = Stride(*fields).window(number, counts, tf)
    return row, windows._replace(first=tf.gather(row_splits, row) + windows.first)


class Words(NamedTuple):
    """The words of a batch of texts, end to end."""

    ids: tf.Tensor  # [pieces]
    row_splits: tf.Tensor  # [texts + 1], into the pieces
    first_piece: tf.Tensor  # [words]
    counts: tf.Tensor  # [texts], of words
    parts: tf.Tensor  # The pieces that would start a word in raw text, which cuts "U.S." into four.

    def mark(self, values: tf.Tensor) -> tf.Tensor:
        """`[words]` to `[pieces]`, with zero on all but the first piece of a word."""
        return tf.scatter_nd(self.first_piece[:, None], values, tf.shape(self.ids))


def find_words(tokenizer: Tokenizer, text: tf.Tensor, per_piece: bool = False) -> tuple[Words, tf.Tensor, tf.Tensor]:
    """Split at spaces and punctuation as BERT does, or into single pieces. Also returns each word's start and end."""
    pieces = (tokenizer.splitter.with_offsets if per_piece else tokenizer.splitter.with_words)(text)
    firsts = tf.range(tf.size(pieces.ids)) if per_piece else pieces.word_firsts
    counts = ragged.row_counts(tf.searchsorted(firsts, pieces.row_splits))
    row_ends = tf.gather(pieces.row_splits, ragged.spread(counts)[0] + 1)
    lasts = tf.minimum(tf.concat([firsts, tf.shape(pieces.ids)], 0)[1:], row_ends) - 1
    words = Words(pieces.ids, pieces.row_splits, firsts, counts, firsts)
    return words, tf.gather(pieces.start, firsts), tf.gather(pieces.end, lasts)


def given_words(tokenizer: Tokenizer, words: tf.Tensor, length: tf.Tensor) -> Words:
    """From `[batch, n]` strings, which are read as if spaces stood between them.

    A word that leaves no piece, such as a zero-width space, is read as `[UNK]`.
    """
    flat, counts = ragged.real_cells(words, length)
    pieces = tokenizer.splitter.with_words(tf.where(ragged.spread(counts)[1] > 0, " " + flat, flat))
    found = ragged.row_counts(pieces.row_splits)
    sizes = tf.maximum(found, 1)
    sources = ragged.ranges(tf.where(found > 0, pieces.row_splits[:-1] + 1, 0), sizes)
    ids = tf.gather(tf.concat([[tokenizer.unk_id], pieces.ids], axis=0), sources)
    splits = ragged.row_splits(sizes)
    parts = tf.gather(ragged.indices(sources > 0), pieces.word_firsts)
    return Words(ids, tf.gather(splits, ragged.row_splits(counts)), splits[:-1], counts, parts)


class WordWindows:
    """Windows in which each word's first piece is `wanted` once. `row` has the text of each."""

    def __init__(self, tokenizer: Tokenizer, words: Words, max_length: int) -> None:
        self._template = template = tokenizer.template
        self.row, self._windows = cut_windows(words.row_splits, template.word_windows(max_length))
        self._grid = Grid(template, [Segment(words.ids, self._windows.first, self._windows.size)])
        self.features = self._grid.features() | {"wanted": self.place(words.mark(tf.ones_like(words.first_piece))) > 0}

    def place(self, values: tf.Tensor) -> tf.Tensor:
        """`[pieces]` integers to `[windows, length]`, each in the window that owns it, with zero elsewhere."""
        place = self._grid.columns - len(self._template.start)
        owned = (place >= self._windows.owned_from[:, None]) & (place < self._windows.owned_to[:, None])
        return tf.where(owned, self._grid.place(values), 0)


class QuestionWindows:
    """A question with each part of its context, and the way between those columns and the context's characters."""

    def __init__(self, tokenizer: Tokenizer, question: tf.Tensor, context: tf.Tensor, max_length: int) -> None:
        asked, self._pieces = tokenizer.splitter(read_start(question)), tokenizer.splitter.with_words(context)
        counts, template = ragged.row_counts(asked.row_splits), tokenizer.template
        kept, stride = template.question_windows(counts, max_length, tf)
        self.truncated = (kept < counts) | (tf.strings.length(question) > MAX_READ_BYTES)
        self.row, self._windows = cut_windows(self._pieces.row_splits, stride)

        kept = tf.gather(kept, self.row)
        segments = [
            Segment(asked.ids, tf.gather(asked.row_splits, self.row), kept),
            Segment(self._pieces.ids, self._windows.first, self._windows.size),
        ]
        self.features = Grid(template, segments).features()
        self._no_answer = template.summary_column(ragged.count_true(self.features["padding_mask"]))
        self._piece_of_column_0 = self._windows.first - template.second_column(kept)

    def characters(self, window: tf.Tensor, first: tf.Tensor, last: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Where these columns start and end in the context. Columns outside it give any value."""
        shift, count = tf.gather(self._piece_of_column_0, window), tf.size(self._pieces.ids)
        start, end = (
            tf.gather(tf.pad(offsets, [[0, 1]]), tf.clip_by_value(shift + column, 0, count))
            for offsets, column in ((self._pieces.start, first), (self._pieces.end, last))
        )
        return start, end

    def columns(self, start: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
        """From a span of characters for each question to `[windows, 2]`: `[CLS]` where a window lacks some."""
        rows = self._pieces.rows()
        touched = (self._pieces.end > tf.gather(start, rows)) & (self._pieces.start < tf.gather(end, rows))
        pieces, rows = ragged.indices(touched), tf.boolean_mask(rows, touched)
        first, last = (
            tf.gather(extreme(pieces, rows, tf.size(start)), self.row)
            for extreme in (tf.math.unsorted_segment_min, tf.math.unsorted_segment_max)
        )
        inside = (self._windows.first <= first) & (first <= last) & (last < self._windows.first + self._windows.size)
        found = tf.stack([first, last], axis=1) - self._piece_of_column_0[:, None]
        return tf.where(inside[:, None], found, self._no_answer[:, None])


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


def wanting_all(features: Features) -> Features:
    """For a task with an output for each word: every token counts as one, the special tokens too."""
    return features | {"wanted": features["padding_mask"], "count": ragged.count_true(features["padding_mask"])}
