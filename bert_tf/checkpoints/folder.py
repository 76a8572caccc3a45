"""The model folder: laid out for Hugging Face transformers, plus our own `bert_tf.json`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf

from bert_tf.checkpoints import names
from bert_tf.checkpoints.config_file import parse_config
from bert_tf.checkpoints.hub import locate, read_json, write_json
from bert_tf.checkpoints.tensors import open_tensors
from bert_tf.checkpoints.versions import read_stamp, write_stamp
from bert_tf.checkpoints.vocabulary import write_vocabulary
from bert_tf.errors import InputError, listing
from bert_tf.staging import staging_folder
from bert_tf.tokenization.tokenizer import Tokenizer

Weights = Mapping[str, keras.Variable]


class Checkpoint:
    """A pretrained model, opened but not yet read: from the Hub, a model folder or Google's TF1 files."""

    def __init__(self, name_or_folder: str | Path) -> None:
        self.name = str(name_or_folder)
        self.folder = locate(name_or_folder)
        files = [file for name in ("config.json", "bert_config.json") if (file := self.folder / name).is_file()]
        if not files:
            raise InputError(f"{self.name} is not a model folder, as it has neither config.json nor bert_config.json")
        self.description = read_json(files[0])
        self.config = parse_config(self.description, files[0])
        self.settings = read_stamp(self.folder)
        self.tensors = open_tensors(self.folder)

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


def write_folder(
    folder: Path, weights: Weights, tokenizer: Tokenizer, description: dict[str, Any], settings: dict[str, Any]
) -> None:
    """Write a new model folder, or replace the model's files in an existing one and keep the rest."""
    model_type = description["model_type"]
    tensors = {
        names.to_transformers(name, model_type): (tf.transpose(weight) if weight.name == "kernel" else weight).numpy()
        for name, weight in weights.items()
    }
    folder = folder.expanduser().resolve()
    with staging_folder(beside=folder if folder.is_dir() else folder.parent) as staged:
        write_json(staged / "config.json", {**description, "pad_token_id": tokenizer.pad_id})
        write_vocabulary(staged, tokenizer.vocabulary, tokenizer.config, model_type, settings["max_length"])
        write_stamp(staged, settings)
        safetensors.numpy.save_file(tensors, staged / "model.safetensors", metadata={"format": "pt"})
        # safetensors makes its file private, whatever the umask.
        (staged / "model.safetensors").chmod((staged / "config.json").stat().st_mode)
        if not folder.is_dir():
            staged.rename(folder)
            return
        # Without config.json the folder is refused, so a save that is cut short never passes for a model.
        # A tokenizer.json would outrank our vocab.txt in transformers.
        for stale in ("config.json", "tokenizer.json"):
            (folder / stale).unlink(missing_ok=True)
        for file in sorted(staged.iterdir(), key=lambda file: file.name == "config.json"):
            file.replace(folder / file.name)
