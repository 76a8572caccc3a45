"""Classification in which a text has any number of labels."""

import dataclasses
from typing import TYPE_CHECKING, Self

import numpy as np

from bert_tf.errors import InputError
from bert_tf.readers.cells import parse_label_list
from bert_tf.schema.inputs import Columns, Labels, Row
from bert_tf.schema.labels import label_id_lists
from bert_tf.schema.metrics import Mistake, Report, calibration_error, class_score
from bert_tf.schema.task import LabelTask, TextTask
from bert_tf.settings import Settings, setting

if TYPE_CHECKING:
    from bert_tf.checkpoints.folder import Checkpoint
    from bert_tf.runtime.predictor import Predictor


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiLabelClassification(LabelTask, TextTask):
    name = "multi_label"
    serving_method = "classify"
    metrics = ("accuracy", "f1", "macro_f1")
    device_output = "probabilities"
    suits_mediapipe = True
    listed = ("labels", "scores")
    description = "multi-label classification"
    layout = "multi_label"
    takes_over = ("classify",)
    export_metric = "f1"
    distribution = "flags"
    activation = "sigmoid"

    threshold: float = setting(0.5, "The probability from which any label is given.")
    thresholds: dict[str, float] = dataclasses.field(default_factory=dict)  # Those that calibration found, by label.

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.threshold < 1:
            raise InputError(f"threshold must be between 0 and 1, not {self.threshold}")

    @classmethod
    def for_checkpoint(cls, checkpoint: "Checkpoint", settings: Settings) -> tuple[Self, bool]:
        """A stated `threshold` holds for all labels. Otherwise calibration gives each its own."""
        task, keeps_head = super().for_checkpoint(checkpoint, settings)
        if settings.get("threshold") is not None:
            return dataclasses.replace(task, thresholds={}), keeps_head
        is_unsettled = "thresholds" not in checkpoint.settings and task.threshold == cls.threshold
        if is_unsettled or not keeps_head:
            return dataclasses.replace(task, thresholds=dict.fromkeys(task.labels, task.threshold)), keeps_head
        return task, keeps_head

    @property
    def label_thresholds(self) -> np.ndarray:
        return np.array([self.thresholds.get(label, self.threshold) for label in self.labels], np.float32)

    def head_config(self) -> Settings:
        return {"problem_type": "multi_label_classification", **super().head_config()}

    def targets(self, columns: Columns, y: Labels) -> np.ndarray:
        """Each row lists its labels, or the rows are a matrix of zeros and ones with a column for each label."""
        cells = (row.decode() if isinstance(row, bytes) else row for row in y)
        rows = [self._names(row) if isinstance(row, str) else list(row) if np.iterable(row) else [row] for row in cells]
        if rows and all(len(row) == len(self.labels) and all(cell in (0, 1) for cell in row) for row in rows):
            return np.array(rows, np.float32)
        targets = np.zeros((len(rows), len(self.labels)), np.float32)
        for row, ids in zip(targets, label_id_lists(rows, self.labels), strict=True):
            row[ids] = 1
        return targets

    def report(self, model: "Predictor", columns: Columns, targets: np.ndarray) -> Report:
        probabilities = model.all_answers_to(columns)["probabilities"]
        true, predicted, labels = targets > 0, probabilities >= self.label_thresholds, np.array(self.labels)
        counts = np.stack([true & predicted, true, predicted]).sum(axis=1)  # [hits, actual and guessed, labels]
        classes = {label: class_score(*found) for label, found in zip(self.labels, counts.T, strict=True)}
        wrong, errors = (true != predicted).any(axis=1), np.abs(targets - probabilities).max(axis=1)
        metrics = {
            "accuracy": float(1 - wrong.mean()),
            "f1": class_score(*counts.sum(axis=1)).f1,
            "macro_f1": float(np.mean([score.f1 for score in classes.values()])),
            "examples": len(true),
            "calibration_error": calibration_error(probabilities[predicted], true[predicted]),
        }
        mistakes = [
            Mistake(row, labels[true[row]].tolist(), labels[predicted[row]].tolist(), float(errors[row]))
            for row in np.flatnonzero(wrong).tolist()
        ]
        return Report(metrics, mistakes, classes)

    def label_of(self, answer: Row) -> list[str]:
        return answer["labels"]

    def claims(self, answer: Row) -> list[str]:
        return answer["labels"]

    def _names(self, cell: str) -> list[object]:
        return [cell] if cell in self.labels else parse_label_list(cell)
