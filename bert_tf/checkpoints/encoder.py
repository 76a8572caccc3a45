"""The encoder together with its pretrained weights."""

from pathlib import Path
from typing import Any, Self

import keras
from absl import logging

from bert_tf.checkpoints import names
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.errors import InputError, listing
from bert_tf.modeling.encoder import Encoder


@keras.saving.register_keras_serializable(package="bert_tf")
class BertEncoder(Encoder):
    """BERT as a Keras layer over padded `[batch, length]` inputs. `BertEncoder(config)` has random weights.

    >>> name = "google/bert_uncased_L-2_H-128_A-2"
    >>> encoder, tokenizer = bert_tf.BertEncoder.from_pretrained(name), bert_tf.Tokenizer.from_pretrained(name)
    >>> encoder(tokenizer(["Hello, world"]))["sequence_output"].shape
    TensorShape([1, 5, 128])
    """

    origin: str | None = None  # The Hub name or the folder that the weights came from.

    @classmethod
    def from_pretrained(cls, name_or_folder: str | Path, **kwargs: Any) -> Self:
        """Load from the Hub, a model folder or Google's TF1 files. There is a pooler if the checkpoint has one."""
        return cls.from_checkpoint(Checkpoint(name_or_folder, with_tokenizer=False), **kwargs)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, pooler: bool | None = None, **kwargs: Any) -> Self:
        """With `pooler=True`, a checkpoint that has none gets a new one."""
        stored_pooler = checkpoint.has_layer(names.POOLER)
        encoder = cls(checkpoint.config, pooler=stored_pooler if pooler is None else pooler, randomize=False, **kwargs)
        weights = names.encoder_weights(encoder)
        if pooler and not stored_pooler:
            logging.warning("%s has no pooler, so a new one starts from random weights.", checkpoint.name)
            weights = {name: weight for name, weight in weights.items() if not name.startswith(names.POOLER)}
        # Tensors named `*_ids` are index buffers that old transformers releases saved.
        stored = [name for name in checkpoint.tensors if name.startswith(("embeddings.", "encoder."))]
        if unused := [name for name in stored if name not in weights and not name.endswith("_ids")]:
            raise InputError(
                f"{checkpoint.name} has tensors that its config has no place for: {listing(sorted(unused), 4)}"
            )
        checkpoint.restore(weights)
        encoder.origin = (
            str(checkpoint.folder.resolve()) if Path(checkpoint.name).expanduser().is_dir() else checkpoint.name
        )
        return encoder
