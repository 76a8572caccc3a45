"""What an export may be asked for. It is checked before TensorFlow starts."""

import dataclasses

from bert_tf.errors import InputError, listing
from bert_tf.hardware import BFLOAT16_FEATURES, cpu_has, is_x86
from bert_tf.schema.task import Task

_LITE_PRECISIONS = ("float32", "float16", "int8", "int4")
EXPORT_PRECISIONS = {
    "saved_model": ("float32", "bfloat16", "int8"),
    "tflite": _LITE_PRECISIONS,
    "mediapipe": _LITE_PRECISIONS,
}


@dataclasses.dataclass(frozen=True)
class ExportOptions:
    """The fields are arguments of `TaskModel.export`."""

    format: str
    precision: str
    max_loss: float
    fused: bool
    fixed_length: int | None

    def check(self, task: Task, has_data: bool, has_fallback: bool) -> None:
        if self.format not in EXPORT_PRECISIONS:
            raise InputError(f'format "{self.format}" is not one of: {listing(EXPORT_PRECISIONS)}')
        if self.precision not in (known := EXPORT_PRECISIONS[self.format]):
            raise InputError(f'precision "{self.precision}" is not one of those of {self.format}: {listing(known)}')
        self._check_machine()
        self._check_task(task)
        if has_fallback:
            self._check_fallback(task, has_data)
        if not self.max_loss >= 0:
            raise InputError(f"max_loss must be 0 or more, not {self.max_loss}")
        if self.precision != "float32" and not has_data:
            raise InputError(
                f"an export in {self.precision} is measured against float32, so it needs texts: give --data, or x"
            )

    def _check_machine(self) -> None:
        if (self.format, self.precision) == ("saved_model", "int8") and not is_x86():
            raise InputError('an int8 SavedModel needs an x86 machine; here, give format "tflite"')
        if self.fused and (self.format != "saved_model" or not is_x86()):
            raise InputError("only a SavedModel can be fused, and only on an x86 machine")
        if self.fused and self.precision == "bfloat16" and not cpu_has(BFLOAT16_FEATURES):
            raise InputError(
                f"a fused export in bfloat16 runs only on a CPU with {' or '.join(BFLOAT16_FEATURES)}, so it cannot be"
                " checked on this one; export it on such a machine, or in float32"
            )

    def _check_fallback(self, task: Task, has_data: bool) -> None:
        if not task.confidence:
            raise InputError(f'only the tasks "classify" and "tag" take a fallback, not "{task.name}"')
        if self.fixed_length is not None or self.format == "mediapipe":
            raise InputError("an export for an app has no fallback; export the two models one by one")
        if not has_data:
            raise InputError(
                "a fallback's threshold is chosen on rows that neither model trained on: give --data, or x"
            )

    def _check_task(self, task: Task) -> None:
        if self.fixed_length is not None and self.format == "saved_model":
            raise InputError('a SavedModel has no fixed_length; give format "tflite" or "mediapipe"')
        if self.fixed_length is not None and not task.device_output:
            raise InputError(f'the task "{task.name}" has no export of a fixed length; leave fixed_length out')
        if self.format == "mediapipe" and not task.suits_mediapipe:
            raise InputError(f'MediaPipe only classifies and embeds; for the task "{task.name}", give format "tflite"')
        if self.format == "mediapipe" and task.reads_pairs:
            raise InputError('this model reads pairs of texts, and MediaPipe passes only one; give format "tflite"')
