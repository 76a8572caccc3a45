"""`bert-tf evaluate` and `bert-tf predict`. With a TFLite folder or a REST address, they need no TensorFlow."""

import contextlib
import csv
import itertools
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import orjson
import tqdm
from absl import flags

from bert_tf import storage
from bert_tf.cli.files import (
    DEV,
    TEST,
    LabelledFile,
    check_not_input,
    describe,
    naming_lines,
    one_source,
    read_labelled,
    sources,
    task_name,
    with_further_files,
)
from bert_tf.cli.flags import SETTINGS, typed_flags
from bert_tf.cli.main import start_tensorflow
from bert_tf.errors import InputError, RowError, counted, listing, log, printable
from bert_tf.readers.cells import Cell, spelt
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from bert_tf.runtime.loading import FoundModel, exported_task, find_members, find_model
from bert_tf.runtime.predictor import Predictor
from bert_tf.schema import GLUE, STSB_RANGE, GlueTask, formats
from bert_tf.schema.inputs import PREDICT_BATCH_SIZE, Row, encode
from bert_tf.schema.labels import label_ids
from bert_tf.schema.metrics import ClassScore, Confusion, Coverage, Mistake, warn_of_truncation
from bert_tf.schema.task import SETTINGS_SIGNATURE, Task
from bert_tf.settings import Settings

_FIRST_ROWS = 16  # So that the first answers come at once.

PICTURE_SUFFIXES = (".png", ".svg", ".pdf")
MAX_MISTAKES = 1000
_MAX_DRAWN_LABELS = 100
_MAX_CELL_CHARACTERS = 32_000  # What a spreadsheet holds.


def evaluate(values: flags.FlagValues) -> None:
    if values.confusion_matrix:
        check_picture(values.confusion_matrix)
    task = (found := _find_model(values)).task
    if values.confusion_matrix and not task.has_classes:
        raise InputError("--confusion_matrix needs a classifier or a tagger")
    if values.raw_text and not hasattr(task, "raw_text_report"):
        raise InputError(f'--raw_text is for taggers, and this model\'s task is "{task.name}"')
    files = [read_labelled(source, type(task)) for source in sources(values.data, DEV, values, task)]
    for output in filter(None, (values.confusion_matrix, values.mistakes)):
        if len(files) > 1:
            raise InputError("--confusion_matrix and --mistakes describe one file, so give one --data")
        check_not_input(output, files[0].source)
    checked = [file.checked_by(task) for file in files]

    model, reports = _load(found), []
    for file, data in zip(files, checked, strict=True):
        reports.append(
            getattr(model.task, "raw_text_report" if values.raw_text else "report")(model, data.columns, data.targets)
        )
        if reports[-1].classes:
            print(f"{file.source.path}\n{class_table(reports[-1].classes)}", file=sys.stderr)
        if reports[-1].coverage:
            print(coverage_table(reports[-1].coverage), file=sys.stderr)
    print(json.dumps(with_further_files(files, [report.metrics for report in reports])), flush=True)
    if values.confusion_matrix:
        draw_confusion(reports[0].confusion, values.confusion_matrix)
    if values.mistakes:
        write_mistakes(reports[0].mistakes, files[0], values.mistakes)


def predict(values: flags.FlagValues) -> None:
    if values.submission and values.task not in GLUE:
        raise InputError(f"--submission needs --task, one of: {listing(GLUE)}")
    found = _find_model(values)
    source = one_source(values.data, TEST, values, found.task)
    if not values.submission:
        for row in _answers(found, source):
            sys.stdout.buffer.write(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))
        return
    check_not_input(values.submission, source)
    spell, count = _spelling(found.task, GLUE[values.task]), 0
    with local_file(values.submission) as staged, staged.open("w", encoding="utf-8", newline="\n") as output:
        print("index\tprediction", file=output)
        for count, row in enumerate(_answers(found, source), 1):
            print(f"{printable(row.get('id', count - 1))}\t{spell(row)}", file=output)
    log.info("Wrote %d predictions to %s.", count, values.submission)


def _find_model(values: flags.FlagValues) -> FoundModel:
    names, asked = values.model, (task_name(values), typed_flags(values, SETTINGS))
    is_served = any(re.match("(?i)(https?|grpcs?)://", name) for name in names)
    if len(names) == 1:
        return (find_served if is_served else find_model)(names[0], *asked)
    if is_served:
        raise InputError("an ensemble is made of model folders or Hub models, since a server gives no logits")
    return FoundModel(*find_members(names, *asked))


def find_served(address: str, task: str | None, settings: Settings) -> FoundModel:
    from bert_tf.serving.client import Client

    # One version answers the whole file, since the next may have other labels.
    client = Client(address, timeout=600).pinned()
    if SETTINGS_SIGNATURE not in client.signatures():
        raise InputError(
            f'{address} has no "{SETTINGS_SIGNATURE}" signature to tell its task; export it with this bert-tf'
        )
    stored = formats.SAVED_MODEL.unstamped(json.loads(client.predict([""], SETTINGS_SIGNATURE)["settings"][0]), address)
    model = Predictor(exported_task(address, stored, task, settings), lambda name, inputs: client.predict(inputs, name))
    return FoundModel(model.task, lambda: model, needs_tensorflow=False)


def _load(found: FoundModel) -> Predictor:
    if found.needs_tensorflow:
        start_tensorflow()
    model = found.load()
    return model if isinstance(model, Predictor) else model.predictor


def _answers(found: FoundModel, source: Source) -> Iterator[Row]:
    """One for each row, with its line and any id. Holds one batch of rows at a time."""
    reading, task = read_examples(found.task.layout, source, labelled=False), found.task
    examples = iter(tqdm.tqdm(reading, unit=" rows", leave=False, disable=None))
    model, total, truncated, size = None, 0, 0, _FIRST_ROWS
    while batch := list(itertools.islice(examples, size)):
        if model is None:
            describe(reading, task.name, batch[0])
            with naming_lines(source, batch):
                task.columns([example.texts for example in batch])
            model, size = _load(found), PREDICT_BATCH_SIZE
        with naming_lines(source, batch):
            for example, row in zip(batch, model.predict_rows([example.texts for example in batch]), strict=True):
                total, truncated = total + 1, truncated + int(row.get("truncated", 0))
                place = {"line": example.line} | ({"id": _plain(example.id)} if reading.has_ids else {})
                yield place | task.repeated_input(example.texts) | row
        sys.stdout.flush()
    log.info("Answered %s.", counted(total, "row"))
    warn_of_truncation(truncated, total)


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


@contextlib.contextmanager
def local_file(path: str) -> Iterator[Path]:
    """Yield a file to write, which then replaces `path`. That may be a URL."""
    folder, name = os.path.split(path)
    with storage.published(folder or ".", last=name) as local:
        yield local / name


def class_table(classes: dict[str, ClassScore]) -> str:
    names = list(map(printable, classes))
    width = max(map(len, names))
    lines = [f"{'':{width}}  precision  recall     f1  support"]
    for name, score in zip(names, classes.values(), strict=True):
        lines.append(f"{name:{width}}  {score.precision:9.3f}  {score.recall:6.3f}  {score.f1:5.3f}  {score.support:7}")
    return "\n".join(lines)


def coverage_table(rows: list[Coverage]) -> str:
    """A threshold has all its digits, so that one copied from here answers the same rows."""
    lines = (f"{np.float32(row.threshold)!s:11}  {row.share:8.0%}  {row.accuracy:8.3f}" for row in rows)
    return "\n".join(["", "threshold    answered  accuracy", *lines])


def check_picture(path: str) -> None:
    if Path(path).suffix.lower() not in PICTURE_SUFFIXES:
        raise InputError(f"--confusion_matrix must end in one of: {', '.join(PICTURE_SUFFIXES)}")


def draw_confusion(confusion: Confusion, path: str) -> None:
    """Shades are shares of the true label's rows. Of very many labels, the most confused are drawn."""
    from matplotlib.figure import Figure  # Late, as it takes a second to load.

    errors = confusion.counts.sum(0) + confusion.counts.sum(1) - 2 * confusion.counts.diagonal()
    drawn = np.sort(np.argsort(-errors, kind="stable")[:_MAX_DRAWN_LABELS])
    counts, labels = (
        confusion.counts[np.ix_(drawn, drawn)],
        [printable(confusion.labels[index][:40]) for index in drawn],
    )
    shares = counts / np.maximum(confusion.counts.sum(1)[drawn, None], 1)
    side = 2.5 + len(labels) * (0.6 if len(labels) <= 12 else 0.25)
    axes = Figure((side, side)).add_subplot(xlabel="predicted", ylabel="true")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(labels)), labels, rotation=90, parse_math=False)
    axes.set_yticks(range(len(labels)), labels, parse_math=False)
    if len(labels) < len(confusion.labels):
        axes.set_title(f"The {len(labels)} most confused of {len(confusion.labels)} labels")
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[row, column] > 0.5 else "black"
        size = 10 if len(labels) <= 12 else 6
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=size)
    # A script that the font lacks is drawn as boxes, with a warning for each character. An SVG keeps it as text.
    with local_file(path) as staged, warnings.catch_warnings(action="ignore"):
        axes.figure.savefig(staged, bbox_inches="tight")  # type: ignore[union-attr]


def write_mistakes(mistakes: list[Mistake], file: LabelledFile, path: str) -> None:
    # With a BOM, Excel reads the file as UTF-8.
    with local_file(path) as staged, staged.open("w", encoding="utf-8-sig", errors="replace", newline="") as output:
        writer = csv.writer(output)
        writer.writerow(["line", "expected", "predicted", "severity", "text", "second_text"])
        for row, expected, predicted, severity in mistakes[:MAX_MISTAKES]:
            line, texts, *_ = file.examples[row]
            texts = tuple(texts.values()) if isinstance(texts, dict) else texts
            texts = [" ".join(texts)] if isinstance(texts, list) else [texts] if isinstance(texts, str) else texts
            writer.writerow([line, *map(_cell, (expected, predicted, round(severity, 4), *texts, "")[:5])])


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    value = " | ".join(value) if isinstance(value, list) else value
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + value[:_MAX_CELL_CHARACTERS]
