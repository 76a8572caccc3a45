"""Reads single settings from a model's JSON files, and refuses by name those that we do not implement."""

import json
from collections.abc import Mapping
from pathlib import Path

from bert_tf.errors import InputError
from bert_tf.formats import Settings, read_json

MODULES_FILE = "modules.json"
ENCODING_FILE = "sentence_bert_config.json"


def refuse_other_values(values: Settings, supported: Mapping[str, object], source: Path) -> None:
    """A key may also be absent or null. Where only null is supported, so are false and an empty list or object."""
    for key, wanted in supported.items():
        found = values.get(key)
        is_off = found is False or found in ([], {})
        if found is not None and found != wanted and not (wanted is None and is_off):
            remedy = "" if wanted is None else f"; only {json.dumps(wanted)} is"
            raise InputError(f"{source}: {key}={found!r:.200} is not supported{remedy}")


def count_in(values: Settings, key: str, source: Path) -> int | None:
    """A positive whole number, if it is stated. transformers writes "no limit" as 1e30."""
    if (count := values.get(key)) is None:
        return None
    if type(count) not in (int, float) or not count >= 1 or count % 1:
        raise InputError(f"{source}: {key} must be a positive whole number, not {count!r:.60}")
    return int(count)


def encoding_settings(folder: Path) -> tuple[Settings, Path]:
    """How sentence-transformers feeds the encoder, and the file that says so. Old releases named it after the model."""
    files = [folder / ENCODING_FILE, *sorted(folder.glob("sentence_*_config.json"))]
    file = next(filter(Path.is_file, files), files[0])
    return read_json(file) if (folder / MODULES_FILE).is_file() else {}, file


def stated_length(folder: Path) -> int | None:
    """The length at which sentence-transformers, or else transformers, cuts this model's texts."""
    (encoding, encoding_file), file = encoding_settings(folder), folder / "tokenizer_config.json"
    tokenizer = read_json(file)
    return (
        count_in(encoding, "max_seq_length", encoding_file)
        or count_in(tokenizer, "model_max_length", file)
        or count_in(tokenizer, "max_len", file)
    )
