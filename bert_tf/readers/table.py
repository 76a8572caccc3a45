"""A table in any format: its header, its columns by name, and its rows."""

import collections
import functools
import itertools
import re
from collections.abc import Iterator, Sequence

from bert_tf.errors import InputError, counted, listing, log, quoted
from bert_tf.readers import column_names, delimited
from bert_tf.readers.cells import is_blank, is_numeric, spelt
from bert_tf.readers.column_names import Names, key
from bert_tf.readers.file_formats import open_rows
from bert_tf.readers.json_records import HEADER_LINE
from bert_tf.readers.sources import MAX_TITLE_ROWS, SAMPLE_ROWS, Row, Source

MAX_DISTINCT = 20_000
_DIGIT = re.compile(r"\d")


class Table:
    """Works out its header and width from the first rows, and streams the rest.

    With `labelled`, empty rows are skipped. Without, they are rows too, as each gets an answer.
    """

    def __init__(self, source: Source, labelled: bool = True) -> None:
        self.source, self.labelled = source, labelled
        given = (source.text_column, source.text_pair_column, source.label_column)
        is_prose = not labelled and source.suffix not in (*delimited.SUFFIXES, ".xlsx")
        is_prose = is_prose and not any(given) and not source.header
        self._file = open_rows(source, is_prose)
        self.class_names, self.notes = self._file.class_names, list(self._file.notes)
        raw = list(itertools.islice((row for row in self._file.read() if row.width), SAMPLE_ROWS))
        if not raw:
            raise NoTextError(f"{source.path} is empty")

        sample = [_Line(row.line, list(map(spelt, row.cells[: row.width]))) for row in raw]
        known = column_names.KNOWN | {key(name) for name in given if name and not name.isdecimal()}
        width = _usual_width(sample)
        self._header = self._choose_header(sample, width, known, is_prose)
        titles = list(self._header.cells) if self._header else []
        self._first_line = self._header.line + 1 if self._header else self._first_row(raw, width)
        if skipped := [row for row in sample if row.line < self._first_line and row is not self._header]:
            self.notes.append(f"What is above line {self._first_line - bool(titles)} is skipped as a title.")
        rows = sample[len(skipped) + bool(titles) :]
        if not rows:
            raise NoTextError(f"{source.path} has a header but no rows")
        if titles and self._header and self._header.line != HEADER_LINE:
            self.notes.append(f"Line {self._header.line} is the header.")
            if _has_row_names(titles, rows):
                titles.insert(0, "")
        self.width = 1 if len(titles) == 1 and self._file.separator else max(_usual_width(rows), len(titles))
        self.titles = titles + [""] * (self.width - len(titles))
        self.keys = _keys(self.titles, is_nested=bool(self._header and self._header.line == HEADER_LINE))
        self.has_header = bool(titles)
        # The first rows of each column, spelt out, from which its kind is told.
        self.values = [[row.cell(index) for row in rows if row.cells != titles] for index in range(self.width)]
        if not self.values[0]:
            raise NoTextError(f"{source.path} has a header but no rows")
        self.distinct = functools.cache(self._distinct)

    def has(self, groups: Names) -> bool:
        return any(group.intersection(self.keys) for group in groups)

    def find(self, flag: str, groups: Names) -> int | None:
        """The column that the user named with this flag, else the one with a usual name, else None."""
        if (name := getattr(self.source, flag, None)) is not None:
            for titles, wanted in ((self.titles, name), (list(map(key, self.titles)), key(name))):
                if wanted and titles.count(wanted) == 1:
                    return titles.index(wanted)
            if name.isdecimal() and 1 <= int(name) <= self.width:
                return int(name) - 1
            groups = ({key(name)} - {""},)
        for group in groups:
            if len(matches := [index for index, found in enumerate(self.keys) if found in group]) > 1:
                raise self.unclear(f"more than one column could be the {flag.removesuffix('_column')}", flag)
            if matches:
                return matches[0]
        if name is not None:
            raise self.unclear(f"there is no column {quoted(name)}", flag)
        return None

    def require(self, flag: str, groups: Names, role: str) -> int:
        if (index := self.find(flag, groups)) is None:
            raise self.unclear(f"it is not clear which column holds the {role}", flag, is_absent=True)
        return index

    @functools.cached_property
    def id_column(self) -> int | None:
        named = [self.keys.index(name) for group in column_names.ID for name in sorted(group) if name in self.keys]
        endings = [at for at, title in enumerate(self.titles) if column_names.ID_ENDING.fullmatch(title)]
        endings = [at for at in endings if self.keys[at] not in column_names.BOOKKEEPING]
        unique = [at for at in endings if not repeats(list(filter(None, self.values[at])))]
        row_names = [0] if self.width > 1 and any(self.titles) and self.keys[0] in column_names.ROW_NUMBER else []
        return next(iter([*named, *unique, *row_names]), None)

    def unused(self, *taken: int | None) -> list[int]:
        """The other columns that hold something, without ids and what tools add to each row."""
        is_named = self.id_column is not None and self.keys[self.id_column] in column_names.ROW_NUMBER
        return [
            index
            for index in range(self.width)
            if index not in (*taken, self.id_column if is_named or self.width > 2 else None)
            and self.keys[index] not in column_names.BOOKKEEPING
            and any(value not in ("", "[]") for value in self.values[index])
        ]

    def name(self, index: int) -> str:
        return quoted(self.titles[index]) if self.titles[index] else f"column {index + 1}"

    def unclear(self, problem: str, flag: str, is_absent: bool = False) -> InputError:
        shown = [
            f"{index + 1} {quoted(self.titles[index] or self.values[index][0], 30)}" for index in range(self.width)
        ]
        kind = NoLabelsError if is_absent and flag == "label_column" else InputError
        return kind(f"{self.source.path}: {problem}. Give --{flag} a name or number from: {listing(shown, 30)}")

    def rows(self, last_is_text: bool = False) -> Iterator[Row]:
        """Every row under the header, `width` cells wide. With `last_is_text`, further cells are joined to the last."""
        width, separator, rejoined = self.width, self._file.separator, Lines()
        for row in self._rows(logs=True):
            if len(cells := row.cells) > width:
                if row.width > width:
                    if not (last_is_text and separator):
                        advice = f"; put quotes around text that contains {separator!r}" if separator else ""
                        raise InputError(
                            f"{self.source.place(row.line)}: {row.width} cells, where the table has"
                            f" {counted(width, 'column')}{advice}"
                        )
                    cells[width - 1] = separator.join(map(str, cells[width - 1 : row.width]))
                    rejoined.add(row.line)
                del cells[width:]
            elif len(cells) < width:
                cells += [None] * (width - len(cells))
            yield row
        if rejoined:
            problem = "the text ran past the last column and was joined up again"
            log.warning("%s: in %s, %s: %s.", self.source.path, rejoined.rows, problem, rejoined.of(self.source))

    def _rows(self, logs: bool) -> Iterator[Row]:
        header = self._header.cells if self._header and self.width > 1 else [None]
        # A line with no separator is no row of a table that has several columns.
        least_cells = 2 if self.width > 1 else 0
        for row in itertools.dropwhile(lambda row: row.line < self._first_line, self._file.read()):
            first = row.cells[0] if row.cells else None
            if is_blank(first) and not row.width and (self.labelled or len(row.cells) < least_cells):
                continue
            if first == header[0] and first is not None and list(map(spelt, row.cells[: row.width])) == header:
                if logs:
                    log.warning("%s repeats the header and is skipped.", self.source.place(row.line))
                continue
            yield row

    def _distinct(self, index: int) -> set[str]:
        """The values of a whole column, since a file that is sorted by label shows few of them at its top."""
        found = set[str]()
        cells = (row.cells[index] for row in self._rows(logs=False) if index < len(row.cells))
        while len(found) < MAX_DISTINCT and (batch := list(itertools.islice(cells, SAMPLE_ROWS))):
            try:
                found.update(map(spelt, set(batch)))
            except TypeError:  # Lists.
                found.update(map(spelt, batch))
        return found

    def _first_row(self, raw: list[Row], width: int) -> int:
        """Without a header, a title shows by having fewer cells."""
        return 1 if width == 1 else next(row.line for row in raw if len(row.cells) >= width)

    def _choose_header(self, sample: list["_Line"], width: int, known: set[str], is_prose: bool) -> "_Line | None":
        top = sample[0]
        if top.line == HEADER_LINE:
            return top
        if self.source.header is False:
            return None
        if len(top.cells) == 1 and key(top.cells[0]) in known and (not self.labelled or width == 1):
            return top  # One column, whose commas may not be quoted.
        if width == 1 and is_prose:
            return None
        found = _find_header(sample, width, known)
        first = next(row for row in sample if len(row.cells) >= width)
        if self.source.header:
            return found or (top if _has_row_names(top.cells, sample[1:]) else first)
        if found is None and not self.labelled and len(sample) > 1 and _could_be_header(first, sample):
            raise InputError(
                f"{self.source.place(first.line)}: {listing(map(quoted, first.cells), 3)} may be a header or a row."
                " Give --header if it names the columns, and --noheader if not"
            )
        return found


class NoTextError(InputError):
    """The table has no rows, or no column that could be a text."""


class NoLabelsError(InputError):
    """No column of the file could be its labels."""


class Lines:
    """Counts rows of some kind, and keeps the first lines for a message."""

    def __init__(self) -> None:
        self.count, self.first = 0, list[int]()

    def __bool__(self) -> bool:
        return self.count > 0

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first) < 5:
            self.first.append(line)

    @property
    def rows(self) -> str:
        return counted(self.count, "row")

    def of(self, source: Source) -> str:
        return f"{source.unit}{'s' * (self.count > 1)} {listing(self.first)}{', ...' * (self.count > len(self.first))}"


class _Line:
    """One of the first rows, spelt out."""

    def __init__(self, line: int, cells: list[str]) -> None:
        self.line, self.cells = line, cells

    def cell(self, index: int) -> str:
        return self.cells[index] if index < len(self.cells) else ""


def repeats(values: list[str]) -> bool:
    return len(set(values)) < len(values)


def _keys(titles: list[str], is_nested: bool) -> list[str]:
    """A nested column such as `ticket.text` goes by its last name, unless another column has that too."""
    last = [key(title.rpartition(".")[2] if is_nested else title) for title in titles]
    return [name if last.count(name) == 1 else key(title) for name, title in zip(last, titles, strict=True)]


def _usual_width(sample: Sequence[_Line]) -> int:
    counts = collections.Counter(len(row.cells) for row in sample)
    return max(counts, key=lambda width: (counts[width], width))


def _has_row_names(titles: list[str], rows: Sequence[_Line]) -> bool:
    """R and pandas may write a name before each row, and no header cell above those."""
    names = [row.cell(0) for row in rows]
    if not rows or max(len(row.cells) for row in rows) != len(titles) + 1 or _usual_width(rows) != len(titles) + 1:
        return False
    are_names = not repeats(names) and not any(" " in name for name in names)
    return (
        are_names and titles[0] != "" and key(titles[0]) != "id" and (len(titles) > 1 or all(map(_DIGIT.search, names)))
    )


def _find_header(sample: Sequence[_Line], width: int, known: set[str]) -> _Line | None:
    def stands_apart(row: _Line) -> bool:
        """A label such as "question" looks like a header, but comes again in its column."""
        others = [other for other in sample if other.cells != row.cells]
        names = [(index, cell.casefold()) for index, cell in enumerate(row.cells) if cell]
        return not any(other.cell(index).casefold() == name for other in others for index, name in names)

    def is_terse(row: _Line) -> bool:
        return all(len(cell.split()) <= 4 for cell in row.cells)

    top = sample[:MAX_TITLE_ROWS]
    if len(top[0].cells) > 1 and is_terse(top[0]) and _has_row_names(top[0].cells, sample[1:]):
        return top[0]
    first = next((row for row in top if len(row.cells) >= width), None)
    for row in top:
        recognized = sum(key(cell) in known for cell in row.cells)
        is_early = first is None or row.line <= first.line
        if (recognized > 1 and (is_early or stands_apart(row))) or (
            recognized and row is first and is_terse(row) and stands_apart(row)
        ):
            return row
    # Unfamiliar names: the first row is a header if it alone has no label that comes again, or has no number.
    if first is None or width == 1 or not is_terse(first) or not stands_apart(first):
        return None
    columns = [[row.cell(index) for row in sample if row.line > first.line] for index in range(width)]
    if numeric := [index for index, values in enumerate(columns) if values and all(map(is_numeric, values))]:
        return None if all(is_numeric(first.cell(index)) for index in numeric) and not _counts_up(first) else first
    return first if any(map(repeats, columns)) and not any(map(_DIGIT.match, first.cells)) else None


def _could_be_header(first: _Line, sample: Sequence[_Line]) -> bool:
    """Its cells are short names, or the questions of a summarize."""
    asks = sum(row.cells[-1].endswith("?") for row in sample)
    return all(
        (len(cell.split()) <= 3 and len(cell) < 30 and not re.search(r"[.!,。]$|^\S*\d\S*$", cell))
        or (cell.endswith(("?", ":")) and asks * 10 <= max(len(sample), 10))
        for cell in first.cells
    ) or first.cells == ["0"]


def _counts_up(row: _Line) -> bool:
    """pandas heads columns that have no names with 0, 1, 2."""
    numbers = [cell for cell in row.cells if cell]
    return (len(numbers) > 1 or row.cells[0] == "") and numbers == list(map(str, range(len(numbers))))
