"""Entities, written as a tag for each word in any scheme, or as character spans of a text."""

import functools
import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np

from bert_tf.errors import InputError, quoted
from bert_tf.readers.cells import Cell, is_blank, label_name, parse_nested

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)|([BI])", re.IGNORECASE)
_ANY_PREFIX = re.compile(r"[A-Za-z][-_].+|.+[-_][BI]")
_SYNONYMS = {"L": "E", "U": "S", "M": "I"}
_UNTYPED = {"B": "B", "S": "B", "U": "B", "I": "I", "M": "I", "E": "I", "L": "I", OUTSIDE: OUTSIDE}

_LISTS = ("entities", "spans", "ents", "label", "labels")
_STARTS = ("start", "start_offset", "startOffset", "start_char", "begin")
_ENDS = ("end", "end_offset", "endOffset", "end_char")
_TYPES = ("label", "labels", "type", "entity_group", "tag", "entity")
_EXAMPLE = 'a span is [start, end, type], or has the keys "start", "end" and "label"'


class Tag(NamedTuple):
    prefix: str  # B, I, E, S or O. A plain tag is S: its word stands alone.
    type: str

    @property
    def opens(self) -> bool:
        return self.prefix in "BS"

    @property
    def closes(self) -> bool:
        return self.prefix in "ESO"


class Entity(NamedTuple):
    type: str
    first: int
    last: int


@functools.lru_cache(maxsize=4096)
def parse_tag(name: str) -> Tag:
    if match := _PREFIXED.fullmatch(name):
        prefix = (match[1] or match[3]).upper()
        return Tag(_SYNONYMS.get(prefix, prefix), match[2] or "")
    return Tag("O", "") if name.upper() == OUTSIDE else Tag("S", name)


def is_prefixed(name: str) -> bool:
    return bool(_PREFIXED.fullmatch(name))


def find_entities(tags: Sequence[str]) -> list[Entity]:
    """Group words as CoNLL's scorer does, in any scheme: an `I-` with nothing to continue starts an entity."""
    entities: list[Entity] = []
    previous = parse_tag(OUTSIDE)
    for word, tag in enumerate(map(parse_tag, tags)):
        if tag.prefix != "O":
            continues = not (tag.opens or previous.closes or tag.type.casefold() != previous.type.casefold())
            entities.append(entities.pop()._replace(last=word) if continues else Entity(tag.type, word, word))
        previous = tag
    return entities


def retag(tags: Sequence[str], labels: Collection[str] | None = None) -> list[str]:
    """Rewrite the same entities in the most telling scheme that `labels` has, or else in BIO."""
    known = {(tag.prefix, tag.type.casefold()): name for name in labels or () for tag in [parse_tag(name)]}
    rewritten = list(tags)
    for kind, first, last in find_entities(tags):
        for word in range(first, last + 1):
            if not is_prefixed(tags[word]):
                continue
            prefixes = "S" * (first == last) + "B" * (word == first) + "E" * (first < word == last) + "I"
            in_bio = ("B" if word == first else "I") + (kind and f"-{kind}")
            rewritten[word] = next(filter(None, (known.get((prefix, kind.casefold())) for prefix in prefixes)), in_bio)
    return rewritten


def looks_prefixed(name: str) -> bool:
    """Whether it marks a place in an entity, in a scheme that we know or in another."""
    return is_prefixed(name) or bool(_ANY_PREFIX.fullmatch(name))


class Scheme:
    """Rewrites a file's tags in BIO. Its first tags tell whether they mark entities or are plain."""

    def __init__(self, sample: Collection[str]) -> None:
        self._types = {parse_tag(name).type for name in sample if is_prefixed(name)}
        self._marks_entities = OUTSIDE in sample or all(map(looks_prefixed, sample))
        self._is_untyped = "B" in sample and _UNTYPED.keys() >= set(sample)  # As in word segmentation.
        self._checked = set[str]()

    def in_bio(self, tags: list[str]) -> list[str]:
        if not self._checked.issuperset(tags):
            for name in tags:
                is_strange = _ANY_PREFIX.fullmatch(name) or name.partition("-")[2] in self._types - {""}
                if is_strange and self._marks_entities and not is_prefixed(name):
                    raise InputError(
                        f"the tag {quoted(name)} has no prefix that is known. Entities are tagged with B-, I-, M-, E-,"
                        " L-, S- or U- before their type, as in B-PER"
                    )
            self._checked.update(tags)
        return retag([_UNTYPED.get(name, name) for name in tags] if self._is_untyped else tags)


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
