"""BERT's splitter: text to word pieces with character offsets, in ops that stock TF Serving has.

Each of its character rules (cleaning, case, accents, word breaks) acts on one code point at a time, so they fit in a
table.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
import tensorflow_text
from tokenizers import normalizers, pre_tokenizers

from bert_tf.schema.limits import MAX_WORD_CHARACTERS
from bert_tf.tokenization.characters import CODE_POINTS, PLANE, Expansions, in_planes, separated
from bert_tf.tokenization.pipeline import CONTINUATION
from bert_tf.tokenization.ragged import indices
from bert_tf.tokenization.text import Pieces, Text

# What a normalized character does to the word around it. 0 marks an empty slot.
LETTER, ALONE, SPACE = 1, 2, 3
KIND_BITS = 2
PAGE_BITS = 7

# Planes 3 to 13 hold only letters and unassigned code points, which no rule changes.
_PROBED_PLANES = (0, 1, 2, 14, 15, 16)


class CharacterTable(NamedTuple):
    """Code point `c` becomes the non-zero slots of `slots[page_starts[c >> PAGE_BITS] + c % page size]`.

    A slot is `(character - c) << KIND_BITS | kind`. Storing the difference makes most pages equal, and
    equal pages are stored once.
    """

    page_starts: np.ndarray  # [pages]
    slots: np.ndarray  # [distinct pages * page size, longest expansion]


@functools.cache
def character_table(lowercase: bool, strip_accents: bool, split_chinese: bool) -> CharacterTable:
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=split_chinese, strip_accents=strip_accents, lowercase=lowercase
    )
    probed, splits, characters = Expansions.of(normalizer, in_planes(_PROBED_PLANES))
    probe = np.repeat(np.arange(len(probed)), np.diff(splits))
    source, slot, kinds = probed[probe], np.arange(len(probe)) - splits[probe], _kinds(characters)

    slots = np.zeros((CODE_POINTS, slot.max() + 1), np.int32)
    slots[:, 0] = LETTER
    slots[probed] = 0
    slots[source, slot] = np.where(kinds == SPACE, 0, characters - source) << KIND_BITS | kinds

    distinct: dict[bytes, int] = {}
    pages = [distinct.setdefault(page.tobytes(), len(distinct)) for page in slots.reshape(len(slots) >> PAGE_BITS, -1)]
    return CharacterTable(
        page_starts=np.array(pages, np.int32) << PAGE_BITS,
        slots=np.frombuffer(b"".join(distinct), np.int32).reshape(-1, slots.shape[1]),
    )


def _kinds(characters: np.ndarray) -> np.ndarray:
    """Between two letters, a space vanishes, punctuation becomes a word and a letter joins them."""
    # All punctuation and all spaces are in the first two planes.
    distinct, inverse = np.unique(np.where(characters < 2 * PLANE, characters, ord("a")), return_inverse=True)
    kinds = np.full(2 * len(distinct) + 1, SPACE)
    for _, (start, end) in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(separated(distinct)):
        kinds[start:end] = ALONE if end - start == 1 else LETTER
    return kinds[1::2][inverse]


class WordPiece:
    """Normalizes, splits into words and takes the longest vocabulary pieces of each."""

    def __init__(self, vocabulary: Sequence[str], unknown_token: str, table: CharacterTable) -> None:
        ids = {token: index for index, token in enumerate(vocabulary)}
        # The matcher needs distinct, non-empty entries. Of repeated ones the last counts, as in `tokenizers`;
        # the others become entries with a space, which no word has.
        entries = [token if token and ids[token] == index else f"{index} " for index, token in enumerate(vocabulary)]
        self._unknown_id = ids[unknown_token]
        with tf.init_scope():
            self._page_starts = tf.constant(table.page_starts)
            self._slots = tf.constant(table.slots)
            self._piece_lengths = tf.constant([len(token.removeprefix(CONTINUATION)) for token in entries])
            # Its own word splitting stays off: that follows the server's Unicode tables, and can hang on old servers.
            self._matcher = tensorflow_text.FastWordpieceTokenizer(
                entries,
                suffix_indicator=CONTINUATION,
                max_bytes_per_word=4 * MAX_WORD_CHARACTERS,
                token_out_type=tf.int32,
                unknown_token=unknown_token,
                no_pretokenization=True,
            )

    def __call__(self, text: Text) -> Pieces:
        return self.split_ended(text.ended(" "))

    def split_ended(self, text: Text) -> Pieces:
        """Each text ends in a space, which keeps its last word from the next one's first."""
        code_points, text_splits = text
        characters, origins, word_splits = self._split_words(code_points)
        word_lengths = word_splits[1:] - word_splits[:-1]
        words = tf.raw_ops.UnicodeEncode(input_values=characters, input_splits=word_splits, output_encoding="UTF-8")
        matched = self._matcher.tokenize(tf.where(word_lengths > MAX_WORD_CHARACTERS, " ", words))
        ids, piece_splits = matched.values, tf.cast(matched.row_splits, tf.int32)

        # Pieces tile the normalized characters, so their lengths give their places. [UNK] covers its whole word.
        lengths = tf.gather(self._piece_lengths, ids)
        unknown_words = indices(tf.gather(ids, piece_splits[:-1]) == self._unknown_id)
        lengths = tf.tensor_scatter_nd_update(
            lengths, tf.gather(piece_splits, unknown_words)[:, None], tf.gather(word_lengths, unknown_words)
        )
        ends = tf.cumsum(lengths)
        start, end = tf.gather(origins, ends - lengths), tf.gather(origins, ends - 1) + 1
        text_start = tf.gather(text_splits, tf.searchsorted(text_splits, start, side="right") - 1)

        row_splits = tf.gather(piece_splits, tf.searchsorted(tf.gather(origins, word_splits[:-1]), text_splits))
        return Pieces(ids, start - text_start, end - text_start, row_splits, piece_splits[:-1])

    def _split_words(self, code_points: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return the normalized characters without spaces, the input index of each, and where words start."""
        page_start = tf.gather(self._page_starts, tf.bitwise.right_shift(code_points, PAGE_BITS))
        slots = tf.gather(self._slots, page_start + tf.bitwise.bitwise_and(code_points, 2**PAGE_BITS - 1))
        slots = tf.reshape(slots, [-1])
        filled = indices(slots != 0)
        slots = tf.gather(slots, filled)
        kinds = tf.bitwise.bitwise_and(slots, 2**KIND_BITS - 1)
        starts_word = (kinds == ALONE) | (tf.roll(kinds, 1, axis=0) != LETTER)

        kept = indices(kinds != SPACE)
        origins = tf.truncatediv(tf.gather(filled, kept), self._slots.shape[1])
        characters = tf.gather(code_points, origins) + tf.bitwise.right_shift(tf.gather(slots, kept), KIND_BITS)
        word_splits = tf.concat([indices(tf.gather(starts_word, kept)), tf.shape(kept)], axis=0)
        return characters, origins, word_splits
