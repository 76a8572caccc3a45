"""Tagging schemes: IOB1, BIO, BIOES, BILOU and BMES, and plain tags such as parts of speech."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from bert_tf.errors import InputError, quoted

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLUM])[-_](.+)|([BI])", re.IGNORECASE)
_ANY_PREFIX = re.compile(r"[A-Za-z][-_].+|.+[-_][BI]")
_SYNONYMS = {"L": "E", "U": "S", "M": "I"}
_UNTYPED = {"B": "B", "S": "B", "U": "B", "I": "I", "M": "I", "E": "I", "L": "I", OUTSIDE: OUTSIDE}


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
