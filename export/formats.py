"""Checks what was asked of `export`, and hands it to its format."""

from pathlib import Path
from typing import Any

from bert_tf.errors import InputError, listing
from bert_tf.hardware import is_x86
from bert_tf.tasks.task_model import TaskModel

from .measurement import Yardstick
from .saved_model import export_saved_model
from .tflite import export_tflite

_FORMATS = {
    "saved_model": (export_saved_model, ("float32", "bfloat16", "int8")),
    "tflite": (export_tflite, ("float32", "float16", "int8")),
}


def export(model: TaskModel, path: Path, precision: str, x: Any, y: Any, max_loss: float, format: str) -> Path:
    if format not in _FORMATS:
        raise InputError(f'format "{format}" is not one of: {listing(_FORMATS)}')
    write, precisions = _FORMATS[format]
    if precision not in precisions:
        raise InputError(f'precision "{precision}" is not one of those of {format}: {listing(precisions)}')
    if (format, precision) == ("saved_model", "int8") and not is_x86():
        raise InputError('an int8 SavedModel needs an x86 machine; here, give format "tflite"')
    if not max_loss >= 0:
        raise InputError(f"max_loss must be 0 or more, not {max_loss}")
    if precision != "float32" and x is None:
        raise InputError(f"an export in {precision} is measured against float32, so it needs texts: give --data, or x")
    data = None if precision == "float32" else Yardstick(model, x, y)
    return write(model, path, precision, data, max_loss)
