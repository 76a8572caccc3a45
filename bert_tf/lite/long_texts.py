"""Texts that are read to their end: their pieces as arrays, and the spans of them that answers name."""

import unicodedata
from typing import NamedTuple

import numpy as np

from bert_tf.lite.tokens import LiteTokenizer

_CHUNK_CHARACTERS = 2**16


class Pieces(NamedTuple):
    """Each field is `[pieces]`."""

    ids: np.ndarray
    start: np.ndarray
    end: np.ndarray
    starts_word: np.ndarray


def all_pieces(tokenizer: LiteTokenizer, text: bytes) -> Pieces:
    """`tokenizers` takes hundreds of bytes for each token, so a long text goes through it in chunks."""
    characters, parts = text.decode(errors="replace"), list[list[np.ndarray]]()
    at, size = 0, _CHUNK_CHARACTERS
    while True:
        found = tokenizer.pieces(characters[at : at + size].encode())
        start, end = np.array(found.offsets, np.int32).reshape(-1, 2).T + at
        starts_word = np.diff(np.array(found.word_ids, int), prepend=-1) != 0
        part = Pieces(np.array(found.ids, np.int32), start, end, starts_word)
        if at + size >= len(characters):
            return Pieces(*map(np.concatenate, zip(*parts, part, strict=True))) if parts else part
        # The last word may go on, so the next chunk starts with it. A chunk with no other word grows.
        following = int(start[starts_word][-1]) if len(start) else at + size
        parts.append([values[start < following] for values in part])
        at, size = following, _CHUNK_CHARACTERS if following > at else size * 3 // 2


def cut_spans(text: bytes, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The spans' texts, starts and ends. An uncased vocabulary leaves trailing combining marks out of its offsets."""
    characters, spans, ends = text.decode(errors="replace"), np.empty(len(start), object), end.astype(np.int32)
    for span, (first, last) in enumerate(zip(map(int, start), map(int, end), strict=True)):
        while first < last < len(characters) and unicodedata.category(characters[last])[0] == "M":
            ends[span] = last = last + 1
        spans[span] = characters[first:last]
    return spans, start.astype(np.int32), ends
