"""What the stages of a splitter pass to each other in the graph: texts as code points, and their pieces."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple, Self

import tensorflow as tf

from bert_tf.tokenization import ragged, words
from bert_tf.tokenization.characters import code_points

AS_NUMPY = SimpleNamespace(
    take=tf.gather,
    flatnonzero=ragged.indices,
    **{name: getattr(tf, name) for name in ("searchsorted", "roll", "cumsum", "where", "minimum", "maximum")},
)
_NOT_UTF8 = b"\xff"


class Text(NamedTuple):
    """A batch of texts, end to end. Text `i` owns `splits[i]` to `splits[i + 1]`."""

    points: tf.Tensor
    splits: tf.Tensor

    @classmethod
    def decode(cls, strings: tf.Tensor) -> Self:
        """Invalid UTF-8 becomes U+FFFD."""
        splits, points = tf.raw_ops.UnicodeDecode(input=strings, input_encoding="UTF-8", Tsplits=tf.int32)
        return cls(points, splits)

    def encode(self) -> tf.Tensor:
        return tf.raw_ops.UnicodeEncode(input_values=self.points, input_splits=self.splits, output_encoding="UTF-8")

    def is_in(self, members: str) -> tf.Tensor:
        return words.is_in(members, self.points, AS_NUMPY)

    def rows(self, places: tf.Tensor) -> tf.Tensor:
        """The text of each of these characters."""
        return tf.searchsorted(self.splits, places, side="right") - 1

    def is_first(self) -> tf.Tensor:
        count = tf.size(self.points)
        return tf.scatter_nd(self.splits[:, None], tf.ones_like(self.splits), [count + 1])[:-1] > 0

    def repeated(self, counts: tf.Tensor) -> tuple[Self, tf.Tensor, tf.Tensor]:
        """Each character so many times. Also returns each copy's source, and its number among that one's copies."""
        sources, numbers = ragged.spread(counts)
        splits = tf.gather(ragged.row_splits(counts), self.splits)
        return type(self)(tf.gather(self.points, sources), splits), sources, numbers

    def ended(self, ending: str) -> Self:
        counts, added = ragged.row_counts(self.splits), len(ending)
        rows, places = ragged.spread(counts + added)
        beyond = places - tf.gather(counts, rows)
        sources = tf.where(beyond < 0, tf.gather(self.splits, rows) + places + added, beyond)
        points = tf.gather(tf.concat([code_points(ending), self.points], 0), sources)
        return type(self)(points, ragged.row_splits(counts + added))

    def find(self, pattern: str) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The matches of an RE2 pattern, and their starts and ends. It must match no empty string."""
        marked = tf.strings.regex_replace(self.encode(), pattern, _NOT_UTF8 + rb"\0" + _NOT_UTF8)
        places, parts, _ = tf.raw_ops.StringSplitV2(input=marked, sep=_NOT_UTF8)
        matches = ragged.indices(places[:, 1] % 2 == 1)
        edges = ragged.row_splits(tf.strings.length(parts, unit="UTF8_CHAR"))
        return tf.gather(parts, matches), tf.gather(edges, matches), tf.gather(edges, matches + 1)


class Pieces(NamedTuple):
    """The pieces of a batch of texts, end to end. Text `i` owns `row_splits[i]` to `row_splits[i + 1]`."""

    ids: tf.Tensor  # [pieces]
    start: tf.Tensor  # [pieces], in code points of the piece's own text
    end: tf.Tensor  # [pieces]
    row_splits: tf.Tensor  # [texts + 1]
    word_firsts: tf.Tensor | None = None  # [words]: the first piece of each, where that is known.

    def rows(self) -> tf.Tensor:
        return ragged.spread(ragged.row_counts(self.row_splits))[0]

    @classmethod
    def at(cls, text: Text, ids: tf.Tensor, first: tf.Tensor, last: tf.Tensor) -> Self:
        """From the first and the last character of each piece, as places among all of `text.points`."""
        offset = tf.gather(text.splits, text.rows(first))
        return cls(ids, first - offset, last + 1 - offset, tf.searchsorted(first, text.splits))


type Splitter = Callable[[Text], Pieces]
