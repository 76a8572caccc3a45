"""Byte-level BPE and Unigram in the graph: we find the words, and SentencePiece's op cuts them into pieces."""

import hashlib
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bert_tf import internals
from bert_tf.tokenization import ragged
from bert_tf.tokenization.characters import WHITESPACE, code_points
from bert_tf.tokenization.normalizers import utf8_sizes
from bert_tf.tokenization.pipeline import BYTE_ALPHABET
from bert_tf.tokenization.text import Pieces, Text

_SPACE = ord(" ")
_CONTRACTIONS = ("s", "t", "m", "d", "re", "ve", "ll")


class Symbols(NamedTuple):
    """A text in a model's alphabet."""

    points: tf.Tensor
    origins: tf.Tensor  # The character that each stands for.
    starts_word: tf.Tensor


def _prefixed(text: Text, wanted: tf.Tensor, prefix: int) -> tuple[Text, tf.Tensor]:
    """Put `prefix` before those characters. Also returns the origins."""
    copies, origins, places = text.repeated(1 + tf.cast(wanted, tf.int32))
    return copies._replace(points=tf.where(tf.gather(wanted, origins) & (places == 0), prefix, copies.points)), origins


class ByteLevel:
    """GPT-2's words, as bytes. Its pattern looks ahead, which RE2 cannot, so the rules are spelt out here."""

    def __init__(self, adds_space: bool) -> None:
        self._adds_space = adds_space

    def __call__(self, text: Text) -> Symbols:
        origins = tf.range(tf.size(text.points))
        if self._adds_space:
            text, origins = _prefixed(text, text.is_first() & (text.points != _SPACE), _SPACE)
        sizes = utf8_sizes(text.points)
        copies, sources, places = text.repeated(sizes)
        sizes = tf.gather(sizes, sources)
        bits = tf.bitwise.right_shift(copies.points, 6 * (sizes - 1 - places))
        values = tf.where(places == 0, bits + tf.gather([0, 0, 0xC0, 0xE0, 0xF0], sizes), bits % 64 + 0x80)
        starts_word = tf.gather(self._starts_word(text), sources) & (places == 0)
        return Symbols(tf.gather(code_points(BYTE_ALPHABET), values), tf.gather(origins, sources), starts_word)

    @staticmethod
    def _starts_word(text: Text) -> tf.Tensor:
        """A word is a run of letters, of digits, of other signs or of whitespace."""
        is_first, is_blank = text.is_first(), text.is_in(WHITESPACE)
        kinds = tf.where(is_blank, 0, tf.where(text.is_in(r"\p{L}"), 1, tf.where(text.is_in(r"\p{N}"), 2, 3)))
        # The last whitespace before a word stands alone; or, if it is a space, it starts that word.
        is_last_blank = is_blank & tf.roll(~is_blank & ~is_first, -1, 0)
        is_led = tf.roll(is_last_blank & (text.points == _SPACE), 1, 0)
        starts = (is_first | (kinds != tf.roll(kinds, 1, 0)) | is_last_blank) & ~is_led

        within = tf.where(is_first, 0, text.points)
        following = [tf.roll(within, -step, 0) for step in (1, 2)]
        for size in (1, 2):
            endings = np.array([code_points(each) for each in _CONTRACTIONS if len(each) == size])
            fits = tf.reduce_any(tf.reduce_all(tf.stack(following[:size], 1)[:, None] == endings, 2), 1)
            found = starts & (text.points == ord("'")) & fits
            starts = (starts & ~tf.roll(found, 1, 0)) | tf.roll(found, size + 1, 0)
        return starts


class Metaspace:
    """SentencePiece's words: each starts with a mark that stands for a space."""

    def __init__(self, mark: str, adds_mark: bool, drops_whitespace: bool) -> None:
        self._mark, self._adds_mark, self._drops_whitespace = ord(mark), adds_mark, drops_whitespace

    def __call__(self, text: Text) -> Symbols:
        starts, origins = text.is_first(), tf.range(tf.size(text.points))
        if self._drops_whitespace:
            is_blank = text.is_in(WHITESPACE)
            text, origins, _ = text.repeated(tf.cast(~is_blank, tf.int32))
            starts = tf.gather(starts | tf.roll(is_blank, 1, 0), origins)
        text = text._replace(points=tf.where(text.points == _SPACE, self._mark, text.points))
        if not self._adds_mark:
            return Symbols(text.points, origins, starts | (text.points == self._mark))
        text, sources = _prefixed(text, starts & (text.points != self._mark), self._mark)
        return Symbols(text.points, tf.gather(origins, sources), text.points == self._mark)


class Subwords(tf.saved_model.experimental.TrackableResource):
    """An export tracks it, so that the model is stored and loaded once for all signatures."""

    def __init__(self, find_words: ByteLevel | Metaspace, model: bytes, ids: np.ndarray) -> None:
        """`model` is SentencePiece's, and `ids` has our id for each of its pieces."""
        super().__init__()
        self._find_words, self._model = find_words, model
        with tf.init_scope():
            self._ids = tf.constant(ids)
            with tf.device(None):  # Under a cluster, text is still read on this host.
                self.resource_handle  # noqa: B018  The first use makes it.

    def _create_resource(self) -> tf.Tensor:
        return internals.sentencepiece_model(self._model, hashlib.sha256(self._model).hexdigest())

    def __call__(self, text: Text) -> Pieces:
        symbols = self._find_words(text)
        word_splits = tf.concat([ragged.indices(symbols.starts_word), tf.shape(symbols.points)], 0)
        words, repeats = tf.unique(Text(symbols.points, word_splits).encode())
        numbers, splits, sizes = internals.sentencepiece_pieces(self.resource_handle, words)
        # The op counts bytes. Pieces tile the words, so their lengths in symbols give their places.
        is_lead = tf.cast(tf.io.decode_raw(tf.strings.reduce_join(words), tf.uint8) // 64 != 2, tf.int32)
        lengths = ragged.row_counts(tf.gather(ragged.row_splits(is_lead), ragged.row_splits(sizes)))
        pieces = ragged.ranges(tf.gather(splits, repeats), tf.gather(ragged.row_counts(splits), repeats))
        edges = ragged.row_splits(tf.gather(lengths, pieces))
        first, last = tf.gather(symbols.origins, edges[:-1]), tf.gather(symbols.origins, edges[1:] - 1)
        return Pieces.at(text, tf.gather(tf.gather(self._ids, numbers), pieces), first, last)
