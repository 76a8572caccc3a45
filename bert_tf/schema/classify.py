"""Classification of a text, or of a pair of texts."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bert_tf.errors import InputError, listing
from bert_tf.schema.inputs import Columns, Labels, Row
from bert_tf.schema.labels import discover_labels, label_ids
from bert_tf.schema.metrics import Mistake, Report, calibration_error, class_score, count_confusion, coverage
from bert_tf.schema.task import LabelTask, TextTask
from bert_tf.settings import Settings, setting

if TYPE_CHECKING:
    from bert_tf.readers.sources import Example
    from bert_tf.runtime.predictor import Predictor


NO_LABEL = "none of these"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(LabelTask, TextTask):
    name = serving_method = "classify"
    metrics = ("accuracy", "f1", "matthews")
    device_output = "probabilities"
    suits_mediapipe = True
    confidence = "score"
    description = "single-label classification"
    layout = "classify"
    has_classes = spreads_labels = True
    distribution = "classes"
    activation = "softmax"

    threshold: float = setting(0.0, f'Below this score, the label is "{NO_LABEL}".')

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 <= self.threshold <= 1:
            raise InputError(f"threshold must be from 0 to 1, not {self.threshold}")

    @property
    def answers(self) -> list[str]:
        """All that `label` can be."""
        return [*self.labels, NO_LABEL] if self.threshold and NO_LABEL not in self.labels else self.labels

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
        predicted, scores, names = probabilities.argmax(axis=-1), probabilities.max(axis=-1), self.answers
        is_right, is_unsure = predicted == targets, scores < np.float32(self.threshold)
        if self.threshold:
            predicted[is_unsure] = names.index(NO_LABEL)
        confusion = count_confusion(targets, predicted, names)
        counts = zip(confusion.counts.diagonal(), confusion.counts.sum(1), confusion.counts.sum(0), strict=True)
        mistakes = [
            Mistake(row, names[targets[row]], names[predicted[row]], float(scores[row]))
            for row in np.flatnonzero(predicted != targets).tolist()
        ]
        classes = {label: class_score(*found) for label, found in zip(self.labels, counts, strict=False)}
        metrics = classification_metrics(targets, predicted, len(self.labels))
        metrics["calibration_error"] = calibration_error(scores, is_right)
        metrics |= {"answered": float(1 - is_unsure.mean())} if self.threshold else {}
        return Report(metrics, mistakes, classes, confusion, coverage(scores, is_right))

    def claims(self, answer: Row) -> list[str]:
        return [answer["label"]]

    def gold_items(self, columns: Columns, targets: np.ndarray) -> list[set[Hashable]]:
        return [{self.labels[target]} for target in targets]

    def label_of(self, answer: Row) -> str:
        return self.labels[int(np.argmax(answer["probabilities"]))]


def classification_metrics(true: np.ndarray, predicted: np.ndarray, label_count: int) -> dict[str, float]:
    """Accuracy, Matthews correlation and F1.

    With two labels F1 is that of the second, as in GLUE. With more it is the mean over the labels that occur.
    The id `label_count` is no answer.
    """
    actual, guessed, hits = (
        np.bincount(ids, minlength=label_count + 1).astype(float) for ids in (true, predicted, true[true == predicted])
    )
    total = len(true)
    f1 = (2 * hits / np.maximum(actual + guessed, 1))[:label_count]
    spread = np.sqrt((total**2 - guessed @ guessed) * (total**2 - actual @ actual))
    return {
        "accuracy": float(hits.sum() / total),
        "f1": float(f1[1] if label_count == 2 else f1[(actual + guessed)[:-1] > 0].mean()),
        "matthews": float((hits.sum() * total - actual @ guessed) / spread) if spread else 0.0,
        "examples": total,
    }
