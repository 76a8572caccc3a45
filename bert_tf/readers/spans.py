"""Entities as character spans of a text, in each form that annotation tools and `predict` write."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np

from bert_tf.errors import InputError, quoted
from bert_tf.readers.cells import Cell, is_blank, label_name, parse_nested
from bert_tf.readers.tags import OUTSIDE

_LISTS = ("entities", "spans", "ents", "label", "labels")
_STARTS = ("start", "start_offset", "startOffset", "start_char", "begin")
_ENDS = ("end", "end_offset", "endOffset", "end_char")
_TYPES = ("label", "labels", "type", "entity_group", "tag", "entity")
_EXAMPLE = 'a span is [start, end, type], or has the keys "start", "end" and "label"'


class Span(NamedTuple):
    start: int  # In code points, as Python indexes a string.
    end: int
    type: str


def is_span(value: Cell) -> bool:
    if isinstance(value, Mapping):
        return all(_field(value, names) is not None for names in (_STARTS, _ENDS, _TYPES))
    return _is_list(value) and len(value) in (3, 4) and all(map(_is_offset, value[:2]))


class OverlapError(InputError):
    """A tagger gives each word one tag, so it cannot learn both. `longest` has the spans that need not give way."""

    def __init__(self, message: str, spans: list[Span]) -> None:
        super().__init__(message)
        kept: list[Span] = []
        for span in sorted(spans, key=lambda span: span.start - span.end):
            if all(other.end <= span.start or span.end <= other.start for other in kept):
                kept.append(span)
        self.longest = sorted(kept)


def parse_spans(value: Cell, text: str) -> list[Span]:
    """In order, and without the spaces at their edges."""
    found = sorted({span for each in _listed(value) for span in _spans(each, text)})
    for first, second in itertools.pairwise(found):
        if second.start < first.end:
            raise OverlapError(f"the spans {_shown(first, text)} and {_shown(second, text)} overlap", found)
    return found


class WordTags(NamedTuple):
    tags: list[str]  # In BIO.
    widened: list[tuple[Span, Span]]  # Each as it was, and as it is.
    crowded: list[Span]  # Those that lost a word to the span before.


def tags_of_words(spans: Sequence[Span], starts: np.ndarray, ends: np.ndarray) -> WordTags:
    """A span takes every word that it touches."""
    tagged, free = WordTags([OUTSIDE] * len(starts), [], []), 0
    for span in spans:
        first, stop = int(ends.searchsorted(span.start, "right")), int(starts.searchsorted(span.end))
        if first < stop and (starts[first] < span.start or ends[stop - 1] > span.end):
            tagged.widened.append((span, Span(starts[first], ends[stop - 1], span.type)))
        if first < free:
            tagged.crowded.append(span)
        for word in range(first := max(first, free), stop):
            tagged.tags[word] = f"{'B' if word == first else 'I'}-{span.type}".removesuffix("-")
        free = max(free, stop)
    return tagged


def _listed(value: Cell) -> Sequence[Cell]:
    if isinstance(value, str) and (nested := parse_nested(value)) is not None:
        value = nested
    if isinstance(value, Mapping):
        starts, ends, kinds = (_field(value, names) for names in (_STARTS, _ENDS, _TYPES))
        if _is_list(starts) and _is_list(ends) and _is_list(kinds):
            return list(itertools.zip_longest(starts, ends, kinds))
        value = _field(value, _LISTS) if _field(value, _LISTS) is not None else [value] * bool(value)
    if _is_list(value):
        return value
    if is_blank(value):
        return []
    raise InputError(f"expected a list of spans, not {value!r:.40}; {_EXAMPLE}")


def _spans(value: Cell, text: str) -> list[Span]:
    if not is_span(value):
        raise InputError(
            f"{value!r:.60} is no span; {_EXAMPLE}. Tags belong to words, so give those as a list of words"
        )
    if isinstance(value, Mapping):
        if value.get("answer", "accept") != "accept":
            return []
        start, end, kinds, stated = (
            _field(value, _STARTS),
            _field(value, _ENDS),
            _field(value, _TYPES),
            value.get("text"),
        )
    elif _is_list(value):
        (start, end, kinds), stated = value[:3], None
    if not (_is_offset(start) and _is_offset(end)):
        raise InputError(f"a span's start and end must be whole numbers, not {start!r:.20} and {end!r:.20}")
    first, last = int(label_name(start)), int(label_name(end))
    if isinstance(stated, str):
        first, last = _place_of(stated, text, first, last)
    if not 0 <= first < last <= len(text) or text[first:last].isspace():
        raise InputError(f"the span from {first} to {last} marks no word of the text, which has {len(text)} characters")
    marked = text[first:last]
    first, last = last - len(marked.lstrip()), first + len(marked.rstrip())
    return [Span(first, last, label_name(kind)) for kind in (kinds if _is_list(kinds) else [kinds])]


def _place_of(stated: str, text: str, start: int, end: int) -> tuple[int, int]:
    """A tool that runs in a browser may count an emoji as two characters, or a Windows line end as one."""

    def is_at(first: int, last: int) -> bool:
        return text[first:last].replace("\\n", " ").split() == stated.replace("\\n", " ").split()

    if is_at(start, end):
        return start, end
    for counts_halves, skips_returns in ((True, False), (False, True), (True, True)):
        sizes = [1 + (counts_halves and char > "\uffff") - (skips_returns and char == "\r") for char in text]
        first, last = np.searchsorted(np.cumsum([0, *sizes]), [start, end]).tolist()
        if is_at(first, last):
            return first, last
    raise InputError(
        f"the span {quoted(stated)} is not at {start} to {end}, where the text has {quoted(text[start:end])}"
    )


def _field(value: Mapping[str, Cell], names: Sequence[str]) -> Cell:
    return next((value[name] for name in names if value.get(name) is not None), None)


def _is_list(value: Cell) -> TypeGuard[Sequence[Cell]]:
    return isinstance(value, list | tuple | np.ndarray)


def _is_offset(value: Cell) -> bool:
    return label_name(value).isdecimal()


def _shown(span: Span, text: str) -> str:
    return f"{quoted(text[span.start : span.end])} ({span.type}, {span.start} to {span.end})"
