"""The formats that a table may be saved in, each read into rows of typed cells."""

import contextlib
import functools
import itertools
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from bert_tf import storage
from bert_tf.errors import InputError, listing, quoted
from bert_tf.readers import column_names
from bert_tf.readers.cells import Cell, spelt
from bert_tf.readers.delimited import DelimitedFile
from bert_tf.readers.json_records import HEADER_LINE, json_lines_rows, json_rows, keyed_rows
from bert_tf.readers.sources import MAX_TITLE_ROWS, SAMPLE_ROWS, Row, Source, TextFile

if TYPE_CHECKING:
    import pyarrow
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_PARQUET_BUFFER_BYTES = 2**20
_OTHER_SUFFIXES = {".xls", ".ods", ".numbers", ".zip", ".tar", ".tgz", ".pkl", ".arrow", ".feather", ".spacy"}
_JSON_LINE = re.compile(r'\s*(\{\s*".*\}|\[\s*".*\}\s*\])\s*')
_JSON_START = re.compile(r'\s*([\[{]\s*$|\[?\s*\{\s*"[^"]*"\s*:)')
_FASTTEXT_LABELS = re.compile(r"^(?:__label__\S+(?:\s|$))+|(?:\s__label__\S+)+\s*$")


class Rows(NamedTuple):
    """An opened file. `read` starts from its top each time."""

    read: Callable[[], Iterable[Row]]
    separator: str | None = None  # Of a text file, where it may also stand unquoted in a text.
    class_names: dict[str, list[str]] = {}  # By column, where the file names its integers.  # noqa: RUF012
    notes: Sequence[str] = ()


class Format(NamedTuple):
    open: Callable[[Source], Rows]
    suffixes: tuple[str, ...] = ()
    first_line: Callable[[str], object] = lambda line: False  # Tells it under another suffix.


def format_of(source: Source) -> Format | None:
    """None for any other text file, which may hold delimited columns, CoNLL's or running text."""
    source.check_exists()
    if storage.is_folder(source.path):
        return Format(_open_folder)
    if source.suffix in _OTHER_SUFFIXES:
        suffixes = (suffix for format in _FORMATS for suffix in format.suffixes)
        raise InputError(f"{source.path}: unpack or save the table as CSV, TSV or one of: {listing(suffixes)}")
    if named := next((format for format in _FORMATS if source.suffix in format.suffixes), None):
        return named
    if source.suffix == ".csv":
        return None
    line = next(filter(str.strip, itertools.islice(source.text_file().lines(2**24), SAMPLE_ROWS)), "")
    return next((format for format in _FORMATS if format.first_line(line)), None)


def open_rows(source: Source, may_be_prose: bool) -> Rows:
    if format := format_of(source):
        return format.open(source)
    file = DelimitedFile(source, may_be_prose)
    return Rows(file.__iter__, file.separator)


def _open_parquet(source: Source) -> Rows:
    import pyarrow.parquet  # Late, like openpyxl: each costs start-up time and memory that other formats do not need.

    @contextlib.contextmanager
    def opened() -> Iterator[pyarrow.parquet.ParquetFile]:
        try:
            with storage.reading(source.path) as stream:
                yield pyarrow.parquet.ParquetFile(stream, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        except pyarrow.ArrowException as error:
            raise InputError(f"{source.path} is not a whole Parquet file: {error}") from error

    def values() -> Iterator[tuple[Cell, ...]]:
        with opened() as file:
            for batch in file.iter_batches(SAMPLE_ROWS):
                yield from zip(*map(_python_values, batch.columns), strict=True)

    def rows() -> Iterator[Row]:
        if any("struct<" in str(field.type) for field in schema):  # Its fields are columns, as a JSON object's are.
            return keyed_rows(enumerate((dict(zip(columns, row, strict=True)) for row in values()), 1), source)
        return itertools.chain([Row(HEADER_LINE, list(columns))], map(Row, itertools.count(1), map(list, values())))

    with opened() as file:
        schema, columns = file.schema_arrow, file.schema_arrow.names
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    names = {column: found for column, feature in features.items() if (found := _class_names(feature))}
    return Rows(rows, class_names=names)


def _python_values(column: "pyarrow.Array") -> list[Cell]:
    """NumPy converts several times as fast as `to_pylist`, but would change nulls, dates and lists."""
    is_plain = not column.null_count and str(column.type) in ("string", "large_string", "int32", "int64", "double")
    return column.to_numpy(zero_copy_only=False).tolist() if is_plain else column.to_pylist()


def _class_names(feature: Cell) -> list[str]:
    """Hugging Face's data sets store a ClassLabel as integers, alone or in a list."""
    if isinstance(feature, list):
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return []
    return feature.get("names", []) if feature.get("_type") == "ClassLabel" else _class_names(feature.get("feature"))


def _open_xlsx(source: Source) -> Rows:
    import openpyxl

    def sheets(data_only: bool = True) -> Iterator["ReadOnlyWorksheet"]:
        with storage.reading(source.path) as file:
            try:
                with warnings.catch_warnings(action="ignore"):  # About styles and other parts that it does not read.
                    book = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
            except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
                raise InputError(f"{source.path} is not a whole xlsx workbook: {error}") from error
            yield from book.worksheets

    def rows(sheet: "ReadOnlyWorksheet") -> Iterator[Row]:
        """Empty rows below the last that is filled are only formatting."""
        sheet.reset_dimensions()  # Some programs store too small a range, which would hide rows.
        unescape, last = openpyxl.utils.escape.unescape, 0
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
            row = Row(line, [unescape(value) if isinstance(value, str) else value for value in values])
            if row.width:
                yield from (Row(empty, [None, None]) for empty in range(last + 1, line))
                while row.cells[-1] is None:
                    row.cells.pop()
                yield Row(last := line, row.cells)

    def top(sheet: "ReadOnlyWorksheet") -> set[str]:
        filled = itertools.islice((row for row in rows(sheet) if row.width), MAX_TITLE_ROWS)
        return {column_names.key(spelt(cell)) for row in filled for cell in row.cells}

    filled = {sheet.title: (sheet.sheet_state, keys) for sheet in sheets() if (keys := top(sheet))}
    if source.sheet is not None:
        chosen = [title for title in filled if title.casefold() == source.sheet.casefold()]
    elif len(chosen := [title for title, (state, _) in filled.items() if state == "visible"]) > 1:
        chosen = [title for title in chosen if filled[title][1] & column_names.KNOWN]
    if filled and len(chosen) != 1:
        raise InputError(f"{source.path}: give --sheet one of: {listing(filled)}")
    notes = [f"The sheet is {quoted(chosen[0])}, of: {listing(filled)}."] if len(filled) > 1 else []

    def start(data_only: bool) -> list[tuple[Cell, ...]]:
        found = (
            sheet.iter_rows(max_row=SAMPLE_ROWS, values_only=True)
            for sheet in sheets(data_only)
            if sheet.title in chosen
        )
        return list(itertools.chain.from_iterable(found))

    both = zip(start(data_only=True), start(data_only=False), strict=True) if source.keeps_cells else ()
    for line, (values, formulas) in enumerate(both, 1):
        if any(value is None and formula is not None for value, formula in zip(values, formulas, strict=True)):
            notes.append(
                f"Formulas with no saved value, as in row {line}, are read as empty; save it in a spreadsheet."
            )
            break
    return Rows(lambda: (row for sheet in sheets() if sheet.title in chosen for row in rows(sheet)), notes=notes)


def _fasttext_rows(source: Source) -> Iterator[Row]:
    yield Row(HEADER_LINE, ["text", "label"])
    for line, text in enumerate(source.text_file(), 1):
        marked = "".join(_FASTTEXT_LABELS.findall(text := text.rstrip("\r\n")))
        labels = marked.replace("__label__", " ").split()
        yield Row(line, [_FASTTEXT_LABELS.sub("", text), labels if len(labels) > 1 else "".join(labels)])


def _open_folder(source: Source) -> Rows:
    """A text in each file, and a folder for each class, as Keras and scikit-learn read them."""
    files = storage.files_in(source.path)
    classed = [name for name in files if "/" in name]
    others = [name for name in files if "/" not in name] if classed else []
    if len({name.count("/") for name in classed}) == 1 and classed[0].count("/") > 1:
        parts = dict.fromkeys(name.partition("/")[0] for name in classed)
        raise InputError(f"{source.path}: expected a folder of texts for each class; give one of: {listing(parts)}")

    def read() -> Iterator[Row]:
        yield Row(HEADER_LINE, ["id", "text", "label"] if classed else ["id", "text"])
        for number, name in enumerate(classed or files, 1):
            text = "".join(TextFile(storage.join(source.path, name), source.encoding))
            yield Row(number, [name, text, name.partition("/")[0]] if classed else [name, text])

    return Rows(read, notes=[f"Files in no class's folder are ignored: {listing(others, 5)}."] if others else [])


def _reading(rows: Callable[[Source], Iterator[Row]]) -> Callable[[Source], Rows]:
    return lambda source: Rows(functools.partial(rows, source))


_FORMATS = (
    Format(_reading(json_lines_rows), (".jsonl", ".ndjson"), _JSON_LINE.fullmatch),
    Format(_reading(json_rows), (".json",), _JSON_START.match),
    Format(_open_parquet, (".parquet",)),
    Format(_open_xlsx, (".xlsx",)),
    Format(_reading(_fasttext_rows), first_line=_FASTTEXT_LABELS.search),
)
