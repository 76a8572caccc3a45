"""The model folder: laid out for Hugging Face transformers, plus our own `bert_tf.json`."""

from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from bert_tf import formats
from bert_tf.checkpoints import adapters
from bert_tf.checkpoints.config_file import parse_config
from bert_tf.checkpoints.hub import locate
from bert_tf.checkpoints.tensors import open_tensors
from bert_tf.errors import InputError, listing
from bert_tf.formats import read_json

Weights = Mapping[str, keras.Variable]


class Checkpoint:
    """A pretrained model, opened but not yet read: from the Hub, a model folder or Google's TF1 files."""

    def __init__(self, name_or_folder: str | Path) -> None:
        self.name = str(name_or_folder)
        self.folder = locate(name_or_folder)
        files = [file for name in ("config.json", "bert_config.json") if (file := self.folder / name).is_file()]
        if not files:
            raise InputError(
                f"{self.name} is not a model folder, as it has neither config.json nor bert_config.json."
                " In place of an export, give the folder that it was made from"
            )
        self.description = read_json(files[0])
        self.config = parse_config(self.description, files[0])
        self.settings = (formats.ADAPTER if adapters.is_adapter(self.folder) else formats.MODEL_FOLDER).read(
            self.folder
        )
        self.tensors = (
            adapters.open_adapted(self.folder) if adapters.is_adapter(self.folder) else open_tensors(self.folder)
        )

    def has_layer(self, name: str) -> bool:
        return any(tensor.startswith(f"{name}.") for tensor in self.tensors)

    def restore(self, weights: Weights) -> None:
        """Fill every one of the weights, or say which tensor does not fit."""
        if missing := [name for name in weights if name not in self.tensors]:
            raise InputError(f"{self.name} lacks {listing(missing)}")
        for name, weight in weights.items():
            tensor = self.tensors[name]()
            transposed = weight.name == "kernel"
            expected = tuple(weight.shape)[:: -1 if transposed else 1]
            if tensor.shape != expected:
                raise InputError(f"{self.name}: {name} has shape {tensor.shape}, but its config needs {expected}")
            tensor = tensor.astype(np.float32, copy=False)
            weight.assign(tf.transpose(tensor) if transposed else tensor)
