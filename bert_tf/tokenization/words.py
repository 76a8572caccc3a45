"""Words, found in raw text or given by the caller, and windows in which each word's first piece is wanted once."""

from typing import NamedTuple

import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.tokenization.grid import Grid, Segment
from bert_tf.tokenization.limits import MAX_OVERLAP
from bert_tf.tokenization.tokenizer import Tokenizer
from bert_tf.tokenization.windows import Windows, cut_windows


class Words(NamedTuple):
    """The words of a batch of texts, end to end."""

    ids: tf.Tensor  # [pieces]
    row_splits: tf.Tensor  # [texts + 1], into the pieces
    first_piece: tf.Tensor  # [words]
    counts: tf.Tensor  # [texts], of words

    def mark(self, values: tf.Tensor) -> tf.Tensor:
        """`[words]` to `[pieces]`, with zero on all but the first piece of a word."""
        return tf.scatter_nd(self.first_piece[:, None], values, tf.shape(self.ids))


def find_words(tokenizer: Tokenizer, text: tf.Tensor, per_piece: bool = False) -> tuple[Words, tf.Tensor, tf.Tensor]:
    """Split at spaces and punctuation as BERT does, or into single pieces. Also returns each word's start and end."""
    pieces = tokenizer.wordpiece(text)
    splits = tf.range(tf.size(pieces.ids) + 1) if per_piece else pieces.word_splits
    counts = ragged.row_counts(tf.searchsorted(splits, pieces.row_splits))
    words = Words(pieces.ids, pieces.row_splits, splits[:-1], counts)
    return words, tf.gather(pieces.start, splits[:-1]), tf.gather(pieces.end, splits[1:] - 1)


def given_words(tokenizer: Tokenizer, words: tf.Tensor, length: tf.Tensor) -> Words:
    """From `[batch, n]` strings. A word that leaves no piece, such as a zero-width space, is read as `[UNK]`."""
    flat, counts = ragged.real_cells(words, length)
    pieces = tokenizer.wordpiece(flat)
    found = ragged.row_counts(pieces.row_splits)
    sizes = tf.maximum(found, 1)
    sources = ragged.ranges(tf.where(found > 0, pieces.row_splits[:-1] + 1, 0), sizes)
    ids = tf.gather(tf.concat([[tokenizer.unk_id], pieces.ids], axis=0), sources)
    splits = ragged.row_splits(sizes)
    return Words(ids, tf.gather(splits, ragged.row_splits(counts)), splits[:-1], counts)


class WordWindows:
    """A quarter of each window repeats the one before, so that no word is read without context on both sides."""

    def __init__(self, tokenizer: Tokenizer, words: Words, max_length: int) -> None:
        room = max_length - 2
        self.windows: Windows = cut_windows(words.row_splits, room, min(room // 4, MAX_OVERLAP))
        self._grid = Grid([Segment(words.ids, self.windows.first, self.windows.count)])
        self.features = tokenizer.encoder_inputs(self._grid)
        self.features["wanted"] = self.place(words.mark(tf.ones_like(words.first_piece))) > 0

    def place(self, values: tf.Tensor) -> tf.Tensor:
        """`[pieces]` integers to `[windows, length]`, each in the window that owns it, with zero elsewhere."""
        place = self._grid.columns - 1
        owned = (place >= self.windows.owned_from[:, None]) & (place < self.windows.owned_to[:, None])
        return tf.where(owned, self._grid.fill([values]), 0)
