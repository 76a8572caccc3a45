"""A user's file, what they said about how to read it, and its lines."""

import codecs
import dataclasses
import functools
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from bert_tf import storage
from bert_tf.errors import InputError
from bert_tf.readers.cells import Cell, is_blank

SAMPLE_ROWS = 1000
MAX_TITLE_ROWS = 20
_WHOLE_BYTES, _BLOCK_BYTES = 2**20, 2**14
_HIGH = bytes(range(128, 256))
_UNITS = {".parquet": "row", ".xlsx": "row", ".json": "record"}


@dataclasses.dataclass(frozen=True)
class Source:
    """Columns are named by their header or by their number from 1. What is left at None is found from the file."""

    path: str | Path
    encoding: str | None = None
    sheet: str | None = None
    text_column: str | None = None
    text_pair_column: str | None = None
    label_column: str | None = None
    header: bool | None = None  # Whether the first row names the columns.
    pairs: bool | None = None  # Whether the model reads two texts.
    labels: Sequence[str] = ()  # Those of the model, in order, where they are settled.
    skip_unlabelled: bool = False
    keep_longest_span: bool = False  # Of spans that overlap.
    document_context: bool = False  # A CoNLL file's rows are its documents, not its sentences.
    keeps_cells: bool = False  # Each example of a table carries its whole row.

    @property
    def suffix(self) -> str:
        """That of a compressed file is the one before the compression's."""
        *_, inner, last = "", "", *map(str.lower, Path(self.path).suffixes)
        return inner if last in storage.COMPRESSIONS else last

    def check_exists(self) -> None:
        if not storage.exists(self.path):
            raise InputError(f"{self.path}: no such file")
        if not storage.is_remote(self.path) and Path(storage.join(self.path)).is_fifo():
            raise InputError(f"{self.path} is a pipe, which cannot be read twice; save it to a file")

    def text_file(self) -> "TextFile":
        self.check_exists()
        return TextFile(self.path, self.encoding)

    def place(self, line: int) -> str:
        return f"{self.path} {self.unit} {line}"

    @property
    def unit(self) -> str:
        return "file" if storage.is_folder(self.path) else _UNITS.get(self.suffix, "line")


class Example(NamedTuple):
    line: int
    texts: Any  # One row of what the task's `predict` takes, such as a tuple of one text or two.
    label: Any = None  # The same of what its `fit` takes.
    id: Cell = None
    cells: list[Cell] | None = None


class Row(NamedTuple):
    line: int
    cells: list[Cell]

    @property
    def width(self) -> int:
        """Without the blank cells at its end."""
        width = len(self.cells)
        while width and is_blank(self.cells[width - 1]):
            width -= 1
        return width


class TextFile:
    """Yields its lines, each with its own line end, as often as it is iterated and without holding them."""

    def __init__(self, path: str | Path, encoding: str | None = None) -> None:
        self.path, self.encoding = path, encoding or _detect_encoding(path)

    def __iter__(self) -> Iterator[str]:
        return self.lines()

    def lines(self, longest: int = -1) -> Iterator[str]:
        """A line of more than `longest` characters comes in parts."""
        try:
            yield from self._lines(longest, "strict")
        except UnicodeError as error:
            texts = zip(self._lines(-1, "replace"), self._lines(-1, "ignore"), strict=False)
            line = next((line for line, (one, other) in enumerate(texts, 1) if one != other), 1)
            raise InputError(
                f"{self.path} line {line} has bytes that are not {self.encoding}, as the file is taken to be."
                " Mend that line, or name the encoding with --encoding"
            ) from error
        except LookupError as error:
            raise InputError(f'"{self.encoding}" is not an encoding; check --encoding') from error

    def _lines(self, longest: int, errors: str) -> Iterator[str]:
        with storage.reading(self.path) as file:
            text = io.TextIOWrapper(file, self.encoding, errors, newline="")
            if text.read(1) != "\ufeff":
                text.seek(0)
            yield from text if longest < 0 else iter(functools.partial(text.readline, longest), "")


def _detect_encoding(path: str | Path) -> str:
    with storage.reading(path) as file:
        sample = file.read(_WHOLE_BYTES)
        if len(sample) == _WHOLE_BYTES and not sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            # Of a large file, only the lines that can tell encodings apart, less characters that a block's end cuts.
            blocks = itertools.chain([sample], iter(functools.partial(file.read, _BLOCK_BYTES), b""))
            lines = (line for block in blocks if not block.isascii() for line in block.strip(_HIGH).splitlines(True))
            sample = b"".join(itertools.islice((line for line in lines if not line.isascii()), SAMPLE_ROWS))
    # Left in, one stray byte would have the whole of a UTF-8 file read as Windows-1252. Reading names its line.
    valid = sample.decode(errors="ignore").encode()
    if len(valid.translate(None, bytes(range(128)))) >= len(sample) - len(valid) and b"\0" not in sample[:200]:
        return "utf-8"
    # Free detection takes Western text for Baltic or Vietnamese, so only what spreadsheets write is considered.
    isolation = ["utf_8", "utf_16", "cp1252"]
    match = charset_normalizer.from_bytes(sample, cp_isolation=isolation, preemptive_behaviour=False).best()
    if match is None:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; name its encoding with --encoding")
    return match.encoding
