"""What the models with named labels share: when a stored head fits the caller's labels."""

from pathlib import Path
from typing import Any, ClassVar, Self

import tensorflow as tf
from absl import logging

from bert_tf.checkpoints import names
from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.checkpoints.folder import Checkpoint, Weights
from bert_tf.checkpoints.heads import placeholder_labels, stored_labels, stored_task
from bert_tf.data.labels import label_names
from bert_tf.errors import InputError, listing
from bert_tf.tasks.task_model import TaskModel
from bert_tf.tokenization.tokenizer import Tokenizer


class LabelModel(TaskModel):
    """Its head is a dense layer with an output for each named label."""

    description: ClassVar[str]

    def __init__(self, encoder: BertEncoder, tokenizer: Tokenizer, labels: Any, **settings: Any) -> None:
        super().__init__(encoder, tokenizer, labels=label_names(labels), **settings)

    @classmethod
    def from_pretrained(cls, name_or_folder: str | Path, labels: Any = None, **settings: Any) -> Self:
        """Load from the Hub, a model folder or Google's TF1 files; `max_length` and the like may be given too.

        A stored head is kept if `labels` is left out, names the same labels, or names a head that had no names.
        Other labels get a new head.
        """
        return cls.from_checkpoint(Checkpoint(name_or_folder), labels, **settings)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, labels: Any = None, **settings: Any) -> Self:
        stored = stored_labels(checkpoint) if cls.has_head(checkpoint) else []
        if labels is None and not stored:
            raise InputError(
                f"{checkpoint.name} has no head for {cls.description}; fine-tune it first, giving it labels."
                f' Its own task is "{stored_task(checkpoint)}"'
            )
        labels = label_names(stored if labels is None else labels)
        keeps_head = sorted(labels) == sorted(stored) or stored == placeholder_labels(len(labels))
        if stored and not keeps_head:
            logging.warning("%s has other labels (%s), so a new head is made.", checkpoint.name, listing(stored))
        model = cls._assemble(checkpoint, keeps_head, {**settings, "labels": labels})
        if sorted(labels) == sorted(stored):
            for weight in model.classifier.weights:
                weight.assign(tf.gather(weight.value, [stored.index(label) for label in labels], axis=-1))
        return model

    def _build_head(self) -> None:
        self.classifier = self._new_dense(len(self.labels), "classifier")

    def _head_weights(self) -> Weights:
        return names.layer_weights("classifier", self.classifier)

    def _head_description(self) -> dict[str, Any]:
        return {"id2label": dict(enumerate(self.labels)), "label2id": {name: at for at, name in enumerate(self.labels)}}
