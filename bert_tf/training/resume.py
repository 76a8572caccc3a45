"""What makes a run resumable: its checkpoints, and the loop that counts steps, saves them and stops when it must."""

import contextlib
import json
import math
import re
import signal
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bert_tf import storage
from bert_tf.errors import InputError, listing, log
from bert_tf.modeling.heads import Weights
from bert_tf.schema import formats
from bert_tf.schema.inputs import Arrays
from bert_tf.schema.labels import LabelledData
from bert_tf.schema.metrics import Scores, goodness
from bert_tf.settings import Settings
from bert_tf.storage import TERMINATED
from bert_tf.training.feeding import BatchesFrom, Call, calls, prefetched
from bert_tf.training.optimizer import named_state
from bert_tf.training.step import Logs, StepFunction
from bert_tf.training.strategies import from_all_workers, is_chief

_STATE, _TENSORS = formats.CHECKPOINT.stamp, "state"
_KEPT = 2

if TYPE_CHECKING:
    from bert_tf.training.trainer import Trainer

_BEST = "best/"


class Saved(NamedTuple):
    step: int
    tensors: dict[str, np.ndarray]
    notes: Settings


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
                log.warning("The checkpoint %s is passed over: %s", folder, error)
                self._damaged.add(folder)
                continue
            self.check_settings(settings)
            return saved
        if self._damaged:
            raise InputError(f"every checkpoint in {self.folder} is damaged; delete the folder to start again")
        return None

    def stored_settings(self) -> Settings:
        """Those of the newest checkpoint whose `state.json` can be read; or nothing."""
        for folder in self._whole():
            with contextlib.suppress(InputError):
                if isinstance(settings := formats.CHECKPOINT.read(folder).get("settings"), dict):
                    return settings
        return {}

    def check_settings(self, stored: Settings) -> None:
        if changes := list(_changes(stored, json.loads(json.dumps(self.settings)))):
            raise self.other_run("; ".join(changes))

    def other_run(self, difference: str) -> InputError:
        return InputError(
            f"{self.folder} holds a run with other settings ({difference}). Give the same ones to resume it,"
            " or another folder to start again"
        )

    def write(self, step: int, tensors: Mapping[str, tf.Tensor | np.ndarray], notes: Settings) -> None:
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


def weights_checksum(weights: Weights) -> str:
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


class EpochScores(keras.callbacks.Callback):
    """Adds `score()` to the logs as `val_*`. With `keep_best`, the epoch that was best on it is restored.

    `data` is what it scores. A run can be resumed only with the same, as it compares new scores with old ones.
    """

    def __init__(
        self, score: Callable[[], Scores], keep_best: str | None = None, data: LabelledData | None = None
    ) -> None:
        super().__init__()
        self._score, self.keep_best, self.data = score, keep_best, data
        self.scores: Scores = {}  # Of the weights that the model ends with.
        self.epoch = 0
        self._best: float | None = None
        self._best_weights: Arrays = {}

    def on_epoch_end(self, epoch: int, logs: Scores) -> None:
        scores = self._score()
        logs.update({f"val_{name}": value for name, value in scores.items() if isinstance(value, float)})
        if self.keep_best:
            value = goodness(self.keep_best, logs[f"val_{self.keep_best}"])
            if not value > (-math.inf if self._best is None else self._best):
                return
            self._best = value
            self._best_weights = {name: weight.numpy() for name, weight in self.model.named_weights().items()}
        self.scores, self.epoch = scores, epoch + 1

    def on_train_end(self, logs: Scores) -> None:
        if self._best_weights:
            log.info("Keeping %s, which had the best %s.", self.kept(), self.keep_best)
            for name, weight in self.model.named_weights().items():
                weight.assign(self._best_weights.pop(name))

    def kept(self) -> str:
        return f"epoch {self.epoch}"

    def state(self) -> tuple[Settings, Arrays]:
        """For a checkpoint: JSON values, and the best weights."""
        return {"scores": self.scores, "epoch": self.epoch, "best": self._best}, self._best_weights

    def restore(self, notes: Settings, best_weights: Arrays) -> None:
        if notes:
            self.scores, self.epoch, self._best = notes["scores"], notes["epoch"], notes["best"]
            self._best_weights = best_weights


class Run:
    def __init__(
        self,
        model: "Trainer",
        total_steps: int,
        epoch_steps: int,
        step: int,
        checkpoints: Checkpoints | None,
        scores: EpochScores | None,
    ) -> None:
        self.step = self._saved_step = step
        self._model, self._steps, self._epoch_steps = model, range(step, total_steps), epoch_steps
        self._checkpoints, self._scores = checkpoints, scores
        self._function = StepFunction(model, model.train_step, model.jit_compile, model.loops_on_device)
        self._keras_step = step  # Keras starts at the beginning of an epoch, so after resuming it is behind.
        self._is_terminated = False
        self.losses: list[tuple[int, float]] = []  # Of each call, by its last step.
        self._counted_steps, self._summed_loss = 0, 0.0

    def resume(self) -> int:
        """Restore the newest checkpoint, and return its step; or 0."""
        saved = self._checkpoints.read_newest() if self._checkpoints else None
        if len(steps := from_all_workers(self._model.strategy, saved.step if saved else 0)) > 1:
            raise InputError(f"the workers found checkpoints of steps {sorted(steps)}; they need one shared folder")
        if saved is None:
            return 0
        variables = self._variables()
        stored = {name: values.shape for name, values in saved.tensors.items() if not name.startswith(_BEST)}
        shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
        if self._checkpoints and (differing := sorted({name for name, _ in stored.items() ^ shapes.items()})):
            raise self._checkpoints.other_run(f"it trained other weights: {listing(differing, 3)}")
        for name, variable in variables.items():
            variable.assign(saved.tensors.pop(name))
        if self._scores:
            best = {name.removeprefix(_BEST): values for name, values in saved.tensors.items()}
            self._scores.restore(saved.notes, best)
        log.info("Resuming from step %d.", saved.step)
        self.step = self._saved_step = saved.step
        self._keras_step = saved.step - saved.step % self._epoch_steps
        return saved.step

    @contextlib.contextmanager
    def fed(self, batches_from: BatchesFrom) -> Iterator[None]:
        def counts(step: int, end: int) -> Iterator[int]:
            while end < self._steps.stop:
                if (end := self._call_end(end)) > step:
                    yield end - step
                    step = end

        def start() -> Iterator[list[Call]]:
            """Only at the first step, when it is known which that is."""
            epoch_start = self.step - self.step % self._epoch_steps
            yield from calls(self._model, batches_from, self._steps, self.step, counts(self.step, epoch_start))

        with prefetched(start()) as self._calls:
            yield

    def skip_to(self, epoch: int) -> None:
        """For a callback that has restored the weights and the optimizer of that epoch's start."""
        if (step := epoch * self._epoch_steps) > self.step:
            self.step = self._saved_step = self._keras_step = self._model.resumed_from_step = step
            self._model.optimizer.iterations.assign(step)

    def __call__(self, _: object) -> Logs:
        self._keras_step = self._call_end(self._keras_step)
        if self._keras_step <= self.step:
            return {}
        # Saving before a step, not after one, puts the scoring at an epoch's end into the checkpoint.
        self._save_if_due()
        if not (ready := next(self._calls)):
            raise StopIteration  # Keras warns that the data ran out.
        for batch, spec in ready:
            logs = self._function.run(batch, spec)
        self._note_loss(float(logs["loss"]))
        self.step = self._keras_step
        if not math.isfinite(logs["loss"]):
            raise self._diverged(f"the loss became {float(logs['loss'])}")
        if self.step == self._steps.stop:
            self._check_weights()
            self._model.stop_training = True
        return logs

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Holds SIGTERM back until a checkpoint is saved, and words the loss of a worker."""
        with contextlib.ExitStack() as stack:
            if self._checkpoints and threading.current_thread() is threading.main_thread():
                previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_terminated", True))
                stack.callback(signal.signal, signal.SIGTERM, previous)
            try:
                yield
            except (tf.errors.UnavailableError, tf.errors.AbortedError) as error:
                raise ConnectionError(
                    f"a worker was lost at step {self.step}; run the command again on all of them to resume"
                ) from error

    def _note_loss(self, mean: float) -> None:
        """Keras's is the mean since the epoch began."""
        if self.step % self._epoch_steps == 0:
            self._counted_steps, self._summed_loss = 0, 0.0
        self._counted_steps += (steps := self._keras_step - self.step)
        self.losses.append((self._keras_step, (mean * self._counted_steps - self._summed_loss) / steps))
        self._summed_loss = mean * self._counted_steps

    def _call_end(self, step: int) -> int:
        """Where Keras's next call ends, if the last ended at `step`."""
        epoch_end = (step // self._epoch_steps + 1) * self._epoch_steps
        return min(step + self._model.steps_per_execution, epoch_end, self._steps.stop)

    def _save_if_due(self) -> None:
        if not self._checkpoints:
            return
        strategy, every = self._model.strategy, self._checkpoints.every
        is_terminated = any(from_all_workers(strategy, self._is_terminated))
        if self.step // every > self._saved_step // every or (is_terminated and self.step > self._saved_step):
            self._check_weights()
            if is_chief(strategy):
                notes, best = self._scores.state() if self._scores else ({}, {})
                tensors = {name: variable.value for name, variable in self._variables().items()}
                self._checkpoints.write(self.step, tensors | {_BEST + name: best[name] for name in best}, notes)
            from_all_workers(strategy, self.step)  # No worker leaves before the chief has written.
            self._saved_step = self.step
        if is_terminated:
            log.warning("Stopped by SIGTERM after step %d. Running again resumes from there.", self.step)
            raise SystemExit(TERMINATED)

    def _variables(self) -> Weights:
        weights = self._model.named_weights()
        return weights | named_state(self._model.optimizer, weights)

    def _check_weights(self) -> None:
        """A finite loss can still have had an infinite gradient."""
        if not all(np.isfinite(weight.numpy()).all() for weight in self._model.trainable_weights):
            raise self._diverged("the weights stopped being finite")

    def _diverged(self, problem: str) -> InputError:
        kept = self._checkpoints and self._checkpoints.newest()
        return InputError(
            f"{problem} at step {self.step}, so no model was written; lower the learning_rate"
            + (f". The last good checkpoint is {kept}" if kept else "")
        )
