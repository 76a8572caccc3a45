"""Classification of a text, or of a pair of texts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import logging

from bert_tf.data.batching import Features, in_length_groups
from bert_tf.data.labels import label_ids
from bert_tf.data.texts import Columns
from bert_tf.errors import InputError, RowError
from bert_tf.tasks.answering import Answerer
from bert_tf.tasks.label_model import LabelModel
from bert_tf.tasks.metrics import classification_metrics
from bert_tf.tasks.pooled import TextModel
from bert_tf.tasks.reports import Mistake, Report, class_score, count_confusion
from bert_tf.tasks.task import Answers, TextTask
from bert_tf.training.losses import on_logits

_REVIEWED_BATCHES = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class Classification(TextTask):
    name = "classify"
    metrics = ("accuracy", "f1", "matthews")
    has_classes = True

    labels: list[str]

    def truths(self, columns: Columns, y: Sequence[Any]) -> np.ndarray:
        labels = np.asarray(y, dtype=object)
        if labels.size != len(labels):
            raise InputError(
                f"expected one label name or index for each text, but the labels have shape {labels.shape}"
            )
        return label_ids(labels.ravel(), self.labels)

    def report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        probabilities = model.all_answers_to(columns)["probabilities"]
        predicted = probabilities.argmax(axis=-1)
        confusion = count_confusion(truths, predicted, self.labels)
        counts = zip(confusion.counts.diagonal(), confusion.counts.sum(1), confusion.counts.sum(0), strict=True)
        mistakes = [
            Mistake(row, self.labels[truths[row]], self.labels[predicted[row]], float(probabilities[row].max()))
            for row in np.flatnonzero(predicted != truths).tolist()
        ]
        classes = {label: class_score(*found) for label, found in zip(self.labels, counts, strict=True)}
        return Report(classification_metrics(truths, predicted, len(self.labels)), mistakes, classes, confusion)


@keras.saving.register_keras_serializable(package="bert_tf")
class TextClassifier(LabelModel, TextModel):
    """Gives each text one of its labels. `predict` returns `label`, `score`, `probabilities` and `truncated`.

    >>> model = bert_tf.TextClassifier.from_pretrained("google/bert_uncased_L-2_H-128_A-2", labels=["ham", "spam"])
    >>> texts, labels = ["See you at noon", "Free entry, reply WIN"], ["ham", "spam"]
    >>> history = model.fit(texts, labels, epochs=20, learning_rate=1e-3, verbose=0)
    >>> model.predict(["Reply WIN for free"])["label"].tolist()
    ['spam']
    """

    task_type = Classification
    description = "single-label classification"
    evaluates_answers = False

    def answer_from_tokens(self, features: Features) -> Answers:
        probabilities = tf.nn.softmax(in_length_groups(self, features, len(self.labels)))
        return {
            "label": tf.gather(self.labels, tf.argmax(probabilities, axis=-1)),
            "score": tf.reduce_max(probabilities, axis=-1),
            "probabilities": probabilities,
            "truncated": features["truncated"],
        }

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Keras's `compile`. What is left out keeps its default: the recipe's optimizer, cross-entropy, accuracy.

        Losses and metrics get label indices and logits.
        """
        loss = on_logits(loss, keras.losses.SparseCategoricalCrossentropy)
        super().compile(optimizer=optimizer, loss=loss, **{"metrics": ["accuracy"], **kwargs})

    def _weights_by_target(self, class_weight: Mapping[Any, float]) -> dict[int, float]:
        try:
            ids = label_ids(class_weight, self.labels).tolist()
        except RowError as error:
            raise InputError(f"class_weight: {error.problem}") from None
        return dict.fromkeys(range(len(self.labels)), 1.0) | dict(zip(ids, class_weight.values(), strict=True))

    def _head_description(self) -> dict[str, Any]:
        return {"problem_type": "single_label_classification", **super()._head_description()}

    def _review_training(self, batches: tf.data.Dataset) -> None:
        predicted: list[int] = []
        true: set[int] = set()
        for features, targets, *_ in batches.take(_REVIEWED_BATCHES):
            predicted += np.argmax(self(features), axis=-1).tolist()
            true.update(targets.numpy().tolist())
            if len(set(predicted)) > 1:
                return
        if len(true) > 1:
            logging.warning(
                'The model predicts "%s" for all of %d sampled training texts, so it has learnt little.'
                " Try more epochs, another learning rate or class weights.",
                self.labels[predicted[0]],
                len(predicted),
            )
