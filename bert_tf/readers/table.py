"""A table in any format: its header, its columns by name, and its rows."""

import collections
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from absl import logging

from bert_tf.errors import InputError, listing
from bert_tf.readers import column_names
from bert_tf.readers.column_names import key
from bert_tf.readers.delimited import SEPARATORS, DelimitedFile
from bert_tf.readers.records import HEADER_LINE, READERS
from bert_tf.readers.sources import MAX_TITLE_ROWS, SAMPLE_ROWS, Row, Source

_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")
_OTHER_FORMATS = {".xls", ".ods", ".numbers", ".gz", ".zip", ".pkl", ".arrow", ".feather"}


class Table:
    """Works out the layout from the first rows, and streams the rest."""

    def __init__(self, source: Source, labelled: bool = True) -> None:
        self.source = source
        self._read: Callable[[], Iterator[Row]]
        if source.suffix in _OTHER_FORMATS:
            raise InputError(f"{source.path}: save the table as CSV, TSV or one of: {listing(READERS)}")
        if source.suffix in READERS:
            self._read, self._separator = functools.partial(READERS[source.suffix], source), None
        else:
            # In a .txt file of texts alone, commas and semicolons are prose.
            is_prose = not labelled and source.suffix == ".txt"
            file = DelimitedFile(source.file(), source.encoding, "\t" if is_prose else SEPARATORS)
            self._read, self._separator = file.__iter__, file.separator
        sample = list(itertools.islice(self._read(), SAMPLE_ROWS))
        if not sample:
            raise InputError(f"{source.path} is empty")

        given = (source.text_column, source.text_pair_column, source.label_column)
        known = column_names.KNOWN | {key(name) for name in given if name and not name.isdecimal()}
        top, width = sample[0], _usual_width(sample)
        self.header = top if top.line == HEADER_LINE else _find_header(sample, width, known)
        if not labelled and self.header is None and len(top.cells) == 1 and key(top.cells[0]) in known:
            self.header, width = top, 1  # One column, whose commas were not quoted.
        self._first_line = (self.header or next(row for row in sample if len(row.cells) >= width)).line
        self._has_title = top.line < self._first_line
        self.sample = [row for row in sample if row.line >= self._first_line and row is not self.header]
        if not self.sample:
            raise InputError(f"{source.path} has a header but no rows")
        self.width = max(width, len(self.header.cells)) if self.header else width
        self.titles = [self.header.cell(index) if self.header else "" for index in range(self.width)]
        self.keys = [key(title) for title in self.titles]
        self.values = [[row.cell(index) for row in self.sample] for index in range(self.width)]

    def has(self, groups: Sequence[set[str]]) -> bool:
        return any(group.intersection(self.keys) for group in groups)

    def find(self, flag: str, groups: Sequence[set[str]]) -> int | None:
        """The column that the user named with this flag, else the one with a usual name, else None."""
        if (name := getattr(self.source, flag, None)) is not None:
            if key(name) not in self.keys and name.isdecimal() and 1 <= int(name) <= self.width:
                return int(name) - 1
            groups = [{key(name)}]
        for group in groups:
            if len(matches := [index for index, found in enumerate(self.keys) if found in group]) > 1:
                raise self.unclear(f"more than one column could be the {flag.removesuffix('_column')}", flag)
            if matches:
                return matches[0]
        if name is not None:
            raise self.unclear(f'there is no column "{name}"', flag)
        return None

    def require(self, flag: str, groups: Sequence[set[str]], role: str) -> int:
        if (index := self.find(flag, groups)) is None:
            raise self.unclear(f"it is not clear which column holds the {role}", flag)
        return index

    def unused(self, *taken: int | None) -> list[int]:
        """The other columns that hold something, without a leading row number."""
        first = int(self.header is not None and self.keys[0] in column_names.ROW_NUMBER)
        return [index for index in range(first, self.width) if index not in taken and any(self.values[index])]

    def unclear(self, problem: str, flag: str) -> InputError:
        shown = [f'{index + 1} "{self.titles[index] or self.values[index][0][:30]}"' for index in range(self.width)]
        return InputError(f"{self.source.path}: {problem}. Give --{flag} a name or number from: {listing(shown, 30)}")

    def rows(self, last_is_text: bool = False) -> Iterator[Row]:
        """Every row under the header. With `last_is_text`, cells past the last column are joined to it."""
        path, header = self.source.path, self.header
        if self._has_title:
            logging.warning("%s: the table starts at line %d; what is above it is skipped.", path, self._first_line)
        if header and header.line != HEADER_LINE:
            logging.info("%s: line %d is read as the header.", path, header.line)
        rejoined = first_rejoined = 0
        for row in self._read():
            if row.line < self._first_line or (header and row.line == header.line):
                continue
            if header and self.width > 1 and row.cells == header.cells:
                logging.warning("%s repeats the header and is skipped.", self.source.place(row.line))
                continue
            if len(row.cells) > self.width:
                if not (last_is_text and self._separator):
                    advice = f"; put quotes around text that contains {self._separator!r}" if self._separator else ""
                    raise InputError(
                        f"{self.source.place(row.line)}: {len(row.cells)} cells, where the table has"
                        f" {self.width} columns{advice}"
                    )
                row.cells[self.width - 1 :] = [self._separator.join(row.cells[self.width - 1 :])]
                rejoined, first_rejoined = rejoined + 1, first_rejoined or row.line
            yield row
        if rejoined:
            logging.warning(
                "%s: in %d rows, from line %d, the text ran past the last column and was joined up again.",
                path,
                rejoined,
                first_rejoined,
            )


def repeats(values: list[str]) -> bool:
    return len(set(values)) < len(values)


def _usual_width(sample: Sequence[Row]) -> int:
    counts = collections.Counter(len(row.cells) for row in sample)
    return max(counts, key=lambda width: (counts[width], width))


def _find_header(sample: Sequence[Row], width: int, known: set[str]) -> Row | None:
    def stands_apart(row: Row) -> bool:
        """A label such as "question" looks like a header, but comes again in its column."""
        others = [other for other in sample if other.cells != row.cells]
        names = [(index, cell) for index, cell in enumerate(row.cells) if cell.strip()]
        return not any(
            other.cell(index).casefold() == cell.strip().casefold() for other in others for index, cell in names
        )

    def is_terse(row: Row) -> bool:
        return all(len(cell.split()) <= 4 for cell in row.cells)

    top = sample[:MAX_TITLE_ROWS]
    first = next((row for row in top if len(row.cells) >= width), None)
    for row in top:
        recognized = sum(key(cell) in known for cell in row.cells)
        if recognized > 1 or (recognized and row is first and is_terse(row) and stands_apart(row)):
            return row
    # Unfamiliar names: the first row is a header if it alone has no label that comes again, or has no number.
    if first is None or width == 1 or not is_terse(first) or not stands_apart(first):
        return None
    columns = [[row.cell(index) for row in sample if row.line > first.line] for index in range(width)]
    if numeric := [index for index, values in enumerate(columns) if values and all(map(is_numeric, values))]:
        return None if all(is_numeric(first.cell(index)) for index in numeric) and not _counts_up(first) else first
    return first if any(map(repeats, columns)) else None


def is_numeric(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _counts_up(row: Row) -> bool:
    """pandas heads columns that have no names with 0, 1, 2."""
    numbers = [cell for cell in row.cells if cell]
    return len(numbers) > 1 and numbers == list(map(str, range(len(numbers))))
