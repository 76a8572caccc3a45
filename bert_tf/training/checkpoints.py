"""A run's checkpoints: a folder for each step, which counts once its `state.json` is there."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from absl import logging

from bert_tf import formats, storage
from bert_tf.errors import InputError

_STATE, _TENSORS = formats.CHECKPOINT.stamp, "state"
_KEPT = 2


class Saved(NamedTuple):
    step: int
    tensors: dict[str, np.ndarray]
    notes: dict[str, Any]


class Checkpoints:
    def __init__(
        self, folder: str | Path, every: int, settings: dict[str, Any], add_files: Callable[[str], None] | None = None
    ) -> None:
        """`settings` are all that the run depends on. `add_files` may write more into each step's folder."""
        self.every = every
        self._folder, self._add_files = folder, add_files
        self._settings = json.loads(json.dumps(settings))

    def newest(self) -> str | None:
        return next(iter(self._whole()), None)

    def read_newest(self) -> Saved | None:
        """Refuses those of a run with other settings. A damaged one gives way to the one before it."""
        for folder in (folders := self._whole()):
            with storage.fetched(folder, [_STATE]) as local:
                state = formats.CHECKPOINT.read(local)
            self._compare(state["settings"])
            try:
                reader = tf.compat.v1.train.NewCheckpointReader(storage.join(folder, _TENSORS))
                tensors = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
                return Saved(state["step"], tensors, state["notes"])
            except (tf.errors.OpError, IndexError, RuntimeError) as error:
                logging.warning("%s is damaged: %s", folder, error)
        if folders:
            raise InputError(f"every checkpoint in {self._folder} is damaged; delete the folder to start again")
        return None

    @storage.plain_errors()
    def write(self, step: int, tensors: Mapping[str, Any], notes: dict[str, Any]) -> None:
        storage.remove(folder := storage.join(self._folder, f"step-{step:08}"))
        if self._add_files:
            self._add_files(folder)
        tf.io.gfile.makedirs(folder)
        tf.raw_ops.SaveV2(
            prefix=storage.join(folder, _TENSORS),
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=list(map(tf.convert_to_tensor, tensors.values())),
        )
        with storage.published(folder, _STATE) as local:
            formats.CHECKPOINT.write(local, {"step": step, "settings": self._settings, "notes": notes})
        kept = [whole for whole in self._whole() if whole <= folder][:_KEPT]
        for old in set(_step_folders(self._folder)) - set(kept):
            storage.remove(storage.join(old, _STATE))
            storage.remove(old)

    def _whole(self) -> list[str]:
        """The newest first."""
        return [folder for folder in _step_folders(self._folder)[::-1] if storage.exists(storage.join(folder, _STATE))]

    def _compare(self, stored: dict[str, Any]) -> None:
        # A setting that a later release adds is not in an older checkpoint.
        changed = [name for name in stored if name in self._settings and stored[name] != self._settings[name]]
        if changed:
            shown = "; ".join(f"{name} was {stored[name]!s:.80}, now {self._settings[name]!s:.80}" for name in changed)
            raise InputError(
                f"{self._folder} holds a run with other settings ({shown}). Give the same ones to resume it,"
                " or another folder to start again"
            )


def _step_folders(folder: str | Path) -> list[str]:
    return [storage.join(folder, name) for name in storage.names_in(folder) if re.fullmatch(r"step-\d+", name)]
