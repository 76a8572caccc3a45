"""Writes a model folder or an adapter."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from bert_tf import formats, storage
from bert_tf.checkpoints import adapters, names
from bert_tf.checkpoints.folder import Weights
from bert_tf.checkpoints.vocabulary import write_vocabulary
from bert_tf.errors import InputError
from bert_tf.formats import write_json
from bert_tf.staging import staging_folder
from bert_tf.tokenization.tokenizer import Tokenizer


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
        (formats.ADAPTER if is_adapter else formats.MODEL_FOLDER).write(staged, settings)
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
