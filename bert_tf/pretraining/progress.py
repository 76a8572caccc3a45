"""Shows how a pretraining run goes: a bar or lines on stderr, held-out scores, and curves for TensorBoard."""

import dataclasses
import math
import sys
import time
from collections.abc import Callable, Mapping

import keras
import tensorflow as tf
import tqdm

from bert_tf import storage
from bert_tf.checkpoints.provenance import Curves
from bert_tf.errors import log
from bert_tf.pretraining.recipe import Phase, PretrainingRecipe
from bert_tf.schema.inputs import Arrays
from bert_tf.schema.metrics import Scores
from bert_tf.settings import Settings
from bert_tf.training.resume import EpochScores

_PATIENCE = 3  # Scorings in a row without a gain, after which the run stops.
_WARM_CALLS, _TIMED_CALLS, _TIMED_SECONDS = 2, 3, 5.0


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The held-out scores at the start of a run, and those of the model that it kept."""

    before: Scores
    after: Scores
    step: int

    def log(self) -> None:
        if not (self.before and self.after):
            return
        before, after, unigram = self.before["perplexity"], self.after["perplexity"], self.after["unigram_perplexity"]
        log.info("Held-out perplexity: %.4g before, %.4g after; %.4g from frequencies alone.", before, after, unigram)
        if not self.step:
            log.warning("No step improved on the start, so the model is unchanged. Try a lower learning_rate.")
        elif after > 0.9 * unigram:
            log.warning("The model has learnt little beyond the tokens' frequencies. It needs more text or more steps.")


class HeldOutScores(EpochScores):
    """Scores before the first step, and in the first of Keras's epochs to pass each multiple of `every` steps."""

    def __init__(self, score: Callable[[], Scores], every: int, recipe: PretrainingRecipe) -> None:
        super().__init__(score, "perplexity" if recipe.keep_best else None)
        self.every, self._total_steps = every, recipe.max_steps
        self.before: Scores = {}
        self.seconds = 0.0  # Of the last scoring.
        self._curve: list[float] = []  # The perplexities after step 0.

    @property
    def step(self) -> int:
        """That of the weights which the model ends with."""
        return min(self.epoch * self.params["steps"], self._total_steps)

    def on_train_begin(self, logs: Scores) -> None:
        if not self.model.resumed_from_step:
            self._timed(-1, {})
            self.before = self.scores
            log.info("Before the first step, the held-out perplexity is %.4g.", self.before.get("perplexity", math.nan))

    def on_epoch_end(self, epoch: int, logs: Scores) -> None:
        start, end = epoch * self.params["steps"], (epoch + 1) * self.params["steps"]
        if end // self.every == start // self.every and end < self._total_steps:
            return
        self._timed(epoch, logs)
        # The start is left out: a trained model first gets worse, while the rate is high.
        self._curve.append(logs["val_perplexity"])
        if self.keep_best and end < self._total_steps and min(self._curve) not in self._curve[-_PATIENCE:]:
            log.info("Stopping after step %d, as the last %d scores were no better.", end, _PATIENCE)
            self.model.stop_training = True

    def curves(self) -> Curves:
        steps = self.params["steps"]
        ends = [
            min(math.ceil(count * self.every / steps) * steps, self._total_steps)
            for count in range(len(self._curve) + 1)
        ]
        points = list(zip(ends, [self.before.get("perplexity", 0), *self._curve], strict=True))
        return {"val_perplexity": points} if self.before else {}

    def kept(self) -> str:
        return f"step {self.step}"

    def state(self) -> tuple[Settings, Arrays]:
        notes, weights = super().state()
        return notes | {"before": self.before, "curve": self._curve}, weights

    def restore(self, notes: Settings, best_weights: Arrays) -> None:
        super().restore(notes, best_weights)
        self.before, self._curve = notes.get("before", {}), notes.get("curve", [])

    def _timed(self, epoch: int, logs: Scores) -> None:
        started = time.perf_counter()
        super().on_epoch_end(epoch, logs)
        self.seconds = time.perf_counter() - started


class Progress(keras.callbacks.Callback):
    """Keras's epochs are only the intervals at which the run reports. `costs` are those of a step in each phase."""

    def __init__(
        self, costs: Mapping[Phase, float], scores: HeldOutScores, verbose: bool, log_folder: str | None
    ) -> None:
        super().__init__()
        self._costs, self._scores, self._verbose, self._log_folder = costs, scores, verbose, log_folder
        self._total_steps = max(phase.steps.stop for phase in costs)

    def on_train_begin(self, logs: Scores) -> None:
        self._step, self._begun = self.model.resumed_from_step, time.perf_counter()
        self._calls, self._timed_cost, self._timed_seconds, self._has_estimate = 0, 0.0, 0.0, False
        self._bar = tqdm.tqdm(
            total=self._total_steps, initial=self._step, unit="step", disable=None if self._verbose else True
        )
        self._writer = None
        if self._log_folder:
            with storage.plain_errors():
                self._writer = tf.summary.create_file_writer(storage.join(self._log_folder))
        if not self._step:
            self._write({f"val_{name}": value for name, value in self._scores.before.items()})

    def on_epoch_begin(self, epoch: int, logs: Scores) -> None:
        self._first_step, self._epoch_start = self._step, epoch * self.params["steps"]
        self._started = self._ended = time.perf_counter()

    def on_train_batch_end(self, batch: int, logs: Scores) -> None:
        if logs:
            step = min(self._epoch_start + min(batch + 1, self.params["steps"]), self._total_steps)
            previous, self._ended = self._ended, time.perf_counter()
            speed = logs["tokens"] / (self._ended - self._started)
            self._bar.set_postfix_str(f"loss {logs['loss']:.3f}, {speed:,.0f} tokens/s", refresh=False)
            self._bar.update(step - self._step)
            cost, self._step = self._cost(self._step, step), step
            self._add_timing(cost, self._ended - previous)

    def on_epoch_end(self, epoch: int, logs: Scores) -> None:
        seconds = self._ended - self._started
        logs |= {"tokens_per_second": logs.pop("tokens") / seconds, "step": self._step}
        logs["learning_rate"] = float(self.model.optimizer.learning_rate)
        self._write(logs)
        held_out = ", ".join(f"{name[4:]} {value:.4g}" for name, value in logs.items() if name.startswith("val_"))
        if self._verbose and (held_out or self._bar.disable):
            left = self._seconds_left(seconds / self._cost(self._first_step, self._step))
            line = f"step {self._step}/{self._total_steps}: loss {logs['loss']:.3f}, "
            line += f"{logs['tokens_per_second']:,.0f} tokens/s, {tqdm.tqdm.format_interval(left)} left"
            self._bar.write(line + (f"; held out: {held_out}" if held_out else ""), sys.stderr)

    def on_train_end(self, logs: Scores) -> None:
        self._bar.close()
        if self._writer:
            self._writer.close()

    def _add_timing(self, cost: float, seconds: float) -> None:
        """Once enough steps are timed, it tells the time of the whole run. The first steps hold the compilation."""
        self._calls += 1
        if self._calls <= _WARM_CALLS or self._has_estimate:
            return
        self._timed_cost, self._timed_seconds = self._timed_cost + cost, self._timed_seconds + seconds
        if self._calls >= _WARM_CALLS + _TIMED_CALLS and self._timed_seconds >= _TIMED_SECONDS:
            self._has_estimate = True
            whole = self._ended - self._begun + self._seconds_left(self._timed_seconds / self._timed_cost)
            if self._verbose:
                self._bar.write(f"The whole run will take about {tqdm.tqdm.format_interval(whole)}.", sys.stderr)

    def _seconds_left(self, seconds_per_cost: float) -> float:
        scorings = math.ceil((self._total_steps - self._step) / self._scores.every)
        return seconds_per_cost * self._cost(self._step, self._total_steps) + scorings * self._scores.seconds

    def _cost(self, first: int, end: int) -> float:
        return sum(
            cost * len(range(max(first, phase.steps.start), min(end, phase.steps.stop)))
            for phase, cost in self._costs.items()
        )

    def _write(self, logs: Scores) -> None:
        if self._writer:
            with self._writer.as_default(self._step):
                for name in logs.keys() - {"step"}:
                    tf.summary.experimental.write_raw_pb(_scalar(name, logs[name]), self._step)
            self._writer.flush()


def _scalar(name: str, value: float) -> bytes:
    """`tf.summary.scalar` would need TensorBoard itself to be installed."""
    tag = f"held_out/{name[4:]}" if name.startswith("val_") else f"train/{name}"
    return tf.compat.v1.Summary(value=[{"tag": tag, "simple_value": value}]).SerializeToString()
