"""Rows of a CSV or TSV file, whatever its separator and quoting; or the lines of a file of texts."""

import collections
import csv
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bert_tf.errors import InputError
from bert_tf.readers import column_names
from bert_tf.readers.sources import MAX_TITLE_ROWS, SAMPLE_ROWS, Row, Source

MAX_CELL_CHARACTERS = 10_000_000
SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
# In order of preference: prose has many commas and no tabs.
_SEPARATORS = "\t;|,"
_SAMPLED_CHARACTERS = 2**20
_R_HEADER = re.compile(r'"[^"]*"( "[^"]*")+\s*')  # As R's write.table parts cells by default.
_INNER_QUOTE = re.compile(r'(?:^|\t)[^"\t]++"')


class _Dialect(NamedTuple):
    separator: str
    is_quoted: bool = True
    is_padded: bool = False  # A space follows each separator.
    escapes_quotes: bool = False  # With a backslash, as R and MySQL do.


class DelimitedFile:
    """Yields every row, as often as it is iterated, without holding them. An empty line has no cells."""

    def __init__(self, source: Source, may_be_prose: bool) -> None:
        allow_long_cells()
        self._path, self._lines = source.path, source.text_file()
        self._top = self._sampled_lines()
        separators = _SEPARATORS
        if _R_HEADER.fullmatch("".join(self._top[:1])) and self._has_header(" "):
            self.separator: str | None = " "
            return
        if may_be_prose:  # Its commas and semicolons part columns only under a header.
            separators = "\t" + "".join(filter(self._has_header, separators[1:]))
        best = max(separators, key=self.regularity)
        # In a single column of a CSV or TSV file, quotes are CSV's. In any other file, each line is just text.
        single = "," if source.suffix == ".csv" else "\t" if source.suffix in SUFFIXES else None
        is_indented = single is None and all(line.lstrip("\t").count("\t") == 0 for line in self._top)
        self.separator = best if self.regularity(best) > 0.5 and not (best == "\t" and is_indented) else single

    def __iter__(self) -> Iterator[Row]:
        if self.separator is None:
            return (Row(line, [text.rstrip("\r\n")]) for line, text in enumerate(self._lines, 1))
        return self._parse(self._lines, self._dialect)

    def regularity(self, separator: str) -> float:
        """The share of the first rows that it cuts into one and the same number of cells."""
        dialects = [_Dialect(separator), _Dialect(separator, is_quoted=False), _Dialect(separator, is_padded=True)]
        return max(map(self._regularity, dialects))

    def _regularity(self, dialect: _Dialect) -> float:
        widths = [len(row.cells) for row in self._parse(self._top, dialect, strict=False) if row.width]
        counts = collections.Counter(widths)
        return max((count / len(widths) for width, count in counts.items() if width > 1), default=0)

    def _sampled_lines(self) -> list[str]:
        lines, size = [], 0
        for line in itertools.islice(self._lines.lines(_SAMPLED_CHARACTERS), SAMPLE_ROWS):
            lines.append(line)
            if (size := size + len(line)) > 4 * _SAMPLED_CHARACTERS:
                break
        return lines

    def _has_header(self, separator: str) -> bool:
        top = (line.split(separator) for line in self._top[:MAX_TITLE_ROWS] if separator in line)
        names = next(top, [])
        is_terse = all(len(name.split()) <= 3 for name in names)
        return is_terse and not column_names.KNOWN.isdisjoint(map(column_names.key, names))

    def _parse(self, lines: Iterable[str], dialect: _Dialect, strict: bool = True) -> Iterator[Row]:
        line, lines = 1, iter(lines)
        first = next(lines, "")
        # Excel's hint, such as "sep=;", is not a row.
        lines = itertools.chain(["" if first.lower().startswith("sep=") else first], lines)
        reader = csv.reader(
            (text.replace('\\"', '""') for text in lines) if dialect.escapes_quotes else lines,
            delimiter=dialect.separator,
            quoting=csv.QUOTE_MINIMAL if dialect.is_quoted else csv.QUOTE_NONE,
            strict=strict,
            skipinitialspace=dialect.is_padded,
        )
        try:
            for cells in reader:
                yield Row(line, cells)  # type: ignore[arg-type]
                line = reader.line_num + 1
        except csv.Error as error:
            raise _ParseError(
                f'{self._path} line {line}: {error}. A cell that starts with " must end with one, inner quotes are'
                f" doubled, and a cell holds at most {MAX_CELL_CHARACTERS:,} characters"
            ) from error

    @functools.cached_property
    def _dialect(self) -> _Dialect:
        """GLUE's files have bare quotes, which CSV's rules would choke on or, worse, use to merge rows."""
        usual = _Dialect(self.separator or "\t")
        usual = usual._replace(is_padded=self._is_padded(usual))
        if not any('"' in line for line in self._lines):
            return usual
        quoted = next(filter(self._parses, [usual, usual._replace(escapes_quotes=True)]), None)
        if quoted and usual.separator != "\t":
            return quoted
        bare = usual._replace(is_quoted=False)
        widths = collections.Counter(self._line_widths(usual.separator))
        if quoted is None:
            return bare if usual.separator == "\t" or len(widths.keys() - {1}) == 1 else usual
        # A line break inside quotes leaves a short line behind; quotes that swallow whole rows leave none.
        merged = next((row for row in self._parse(self._lines, quoted) if any(map(_swallows_rows, row.cells))), None)
        if len(widths) == 1 and (
            merged is None or self._holds_labels(merged)
        ):  # Whatever quotes its cells would not leave a quote in an unquoted one.
            has_bare_quotes = any(map(_INNER_QUOTE.search, (line for line in self._lines if '"' in line)))
            return bare if merged or (has_bare_quotes and 1 not in widths) else quoted
        if merged:
            raise InputError(
                f"{self._path} line {merged.line}: quotes enclose tabs and line breaks, so this may be one text or"
                " several rows. Save the table as CSV or JSON Lines"
            )
        return quoted

    def _holds_labels(self, merged: Row) -> bool:
        """Whether what its quotes enclose has a number or a value that comes again, as whole rows would."""
        counts = collections.Counter(cell for line in self._top for cell in line.rstrip("\r\n").split("\t"))
        parts = (part for cell in merged.cells for part in re.split(r"[\t\r\n]", str(cell))[1:-1])
        return any(part.strip() and (part.isdecimal() or counts[part] > 1) for part in parts)

    def _is_padded(self, dialect: _Dialect) -> bool:
        """As in `text, label`. Otherwise the spaces at the start of a cell belong to its text."""
        if dialect.separator in "\t ":
            return False
        if self._regularity(dialect._replace(is_padded=True)) > self._regularity(dialect):
            return True
        rows = [row.cells for row in self._parse(self._top, dialect, strict=False) if row.width > 1]
        return len(rows) > 1 and all(str(cells[1]).startswith(" ") for cells in rows)

    def _parses(self, dialect: _Dialect) -> bool:
        try:
            collections.deque(self._parse(self._lines, dialect), 0)
        except _ParseError:
            return False
        return True

    def _line_widths(self, separator: str) -> Iterator[int]:
        """Of the lines below any title, with quotes taken for text."""
        lines = itertools.dropwhile(lambda line: separator not in line and '"' not in line, self._lines)
        return (line.count(separator) + 1 for line in lines if not line.isspace())


def allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_CHARACTERS))


def _swallows_rows(cell: object) -> bool:
    return isinstance(cell, str) and "\t" in cell and ("\n" in cell or "\r" in cell)


class _ParseError(InputError):
    pass
