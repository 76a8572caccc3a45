"""Classification of a text, or of a pair of texts."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from bert_tf.errors import InputError, listing
from bert_tf.schema.inputs import Columns, Labels, Row
from bert_tf.schema.labels import discover_labels, label_ids
from bert_tf.schema.metrics import Mistake, Report, class_score, count_confusion
from bert_tf.schema.task import LabelTask, TextTask
from bert_tf.settings import Settings

if TYPE_CHECKING:
    from bert_tf.readers.sources import Example
    from bert_tf.runtime.predictor import Predictor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(LabelTask, TextTask):
    name = serving_method = "classify"
    metrics = ("accuracy", "f1", "matthews")
    description = "single-label classification"
    layout = "classify"
    has_classes = True
    distribution = "classes"

    @classmethod
    def labels_for(
        cls, examples: "Sequence[Example]", given: Sequence[str], named: Sequence[str], stored: list[str]
    ) -> list[str]:
        found = discover_labels(example.label for example in examples)
        if not given and len(found) > max(len(examples) * 0.8, 50):
            raise InputError(
                f"{len(examples)} rows have {len(found)} different labels ({listing(found, 3)}), so that column"
                " holds no classes; check --label_column, or give --task=regress"
            )
        return super().labels_for(examples, given, named, stored)

    def head_config(self) -> Settings:
        return {"problem_type": "single_label_classification", **super().head_config()}

    def targets(self, columns: Columns, y: Labels) -> np.ndarray:
        labels = np.asarray(y, dtype=object)
        if labels.size != len(labels):
            raise InputError(
                f"expected one label name or index for each text, but the labels have shape {labels.shape}"
            )
        return label_ids(labels.ravel(), self.labels)

    def report(self, model: "Predictor", columns: Columns, targets: np.ndarray) -> Report:
        probabilities = model.all_answers_to(columns)["probabilities"]
        predicted = probabilities.argmax(axis=-1)
        confusion = count_confusion(targets, predicted, self.labels)
        counts = zip(confusion.counts.diagonal(), confusion.counts.sum(1), confusion.counts.sum(0), strict=True)
        mistakes = [
            Mistake(row, self.labels[targets[row]], self.labels[predicted[row]], float(probabilities[row].max()))
            for row in np.flatnonzero(predicted != targets).tolist()
        ]
        classes = {label: class_score(*found) for label, found in zip(self.labels, counts, strict=True)}
        return Report(classification_metrics(targets, predicted, len(self.labels)), mistakes, classes, confusion)

    def label_of(self, answer: Row) -> str:
        return answer["label"]


def classification_metrics(true: np.ndarray, predicted: np.ndarray, label_count: int) -> dict[str, float]:
    """Accuracy, Matthews correlation and F1.

    With two labels F1 is that of the second, as in GLUE. With more it is the mean over the labels that occur.
    """
    actual, guessed, hits = (
        np.bincount(ids, minlength=label_count).astype(float) for ids in (true, predicted, true[true == predicted])
    )
    total = len(true)
    f1 = 2 * hits / np.maximum(actual + guessed, 1)
    spread = np.sqrt((total**2 - guessed @ guessed) * (total**2 - actual @ actual))
    return {
        "accuracy": float(hits.sum() / total),
        "f1": float(f1[1] if label_count == 2 else f1[actual + guessed > 0].mean()),
        "matthews": float((hits.sum() * total - actual @ guessed) / spread) if spread else 0.0,
        "examples": total,
    }
