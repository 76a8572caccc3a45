"""Classification in which a text has any number of labels."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.data.batching import Features, in_length_groups
from bert_tf.data.labels import label_id_lists
from bert_tf.data.texts import Columns
from bert_tf.errors import InputError
from bert_tf.readers.cells import parse_label_list
from bert_tf.tasks.answering import Answerer
from bert_tf.tasks.label_model import LabelModel
from bert_tf.tasks.pooled import TextModel
from bert_tf.tasks.reports import Mistake, Report, class_score
from bert_tf.tasks.task import Answers, TextTask
from bert_tf.training.losses import on_logits


@dataclasses.dataclass(frozen=True, kw_only=True)
class MultiLabelClassification(TextTask):
    name = "multi_label"
    metrics = ("accuracy", "f1", "macro_f1")
    listed = ("labels", "scores")

    labels: list[str]
    threshold: float = 0.5

    def __post_init__(self) -> None:
        if not 0 < self.threshold < 1:
            raise InputError(f"threshold must be between 0 and 1, not {self.threshold}")

    def truths(self, columns: Columns, y: Sequence[Any]) -> np.ndarray:
        """Each row lists its labels, or the rows are a matrix of zeros and ones with a column for each label."""
        cells = (row.decode() if isinstance(row, bytes) else row for row in y)
        rows = [self._names(row) if isinstance(row, str) else list(row) if np.iterable(row) else [row] for row in cells]
        if rows and all(len(row) == len(self.labels) and all(cell in (0, 1) for cell in row) for row in rows):
            return np.array(rows, np.float32)
        truths = np.zeros((len(rows), len(self.labels)), np.float32)
        for row, ids in zip(truths, label_id_lists(rows, self.labels), strict=True):
            row[ids] = 1
        return truths

    def report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        probabilities = model.all_answers_to(columns)["probabilities"]
        true, predicted, labels = truths > 0, probabilities >= np.float32(self.threshold), np.array(self.labels)
        counts = np.stack([true & predicted, true, predicted]).sum(axis=1)  # [hits, actual and guessed, labels]
        classes = {label: class_score(*found) for label, found in zip(self.labels, counts.T, strict=True)}
        wrong, errors = (true != predicted).any(axis=1), np.abs(truths - probabilities).max(axis=1)
        metrics = {
            "accuracy": float(1 - wrong.mean()),
            "f1": class_score(*counts.sum(axis=1)).f1,
            "macro_f1": float(np.mean([score.f1 for score in classes.values()])),
            "examples": len(true),
        }
        mistakes = [
            Mistake(row, labels[true[row]].tolist(), labels[predicted[row]].tolist(), float(errors[row]))
            for row in np.flatnonzero(wrong).tolist()
        ]
        return Report(metrics, mistakes, classes)

    def _names(self, cell: str) -> list[object]:
        return [cell] if cell in self.labels else parse_label_list(cell)


@keras.saving.register_keras_serializable(package="bert_tf")
class MultiLabelClassifier(LabelModel, TextModel):
    """Gives each text every label whose probability reaches `threshold`, the likeliest first.

    >>> name = "google/bert_uncased_L-2_H-128_A-2"
    >>> model = bert_tf.MultiLabelClassifier.from_pretrained(name, labels=["late", "broken"])
    >>> texts, labels = ["Came late", "Late, and in pieces", "All good"], [["late"], ["late", "broken"], []]
    >>> history = model.fit(texts, labels, epochs=40, learning_rate=1e-3, verbose=0)
    >>> [sorted(row["labels"]) for row in model.predict_rows(texts)]
    [['late'], ['broken', 'late'], []]
    """

    task_type = MultiLabelClassification
    description = "multi-label classification"

    def answer_from_tokens(self, features: Features) -> Answers:
        probabilities = tf.nn.sigmoid(in_length_groups(self, features, len(self.labels)))
        scores, order = tf.math.top_k(probabilities, len(self.labels))
        count = ragged.count_true(scores >= self.task.threshold)
        return {
            "labels": ragged.padded_names(self.labels, ragged.real_cells(order, count)[0], count),
            "scores": ragged.padded(ragged.real_cells(scores, count)[0], count),
            "count": count,
            "probabilities": probabilities,
            "truncated": features["truncated"],
        }

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """The default loss is binary cross-entropy. Losses and metrics get rows of zeros and ones, and logits."""
        super().compile(optimizer=optimizer, loss=on_logits(loss, keras.losses.BinaryCrossentropy), **kwargs)

    def _head_description(self) -> dict[str, Any]:
        return {"problem_type": "multi_label_classification", **super()._head_description()}
