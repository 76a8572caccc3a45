"""Scores a model after each epoch, and keeps the best."""

import math
from collections.abc import Callable
from typing import Any

import keras
from absl import logging

from bert_tf.data.labelled import Labelled
from bert_tf.errors import InputError, listing

_LOWER_IS_BETTER = {"loss", "mean_squared_error"}


class EpochScores(keras.callbacks.Callback):
    """Adds `score()` to the logs as `val_*`. With `keep_best`, the epoch that was best on it is restored.

    `data` is what it scores. A run can be resumed only with the same, as it compares new scores with old ones.
    """

    def __init__(
        self, score: Callable[[], dict[str, Any]], keep_best: str | None = None, data: Labelled | None = None
    ) -> None:
        super().__init__()
        self._score, self.keep_best, self.data = score, keep_best, data
        self.scores: dict[str, Any] = {}  # Of the weights that the model ends with.
        self.epoch = 0
        self._best: float | None = None
        self._best_weights: dict[str, Any] = {}

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        scores = self._score()
        logs.update({f"val_{name}": value for name, value in scores.items() if isinstance(value, float)})
        if self.keep_best:
            value = logs[f"val_{self.keep_best}"] * (-1 if self.keep_best in _LOWER_IS_BETTER else 1)
            if not value > (-math.inf if self._best is None else self._best):
                return
            self._best = value
            self._best_weights = {name: weight.numpy() for name, weight in self.model.named_weights().items()}
        self.scores, self.epoch = scores, epoch + 1

    def on_train_end(self, logs: Any = None) -> None:
        if self._best_weights:
            logging.info("Keeping epoch %d, which had the best %s.", self.epoch, self.keep_best)
            for name, weight in self.model.named_weights().items():
                weight.assign(self._best_weights.pop(name))

    def state(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """For a checkpoint: JSON values, and the best weights."""
        return {"scores": self.scores, "epoch": self.epoch, "best": self._best}, self._best_weights

    def restore(self, notes: dict[str, Any], best_weights: dict[str, Any]) -> None:
        if notes:
            self.scores, self.epoch, self._best = notes["scores"], notes["epoch"], notes["best"]
            self._best_weights = best_weights


def check_metric(keep_best: str | None, metrics: tuple[str, ...], has_dev: bool) -> None:
    if keep_best and keep_best not in metrics:
        raise InputError(f'keep_best "{keep_best}" is not one of this task\'s metrics: {listing(metrics)}')
    if keep_best and not has_dev:
        raise InputError("keep_best needs data to compare the epochs on: --dev, validation_data or validation_split")
