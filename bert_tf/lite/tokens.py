"""Tokens and windows for one text at a time, on `tokenizers`, whose ids the graph's tokenizer also gives."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import tokenizers

from bert_tf.checkpoints.vocabulary import read_vocabulary
from bert_tf.tokenization.limits import MAX_WORD_CHARACTERS

_LONG_CHARACTERS = 10_000

Tokens = tuple[list[int], list[int]]  # A row's token ids and segment ids.


class Window(NamedTuple):
    pieces: range
    owned: range  # The pieces that are further from an edge in this window than in any other.


class LiteTokenizer:
    def __init__(self, folder: Path, rows: int | None = None) -> None:
        """The vocabulary must fit an embedding table of `rows` rows."""
        vocabulary, config = read_vocabulary(folder, rows)
        ids = {token: index for index, token in enumerate(vocabulary)}
        self.cls_id, self.sep_id, self.unk_id = ids[config.cls_token], ids[config.sep_token], ids[config.unk_token]
        self.mask_token, self.mask_id, self.size = config.mask_token, ids.get(config.mask_token), len(vocabulary)
        model = tokenizers.models.WordPiece(
            ids, unk_token=config.unk_token, max_input_chars_per_word=MAX_WORD_CHARACTERS
        )
        self._tokenizer = tokenizers.Tokenizer(model)
        self._tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(
            handle_chinese_chars=config.tokenize_chinese_chars,
            strip_accents=config.strips_accents,
            lowercase=config.do_lower_case,
        )
        self._tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()

    def pieces(self, text: bytes) -> tokenizers.Encoding:
        """Without special tokens."""
        characters = text.decode(errors="replace")
        if len(characters) < _LONG_CHARACTERS:
            return self._tokenizer.encode(characters)
        return self._tokenizer.encode_batch([characters])[0]  # Only this form lets a server's other threads run.

    def row(self, *segments: list[int]) -> Tokens:
        """`[CLS] first [SEP]` or `[CLS] first [SEP] second [SEP]`."""
        token_ids = [self.cls_id, *(token for ids in segments for token in (*ids, self.sep_id))]
        return token_ids, [int(column > len(segments[0]) + 1) for column in range(len(token_ids))]


def truncated(segments: list[list[int]], max_length: int) -> list[list[int]]:
    """Each of two may keep half of the room, and whatever the other leaves. An odd place goes to the longer one."""
    room = max_length - 1 - len(segments)
    if len(segments) == 1:
        return [segments[0][:room]]
    first, second = segments
    first = first[: max((room + (len(first) > len(second))) // 2, room - len(second))]
    return [first, second[: room - len(first)]]


def windows(count: int, room: int, overlap: int) -> Iterator[Window]:
    step = room - overlap
    for start in range(0, max(count - overlap, 1), step):
        owned_to = count if start + room >= count else start + step + overlap // 2
        yield Window(range(start, min(start + room, count)), range(start and start + overlap // 2, owned_to))
