"""The twin of `tokenizer.py` and `windows.py` for TFLite, which has no ops for text. It takes one text at a time.

It splits with Hugging Face `tokenizers`, and shares the graph's template. `tests/runtime` holds the two equal.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tokenizers

from bert_tf.schema.inputs import Row
from bert_tf.schema.limits import MAX_READ_BYTES
from bert_tf.schema.task import RowAnswer, Tokens
from bert_tf.tokenization.characters import code_points
from bert_tf.tokenization.pipeline import Pipeline
from bert_tf.tokenization.template import Stride, Window
from bert_tf.tokenization.vocabulary import library_tokenizer, read_vocabulary
from bert_tf.tokenization.words import TEXT_END, word_edges

_LONG_CHARACTERS = 10_000
_CHUNK_CHARACTERS = 2**16
_LONE_SPACE = re.compile(r"(?<=\S) \S")
_WORD_BYTES = 2**16  # A given word that is longer is read as a text would be.


class TextPieces(NamedTuple):
    """Each field is `[pieces]`."""

    ids: np.ndarray
    start: np.ndarray
    end: np.ndarray
    starts_word: np.ndarray


class PythonTokenizer:
    def __init__(self, folder: Path, rows: int | None = None) -> None:
        """The vocabulary must fit an embedding table of `rows` rows."""
        vocabulary, config = read_vocabulary(folder, rows)
        ids = {token: index for index, token in enumerate(vocabulary)}
        pipeline = Pipeline(config.pipeline) if config.pipeline else None
        self.template, self.size, self._unk_id = config.template(ids, pipeline), len(vocabulary), ids[config.unk_token]
        self.mask_token, self.mask_id = config.mask_token, ids.get(config.mask_token)
        self._splitter = pipeline.splitter(config.special_tokens) if pipeline else library_tokenizer(vocabulary, config)
        self._splitter.post_processor = None
        self._is_bert, self._trimming = pipeline is None, pipeline and pipeline.trimming()

    def split(self, characters: str) -> tokenizers.Encoding:
        if len(characters) < _LONG_CHARACTERS:
            return self._splitter.encode(characters)
        return self._splitter.encode_batch([characters])[0]  # Only this form lets a server's other threads run.

    def read_start(self, text: bytes) -> list[int]:
        return self.split(text[:MAX_READ_BYTES].decode(errors="replace")).ids

    def fit(self, texts: list[bytes], max_length: int, pieces: list[list[int]] | None = None) -> tuple[Tokens, bool]:
        """A row of one text or two, and whether they were cut. Give `pieces` if they have been read already."""
        pieces = pieces or list(map(self.read_start, texts))
        is_cut = sum(counts := list(map(len, pieces))) > self.template.room(max_length, len(pieces))
        if is_cut:
            pieces = [ids[:kept] for ids, kept in zip(pieces, self.template.kept(counts, max_length, np), strict=True)]
        return self.template.row(*pieces), is_cut or max(map(len, texts)) > MAX_READ_BYTES

    def tokenize(self, text: bytes) -> Row:
        pieces, edges = self.with_offsets(text), (len(self.template.start), len(self.template.end))
        ids = np.array(self.template.row(pieces.ids.tolist())[0], np.int32)
        start, end = np.pad(pieces.start, edges), np.pad(pieces.end, edges)
        return {"token_ids": ids, "start": start, "end": end, "length": np.int32(len(ids))}

    def with_offsets(self, text: bytes) -> TextPieces:
        """This and the next are those of the graph's splitters."""
        pieces = self._all_pieces(text)
        return (
            TextPieces(pieces.ids, *self._trimming(*pieces[:3], np), pieces.starts_word) if self._trimming else pieces
        )

    def with_words(self, text: bytes) -> TextPieces:
        pieces = self._all_pieces(text)
        if self._is_bert:
            return pieces
        return TextPieces(
            pieces.ids, *word_edges(code_points(text.decode(errors="replace") + TEXT_END), *pieces[1:3], np)
        )

    def _all_pieces(self, text: bytes) -> TextPieces:
        """`tokenizers` takes hundreds of bytes for each token, so a long text goes through it in chunks."""
        characters, parts = text.decode(errors="replace"), list[list[np.ndarray]]()
        at, size = self._dropped_start(characters), _CHUNK_CHARACTERS
        while True:
            found = self.split(characters[at : at + size])
            start, end = np.array(found.offsets, np.int32).reshape(-1, 2).T + at
            starts_word = np.diff(np.array(found.word_ids, int), prepend=-1) != 0
            part = TextPieces(np.array(found.ids, np.int32), start, end, starts_word)
            if at + size >= len(characters):
                return TextPieces(*map(np.concatenate, zip(*parts, part, strict=True))) if parts else part
            # The last word may go on, so the next chunk starts with it. A chunk with no other word grows.
            cuts = (cut for cut in map(int, start[starts_word][::-1]) if self._is_bert or _is_cut(characters, cut))
            following = next(cuts, at) if len(start) else at + size
            parts.append([values[start < following] for values in part])
            at, size = following, _CHUNK_CHARACTERS if following > at else size * 3 // 2

    def _dropped_start(self, characters: str) -> int:
        """If SentencePiece's map drops a text's first characters, `tokenizers` shifts all the offsets by as many."""
        normalizer = self._splitter.normalizer
        controls = itertools.takewhile(
            lambda each: unicodedata.category(each) == "Cc" and not each.isspace(), characters
        )
        return sum(
            1 for _ in itertools.takewhile(lambda each: normalizer and not normalizer.normalize_str(each), controls)
        )

    @staticmethod
    def cut_spans(text: bytes, start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The spans' texts, starts and ends. Each takes in the combining marks that follow it."""
        characters, spans, ends = text.decode(errors="replace"), np.empty(len(start), object), end.astype(np.int32)
        for span, (first, last) in enumerate(zip(map(int, start), map(int, end), strict=True)):
            while first < last < len(characters) and unicodedata.category(characters[last])[0] == "M":
                ends[span] = last = last + 1
            spans[span] = characters[first:last]
        return spans, start.astype(np.int32), ends

    def find_words(self, text: bytes, per_piece: bool = False) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The pieces' ids; and each word's first piece, start and end."""
        pieces = (self.with_offsets if per_piece else self.with_words)(text)
        firsts = np.flatnonzero(pieces.starts_word | per_piece)
        lasts = np.append(firsts, len(pieces.ids))[1:] - 1
        return pieces.ids, firsts, pieces.start[firsts], pieces.end[lasts]

    def given_words(self, words: Iterable[bytes]) -> tuple[np.ndarray, np.ndarray]:
        """The pieces' ids, and each word's first piece."""
        ids, firsts = list[int](), list[int]()
        for word in words:
            word = b" " * bool(firsts) + word
            firsts.append(len(ids))
            pieces = self.read_start(word) if len(word) <= _WORD_BYTES else self._all_pieces(word).ids.tolist()
            ids += pieces or [self._unk_id]
        return np.array(ids, np.int32), np.array(firsts, int)

    def at_pieces(self, ids: np.ndarray, wanted: np.ndarray, max_length: int) -> RowAnswer:
        """The model's outputs at the wanted pieces, each from the window that owns it."""
        windows, parts = _windows(len(ids), self.template.word_windows(max_length)), []
        answered = yield [self.template.row(ids[first : first + size].tolist()) for first, size, _, _ in windows]
        for (first, _, owned_from, owned_to), outputs in zip(windows, answered, strict=True):
            owned = wanted[slice(*np.searchsorted(wanted, [first + owned_from, first + owned_to]))]
            columns = owned - first + len(self.template.start)
            parts.append({name: values[columns] for name, values in outputs.items() if values.ndim})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def question_rows(self, asked: list[int], ids: np.ndarray, max_length: int) -> tuple[int, list[Tokens], list[int]]:
        """How much of the question is kept; a row for each window; and the piece that its column 0 stands for."""
        kept, stride = self.template.question_windows(len(asked), max_length, np)
        windows = _windows(len(ids), stride)
        rows = [self.template.row(asked[:kept], ids[first : first + size].tolist()) for first, size, _, _ in windows]
        return kept, rows, [window.first - self.template.second_column(kept) for window in windows]


def _is_cut(characters: str, at: int) -> bool:
    """Beside a lone space, every tokenizer reads what follows as it would in the whole text."""
    return any(_LONE_SPACE.match(characters, place) for place in (at, max(at - 1, 0)))


def _windows(pieces: int, stride: Stride) -> list[Window]:
    fields = stride.window(np.arange(stride.window_count(pieces, np)), pieces, np)
    return list(itertools.starmap(Window, zip(*(values.tolist() for values in fields), strict=True)))
