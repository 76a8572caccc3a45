"""JSON, JSON Lines, Parquet and xlsx files as rows of text cells, like those of a CSV file. A list is its JSON."""

import itertools
import json
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from absl import logging

from bert_tf.errors import InputError, listing
from bert_tf.readers import column_names
from bert_tf.readers.sources import MAX_TITLE_ROWS, SAMPLE_ROWS, Row, Source

HEADER_LINE = 0  # Of a format that names its columns by itself.
_PARQUET_BUFFER_BYTES = 2**20


def _json_lines(source: Source) -> Iterator[Row]:
    def records() -> Iterator[tuple[int, Any]]:
        for line, text in enumerate(source.text_file(), 1):
            try:
                if text.strip():
                    yield line, json.loads(text)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{source.path} line {line} is not a whole JSON value: {getattr(error, 'msg', error)}"
                ) from error

    return _keyed_rows(records(), source)


def _json(source: Source) -> Iterator[Row]:
    file = source.text_file()
    # A line that is a whole object, with more after it, shows JSON Lines under the wrong suffix.
    start = list(itertools.islice(filter(str.strip, file), 2))
    if len(start) == 2 and start[0].rstrip().endswith("}") and start[1].startswith("{"):
        return _json_lines(source)
    try:
        content = json.loads("".join(file))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source.path} is not valid JSON: {error}") from error
    records = content.get("data", content) if isinstance(content, dict) else content
    records = records if isinstance(records, list) else [records]
    if records and isinstance(records[0], dict) and "paragraphs" in records[0]:
        records = _squad_questions(records, source)
    return _keyed_rows(enumerate(records, 1), source)


def _squad_questions(articles: list[Any], source: Source) -> list[dict[str, Any]]:
    try:
        return [
            {
                "id": question.get("id"),
                "question": question["question"],
                "context": paragraph["context"],
                "answers": [] if question.get("is_impossible") else question.get("answers"),
            }
            for article in articles
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{source.path} is not in SQuAD's layout of paragraphs, each with a context and qas: {error!r}"
        ) from error


def _keyed_rows(records: Iterable[tuple[int, Any]], source: Source) -> Iterator[Row]:
    def by_name(line: int, record: Any) -> tuple[int, dict[str, Any]]:
        if isinstance(record, str):
            return line, {"text": record}
        if not isinstance(record, dict):
            raise InputError(f'{source.place(line)}: expected an object such as {{"text": "..."}}, not {record!r:.40}')
        return line, {key.strip().lower(): value for key, value in record.items()}

    named = itertools.starmap(by_name, records)
    sample = list(itertools.islice(named, SAMPLE_ROWS))
    if keys := list(dict.fromkeys(key for _, record in sample for key in record)):
        yield Row(HEADER_LINE, keys)
        yield from (
            Row(line, [_cell(record.get(key)) for key in keys]) for line, record in itertools.chain(sample, named)
        )


def _parquet(source: Source) -> Iterator[Row]:
    import pyarrow.parquet  # Late, like openpyxl: each costs start-up time and memory that other formats do not need.

    try:
        with pyarrow.parquet.ParquetFile(source.file(), buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
            yield Row(HEADER_LINE, file.schema_arrow.names)
            records = (record for batch in file.iter_batches(SAMPLE_ROWS) for record in batch.to_pylist())
            yield from (Row(line, list(map(_cell, record.values()))) for line, record in enumerate(records, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{source.path} is not a whole Parquet file: {error}") from error


def _xlsx(source: Source) -> Iterator[Row]:
    import openpyxl

    with source.file().open("rb") as file:
        try:
            with warnings.catch_warnings(action="ignore"):  # About styles and other parts that it does not read.
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
            raise InputError(f"{source.path} is not a whole xlsx workbook: {error}") from error

        def rows(sheet: Any) -> Iterator[Row]:
            sheet.reset_dimensions()  # Some programs store too small a range, which would hide rows.
            for line, values in enumerate(sheet.iter_rows(values_only=True), 1):
                if any(map(str.strip, cells := [openpyxl.utils.escape.unescape(_cell(value)) for value in values])):
                    yield Row(line, cells).trimmed()

        filled = [sheet for sheet in book.worksheets if next(rows(sheet), None)]
        if source.sheet is None:
            chosen = [sheet for sheet in filled if sheet.sheet_state == "visible"]
            if len(chosen) > 1 and len(chosen := [sheet for sheet in chosen if _has_header(rows(sheet))]) == 1:
                logging.log_first_n(logging.INFO, '%s: reading the sheet "%s".', 1, source.path, chosen[0].title)
        else:
            chosen = [sheet for sheet in filled if sheet.title.casefold() == source.sheet.casefold()]
        if filled and len(chosen) != 1:
            raise InputError(f"{source.path}: give --sheet one of: {listing(sheet.title for sheet in filled)}")
        for sheet in chosen:
            yield from rows(sheet)


def _has_header(rows: Iterator[Row]) -> bool:
    top = itertools.islice(rows, MAX_TITLE_ROWS)
    return any(column_names.key(cell) in column_names.KNOWN for row in top for cell in row.cells)


def _cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else value.decode(errors="replace") if isinstance(value, bytes) else str(value)


READERS: dict[str, Callable[[Source], Iterator[Row]]] = {
    ".json": _json,
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".parquet": _parquet,
    ".xlsx": _xlsx,
}
