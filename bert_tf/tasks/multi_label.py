"""The model that gives a text any number of labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import keras
import tensorflow as tf

from bert_tf.checkpoints.sentence_transformers import describe_activation
from bert_tf.modeling.heads import Head, PooledHead
from bert_tf.schema.multi_label import MultiLabelClassification
from bert_tf.settings import Settings, given
from bert_tf.tasks.fitting import KerasLoss, on_logits
from bert_tf.tasks.model import Answers, TaskModel
from bert_tf.tokenization import ragged
from bert_tf.tokenization.tokenizer import Features
from bert_tf.training.linear import Sample, best_thresholds


@keras.saving.register_keras_serializable(package="bert_tf")
class MultiLabelClassifier(TaskModel[MultiLabelClassification]):
    """Gives each text every label whose probability reaches its threshold, the likeliest first.

    >>> name = "google/bert_uncased_L-2_H-128_A-2"
    >>> model = bert_tf.MultiLabelClassifier.from_pretrained(name, labels=["late", "broken"])
    >>> texts, labels = ["Came late", "Late, and in pieces", "All good"], [["late"], ["late", "broken"], []]
    >>> history = model.fit(texts, labels, epochs=40, learning_rate=1e-3, verbose=0)
    >>> [sorted(row["labels"]) for row in model.predict_rows(texts)]
    [['late'], ['broken', 'late'], []]
    """

    task_type = MultiLabelClassification
    uses_pooler = adapts_defaults = True

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | Path,
        labels: Sequence[str | int] | None = None,
        *,
        max_length: int | None = None,
        pairs: bool | None = None,
        threshold: float | None = None,
        pooling: str | None = None,
        added_tokens: Sequence[str] | None = None,
    ) -> Self:
        """Load a multi-label classifier, or a pretrained encoder to fine-tune as one.

        Args:
            name_or_folder: A Hub name, a model folder, or a folder with Google's TF1 checkpoint.
            labels: The label names. A stored head is kept if they are left out, are its own in any order, or name a
                head that had no names. Other labels get a new head.
            max_length: Tokens that the encoder reads at once. By default the stored head's, or 512.
            pairs: Whether it reads two texts. If neither this nor the stored head says, `fit` settles it.
            threshold: The probability from which any label is given. By default `fit` finds one for each label.
            pooling: "cls" or "mean". By default the stored head's; `fit` chooses for a new one.
            added_tokens: Words or markers to add to the vocabulary before training, each as one token.
        """
        settings = given(labels=labels, max_length=max_length, pairs=pairs, threshold=threshold, pooling=pooling)
        return cls.from_settings(name_or_folder, settings | given(added_tokens=added_tokens))

    def new_head(self) -> Head:
        return PooledHead(self.encoder, len(self.labels), self.task.pooling)

    def tune_on(self, logits: Sample) -> None:
        if self.task.thresholds:
            self.change_settings(
                {"thresholds": dict(zip(self.labels, best_thresholds(logits).round(3).tolist(), strict=True))}
            )

    def decode(self, values: tf.Tensor, features: Features) -> Answers:
        probabilities = tf.nn.sigmoid(values)
        is_given = probabilities >= self.task.label_thresholds
        scores, order = tf.math.top_k(tf.where(is_given, probabilities, 0.0), len(self.labels))
        count = ragged.count_true(is_given)
        return {
            "labels": ragged.padded_names(self.labels, ragged.real_cells(order, count)[0], count),
            "scores": ragged.padded(ragged.real_cells(scores, count)[0], count),
            "count": count,
            "probabilities": probabilities,
        }

    def descriptions(self) -> Settings:
        return {"config.json": super().descriptions()["config.json"] | describe_activation(self.task.activation)}

    def compile(
        self, optimizer: keras.Optimizer | str | None = None, loss: KerasLoss | None = None, **kwargs: object
    ) -> None:
        """The default loss is binary cross-entropy. Losses and metrics get rows of zeros and ones, and logits."""
        super().compile(optimizer=optimizer, loss=on_logits(loss, keras.losses.BinaryCrossentropy), **kwargs)
