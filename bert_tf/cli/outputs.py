"""The `--out` folder of a training command. It holds checkpoints until the model is written."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import keras
import tensorflow as tf

from bert_tf import formats, storage
from bert_tf.errors import InputError, listing
from bert_tf.training.strategies import chief_first, is_chief

CHECKPOINTS, LOGS = "checkpoints", "logs"
_OURS = re.compile(r"step-\d{8,}|corpus-[0-9a-f]{16}|\.partial-.*|\.DS_Store")


@contextlib.contextmanager
def claimed(out: str, strategy: tf.distribute.Strategy, adapter_out: str | None = None) -> Iterator[None]:
    """Around a whole run. A folder that is in use, taken or not writable is refused now, not after the training."""
    if adapter_out and Path(storage.join(out)).resolve() == Path(storage.join(adapter_out)).resolve():
        raise InputError("--adapter_out needs another folder than --out")
    with contextlib.ExitStack() as stack:
        for folder in [out, adapter_out] if adapter_out else [out]:
            if is_chief(strategy):
                stack.enter_context(storage.locked(folder))
            _check_free(folder)  # On every worker, so that none waits for a chief that was refused.
            if is_chief(strategy):
                storage.check_writable(folder)
        yield


def save_run(model: keras.Model, out: str, strategy: tf.distribute.Strategy, adapter_out: str | None = None) -> None:
    """Write the model and any adapter, both or neither, so that after a failure the same command resumes."""
    with chief_first(strategy):
        if not is_chief(strategy):
            return
        with contextlib.ExitStack() as undo:
            if adapter_out:
                is_new = not storage.exists(adapter_out)
                model.save_adapter(adapter_out)
                for name in [""] if is_new else formats.model_files_in(adapter_out):
                    undo.callback(storage.remove, storage.join(adapter_out, name))
            model.save_pretrained(out)
            undo.pop_all()
        clear_checkpoints(out)


def check_out(out: str, is_resumable: bool = True) -> None:
    _check_free(out)
    storage.check_writable(out)


def clear_checkpoints(out: str) -> None:
    """A finished run cannot be resumed, and each checkpoint is several times the model's size."""
    folder = storage.join(out, CHECKPOINTS)
    for name in filter(_OURS.fullmatch, storage.names_in(folder)):
        storage.remove(storage.join(folder, name))


def _check_free(folder: str) -> None:
    """A user's own files, such as a log, may be there."""
    if (kind := formats.kind_of(folder)) == formats.Kind.UNFINISHED:
        return
    others = [name for name in storage.names_in(storage.join(folder, CHECKPOINTS)) if not _OURS.fullmatch(name)]
    held = kind or listing([*formats.model_files_in(folder), *(f"{CHECKPOINTS}/{name}" for name in others)], 3)
    if held:
        held = "a finished model" if kind == formats.Kind.MODEL else held
        raise InputError(f"{folder} already exists, and holds {held}; give another folder, or delete it")
