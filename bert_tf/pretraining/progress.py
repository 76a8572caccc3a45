"""Shows how a pretraining run goes: a bar or lines on stderr, held-out scores, and curves for TensorBoard."""

import sys
import time
from collections.abc import Callable

import keras
import tensorflow as tf
import tqdm

from bert_tf import storage
from bert_tf.schema.metrics import Scores


class HeldOutScores(keras.callbacks.Callback):
    """Adds `score()` to the logs as `val_*`, in the first of Keras's epochs to pass each multiple of `every` steps."""

    def __init__(self, score: Callable[[], Scores], every: int, total_steps: int) -> None:
        super().__init__()
        self._score, self._every, self._total_steps = score, every, total_steps

    def on_epoch_end(self, epoch: int, logs: Scores) -> None:
        start, end = epoch * self.params["steps"], (epoch + 1) * self.params["steps"]
        if end // self._every > start // self._every or end >= self._total_steps:
            logs.update({f"val_{name}": value for name, value in self._score().items()})


class Progress(keras.callbacks.Callback):
    """Keras's epochs are only the intervals at which the run reports."""

    def __init__(self, total_steps: int, verbose: bool, log_folder: str | None) -> None:
        super().__init__()
        self._total_steps, self._verbose, self._log_folder = total_steps, verbose, log_folder

    def on_train_begin(self, logs: Scores) -> None:
        self._step, self._tokens, self._seconds = self.model.resumed_from_step, 0.0, 0.0
        self._bar = tqdm.tqdm(
            total=self._total_steps, initial=self._step, unit="step", disable=None if self._verbose else True
        )
        self._writer = None
        if self._log_folder:
            with storage.plain_errors():
                self._writer = tf.summary.create_file_writer(storage.join(self._log_folder))

    def on_epoch_begin(self, epoch: int, logs: Scores) -> None:
        self._first_step, self._epoch_start = self._step, epoch * self.params["steps"]
        self._started = self._ended = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Scores) -> None:
        if logs:
            step = min(self._epoch_start + min(batch + 1, self.params["steps"]), self._total_steps)
            self._ended = time.perf_counter()
            speed = logs["tokens"] / (self._ended - self._started)
            self._bar.set_postfix_str(f"loss {logs['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
            self._bar.update(step - self._step)
            self._step = step

    def on_epoch_end(self, epoch: int, logs: Scores) -> None:
        seconds = self._ended - self._started
        logs |= {"tokens_per_second": logs.pop("tokens") / seconds, "step": self._step}
        logs["learning_rate"] = float(self.model.optimizer.learning_rate)
        if self._writer:
            with self._writer.as_default(self._step):
                for name in logs.keys() - {"step"}:
                    tf.summary.experimental.write_raw_pb(_scalar(name, logs[name]), self._step)
            self._writer.flush()
        held_out = ", ".join(f"{name[4:]} {value:.4g}" for name, value in logs.items() if name.startswith("val_"))
        if self._verbose and (held_out or self._bar.disable):
            left = seconds / (self._step - self._first_step) * (self._total_steps - self._step)
            line = f"step {self._step}/{self._total_steps}: loss {logs['loss']:.3f}, "
            line += f"{logs['tokens_per_second']:,.0f} tokens/s, {tqdm.tqdm.format_interval(left)} left"
            self._bar.write(line + (f"; held out: {held_out}" if held_out else ""), sys.stderr)

    def on_train_end(self, logs: Scores) -> None:
        self._bar.close()
        if self._writer:
            self._writer.close()


def _scalar(name: str, value: float) -> bytes:
    """`tf.summary.scalar` would need TensorBoard itself to be installed."""
    tag = f"held_out/{name[4:]}" if name.startswith("val_") else f"train/{name}"
    return tf.compat.v1.Summary(value=[{"tag": tag, "simple_value": value}]).SerializeToString()
