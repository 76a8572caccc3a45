"""Tagging schemes: IOB1, BIO, BIOES and BILOU, and plain tags such as parts of speech."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIESLU])[-_](.+)|([BI])", re.IGNORECASE)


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
        return Tag({"L": "E", "U": "S"}.get(prefix, prefix), match[2] or "")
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
