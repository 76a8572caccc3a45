"""`bert_tf.json`: what a model folder or an export says about itself, under a format version."""

from pathlib import Path
from typing import Any

from bert_tf.checkpoints.hub import read_json, write_json
from bert_tf.errors import InputError

FILE_NAME = "bert_tf.json"
FORMAT_VERSION = 1


def read_stamp(folder: Path) -> dict[str, Any]:
    """Return the stored settings, or nothing for a folder that another library wrote."""
    values = read_json(folder / FILE_NAME)
    if values and (version := values.pop("format_version", None)) != FORMAT_VERSION:
        raise InputError(
            f"{folder / FILE_NAME} has format version {version}, and this release reads {FORMAT_VERSION};"
            " upgrade bert-tf"
        )
    return values


def write_stamp(folder: Path, settings: dict[str, Any]) -> None:
    write_json(folder / FILE_NAME, {"format_version": FORMAT_VERSION, **settings})
