"""Checks what was asked of `export`, and hands it to its format."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

from bert_tf import formats, storage
from bert_tf.errors import InputError, listing
from bert_tf.hardware import is_x86
from bert_tf.tasks.task_model import TaskModel

from .measurement import AccuracyCheck
from .saved_model import next_version, write_saved_model
from .tflite import new_folder, write_tflite


class _Format(NamedTuple):
    write: Callable[[TaskModel, Path, str, AccuracyCheck | None, float], None]  # Fills an empty folder, and checks it.
    place: Callable[[str], AbstractContextManager[str]]  # From the caller's path to the new folder, which it reserves.
    last: str  # The file without which no loader takes the folder.
    precisions: tuple[str, ...]


_FORMATS = {
    "saved_model": _Format(write_saved_model, next_version, "saved_model.pb", ("float32", "bfloat16", "int8")),
    "tflite": _Format(write_tflite, new_folder, formats.TFLITE.stamp, ("float32", "float16", "int8")),
}


def export(model: TaskModel, path: str, precision: str, x: Any, y: Any, max_loss: float, format: str) -> str:
    if format not in _FORMATS:
        raise InputError(f'format "{format}" is not one of: {listing(_FORMATS)}')
    write, place, last, precisions = _FORMATS[format]
    if precision not in precisions:
        raise InputError(f'precision "{precision}" is not one of those of {format}: {listing(precisions)}')
    if (format, precision) == ("saved_model", "int8") and not is_x86():
        raise InputError('an int8 SavedModel needs an x86 machine; here, give format "tflite"')
    if not max_loss >= 0:
        raise InputError(f"max_loss must be 0 or more, not {max_loss}")
    if precision != "float32" and x is None:
        raise InputError(f"an export in {precision} is measured against float32, so it needs texts: give --data, or x")
    with place(path) as folder, storage.replaced(folder, last) as staged:
        write(model, staged, precision, None if precision == "float32" else AccuracyCheck(model, x, y), max_loss)
    return folder
