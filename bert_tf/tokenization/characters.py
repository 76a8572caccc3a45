"""What we know of characters: their classes, and what a normalizer makes of each. Nothing here imports TensorFlow.

The tables are filled by asking Hugging Face `tokenizers`. They therefore follow that library's Unicode versions, and
not those of the Python that exports a model or of the server that runs it.
"""

import functools
import unicodedata
from typing import NamedTuple

import numpy as np
import tokenizers
from tokenizers import normalizers

PLANE = 0x10000
CODE_POINTS = 17 * PLANE
# Classes are the insides of a regular expression's brackets. This one means the same to `tokenizers` and to RE2.
WHITESPACE = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"

_SEPARATOR = 4 * PLANE  # It is unassigned, so no rule changes it.
_ASSIGNED_PLANES = (0, 1, 2, 3, 14)


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<i4")


def as_text(points: np.ndarray) -> str:
    return points.astype("<i4").tobytes().decode("utf-32-le")


def in_planes(planes: tuple[int, ...] = _ASSIGNED_PLANES) -> np.ndarray:
    points = np.concatenate([np.arange(plane * PLANE, (plane + 1) * PLANE, dtype=np.int32) for plane in planes])
    return points[(points < 0xD800) | (points > 0xDFFF)]


def separated(points: np.ndarray) -> str:
    """Each character alone between two letters."""
    text = np.full(2 * len(points) + 1, _SEPARATOR, np.int32)
    text[1::2] = points
    return as_text(text)


@functools.cache
def class_bounds(members: str) -> np.ndarray:
    """The code points at which runs of a class start and stop."""
    only_members = normalizers.Replace(tokenizers.Regex(f"[^{members}]+"), "")
    is_member = np.zeros(CODE_POINTS, bool)
    is_member[
        code_points(only_members.normalize_str(as_text(in_planes((0,) if members == WHITESPACE else _ASSIGNED_PLANES))))
    ] = True
    return np.flatnonzero(np.diff(is_member, prepend=False)).astype(np.int32)


class Expansions(NamedTuple):
    """`sources[i]` becomes `characters[splits[i] : splits[i + 1]]`."""

    sources: np.ndarray
    splits: np.ndarray
    characters: np.ndarray

    @classmethod
    def of(cls, normalizer: normalizers.Normalizer, sources: np.ndarray) -> "Expansions":
        normalized = code_points(normalizer.normalize_str(separated(sources)))
        separators = np.flatnonzero(normalized == _SEPARATOR)
        return cls(sources, separators - np.arange(len(separators)), normalized[normalized != _SEPARATOR])

    def changed(self) -> "Expansions":
        counts = np.diff(self.splits)
        is_changed = (counts != 1) | (np.append(self.characters, 0)[self.splits[:-1]] != self.sources)
        splits = np.cumsum([0, *counts[is_changed]], dtype=np.int32)
        return Expansions(self.sources[is_changed], splits, self.characters[np.repeat(is_changed, counts)])


@functools.cache
def compositions() -> dict[str, str]:
    """From two characters to the one that NFC makes of them."""
    compose, found = normalizers.NFC().normalize_str, Expansions.of(normalizers.NFD(), in_planes((0, 1))).changed()
    parts = map(as_text, np.split(found.characters, found.splits[1:-1]))
    wholes = zip(as_text(found.sources), parts, strict=True)
    return {compose(parts[:-1]) + parts[-1]: whole for whole, parts in wholes if compose(parts) == whole}


@functools.cache
def combining_classes() -> dict[str, int]:
    """By which NFD sorts marks. Python knows marks that are newer than `tokenizers`, which leaves those in place."""
    decompose, low, high = normalizers.NFD().normalize_str, "\u0334", "\u0345"
    marks = filter(unicodedata.combining, as_text(in_planes((0, 1))))
    return {
        mark: unicodedata.combining(mark)
        for mark in marks
        if decompose(mark + low) == low + mark or decompose(high + mark) == mark + high
    }
