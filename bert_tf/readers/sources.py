"""A user's file, and what they said about how to read it."""

import dataclasses
import functools
import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import charset_normalizer

from bert_tf import storage
from bert_tf.errors import InputError

SAMPLE_ROWS = 1000
MAX_TITLE_ROWS = 20
_WHOLE_BYTES, _BLOCK_BYTES = 2**20, 2**14
_HIGH = bytes(range(128, 256))
_UNITS = {".parquet": "row", ".xlsx": "row", ".json": "record"}


@dataclasses.dataclass(frozen=True)
class Source:
    """Columns are named by their header or by their number from 1. Those left out are found."""

    path: str | Path
    encoding: str | None = None
    sheet: str | None = None
    text_column: str | None = None
    text_pair_column: str | None = None
    label_column: str | None = None
    document_context: bool = False  # A CoNLL file's rows are its documents, not its sentences.
    format: str | None = None  # A suffix to go by, in place of the file's own.

    @property
    def suffix(self) -> str:
        """That of a compressed JSON file is the one before the compression's."""
        *_, inner, last = "", "", *map(str.lower, Path(self.path).suffixes)
        return self.format or (inner if last in storage.COMPRESSIONS and "json" in inner else last)

    def text_file(self) -> "TextFile":
        return TextFile(self.path if storage.is_remote(self.path) else self.file(), self.encoding)

    def file(self) -> Path:
        if not (file := Path(self.path).expanduser()).is_file():
            raise InputError(f"{self.path}: no such file")
        return file

    def place(self, line: int) -> str:
        return f"{self.path} {_UNITS.get(self.suffix, 'line')} {line}"


class Example(NamedTuple):
    line: int
    texts: Any  # One row of what the task's `predict` takes, such as a tuple of one text or two.
    label: Any = None
    id: str = ""


class Row(NamedTuple):
    line: int
    cells: list[str]

    def trimmed(self) -> Self:
        """Drop the empty cells at the end."""
        while len(self.cells) > 1 and not self.cells[-1].strip():
            self.cells.pop()
        return self

    def cell(self, index: int) -> str:
        return self.cells[index].strip() if index < len(self.cells) else ""


class TextFile:
    """Yields its lines, as often as it is iterated, without holding them."""

    def __init__(self, path: str | Path, encoding: str | None = None) -> None:
        self.path, self.encoding = path, encoding or _detect_encoding(path)

    def __iter__(self) -> Iterator[str]:
        return self.lines()

    def lines(self, longest: int = -1) -> Iterator[str]:
        """A line of more than `longest` characters comes in parts."""
        try:
            with storage.reading(self.path) as file:
                text = io.TextIOWrapper(file, self.encoding)
                first = text.read(1).removeprefix("\ufeff")
                yield first if first == "\n" else first + text.readline(longest - len(first))
                yield from iter(functools.partial(text.readline, longest), "")
        except (UnicodeError, LookupError) as error:
            raise InputError(f"{self.path} cannot be read as {self.encoding} ({error}); check --encoding") from error


def _detect_encoding(path: str | Path) -> str:
    with storage.reading(path) as file:
        sample = file.read(_WHOLE_BYTES)
        if len(sample) == _WHOLE_BYTES and not sample.startswith((b"\xff\xfe", b"\xfe\xff")):
            # Of a large file, only the lines that can tell encodings apart, less characters that a block's end cuts.
            blocks = itertools.chain([sample], iter(functools.partial(file.read, _BLOCK_BYTES), b""))
            lines = (line for block in blocks if not block.isascii() for line in block.strip(_HIGH).splitlines(True))
            sample = b"".join(itertools.islice((line for line in lines if not line.isascii()), SAMPLE_ROWS))
    # Free detection takes Western text for Baltic or Vietnamese, so only what spreadsheets write is considered.
    isolation = ["utf_8", "utf_16", "cp1252"]
    match = charset_normalizer.from_bytes(sample, cp_isolation=isolation, preemptive_behaviour=False).best()
    if match is None:
        raise InputError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text; name its encoding with --encoding")
    return "utf_8" if match.encoding == "ascii" else match.encoding
