"""`bert-tf evaluate`. With a TFLite folder or a REST address, it needs no TensorFlow."""

import csv
import json
import re
import sys

import numpy as np
from absl import flags

from bert_tf import storage
from bert_tf.cli.files import (
    DEV,
    LabelledFile,
    check_not_input,
    read_labelled,
    sources,
    task_name,
    with_further_files,
)
from bert_tf.cli.flags import SETTINGS, typed_flags
from bert_tf.cli.main import start_tensorflow
from bert_tf.cli.plots import check_picture, draw_confusion
from bert_tf.cli.tables import inert
from bert_tf.errors import InputError, printable
from bert_tf.runtime.loading import FoundModel, exported_task, find_members, find_model
from bert_tf.runtime.predictor import Predictor
from bert_tf.schema import formats
from bert_tf.schema.metrics import ClassScore, Coverage, Mistake
from bert_tf.schema.task import SETTINGS_SIGNATURE
from bert_tf.settings import Settings

MAX_MISTAKES = 1000
_MAX_CELL_CHARACTERS = 32_000  # What a spreadsheet holds.


def evaluate(values: flags.FlagValues) -> None:
    if values.confusion_matrix:
        check_picture(values.confusion_matrix)
    task = (found := found_model(values)).task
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

    model, reports = loaded(found), []
    for file, data in zip(files, checked, strict=True):
        reports.append(
            getattr(model.task, "raw_text_report" if values.raw_text else "report")(model, data.columns, data.targets)
        )
        reports[-1].metrics.update(model.logit_scores(data))
        if reports[-1].classes:
            print(f"{file.source.path}\n{class_table(reports[-1].classes)}", file=sys.stderr)
        if reports[-1].coverage:
            print(coverage_table(reports[-1].coverage), file=sys.stderr)
    print(json.dumps(with_further_files(files, [report.metrics for report in reports])), flush=True)
    if values.confusion_matrix:
        draw_confusion(reports[0].confusion, values.confusion_matrix)
    if values.mistakes:
        write_mistakes(reports[0].mistakes, files[0], values.mistakes)


def found_model(values: flags.FlagValues) -> FoundModel:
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


def loaded(found: FoundModel) -> Predictor:
    if found.needs_tensorflow:
        start_tensorflow()
    model = found.load()
    return model if isinstance(model, Predictor) else model.predictor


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


def write_mistakes(mistakes: list[Mistake], file: LabelledFile, path: str) -> None:
    # With a BOM, Excel reads the file as UTF-8.
    with (
        storage.local_file(path) as staged,
        staged.open("w", encoding="utf-8-sig", errors="replace", newline="") as output,
    ):
        writer = csv.writer(output)
        writer.writerow(["line", "expected", "predicted", "severity", "text", "second_text"])
        for row, expected, predicted, severity in mistakes[:MAX_MISTAKES]:
            line, texts, *_ = file.examples[row]
            texts = tuple(texts.values()) if isinstance(texts, dict) else texts
            texts = [" ".join(texts)] if isinstance(texts, list) else [texts] if isinstance(texts, str) else texts
            writer.writerow([line, *map(_cell, (expected, predicted, round(severity, 4), *texts, "")[:5])])


def _cell(value: object) -> object:
    value = " | ".join(value) if isinstance(value, list) else value
    return inert(value[:_MAX_CELL_CHARACTERS]) if isinstance(value, str) else value
