"""The model folder: laid out for Hugging Face transformers, plus our own `bert_tf.json`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf

from bert_tf import storage
from bert_tf.checkpoints import adapters, names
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
            raise InputError(
                f"{self.name} is not a model folder, as it has neither config.json nor bert_config.json."
                " In place of an export, give the folder that it was made from"
            )
        self.description = read_json(files[0])
        self.config = parse_config(self.description, files[0])
        self.settings = read_stamp(self.folder)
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


def stored_tensors(weights: Weights, model_type: str) -> dict[str, np.ndarray]:
    return {names.to_transformers(name, model_type): names.as_stored(weight) for name, weight in weights.items()}


def write_folder(
    folder: str | Path,
    tensors: dict[str, np.ndarray],
    tokenizer: Tokenizer,
    descriptions: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    """Write a new model folder, or replace the model's files in an existing one and keep the rest.

    `descriptions` are JSON files by name, among them `config.json`.
    """
    if storage.is_remote(folder):
        with storage.published(folder, last="config.json") as local:
            return write_folder(local, tensors, tokenizer, descriptions, settings)
    config = {**descriptions["config.json"], "pad_token_id": tokenizer.pad_id}
    folder = Path(folder).expanduser().resolve()
    is_adapter = adapters.CONFIG_FILE in descriptions
    if (folder / "config.json").is_file() and adapters.is_adapter(folder) != is_adapter:
        raise InputError(f"{folder} holds {'a whole model' if is_adapter else 'an adapter'}; give another folder")
    with staging_folder(beside=folder if folder.is_dir() else folder.parent) as staged:
        for name, values in {**descriptions, "config.json": config}.items():
            write_json(staged / name, values)
        write_vocabulary(staged, tokenizer.vocabulary, tokenizer.config, config["model_type"], settings["max_length"])
        write_stamp(staged, settings)
        weights_file = staged / (adapters.WEIGHTS_FILE if is_adapter else "model.safetensors")
        safetensors.numpy.save_file(tensors, weights_file, metadata={"format": "pt"})
        # safetensors makes its file private, whatever the umask.
        weights_file.chmod((staged / "config.json").stat().st_mode)
        if not folder.is_dir():
            staged.rename(folder)
            return
        # Without config.json the folder is refused, so a save that is cut short never passes for a model.
        # A tokenizer.json would outrank our vocab.txt in transformers, and modules.json would describe another model.
        for stale in ("config.json", "tokenizer.json", "modules.json"):
            (folder / stale).unlink(missing_ok=True)
        for file in sorted(staged.rglob("*.*"), key=lambda file: file == staged / "config.json"):
            (target := folder / file.relative_to(staged)).parent.mkdir(exist_ok=True)
            file.replace(target)
