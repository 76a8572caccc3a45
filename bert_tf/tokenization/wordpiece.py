"""Text to word pieces with character offsets, in ops that stock TF Serving has."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf
import tensorflow_text

from bert_tf.data.ragged import indices
from bert_tf.tokenization.characters import ALONE, KIND_BITS, LETTER, PAGE_BITS, SPACE, CharacterTable
from bert_tf.tokenization.limits import MAX_WORD_CHARACTERS

_CONTINUATION = "##"


class Pieces(NamedTuple):
    """The pieces of a batch of texts, end to end. Text `i` owns `row_splits[i]` to `row_splits[i + 1]`."""

    ids: tf.Tensor  # [pieces]
    start: tf.Tensor  # [pieces], in code points of the caller's text
    end: tf.Tensor  # [pieces]
    row_splits: tf.Tensor  # [texts + 1]
    word_splits: tf.Tensor  # [words + 1]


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
            self._piece_lengths = tf.constant([len(token.removeprefix(_CONTINUATION)) for token in entries])
            # Its own word splitting stays off: that follows the server's Unicode tables, and can hang on old servers.
            self._matcher = tensorflow_text.FastWordpieceTokenizer(
                entries,
                suffix_indicator=_CONTINUATION,
                max_bytes_per_word=4 * MAX_WORD_CHARACTERS,
                token_out_type=tf.int32,
                unknown_token=unknown_token,
                no_pretokenization=True,
            )

    def __call__(self, text: tf.Tensor) -> Pieces:
        """Split `[batch]` strings. Invalid UTF-8 decodes to U+FFFD, which the table drops."""
        # The added space keeps the words of neighbouring texts apart.
        text_splits, code_points = tf.raw_ops.UnicodeDecode(input=text + " ", input_encoding="UTF-8", Tsplits=tf.int32)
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
        return Pieces(ids, start - text_start, end - text_start, row_splits, piece_splits)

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
