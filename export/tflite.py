"""Writes a TFLite folder: a flatbuffer that takes token ids, with the tokenizer, the labels and the settings."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from bert_tf import storage
from bert_tf.errors import InputError, listing, log
from bert_tf.runtime.lite import LiteModel
from bert_tf.schema import formats
from bert_tf.schema.exporting import ExportOptions
from bert_tf.schema.task import IDS_SIGNATURE
from bert_tf.tasks.model import TaskModel
from bert_tf.tokenization.vocabulary import write_for_apps, write_vocabulary

from .checks import AccuracyCheck, compare_with_keras
from .flatbuffer import DynamicForm, NumericForm
from .lite_precision import attempts
from .signatures import signatures


@contextlib.contextmanager
def new_folder(folder: str) -> Iterator[tuple[str, Path]]:
    with storage.locked(folder):
        if held := formats.kind_of(folder) or listing(formats.model_files_in(folder)):
            raise InputError(f"{folder} already exists, and holds {held}; give another folder, or delete it")
        with storage.replaced(folder, formats.TFLITE.stamp) as staged:
            yield folder, staged


def write_tflite(
    model: TaskModel,
    folder: Path,
    options: ExportOptions,
    data: AccuracyCheck | None,
    form_type: type[DynamicForm] | None = None,
) -> None:
    entry_points, length = signatures(model), options.fixed_length
    form_type = form_type or (NumericForm if length else DynamicForm)
    form = form_type(model, entry_points[IDS_SIGNATURE].samples[0], length)
    _write_for_text(model, folder, is_padded=bool(length))
    form.write_beside(folder)
    measured = None
    for attempt in attempts(form, options.precision, data):
        if measured:
            log.warning(
                "%s loses %.4f of %s, so %s.", options.precision, measured["loss"], measured["metric"], attempt.remedy
            )
        settings = model.settings() | {"precision": options.precision} | form.settings() | attempt.settings
        (folder / formats.MODEL_FILE).write_bytes(form.finished(attempt.content))
        formats.TFLITE.write(folder, settings)
        export = LiteModel(folder)
        compare_with_keras(export.run, entry_points, is_exact=data is None)
        if not data or (measured := data.compare(export))["loss"] <= options.max_loss:
            break
    if data and measured:
        formats.TFLITE.write(folder, settings | {"measured": data.accept(measured, options.max_loss)})


def _write_for_text(model: TaskModel, folder: Path, is_padded: bool) -> None:
    vocabulary = model.tokenizer.vocabulary, model.tokenizer.config
    write_vocabulary(folder, *vocabulary, max_length=model.max_length)
    write_for_apps(folder, *vocabulary, model.max_length, is_padded, model.task.scores_vocabulary)
    if model.labels:
        (folder / formats.LABELS_FILE).write_text(label_lines(model.labels), encoding="utf-8", newline="\n")
    model.provenance.write(folder)


def label_lines(labels: list[str]) -> str:
    return "".join(" ".join(label.splitlines()) + "\n" for label in labels)
