"""`bert-tf predict`. With a TFLite folder or a REST address, it needs no TensorFlow."""

import contextlib
import dataclasses
import itertools
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import orjson
import tqdm
from absl import flags

from bert_tf import storage
from bert_tf.cli.evaluate import found_model, loaded
from bert_tf.cli.files import TEST, check_not_input, describe, naming_lines, one_source
from bert_tf.cli.tables import TableFormat, table_format
from bert_tf.errors import InputError, RowError, counted, listing, log, muted, printable
from bert_tf.readers.cells import Cell, is_blank, spelt
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.reading import Reading
from bert_tf.readers.sources import Example, Source
from bert_tf.runtime.loading import FoundModel
from bert_tf.schema import GLUE, STSB_RANGE, GlueTask
from bert_tf.schema.inputs import LIST_LENGTHS, PREDICT_BATCH_SIZE, Row, encode
from bert_tf.schema.labels import label_ids
from bert_tf.schema.metrics import warn_of_truncation
from bert_tf.schema.task import Task

_FIRST_ROWS = 16  # So that the first answers come at once.
_HEADER = re.compile(r'\ufeff?[\w" .-]{0,40}([,;\t][\w"][\w" .-]{0,40})+\r?\n')  # Prose has a space after its commas.


def predict(values: flags.FlagValues) -> None:
    if values.submission and values.task not in GLUE:
        raise InputError(f"--submission needs --task, one of: {listing(GLUE)}")
    if values.submission and values.out:
        raise InputError("--submission and --out each name the file to write; give one")
    if values.text and values.data:
        raise InputError("give --text or --data, not both")
    if values.text_pair and not values.text:
        raise InputError("--text_pair needs --text; for a file's column, give --text_pair_column")
    if not (values.text or values.data) and sys.stdin.isatty():
        raise flags.Error("give --data FILE or --text TEXT, or pipe the texts in")
    format = table_format(values.out) if values.out else None
    found = found_model(values)
    with _opened(values, found.task) as reading:
        for output in filter(None, (values.out, values.submission)):
            check_not_input(output, reading.source)
        if format:
            _write_table(found, reading, format, values.out)
        elif values.submission:
            _write_submission(found, reading, GLUE[values.task], values.submission)
        else:
            for example, answer in _answers(found, reading):
                place = {"line": example.line} | ({"id": _plain(example.id)} if reading.has_ids else {})
                row = place | found.task.repeated_input(example.texts) | answer
                sys.stdout.buffer.write(
                    orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
                )


@contextlib.contextmanager
def _opened(values: flags.FlagValues, task: Task) -> Iterator[Reading]:
    if values.text:
        yield _typed(values.text, values.text_pair or [], task)
        return
    with _stdin_as_file() if values.data in (None, "-") else contextlib.nullcontext(values.data) as path:
        source = dataclasses.replace(one_source(path, TEST, values, task), keeps_cells=bool(values.out))
        yield read_examples(task.layout, source, labelled=False)


@contextlib.contextmanager
def _stdin_as_file() -> Iterator[str]:
    """The readers look at a file's start before they read it. Messages call the copy "stdin"."""

    def renamed(record: logging.LogRecord) -> bool:
        record.msg, record.args = record.getMessage().replace(path, "stdin"), ()
        return True

    with tempfile.TemporaryDirectory() as folder:
        first = sys.stdin.buffer.readline()
        path = f"{folder}/stdin.{'csv' if _HEADER.fullmatch(first.decode(errors='ignore')) else 'txt'}"
        with Path(path).open("wb") as copy:
            copy.write(first)
            shutil.copyfileobj(sys.stdin.buffer, copy)
        log.addFilter(renamed)
        try:
            yield path
        except InputError as error:
            raise InputError(str(error).replace(path, "stdin")) from None
        finally:
            log.removeFilter(renamed)


def _typed(texts: list[str], seconds: list[str], task: Task) -> Reading:
    rows: list[object] = list(texts)
    if not LIST_LENGTHS.keys().isdisjoint(task.inputs[1:]):
        if len(texts) > 1 or not seconds:
            raise InputError("give one --text, and a --text_pair for each of its choices")
        rows = [(texts[0], seconds)]
    elif seconds:
        if len(texts) not in (1, len(seconds)):
            raise InputError("give a --text_pair for each --text, or one --text for them all")
        rows = list(zip(itertools.cycle(texts), seconds, strict=False))
    examples = [Example(number, row) for number, row in enumerate(rows, 1)]
    return Reading(Source("--text"), lambda: iter(examples), {})


def _answers(found: FoundModel, reading: Reading, count: int | None = None) -> Iterator[tuple[Example, Row]]:
    """Holds one batch of rows at a time."""
    source, task, examples = reading.source, found.task, iter(reading)
    if not (batch := list(itertools.islice(examples, _FIRST_ROWS))):
        return
    if reading.columns:
        describe(reading, task.name, batch[0])
    with naming_lines(source, batch):
        task.columns([example.texts for example in batch])
    model, total, truncated = loaded(found), 0, 0
    with tqdm.tqdm(total=count, unit=" rows", leave=False, disable=None) as progress:
        while batch:
            with naming_lines(source, batch):
                for example, row in zip(batch, model.predict_rows([each.texts for each in batch]), strict=True):
                    total, truncated = total + 1, truncated + int(row.get("truncated", 0))
                    yield example, row
            sys.stdout.flush()
            progress.update(len(batch))
            batch = list(itertools.islice(examples, PREDICT_BATCH_SIZE))
    log.info("Answered %s.", counted(total, "row"))
    warn_of_truncation(truncated, total)


def _write_table(found: FoundModel, reading: Reading, format: TableFormat, path: str) -> None:
    with muted():  # A faulty row, or one too many, is found before the model has run.
        count = sum(1 for _ in reading)
    if count > format.most_rows:
        raise InputError(f"{path} could hold {format.most_rows:,} rows, and there are {count:,}; write CSV or Parquet")
    task = found.task

    def rows() -> Iterator[list[Cell]]:
        for number, (example, answer) in enumerate(_answers(found, reading, count)):
            given = _given(example, task) if example.cells is None else {}
            cells = _cells(answer, task, format.holds_lists)
            if not number:
                yield list(_unique([*(given or reading.titles)], list(cells)))
            if example.cells is not None and all(map(is_blank, example.cells)):  # It only spaces the others out.
                cells = dict.fromkeys(cells)
            yield [*(given.values() if example.cells is None else example.cells), *cells.values()]

    with storage.local_file(path) as staged:
        format.write(staged, rows())
    log.info("Wrote %s.", path)


def _given(example: Example, task: Task) -> dict[str, Cell]:
    """The input of a row that is no table's."""
    if isinstance(texts := example.texts, dict):
        return dict(texts)
    if isinstance(texts, list):
        return {"words": texts}
    return dict(zip(task.inputs, texts if isinstance(texts, tuple) else [texts], strict=False))


def _cells(answer: Row, task: Task, holds_lists: bool) -> dict[str, Cell]:
    """In a spreadsheet, each label's probability gets a column."""
    cells: dict[str, Cell] = {name: values for name, values in answer.items() if name != "count"}
    if not holds_lists and "probabilities" in cells and (labels := getattr(task, "labels", ())):
        del cells["probabilities"]
        cells |= {f"probability_{label}": each for label, each in zip(labels, answer["probabilities"], strict=True)}
    return cells


def _unique(titles: list[str], answers: list[str]) -> list[str]:
    """An answer never takes the name of an input's column, such as that of its true `label`."""
    names: list[str] = []
    for number, title in enumerate(titles, 1):
        names.append(title or ("text" if len(titles) == 1 else f"column_{number}"))
        while names[-1] in names[:-1]:
            names[-1] += f"_{number}"
    taken = set(map(str.casefold, names))
    for name in answers:
        while name.casefold() in taken:
            name = f"predicted_{name}"
        names.append(name)
    return names


def _write_submission(found: FoundModel, reading: Reading, task: GlueTask, path: str) -> None:
    spell, count = _spelling(found.task, task), 0
    with storage.local_file(path) as staged, staged.open("w", encoding="utf-8", newline="\n") as output:
        print("index\tprediction", file=output)
        for count, (example, row) in enumerate(_answers(found, reading), 1):
            print(f"{printable(_plain(example.id) if reading.has_ids else count - 1)}\t{spell(row)}", file=output)
    log.info("Wrote %d predictions to %s.", count, path)


def _plain(id: Cell) -> Cell:
    """A number stays one, as far as every reader of JSON keeps its digits."""
    if id is None or (isinstance(id, int) and abs(id) < 2**63):
        return id
    return encode(id if isinstance(id, str) else spelt(id)).decode()


def _spelling(model: Task, task: GlueTask) -> Callable[[Row], str]:
    """A published model may name its labels otherwise, such as NEGATIVE and POSITIVE for 0 and 1."""
    if not task.labels:
        return lambda row: f"{np.clip(row['score'], *STSB_RANGE):.3f}"
    labels = getattr(model, "labels", ())
    try:
        names = dict(zip(label_ids(task.labels, labels).tolist(), task.labels, strict=True))
    except RowError:
        names = {}
    if len(names) != len(labels):
        raise InputError(f"the model's labels ({listing(labels)}) are not this task's: {listing(task.labels)}")
    return lambda row: names[int(row["probabilities"].argmax())]
