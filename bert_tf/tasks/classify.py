"""Classification of a text, or of a pair of texts, from the pooled `[CLS]` state."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from absl import logging

from bert_tf.checkpoints import names
from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.checkpoints.folder import Checkpoint, Weights
from bert_tf.data.batching import Features, encoder_inputs, in_length_groups
from bert_tf.data.labels import label_ids, label_name
from bert_tf.errors import InputError, listing
from bert_tf.modeling.dropout import Dropout
from bert_tf.modeling.layers import Dense
from bert_tf.tasks.answers import Answers
from bert_tf.tasks.task_model import TaskModel
from bert_tf.tokenization.tokenizer import Tokenizer

_HEAD = "classifier"
_REVIEWED_BATCHES = 16


@keras.saving.register_keras_serializable(package="bert_tf")
class TextClassifier(TaskModel):
    """Gives each text one of its labels. `predict` returns `label`, `score`, `probabilities` and `truncated`.

    >>> model = bert_tf.TextClassifier.from_pretrained("google/bert_uncased_L-2_H-128_A-2", labels=["ham", "spam"])
    >>> texts, labels = ["See you at noon", "Free entry, reply WIN"], ["ham", "spam"]
    >>> history = model.fit(texts, labels, epochs=20, learning_rate=1e-3, verbose=0)
    >>> model.predict(["Reply WIN for free"])["label"].tolist()
    ['spam']
    """

    task = "classify"
    transformers_head = "ForSequenceClassification"

    def __init__(self, encoder: BertEncoder, tokenizer: Tokenizer, labels: Sequence[Any], **kwargs: Any) -> None:
        super().__init__(encoder, tokenizer, **kwargs)
        if encoder.pooler is None:
            raise InputError("a classifier needs an encoder with a pooler")
        self._labels = _label_names(labels)
        self.classifier = Dense(
            encoder.config.hidden_size, len(self.labels), encoder.config, dtype="float32", name=_HEAD
        )
        self.built = True

    @classmethod
    def from_pretrained(cls, name_or_folder: str | Path, labels: Sequence[Any] | None = None, **kwargs: Any) -> Self:
        """Load from the Hub, a model folder or Google's TF1 files; `max_length` and `pairs` may be given too.

        A stored head is kept if `labels` is left out, names the same labels, or names a head that had no names.
        Other labels get a new head.
        """
        return cls.from_checkpoint(Checkpoint(name_or_folder), labels, **kwargs)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, labels: Sequence[Any] | None = None, **kwargs: Any) -> Self:
        stored = stored_labels(checkpoint)
        if labels is None and not stored:
            stated = {
                key: value for key in ("architectures", "problem_type") if (value := checkpoint.description.get(key))
            }
            raise InputError(
                f"{checkpoint.name} has no head for single-label classification; fine-tune it first, giving it labels."
                + (f" Its config says: {stated}" if stated else "")
            )
        labels = _label_names(stored if labels is None else labels)
        keeps_head = sorted(labels) == sorted(stored) or stored == _placeholders(len(labels))
        if keeps_head:
            settings = {"max_length": checkpoint.config.max_position_embeddings, **checkpoint.settings}
            kwargs = {name: settings.get(name) for name in ("max_length", "pairs")} | kwargs
        elif stored:
            logging.warning("%s has other labels (%s), so a new head is made.", checkpoint.name, listing(stored))

        encoder = BertEncoder.from_checkpoint(checkpoint, pooler=True)
        model = cls(encoder, Tokenizer.from_pretrained(checkpoint.folder), labels, **kwargs)
        if keeps_head:
            checkpoint.restore({**model._head_weights(), **names.layer_weights(names.POOLER, encoder.pooler)})
            if sorted(labels) == sorted(stored):
                for weight in model.classifier.weights:
                    weight.assign(tf.gather(weight.value, [stored.index(label) for label in labels], axis=-1))
        return model

    @property
    def labels(self) -> list[str]:
        """The label names, in the order of `probabilities`."""
        return list(self._labels)

    def call(self, inputs: Features, training: bool = False, dropout: Dropout | None = None) -> tf.Tensor:
        """From the tokenizer's output to logits, `[batch, labels]`."""
        dropout = dropout or self.encoder.new_dropout(training)
        first_column = tf.zeros_like(inputs["token_ids"][:, :1])
        pooled = self.encoder({**inputs, "positions": first_column}, dropout=dropout)["pooled_output"]
        config = self.encoder.config
        rate = config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout
        return tf.cast(self.classifier(dropout(pooled, rate)), tf.float32)

    def answer_from_tokens(self, features: Features) -> Answers:
        probabilities = tf.nn.softmax(in_length_groups(self, encoder_inputs(features), len(self.labels)))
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
        super().compile(optimizer=optimizer, loss=_on_logits(loss), **{"metrics": ["accuracy"], **kwargs})

    def settings(self) -> dict[str, Any]:
        return {**super().settings(), "labels": self.labels}

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "labels": self.labels}

    def _targets(self, labels: np.ndarray) -> np.ndarray:
        if labels.ndim == 0 or labels.size != len(labels):
            raise InputError(
                f"expected one label name or index for each text, but the labels have shape {labels.shape}"
            )
        return label_ids(labels.ravel(), self.labels)

    def _weights_by_target(self, class_weight: Mapping[Any, float]) -> dict[int, float]:
        ids = label_ids(class_weight, self.labels, where=lambda _: "class_weight").tolist()
        return dict.fromkeys(range(len(self.labels)), 1.0) | dict(zip(ids, class_weight.values(), strict=True))

    def _head_weights(self) -> Weights:
        return names.layer_weights(_HEAD, self.classifier)

    def _head_description(self) -> dict[str, Any]:
        return {
            "problem_type": "single_label_classification",
            "id2label": dict(enumerate(self.labels)),
            "label2id": {label: index for index, label in enumerate(self.labels)},
        }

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


def stored_labels(checkpoint: Checkpoint) -> list[str]:
    """The labels of a checkpoint's head, or none if that is not a single-label classifier of whole texts."""
    description = checkpoint.description
    architectures = description.get("architectures") or []
    if description.get("problem_type") not in (None, "single_label_classification"):
        return []
    if architectures and not architectures[0].endswith(TextClassifier.transformers_head):
        return []
    if not architectures and not checkpoint.has_layer(_HEAD):
        return []
    if names_by_id := description.get("id2label"):
        labels = [label_name(names_by_id[index]) for index in sorted(names_by_id, key=int)]
    else:
        bias = checkpoint.tensors.get(f"{_HEAD}.bias")
        labels = _placeholders(len(bias()) if bias else 2)
    return labels if len(labels) > 1 else []


def _placeholders(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]


def _label_names(labels: Sequence[Any]) -> list[str]:
    label_names = [] if isinstance(labels, str | int) else [label_name(label) for label in labels]
    if len(set(label_names)) < max(len(label_names), 2):
        raise InputError(f"labels must list two or more distinct names, not: {listing(label_names) or repr(labels)}")
    return label_names


def _on_logits(loss: Any) -> Any:
    """Keras's cross-entropy expects probabilities unless told otherwise, and would silently mistrain on logits."""
    if loss in (None, "sparse_categorical_crossentropy", keras.losses.sparse_categorical_crossentropy):
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    loss = keras.losses.get(loss)
    if isinstance(loss, keras.losses.SparseCategoricalCrossentropy):
        return type(loss).from_config({**loss.get_config(), "from_logits": True})
    name = getattr(loss, "name", None) or getattr(loss, "__name__", "")
    if "crossentropy" in name and loss.__module__.startswith("keras."):
        raise InputError(f"{name} does not fit label indices and logits; use sparse_categorical_crossentropy")
    return loss
