"""Scores a model after each epoch, and keeps the best."""

import math
from collections.abc import Callable
from typing import Any

import keras
from absl import logging

from bert_tf.errors import InputError, listing

_LOWER_IS_BETTER = {"loss", "mean_squared_error"}


class EpochScores(keras.callbacks.Callback):
    """Adds `score()` to the logs as `val_*`. With `keep_best`, the epoch that was best on it is restored."""

    def __init__(self, score: Callable[[], dict[str, Any]], keep_best: str | None = None) -> None:
        super().__init__()
        self._score, self._keep_best = score, keep_best
        self.scores: dict[str, Any] = {}  # Of the weights that the model ends with.
        self.epoch = 0
        self._best, self._best_weights = -math.inf, None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if not math.isfinite(logs["loss"]):
            return
        scores = self._score()
        logs.update({f"val_{name}": value for name, value in scores.items() if isinstance(value, float)})
        if self._keep_best:
            value = logs[f"val_{self._keep_best}"] * (-1 if self._keep_best in _LOWER_IS_BETTER else 1)
            if not value > self._best:
                return
            self._best, self._best_weights = value, self.model.get_weights()
        self.scores, self.epoch = scores, epoch + 1

    def on_train_end(self, logs: Any = None) -> None:
        if self._best_weights is not None:
            logging.info("Keeping epoch %d, which had the best %s.", self.epoch, self._keep_best)
            self.model.set_weights(self._best_weights)
            self._best_weights = None


def check_metric(keep_best: str | None, metrics: tuple[str, ...], has_dev: bool) -> None:
    if keep_best and keep_best not in metrics:
        raise InputError(f'keep_best "{keep_best}" is not one of this task\'s metrics: {listing(metrics)}')
    if keep_best and not has_dev:
        raise InputError("keep_best needs data to compare the epochs on: --dev, validation_data or validation_split")
