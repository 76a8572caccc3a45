"""SavedModel and TFLite exports. Each format is a row of `_FORMATS`."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from bert_tf import storage
from bert_tf.devices import exact_float32
from bert_tf.schema import formats
from bert_tf.schema.inputs import Inputs, Labels
from bert_tf.tasks.model import TaskModel

from .checks import AccuracyCheck
from .saved_model import next_version, write_saved_model
from .tflite import new_folder, write_tflite


class _Format(NamedTuple):
    write: Callable[[TaskModel, Path, str, AccuracyCheck | None, float], None]  # Fills an empty folder, and checks it.
    place: Callable[[str], AbstractContextManager[str]]  # From the caller's path to the new folder, which it reserves.
    last: str  # The file without which no loader takes the folder.


_FORMATS = {
    "saved_model": _Format(write_saved_model, next_version, "saved_model.pb"),
    "fused": _Format(functools.partial(write_saved_model, fused=True), next_version, "saved_model.pb"),
    "tflite": _Format(write_tflite, new_folder, formats.TFLITE.stamp),
}


def export(
    model: TaskModel,
    path: str,
    precision: str,
    x: "Inputs | None",
    y: Labels | None,
    max_loss: float,
    format: str,
    fused: bool,
) -> str:
    """The arguments are those of `TaskModel.export`, which passes a copy of the model. Returns the new folder."""
    formats.check_export(format, precision, max_loss, x is not None, fused)
    write, place, last = _FORMATS["fused" if fused else format]
    with place(path) as folder, storage.replaced(folder, last) as staged, exact_float32():
        write(
            model, staged, precision, None if precision == "float32" else AccuracyCheck(model.predictor, x, y), max_loss
        )
    return folder
