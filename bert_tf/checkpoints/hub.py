"""Finds a model's files: a local folder, or a download from the Hugging Face Hub."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from bert_tf.errors import InputError

_DESCRIPTIONS = [
    *("config.json", "bert_tf.json", "adapter_config.json", "vocab.txt", "tokenizer*.json", "added_tokens.json"),
    *("modules.json", "sentence_bert_config.json", "*_Pooling/config.json"),
]
_WEIGHTS = [
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "adapter_model.safetensors",
]


def locate(name_or_folder: str | Path, weights: bool = True) -> Path:
    """Return the local folder of a model. A string that names no path is a Hub name."""
    path = Path(name_or_folder).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{name_or_folder} is a file; give the folder that holds the model")
    if isinstance(name_or_folder, Path):
        raise InputError(f"{name_or_folder}: no such folder")
    try:
        patterns = _DESCRIPTIONS + (_WEIGHTS if weights else [])
        return Path(huggingface_hub.snapshot_download(name_or_folder, allow_patterns=patterns))
    except hub_errors.HFValidationError as error:
        raise InputError(f"{name_or_folder}: no such folder") from error
    except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"{name_or_folder} is not a folder, and the Hugging Face Hub gave no such model ({reason})"
        ) from error
