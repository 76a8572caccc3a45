"""The normalizers of `tokenizer.json`, in the graph.

Each maps texts to new texts, and says for each new character which old one it stands for, as `tokenizers` does.
"""

import functools
import json
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from bert_tf.settings import Settings
from bert_tf.tokenization import ragged
from bert_tf.tokenization.characters import (
    CODE_POINTS,
    WHITESPACE,
    Expansions,
    as_text,
    code_points,
    combining_classes,
    compositions,
    in_planes,
)
from bert_tf.tokenization.pipeline import bare_tokenizer, re2_pattern
from bert_tf.tokenization.text import Pieces, Splitter, Text

type Normalizer = Callable[[Text], tuple[Text, tf.Tensor]]

_FIRST_MARK = 0x300
_CONTROLS = r"\p{Cc}\p{Cf}\p{Zl}\p{Zp}"  # No mark joins them.
_LONGEST_CLUSTER = 5  # In bytes.


class _Table:
    """From some integers to others."""

    def __init__(
        self, keys: Sequence[int] | np.ndarray, values: Sequence[int] | np.ndarray, dtype: tf.DType = tf.int32
    ):
        order = np.argsort(keys)
        with tf.init_scope():
            self._keys = tf.constant([*np.array(keys)[order], dtype.max], dtype)
            self._values = tf.constant([*np.array(values)[order], 0], tf.int32)

    def __call__(self, keys: tf.Tensor, default: tf.Tensor | int) -> tf.Tensor:
        places = tf.searchsorted(self._keys, keys)
        return tf.where(tf.gather(self._keys, places) == keys, tf.gather(self._values, places), default)


class _PairTable:
    """From two characters to one; or to 0."""

    def __init__(self, found: dict[str, str]) -> None:
        keys = [ord(pair[0]) * CODE_POINTS + ord(pair[1]) for pair in found]
        self._table = _Table(keys, list(map(ord, found.values())), tf.int64)

    def __call__(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return self._table(tf.cast(first, tf.int64) * CODE_POINTS + tf.cast(second, tf.int64), 0)


@functools.lru_cache(maxsize=16)
def _expansions(described: str) -> Expansions:
    planes = (0, 1, 2, 14, *(15, 16) * ("BertNormalizer" in described))  # That one drops private characters.
    return Expansions.of(bare_tokenizer(normalizer=json.loads(described)).normalizer, in_planes(planes)).changed()


class PerCharacter:
    """Any rule that looks at one code point at a time."""

    def __init__(self, described: Settings) -> None:
        found = _expansions(json.dumps(described))
        self.numbers = _Table(found.sources, np.arange(len(found.sources)) + 1)  # 0 leaves a character as it is.
        with tf.init_scope():
            self._counts = tf.constant([1, *np.diff(found.splits)], tf.int32)
            self._starts = tf.constant([0, *found.splits[:-1]], tf.int32)
            self._characters = tf.constant([*found.characters, 0], tf.int32)

    def __call__(self, text: Text) -> tuple[Text, tf.Tensor]:
        numbers = self.numbers(text.points, 0)
        copies, sources, places = text.repeated(tf.gather(self._counts, numbers))
        numbers = tf.gather(numbers, sources)
        changed = tf.gather(self._characters, tf.gather(self._starts, numbers) + places)
        return copies._replace(points=tf.where(numbers > 0, changed, copies.points)), sources


class UnicodeForm:
    """NFC, NFD, NFKC or NFKD, by Unicode's annex 15. TensorFlow's own op would follow each server's Unicode version."""

    def __init__(self, described: Settings) -> None:
        self._decompose = PerCharacter({"type": described["type"][:-1] + "D"})
        self._classes = _Table(code_points("".join(combining_classes())), list(combining_classes().values()))
        self._pairs = _PairTable(compositions()) if described["type"].endswith("C") else None
        self._stable_below = 0xA0 if described["type"] != "NFC" else _FIRST_MARK

    def __call__(self, text: Text) -> tuple[Text, tf.Tensor]:
        is_stable = tf.reduce_all(text.points < self._stable_below)
        return tf.cond(is_stable, lambda: (text, tf.range(tf.size(text.points))), lambda: self._normalize(text))

    def _normalize(self, text: Text) -> tuple[Text, tf.Tensor]:
        text, sources = self._decompose(text)
        # `tokenizers` aligns by counting how many old characters each new one uses up, even if it has been moved.
        used = sources - tf.concat([[-1], sources[:-1]], 0)
        classes = self._classes(text.points, 0)
        runs = tf.cumsum(tf.cast((classes == 0) | text.is_first(), tf.int64))
        order = tf.argsort(runs * 256 + tf.cast(classes, tf.int64), stable=True)
        text, used = text._replace(points=tf.gather(text.points, order)), tf.gather(used, order)
        if self._pairs:
            shapes = (Text(*[tf.TensorShape([None])] * 2), tf.TensorShape([None]), tf.TensorShape([]))
            text, used, _ = tf.while_loop(lambda *state: state[2], self._compose, (text, used, True), shapes)
        return text, tf.cumsum(used) - tf.maximum(used, 1)

    def _compose(self, text: Text, used: tf.Tensor, _: tf.Tensor) -> tuple[Text, tf.Tensor, tf.Tensor]:
        """Each base takes in the first character that it can. Also returns whether any did."""
        assert self._pairs
        classes, is_first, count = self._classes(text.points, 0), text.is_first(), tf.size(text.points)
        is_base = (classes == 0) | is_first
        bases, before = ragged.indices(is_base), tf.roll(classes, 1, 0)
        base = tf.gather(bases, tf.maximum(tf.cumsum(tf.cast(is_base, tf.int32), exclusive=True) - 1, 0))
        whole = self._pairs(tf.gather(text.points, base), text.points)
        fitting = ragged.indices((whole > 0) & ~is_first & ((before == 0) | (before < classes)))
        their_bases = tf.gather(base, fitting)
        taken = tf.boolean_mask(fitting, their_bases > tf.concat([[-1], their_bases], 0)[:-1])
        takers = tf.gather(base, taken)[:, None]
        text = text._replace(points=tf.tensor_scatter_nd_update(text.points, takers, tf.gather(whole, taken)))
        used = tf.tensor_scatter_nd_add(used, takers, tf.gather(used, taken))
        text, kept, _ = text.repeated(1 - tf.scatter_nd(taken[:, None], tf.ones_like(taken), [count]))
        return text, tf.gather(used, kept), tf.size(taken) > 0


@functools.lru_cache(maxsize=4)
def _cluster_rules(described: str) -> tuple[np.ndarray, dict[str, str]]:
    """The characters that join the one before, and what the map makes of pairs."""
    normalize = bare_tokenizer(normalizer=json.loads(described)).normalizer.normalize_str
    # The map makes "a" of "ª", so a character that is lost after "ª" is of its cluster.
    probed = as_text(in_planes((0,))[_FIRST_MARK:])
    probed = "".join(
        each for each in probed if unicodedata.category(each)[0] == "M" or each in "\u200c\u200d\uff9e\uff9f"
    )
    joining = [ord(each) for each in probed if normalize(f"ª{each}") == "a"]
    pairs = {pair: normalize(pair) for pair in compositions() if len(pair.encode()) <= _LONGEST_CLUSTER}
    return np.array(joining), {pair: found for pair, found in pairs.items() if len(found) == 1}


class Precompiled:
    """SentencePiece's character map, as `tokenizers` applies it.

    A short cluster of a base and its marks is replaced whole, by the entry for the shortest start of it that has one.
    """

    def __init__(self, described: Settings) -> None:
        self._map = PerCharacter(described)
        joining, pairs = _cluster_rules(json.dumps(described))
        self._joins, self._pairs = _Table(joining, np.ones(len(joining), int)), _PairTable(pairs)

    def __call__(self, text: Text) -> tuple[Text, tf.Tensor]:
        points, before = text.points, tf.roll(text.points, 1, 0)
        joins = ((self._joins(points, 0) > 0) & ~tf.roll(text.is_in(_CONTROLS), 1, 0)) | (
            (points == ord("\n")) & (before == ord("\r"))
        )
        joins &= ~text.is_first()
        cluster = tf.cumsum(tf.cast(~joins, tf.int32)) - 1
        is_short = tf.gather(tf.math.segment_sum(utf8_sizes(points), cluster), cluster) <= _LONGEST_CLUSTER
        is_mapped = self._map.numbers(points, 0) > 0
        whole = tf.where(is_short & ~joins & ~is_mapped, self._pairs(points, tf.roll(points, -1, 0)), 0)
        whole = tf.where(tf.roll(joins, -1, 0), whole, 0)
        is_replaced = tf.gather(tf.boolean_mask(is_mapped | (whole > 0), ~joins), cluster) & is_short
        text = text._replace(points=tf.where(whole > 0, whole, points))
        text, kept, _ = text.repeated(tf.cast(~(joins & is_replaced), tf.int32))
        text, sources = self._map(text)
        return text, tf.gather(kept, sources)


class Replace:
    def __init__(self, pattern: str, content: str) -> None:
        self._pattern, self._content = pattern, content

    def __call__(self, text: Text) -> tuple[Text, tf.Tensor]:
        """What is put in stands for the match's last character."""
        _, start, end = text.find(self._pattern)
        size, matched = [tf.size(text.points)], ragged.ranges(start, end - start)
        is_matched = tf.scatter_nd(matched[:, None], tf.ones_like(matched), size)
        is_last = tf.scatter_nd(end[:, None] - 1, tf.ones_like(end), size)
        copies, sources, places = text.repeated(1 - is_matched + is_last * len(self._content))
        content = tf.gather(code_points(self._content + " "), places)
        return copies._replace(points=tf.where(tf.gather(is_last, sources) > 0, content, copies.points)), sources


def _strip(described: Settings) -> Replace:
    sides = [f"^[{WHITESPACE}]+"] * described["strip_left"] + [f"[{WHITESPACE}]+$"] * described["strip_right"]
    return Replace("|".join(sides) or "a^", "")


# By their type in tokenizer.json. `pipeline.py` has refused any other.
_NORMALIZERS: dict[str, Callable[[Settings], Normalizer]] = {
    **dict.fromkeys(("BertNormalizer", "Lowercase", "StripAccents", "Nmt"), PerCharacter),
    **dict.fromkeys(("NFC", "NFD", "NFKC", "NFKD"), UnicodeForm),
    "Precompiled": Precompiled,
    "Replace": lambda described: Replace(re2_pattern(described["pattern"]), described["content"]),
    "Strip": _strip,
}


def utf8_sizes(points: tf.Tensor) -> tf.Tensor:
    return tf.searchsorted([0, 0x80, 0x800, 0x10000], points, side="right")


def normalizing(described: Sequence[Settings], splitter: Splitter) -> Splitter:
    """`splitter` reads the normalized texts, and its offsets are taken back to the caller's."""
    steps = [_NORMALIZERS[each["type"]](each) for each in described]

    def split(text: Text) -> Pieces:
        normalized, origins = text, tf.range(tf.size(text.points))
        for step in steps:
            normalized, sources = step(normalized)
            origins = tf.gather(origins, sources)
        pieces = splitter(normalized)
        rows = pieces.rows()
        offset, own_offset = tf.gather(normalized.splits, rows), tf.gather(text.splits, rows)
        start, last = (tf.gather(origins, offset + each) - own_offset for each in (pieces.start, pieces.end - 1))
        return Pieces(pieces.ids, start, last + 1, pieces.row_splits)

    return split if steps else splitter
