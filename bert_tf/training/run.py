"""The train function of one `fit`: it counts the steps, saves checkpoints, and stops when it must."""

import contextlib
import math
import signal
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from bert_tf.errors import InputError, listing
from bert_tf.interruptions import TERMINATED
from bert_tf.training.checkpoints import Checkpoints
from bert_tf.training.epochs import EpochScores
from bert_tf.training.optimizer import named_state
from bert_tf.training.step import Logs, StepFunction
from bert_tf.training.strategies import from_all_workers, is_chief

_BEST = "best/"


class Run:
    def __init__(
        self,
        model: Any,
        total_steps: int,
        epoch_steps: int,
        step: int,
        checkpoints: Checkpoints | None,
        scores: EpochScores | None,
    ) -> None:
        self.step = self._saved_step = step
        self._model, self._total_steps, self._epoch_steps = model, total_steps, epoch_steps
        self._checkpoints, self._scores = checkpoints, scores
        self._function = StepFunction(model, model.train_step)
        self._keras_step = step  # Keras starts at the beginning of an epoch, so after resuming it is behind.
        self._is_terminated = False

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
        logging.info("Resuming from step %d.", saved.step)
        self.step = self._saved_step = saved.step
        self._keras_step = saved.step - saved.step % self._epoch_steps
        return saved.step

    def __call__(self, iterator: Any) -> Logs:
        epoch_end = (self._keras_step // self._epoch_steps + 1) * self._epoch_steps
        self._keras_step = min(self._keras_step + self._model.steps_per_execution, epoch_end, self._total_steps)
        if self._keras_step <= self.step:
            return {}
        # Saving before a step, not after one, puts the scoring at an epoch's end into the checkpoint.
        self._save_if_due()
        logs = self._function(iterator, self._keras_step - self.step)
        self.step = self._keras_step
        if not math.isfinite(logs["loss"]):
            raise self._diverged(f"the loss became {float(logs['loss'])}")
        if self.step == self._total_steps:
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
            logging.warning("Stopped by SIGTERM after step %d. Running again resumes from there.", self.step)
            raise SystemExit(TERMINATED)

    def _variables(self) -> dict[str, Any]:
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
