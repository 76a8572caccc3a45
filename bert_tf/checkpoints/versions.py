"""What a model folder, an export, a prepared corpus or a checkpoint says about itself, under a format version."""

from pathlib import Path
from typing import Any

from bert_tf.checkpoints.hub import read_json, write_json
from bert_tf.errors import InputError

FILE_NAME = "bert_tf.json"
FORMAT_VERSION = 1


def read_stamp(folder: Path, name: str = FILE_NAME) -> dict[str, Any]:
    """Return the stored settings, or nothing for a folder that another library wrote."""
    return unstamped(read_json(folder / name), str(folder / name))


def write_stamp(folder: Path, settings: dict[str, Any], name: str = FILE_NAME) -> None:
    write_json(folder / name, stamped(settings))


def stamped(settings: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, **settings}


def unstamped(values: dict[str, Any], source: str) -> dict[str, Any]:
    if values and (version := values.pop("format_version", None)) != FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade bert-tf"
        )
    return values
