"""SavedModel and TFLite exports. Each format is a row of `_FORMATS`."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from bert_tf.devices import exact_float32
from bert_tf.schema.exporting import ExportOptions
from bert_tf.schema.inputs import Inputs, Labels
from bert_tf.tasks.model import TaskModel

from .cascade import Cascade
from .checks import AccuracyCheck
from .mediapipe import MediaPipeForm, file_or_folder
from .saved_model import next_version, write_saved_model
from .tflite import new_folder, write_tflite


class _Format(NamedTuple):
    write: Callable[[TaskModel, Path, ExportOptions, AccuracyCheck | None], None]  # Fills an empty folder, checked.
    # From the caller's path to the export's, and the local folder that takes effect there if all goes well.
    place: Callable[[str], AbstractContextManager[tuple[str, Path]]]


_FORMATS = {
    "saved_model": _Format(write_saved_model, next_version),
    "tflite": _Format(write_tflite, new_folder),
    "mediapipe": _Format(functools.partial(write_tflite, form_type=MediaPipeForm), file_or_folder),
}
_CASCADES = {"saved_model": Cascade.write_saved_model, "tflite": Cascade.write_tflite}


def export(
    model: TaskModel,
    path: str,
    options: ExportOptions,
    x: "Inputs | None",
    y: Labels | None,
    fallback: TaskModel | None,
) -> str:
    """`TaskModel.export` passes copies of the models. Returns the export's path."""
    options.check(model.task, x is not None, fallback is not None)
    if options.fixed_length is not None:
        model.max_length = options.fixed_length
    write, place = _FORMATS[options.format]
    with place(path) as (folder, staged), exact_float32():
        if fallback is not None:
            _CASCADES[options.format](Cascade(model, fallback, x, y), staged, options)
        else:
            is_exact = options.precision == "float32"
            write(model, staged, options, None if is_exact else AccuracyCheck(model.predictor, x, y))
    return folder
