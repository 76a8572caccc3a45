"""BERT's character rules (cleaning, case, accents, word breaks) as a table that a graph can index.

Every rule acts on one code point at a time. The table is filled by running each code point through
Hugging Face `tokenizers`, so it follows that library's Unicode versions and not those of the Python
that exports a model or of the server that runs it.
"""

import functools
from typing import NamedTuple

import numpy as np
from tokenizers import normalizers, pre_tokenizers

# What a normalized character does to the word around it. 0 marks an empty slot.
LETTER, ALONE, SPACE = 1, 2, 3
KIND_BITS = 2
PAGE_BITS = 7

_PLANE = 0x10000
# Planes 3 to 13 hold only letters and unassigned code points, which no rule changes.
_PROBED_PLANES = (0, 1, 2, 14, 15, 16)
_SEPARATOR = 4 * _PLANE


class CharacterTable(NamedTuple):
    """Code point `c` becomes the non-zero slots of `slots[page_starts[c >> PAGE_BITS] + c % page size]`.

    A slot is `(character - c) << KIND_BITS | kind`. Storing the difference makes most pages equal, and
    equal pages are stored once.
    """

    page_starts: np.ndarray  # [pages]
    slots: np.ndarray  # [distinct pages * page size, longest expansion]


@functools.cache
def character_table(lowercase: bool, strip_accents: bool, split_chinese: bool) -> CharacterTable:
    probed = np.concatenate([np.arange(plane * _PLANE, (plane + 1) * _PLANE) for plane in _PROBED_PLANES])
    probed = probed[(probed < 0xD800) | (probed > 0xDFFF)]
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=split_chinese, strip_accents=strip_accents, lowercase=lowercase
    )
    normalized = _code_points(normalizer.normalize_str(_separated(probed)))

    separators = np.flatnonzero(normalized == _SEPARATOR)
    places = np.flatnonzero(normalized != _SEPARATOR)
    probe = np.searchsorted(separators, places) - 1
    source, slot, characters = probed[probe], places - separators[probe] - 1, normalized[places]
    kinds = _kinds(characters)

    slots = np.zeros((17 * _PLANE, slot.max() + 1), np.int32)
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
    distinct, inverse = np.unique(characters, return_inverse=True)
    kinds = np.full(2 * len(distinct) + 1, SPACE)
    for _, (start, end) in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(_separated(distinct)):
        kinds[start:end] = ALONE if end - start == 1 else LETTER
    return kinds[1::2][inverse]


def _separated(code_points: np.ndarray) -> str:
    text = np.full(2 * len(code_points) + 1, _SEPARATOR, "<u4")
    text[1::2] = code_points
    return text.tobytes().decode("utf-32-le")


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.int64)
