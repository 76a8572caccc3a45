"""Writes rows as CSV, TSV, xlsx, Parquet or JSON Lines, a few at a time. No cell ever becomes a formula."""

import csv
import datetime
import functools
import itertools
import math
import pickle
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import orjson

from bert_tf.errors import InputError, listing
from bert_tf.readers.cells import Cell, is_numeric

if TYPE_CHECKING:
    import pyarrow

Rows = Iterator[list[Cell]]  # The first has the columns' names.
_GROUP_ROWS = 4096
_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS, _EXACT_INTEGERS = 2**20, 2**14, 32_767, 10**15
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class TableFormat(NamedTuple):
    write: Callable[[Path, Rows], None]
    holds_lists: bool = False
    most_rows: float = math.inf


def table_format(path: str) -> TableFormat:
    if (suffix := Path(path).suffix.lower()) not in _FORMATS:
        raise InputError(f"--out must end in one of: {listing(_FORMATS)}")
    return _FORMATS[suffix]


def inert(text: str) -> str:
    """For a CSV file, in which a spreadsheet would run text that starts like a formula."""
    return "'" * (text.lstrip().startswith(("=", "+", "-", "@")) and not is_numeric(text)) + text


def _text(cell: Cell) -> str:
    if isinstance(cell, list | dict | np.ndarray):
        return _json(cell).decode()
    if isinstance(cell, datetime.datetime) and cell == datetime.datetime.combine(cell, datetime.time()):
        return str(cell.date())  # A workbook has no dates without a time.
    return "" if cell is None else _whole(cell if isinstance(cell, str) else str(cell))


def _whole(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no file can hold."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def _json(cell: Cell) -> bytes:
    try:
        return orjson.dumps(cell, default=str, option=orjson.OPT_SERIALIZE_NUMPY)
    except orjson.JSONEncodeError:  # Such a half, or an integer of over 64 bits.
        return orjson.dumps(_whole(str(cell)))


def _write_delimited(separator: str, path: Path, rows: Rows) -> None:
    # With a BOM, Excel reads the file as UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([inert(_text(cell)) for cell in row] for row in rows)


def _write_json_lines(path: Path, rows: Rows) -> None:
    names = [_json(name) + b":" for name in next(rows)]
    with path.open("wb") as file:
        for row in rows:
            file.write(b"{%s}\n" % b",".join(name + _json(cell) for name, cell in zip(names, row, strict=True)))


def _write_xlsx(path: Path, rows: Rows) -> None:
    import openpyxl  # Late, like pyarrow: each costs start-up time that other formats do not need.

    sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet("Answers")

    def typed(cell: Cell) -> object:
        if isinstance(cell, np.generic):
            cell = float(str(cell)) if isinstance(cell, np.floating) else cell.item()
        is_number = isinstance(cell, int | float) and abs(cell) < _EXACT_INTEGERS
        is_time = isinstance(cell, datetime.date | datetime.time | datetime.timedelta)
        if cell is None or is_number or (is_time and not getattr(cell, "tzinfo", None)):
            return cell
        text = _NOT_IN_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", _text(cell))
        if len(text) > _CELL_CHARACTERS:
            raise InputError(f"an xlsx cell holds {_CELL_CHARACTERS:,} characters, and one needs more; write Parquet")
        if not text.startswith(("=", "#")):  # openpyxl would take these for a formula and an error.
            return text
        (found := openpyxl.cell.WriteOnlyCell(sheet, text)).data_type = "s"
        return found

    for row in rows:
        if len(row) > _SHEET_COLUMNS:
            raise InputError(f"an xlsx sheet holds {_SHEET_COLUMNS:,} columns, and there are more; write Parquet")
        sheet.append(list(map(typed, row)))
    book.save(path)


def _write_parquet(path: Path, rows: Rows) -> None:
    """A column's type is known only after its last row, so the rows wait in a temporary file."""
    import pyarrow.parquet

    names, groups = next(rows), 0
    types: list[pyarrow.DataType | None] = [pyarrow.null()] * len(names)
    with tempfile.TemporaryFile() as waiting:
        for group in itertools.batched(rows, _GROUP_ROWS, strict=False):
            columns = [list(map(_for_arrow, column)) for column in zip(*group, strict=True)]
            types = list(map(_common_type, types, columns))
            pickle.dump(columns, waiting)
            groups += 1
        waiting.seek(0)
        schema = pyarrow.schema([(name, kind or pyarrow.string()) for name, kind in zip(names, types, strict=True)])
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            for _ in range(groups):
                arrays = [
                    pyarrow.array(
                        cells if kind else [None if cell is None else _text(cell) for cell in cells], field.type
                    )
                    for cells, kind, field in zip(pickle.load(waiting), types, schema, strict=True)
                ]
                writer.write_batch(pyarrow.record_batch(arrays, schema))


def _for_arrow(cell: Cell) -> Cell:
    """It takes arrays of one axis only."""
    return list(map(_for_arrow, cell)) if isinstance(cell, np.ndarray) and cell.ndim > 1 else cell


def _common_type(earlier: "pyarrow.DataType | None", cells: Sequence[Cell]) -> "pyarrow.DataType | None":
    """None for a column of mixed types, which is written as text."""
    import pyarrow

    try:
        both = [pyarrow.schema([("", kind)]) for kind in (earlier, pyarrow.array(cells).type)] if earlier else []
        return pyarrow.unify_schemas(both, promote_options="permissive").types[0] if both else None
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None


_FORMATS = {
    ".csv": TableFormat(functools.partial(_write_delimited, ",")),
    ".tsv": TableFormat(functools.partial(_write_delimited, "\t")),
    ".xlsx": TableFormat(_write_xlsx, most_rows=_SHEET_ROWS - 1),
    ".parquet": TableFormat(_write_parquet, holds_lists=True),
    ".jsonl": TableFormat(_write_json_lines, holds_lists=True),
}
