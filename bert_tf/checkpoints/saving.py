"""Writes a model folder or an adapter."""

import filecmp
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bert_tf import formats, storage
from bert_tf.checkpoints import adapters, names
from bert_tf.checkpoints.folder import Weights
from bert_tf.checkpoints.vocabulary import write_vocabulary
from bert_tf.errors import InputError, listing
from bert_tf.formats import write_json
from bert_tf.tokenization.tokenizer import Tokenizer

_WEIGHTS_FILE = "model.safetensors"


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
    config = {**descriptions["config.json"], "pad_token_id": tokenizer.pad_id}
    is_adapter = adapters.CONFIG_FILE in descriptions
    with storage.replaced(folder, "config.json", formats.model_files_in(folder)) as staged:
        for name, values in {**descriptions, "config.json": config}.items():
            write_json(staged / name, values)
        write_vocabulary(staged, tokenizer.vocabulary, tokenizer.config, config["model_type"], settings["max_length"])
        (formats.ADAPTER if is_adapter else formats.MODEL_FOLDER).write(staged, settings)
        _check_place(folder, staged, is_adapter)
        weights_file = staged / (adapters.WEIGHTS_FILE if is_adapter else _WEIGHTS_FILE)
        safetensors.numpy.save_file(tensors, weights_file, metadata={"format": "pt"})
        # safetensors makes its file private, whatever the umask.
        weights_file.chmod((staged / "config.json").stat().st_mode)


def _check_place(folder: str | Path, staged: Path, is_adapter: bool) -> None:
    """Only a model of ours, of the same kind, is replaced. In any other folder, no file is lost."""
    kind = formats.kind_of(folder)
    if kind in (formats.Kind.ADAPTER if is_adapter else formats.Kind.MODEL, formats.Kind.UNFINISHED):
        return
    if kind:
        raise InputError(f"{folder} holds {kind}; give another folder")
    taken = formats.model_files_in(folder)
    with storage.fetched(folder, ["vocab.txt"]) as local:  # The model's own tokenizer may have been saved there first.
        if "vocab.txt" in taken and filecmp.cmp(local / "vocab.txt", staged / "vocab.txt", shallow=False):
            taken = [name for name in taken if name not in ("vocab.txt", "tokenizer_config.json")]
    if taken:
        raise InputError(f"{folder} holds {listing(taken)}, which saving would replace; give another folder")
