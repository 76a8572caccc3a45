"""The `--out` folder of a training command. It holds checkpoints until the model is written."""

import re
from pathlib import Path

from bert_tf import storage
from bert_tf.errors import InputError
from bert_tf.staging import staging_folder

CHECKPOINTS, LOGS = "checkpoints", "logs"
_OURS = re.compile(r"step-\d{8,}|corpus-[0-9a-f]{16}|\.partial-.*|\.DS_Store")


def check_out(out: str, is_resumable: bool = True) -> None:
    """Refuses a folder with other things in it. Finds one that cannot be written before the training, not after it."""
    names = {name for name in storage.names_in(out) if not name.startswith(".")}
    if "config.json" in names:
        raise InputError(f"{out} already exists, and holds a finished model; give another folder, or delete it")
    path = Path(out).expanduser()
    held = storage.names_in(storage.join(out, CHECKPOINTS))
    is_begun = is_resumable and all(map(_OURS.fullmatch, held)) and (held or names <= {CHECKPOINTS, LOGS})
    if path.is_file() or (names and not is_begun):
        raise InputError(f"{out} already exists; give another folder, or delete it")
    if not storage.is_remote(out):
        with staging_folder(beside=path if path.is_dir() else path.parent):
            pass


def clear_checkpoints(out: str) -> None:
    """A finished run cannot be resumed, and each checkpoint is several times the model's size."""
    folder = storage.join(out, CHECKPOINTS)
    for name in filter(_OURS.fullmatch, storage.names_in(folder)):
        storage.remove(storage.join(folder, name))
