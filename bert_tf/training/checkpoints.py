"""A run's checkpoints: a folder for each step, which counts once its `state.json` is there."""

import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from absl import logging

from bert_tf import formats, storage
from bert_tf.errors import InputError
from bert_tf.formats import Settings

_STATE, _TENSORS = formats.CHECKPOINT.stamp, "state"
_KEPT = 2


class Saved(NamedTuple):
    step: int
    tensors: dict[str, np.ndarray]
    notes: dict[str, Any]


class Checkpoints:
    def __init__(
        self, folder: str | Path, every: int, settings: Settings, add_files: Callable[[str], None] | None = None
    ) -> None:
        """`settings` are all that the run depends on. `add_files` may write more into each step's folder."""
        self.folder, self.every, self.settings = folder, every, settings
        self._add_files = add_files
        self._damaged: set[str] = set()

    def newest(self) -> str | None:
        return next(iter(self._whole()), None)

    def read_newest(self) -> Saved | None:
        """Refuses those of a run with other settings. A damaged one gives way to the one before it."""
        for folder in self._whole():
            try:
                saved, settings = _read(folder)
            except formats.NewerFormatError:
                raise
            except (InputError, tf.errors.OpError, IndexError, RuntimeError) as error:
                logging.warning("The checkpoint %s is passed over: %s", folder, error)
                self._damaged.add(folder)
                continue
            if changes := list(_changes(settings, json.loads(json.dumps(self.settings)))):
                raise self.other_run("; ".join(changes))
            return saved
        if self._damaged:
            raise InputError(f"every checkpoint in {self.folder} is damaged; delete the folder to start again")
        return None

    def other_run(self, difference: str) -> InputError:
        return InputError(
            f"{self.folder} holds a run with other settings ({difference}). Give the same ones to resume it,"
            " or another folder to start again"
        )

    def write(self, step: int, tensors: Mapping[str, tf.Tensor | np.ndarray], notes: dict[str, Any]) -> None:
        storage.remove(folder := storage.join(self.folder, f"step-{step:08}"))
        self._damaged.discard(folder)
        with storage.replaced(folder, _STATE) as staged:
            if self._add_files:
                self._add_files(str(staged))
            tf.raw_ops.SaveV2(
                prefix=str(staged / _TENSORS),
                tensor_names=list(tensors),
                shape_and_slices=[""] * len(tensors),
                tensors=list(map(tf.convert_to_tensor, tensors.values())),
            )
            formats.CHECKPOINT.write(staged, {"step": step, "settings": self.settings, "notes": notes})
        kept = [whole for whole in self._whole() if whole <= folder][:_KEPT]
        # With what a killed run was writing.
        for old in set(self._folders(r"step-\d+|(\.partial-)+step-\d+(\.lock)?")) - set(kept):
            if storage.is_folder(old):
                storage.remove(storage.join(old, _STATE))
            storage.remove(old)

    def _whole(self) -> list[str]:
        """The newest first."""
        folders = [folder for folder in self._folders(r"step-\d+")[::-1] if folder not in self._damaged]
        return [folder for folder in folders if storage.exists(storage.join(folder, _STATE))]

    def _folders(self, pattern: str) -> list[str]:
        names = storage.names_in(self.folder)
        return [storage.join(self.folder, name) for name in names if re.fullmatch(pattern, name)]


def weights_checksum(weights: Mapping[str, keras.Variable]) -> str:
    checksum = 0
    for name in sorted(weights):
        checksum = zlib.crc32(np.ascontiguousarray(weights[name].numpy()).data, checksum)
    return f"{checksum:08x}"


def _read(folder: str) -> tuple[Saved, Settings]:
    with storage.fetched(folder, storage.files_in(folder)) as local:
        state = formats.CHECKPOINT.read(local)
        is_whole = all(isinstance(state.get(key), dict) for key in ("settings", "notes"))
        if not is_whole or state.get("step") != int(folder.rpartition("-")[2]):
            raise InputError(f"its {_STATE} is damaged")
        formats.CHECKPOINT.verify(local)
        reader = tf.compat.v1.train.NewCheckpointReader(str(local / _TENSORS))
        tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    return Saved(state["step"], tensors, state["notes"]), state["settings"]


def _changes(stored: Settings, current: Settings, prefix: str = "") -> Iterator[str]:
    """A setting that a later release adds, at any depth, is not in an older checkpoint, and is not compared."""
    for name in (name for name in stored if name in current):
        if isinstance(stored[name], dict) and isinstance(current[name], dict):
            yield from _changes(stored[name], current[name], f"{prefix}{name}.")
        elif stored[name] != current[name]:
            yield f"{prefix}{name} was {stored[name]!s:.200}, now {current[name]!s:.200}"
