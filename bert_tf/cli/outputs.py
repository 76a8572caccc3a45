"""The `--out` folder of a training command. It holds checkpoints until the model is written."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from absl import flags

from bert_tf import storage
from bert_tf.cli.main import start_tensorflow
from bert_tf.cli.plots import draw_curves
from bert_tf.errors import InputError, listing
from bert_tf.schema import formats

if TYPE_CHECKING:
    import tensorflow as tf

    from bert_tf.training.trainer import Trainer

CHECKPOINTS, LOGS, CURVES = "checkpoints", "logs", "curves.png"
_OURS = re.compile(r"step-\d{8,}|size-\d+x\d+|seed-\d+|corpus-[0-9a-f]{16}|\.partial-.*|\.DS_Store")


def check_folders(values: flags.FlagValues, adapter_out: str | None = None) -> None:
    """Before TensorFlow starts. `claimed` checks again, and keeps the lock, which only the chief worker may take."""
    out = values.out
    if adapter_out and Path(storage.join(out)).resolve() == Path(storage.join(adapter_out)).resolve():
        raise InputError("--adapter_out needs another folder than --out")
    for folder in filter(None, (out, adapter_out)):
        with contextlib.nullcontext() if values.strategy == "multi_worker" else storage.locked(folder):
            _check_free(folder)


@contextlib.contextmanager
def claimed(values: flags.FlagValues, adapter_out: str | None = None) -> "Iterator[tf.distribute.Strategy]":
    """Start TensorFlow, and hold the folders for a whole run. One that is in use or not writable is refused now."""
    start_tensorflow()
    from bert_tf.devices import check_gpu_is_usable
    from bert_tf.training.strategies import create_strategy, is_chief

    check_gpu_is_usable()
    strategy = create_strategy(values.strategy, values.tpu)
    with contextlib.ExitStack() as stack:
        for folder in filter(None, (values.out, adapter_out)):
            if is_chief(strategy):
                stack.enter_context(storage.locked(folder))
            _check_free(folder)  # On every worker, so that none waits for a chief that was refused.
            if is_chief(strategy):
                storage.check_writable(folder)
        yield strategy


def save_run(model: "Trainer", out: str, adapter_out: str | None = None) -> None:
    """Write the model and any adapter, both or neither, so that after a failure the same command resumes."""
    from bert_tf.training.strategies import chief_first, is_chief

    with chief_first(model.strategy):
        if not is_chief(model.strategy):
            return
        with contextlib.ExitStack() as undo:
            if adapter_out:
                is_new = not storage.exists(adapter_out)
                model.save_adapter(adapter_out)
                for name in [""] if is_new else formats.model_files_in(adapter_out):
                    undo.callback(storage.remove, storage.join(adapter_out, name))
            model.save_pretrained(out)
            undo.pop_all()
        _clear_checkpoints(out)
        draw_curves(model.provenance.runs[-1]["curves"], storage.join(out, CURVES))


def _clear_checkpoints(out: str) -> None:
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
