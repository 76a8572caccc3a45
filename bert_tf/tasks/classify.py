"""The model that gives a text, or a pair of texts, one label."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import keras
import numpy as np
import tensorflow as tf

from bert_tf.errors import InputError, RowError, log, printable
from bert_tf.modeling.heads import Head, PooledHead
from bert_tf.schema.classify import NO_LABEL, Classification
from bert_tf.schema.labels import label_ids
from bert_tf.settings import given
from bert_tf.tasks.fitting import KerasLoss, on_logits
from bert_tf.tasks.model import Answers, TaskModel
from bert_tf.tokenization.tokenizer import Features

_REVIEWED_BATCHES = 16


@keras.saving.register_keras_serializable(package="bert_tf")
class TextClassifier(TaskModel[Classification]):
    """Gives each text one of its labels. `predict` returns `label`, `score`, `probabilities` and `truncated`.

    >>> model = bert_tf.TextClassifier.from_pretrained("google/bert_uncased_L-2_H-128_A-2", labels=["ham", "spam"])
    >>> texts, labels = ["See you at noon", "Free entry, reply WIN"], ["ham", "spam"]
    >>> history = model.fit(texts, labels, epochs=20, learning_rate=1e-3, verbose=0)
    >>> model.predict(["Reply WIN for free"])["label"].tolist()
    ['spam']
    """

    task_type = Classification
    uses_pooler = adapts_defaults = True
    evaluates_answers = False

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
        """Load a classifier, or a pretrained encoder to fine-tune as one.

        Args:
            name_or_folder: A Hub name, a model folder, or a folder with Google's TF1 checkpoint.
            labels: The label names. A stored head is kept if they are left out, are its own in any order, or name a
                head that had no names. Other labels get a new head.
            max_length: Tokens that the encoder reads at once. By default the stored head's, or 512.
            pairs: Whether it reads two texts. If neither this nor the stored head says, `fit` settles it.
            threshold: Below this score, the label is "none of these". By default the stored one, or 0.
            pooling: "cls" or "mean". By default the stored head's; `fit` chooses for a new one.
            added_tokens: Words or markers to add to the vocabulary before training, each as one token.
        """
        settings = given(labels=labels, max_length=max_length, pairs=pairs, threshold=threshold, pooling=pooling)
        return cls.from_settings(name_or_folder, settings | given(added_tokens=added_tokens))

    def new_head(self) -> Head:
        return PooledHead(self.encoder, len(self.labels), self.task.pooling)

    def decode(self, values: tf.Tensor, features: Features) -> Answers:
        probabilities = tf.nn.softmax(values)
        best, score = tf.argmax(probabilities, axis=-1, output_type=tf.int32), tf.reduce_max(probabilities, axis=-1)
        if self.task.threshold:
            best = tf.where(score < self.task.threshold, self.task.answers.index(NO_LABEL), best)
        return {"label": tf.gather(self.task.answers, best), "score": score, "probabilities": probabilities}

    def compile(
        self, optimizer: keras.Optimizer | str | None = None, loss: KerasLoss | None = None, **kwargs: object
    ) -> None:
        """Keras's `compile`. What is left out keeps its default: the recipe's optimizer, cross-entropy, accuracy.

        Losses and metrics get label indices and logits.
        """
        loss = on_logits(loss, keras.losses.SparseCategoricalCrossentropy)
        super().compile(optimizer=optimizer, loss=loss, **{"metrics": ["accuracy"], **kwargs})

    def weights_by_target(self, class_weight: Mapping[str | int, float]) -> dict[int, float]:
        try:
            ids = label_ids(class_weight, self.labels).tolist()
        except RowError as error:
            raise InputError(f"class_weight: {error.problem}") from None
        return dict.fromkeys(range(len(self.labels)), 1.0) | dict(zip(ids, class_weight.values(), strict=True))

    def review_training(self, batches: tf.data.Dataset) -> None:
        predicted: list[int] = []
        true: set[int] = set()
        for features, targets, *_ in batches.take(_REVIEWED_BATCHES):
            predicted += np.argmax(self(features), axis=-1).tolist()
            true.update(targets.numpy().tolist())
            if len(set(predicted)) > 1:
                return
        if len(true) > 1:
            log.warning(
                'The model predicts "%s" for all of %d sampled training texts, so it has learnt little.'
                " Check that the labels follow from the texts, and that any stated steps and rate suit the data.",
                printable(self.labels[predicted[0]]),
                len(predicted),
            )
