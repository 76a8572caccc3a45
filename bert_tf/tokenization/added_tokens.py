"""Added tokens in the graph: they are found first, and the text between them is split as usual."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from bert_tf.tokenization import ragged
from bert_tf.tokenization.characters import WHITESPACE
from bert_tf.tokenization.pipeline import WORD_CHARACTERS, AddedToken, re2_pattern
from bert_tf.tokenization.text import Pieces, Splitter, Text


def _hashes(strings: tf.Tensor | list[str]) -> tf.Tensor:
    return tf.strings.to_hash_bucket_fast(strings, tf.int64.max)


class AddedTokens:
    def __init__(self, tokens: Sequence[AddedToken], splitter: Splitter, covers_spaces: bool = True) -> None:
        """If it `covers_spaces`, a token's offsets include the whitespace that it strips."""
        self._splitter, self._covers_spaces = splitter, covers_spaces
        # RE2 takes the first alternative that matches, and `tokenizers` the longest.
        longest_first = sorted((token.content for token in tokens), key=len, reverse=True)
        self._pattern = "|".join(re2_pattern({"String": content}) for content in longest_first)
        with tf.init_scope():
            hashes = _hashes([token.content for token in tokens]).numpy()
        self._hashes, self._tokens = np.sort(hashes), [tokens[at] for at in np.argsort(hashes)]

    def __call__(self, text: Text) -> Pieces:
        number, start, end = self._matches(text)
        rows = text.rows(start)
        wide_start, wide_end = self._stripped(text, rows, number, start, end)
        # Each text has one gap more than it has matches, and a match follows each gap but the last.
        gap_start, gap_end = (
            tf.sort(tf.concat(edges, 0)) for edges in ((text.splits[:-1], wide_end), (wide_start, text.splits[1:]))
        )
        sizes = gap_end - gap_start
        inner = self._splitter(Text(tf.gather(text.points, ragged.ranges(gap_start, sizes)), ragged.row_splits(sizes)))
        gaps, gap_before = inner.rows(), tf.range(tf.size(rows)) + rows
        order = tf.argsort(tf.concat([gaps, gap_before], 0), stable=True)

        def merged(own: tf.Tensor, added: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.concat([own, added], 0), order)

        start, end = (wide_start, wide_end) if self._covers_spaces else (start, end)
        offset = tf.gather(gap_start, gaps)
        ids = merged(inner.ids, self._field("id", number))
        return Pieces.at(text, ids, merged(inner.start + offset, start), merged(inner.end + offset, end) - 1)

    def _field(self, name: str, number: tf.Tensor) -> tf.Tensor:
        return tf.gather([getattr(token, name) for token in self._tokens], number)

    def _matches(self, text: Text) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Which token each is, its start and its end."""
        strings, start, end = text.find(self._pattern)
        number = tf.searchsorted(self._hashes, _hashes(strings))
        if not any(token.single_word for token in self._tokens):
            return number, start, end
        is_word, is_first = text.is_in(WORD_CHARACTERS), text.is_first()
        is_touched = tf.gather(tf.roll(is_word, 1, 0) & ~is_first, start)
        is_touched |= tf.gather(tf.pad(is_word & ~is_first, [[0, 1]]), end)
        kept = ragged.indices(~(is_touched & self._field("single_word", number)))
        return tf.gather(number, kept), tf.gather(start, kept), tf.gather(end, kept)

    def _stripped(
        self, text: Text, rows: tf.Tensor, number: tf.Tensor, start: tf.Tensor, end: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """With the whitespace beside each match that its token takes along, up to the next match."""
        if not any(token.lstrip or token.rstrip for token in self._tokens):
            return start, end
        count = tf.size(text.points)
        solid = tf.concat([[-1], ragged.indices(~text.is_in(WHITESPACE)), [count]], 0)
        right = tf.minimum(tf.gather(solid, tf.searchsorted(solid, end)), tf.gather(text.splits, rows + 1))
        end = tf.where(self._field("rstrip", number), tf.minimum(right, tf.concat([start, [count]], 0)[1:]), end)
        left = tf.maximum(tf.gather(solid, tf.searchsorted(solid, start) - 1) + 1, tf.gather(text.splits, rows))
        return tf.where(self._field("lstrip", number), tf.maximum(left, tf.concat([[0], end], 0)[:-1]), start), end
