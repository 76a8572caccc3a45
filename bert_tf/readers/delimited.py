"""Rows of a CSV or TSV file, whatever its encoding, separator and quoting."""

import collections
import csv
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bert_tf.errors import InputError
from bert_tf.readers.sources import SAMPLE_ROWS, Row, TextFile

MAX_CELL_CHARACTERS = 10_000_000
# In order of preference: prose has many commas and no tabs.
SEPARATORS = "\t;|,"


class DelimitedFile:
    """Yields the rows that are not empty, as often as it is iterated, without holding them."""

    def __init__(self, path: Path, encoding: str | None = None, separators: str = SEPARATORS) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))
        self.path = path
        self._lines = TextFile(path, encoding)
        self.separator = self._find_separator(separators)
        self._quoted = self._is_quoted()

    def __iter__(self) -> Iterator[Row]:
        return map(Row.trimmed, self._parse(self.separator, self._quoted, strict=True))

    def _parse(self, separator: str, quoted: bool, strict: bool) -> Iterator[Row]:
        line = 1
        try:
            lines = iter(self._lines)
            first = next(lines, "")
            # Excel's hint, such as "sep=;", is not a row.
            lines = itertools.chain(["" if first.lower().startswith("sep=") else first], lines)
            quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
            reader = csv.reader(lines, delimiter=separator, quoting=quoting, strict=strict, skipinitialspace=True)
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise _ParseError(
                f'{self.path} line {line}: {error}. A cell that starts with " must end with one, inner quotes are'
                f" doubled, and a cell holds at most {MAX_CELL_CHARACTERS:,} characters"
            ) from error

    def _find_separator(self, separators: str) -> str:
        """Take the one that cuts nearly all rows into the same number of cells."""

        def regularity(separator: str) -> float:
            shares = [0.0]
            for quoted in (True, False):
                widths = [
                    len(row.cells) for row in itertools.islice(self._parse(separator, quoted, False), SAMPLE_ROWS)
                ]
                counts = collections.Counter(width for width in widths if width > 1)
                shares += [count / len(widths) for count in counts.values()]
            return max(shares)

        best = max(separators, key=regularity)
        if regularity(best) > 0.5:
            return best
        # A single column. In a CSV file its commas are quoted; in any other file they are just text.
        return "," if self.path.suffix.lower() == ".csv" else "\t"

    def _is_quoted(self) -> bool:
        """GLUE's files have bare quotes, which CSV's rules would choke on or, worse, use to merge rows."""
        widths = collections.Counter(len(row.cells) for row in self._parse(self.separator, quoted=False, strict=True))
        table_widths = widths.keys() - {1}
        if not table_widths and self.path.suffix.lower() == ".txt":
            return False
        try:
            quoted_rows = sum(1 for _ in self._parse(self.separator, quoted=True, strict=True))
        except _ParseError:
            return self.separator != "\t" and len(table_widths) != 1
        # A line break inside quotes leaves a short line behind; quotes that swallow whole rows leave none.
        table_lines = widths.total() - self._title_lines()
        lines_are_rows = len(table_widths) == 1 and widths[max(table_widths)] == table_lines
        if self.separator != "\t" or quoted_rows == widths.total():
            return True
        if not lines_are_rows:
            self._refuse_swallowed_rows()
        return not lines_are_rows

    def _refuse_swallowed_rows(self) -> None:
        for row in self._parse(self.separator, quoted=True, strict=True):
            if any("\t" in cell and "\n" in cell for cell in row.cells):
                raise InputError(
                    f"{self.path} line {row.line}: quotes enclose tabs and line breaks, so this may be one text or"
                    " several rows. Give every line the same number of cells, or save the table as CSV"
                )

    def _title_lines(self) -> int:
        rows = self._parse(self.separator, quoted=False, strict=True)
        return sum(1 for _ in itertools.takewhile(lambda row: len(row.cells) == 1 and '"' not in row.cells[0], rows))


class _ParseError(InputError):
    pass
