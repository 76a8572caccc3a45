"""Fits on fixed numbers, in NumPy: a linear head on frozen features, its temperature, and thresholds for labels."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special

_FOLDS, _ITERATIONS = 8, 100
_BIAS_PENALTY = 1e-3  # Only so that a label without rows has a finite bias.
_KEPT_BIAS_PENALTY = 10.0
_LOG_FACTOR_DEVIATION = 0.5  # A few rows, even if all are right, move the temperature only so far.
_PRIOR_POSITIVES = 10  # A label with so many rows gets a threshold halfway between its own and the common one.
_LOWEST_THRESHOLD = 0.1

type Losses = tuple[np.ndarray, np.ndarray]  # Each row's loss, and its slope in the logits.


def _softmax_losses(logits: np.ndarray, targets: np.ndarray) -> Losses:
    logs, true = special.log_softmax(logits, axis=1), (np.arange(len(targets)), targets)
    slopes = np.exp(logs)
    slopes[true] -= 1
    return -logs[true], slopes


def _sigmoid_losses(logits: np.ndarray, targets: np.ndarray) -> Losses:
    return (np.logaddexp(0, logits) - targets * logits).sum(1), special.expit(logits) - targets


def _squared_losses(outputs: np.ndarray, targets: np.ndarray) -> Losses:
    errors = outputs - targets.reshape(-1, 1)
    return errors[:, 0] ** 2 / 2, errors


class _Link(NamedTuple):
    losses: Callable[[np.ndarray, np.ndarray], Losses]
    penalty: float  # On half the squared weights, beside the sum of the losses, for inputs of length 1.


# By `Task.distribution`.
_LINKS = {
    "classes": _Link(_softmax_losses, 0.1),
    "flags": _Link(_sigmoid_losses, 0.1),
    "value": _Link(_squared_losses, 1.0),
}


@dataclasses.dataclass(frozen=True)
class Sample:
    """A row for each example, or for each tagged token."""

    distribution: str
    values: np.ndarray  # `[rows, size]`: a head's inputs, or its logits.
    targets: np.ndarray
    weights: np.ndarray

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.distribution, self.values[rows], self.targets[rows], self.weights[rows])

    def through(self, kernel: np.ndarray, bias: np.ndarray) -> Self:
        return dataclasses.replace(self, values=self.values @ kernel + bias)

    def spread(self) -> float:
        """How far logits lie apart, leaving out what all classes of a row, or all rows, have in common."""
        centred = self.values - self.values.mean(0)
        return float((centred - centred.mean(1, keepdims=True)).std())


def fit_linear(
    inputs: Sample,
    outputs: int,
    start: np.ndarray | float = 0.0,
    is_free: np.ndarray | bool = True,
    iterations: int = _ITERATIONS,
) -> tuple[np.ndarray, np.ndarray]:
    """The kernel and the bias of a logistic or a ridge regression.

    Given the logits of a head to `start` from, they are what to add to it. Only outputs that are free get any.
    """
    # A free bias would let a few outputs beat the others by claiming every text that is unlike all the rows.
    link, is_whole = _LINKS[inputs.distribution], bool(np.all(is_free))
    mean = inputs.values.mean(0) * is_whole
    # Not the spread about the mean: dropout would drown a head that relied on small changes of large inputs.
    length = float(np.sqrt(np.square(inputs.values).sum(1).mean())) or 1.0
    scaled = np.column_stack([(inputs.values - mean) / length, np.ones(len(inputs.values), np.float32)])
    penalties = np.array([link.penalty] * len(mean) + [_BIAS_PENALTY if is_whole else _KEPT_BIAS_PENALTY])[:, None]
    weights = (inputs.weights / (inputs.weights.mean() or 1)).astype(np.float32)
    # A step in the bias counts for every row in full, so in its own units it would slow the search down.
    scaled[:, -1] = unit = max(float(scaled[:, :-1].std()), 1e-3) * 4
    penalties[-1] *= unit**2

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        matrix = flat.reshape(-1, outputs)
        losses, slopes = link.losses(start + scaled @ matrix.astype(np.float32), inputs.targets)
        gradient = scaled.T @ (slopes * weights[:, None]).astype(np.float32) + penalties * matrix
        return losses.astype(float) @ weights + (penalties * matrix**2).sum() / 2, (gradient * is_free).ravel()

    zeros = np.zeros(scaled.shape[1] * outputs)
    found = optimize.minimize(objective, zeros, jac=True, method="L-BFGS-B", options={"maxiter": iterations})
    matrix = found.x.reshape(-1, outputs)
    kernel = matrix[:-1] / length
    return kernel.astype(np.float32), (matrix[-1] * unit - mean @ kernel).astype(np.float32)


def folds_of(classes: np.ndarray, count: int) -> np.ndarray:
    """A fold for each row, with each class dealt out evenly."""
    return np.argsort(np.argsort(classes, kind="stable")) % count


def cross_validated(inputs: Sample, outputs: int) -> Sample:
    """Each row's logits from a classifier that has not seen it. A class's only row has none."""
    folds = folds_of(inputs.targets, _FOLDS)
    logits = np.zeros((len(folds), outputs), np.float32)
    for fold in np.unique(folds):
        held_out = folds == fold
        logits[held_out] = inputs.take(held_out).through(*fit_linear(inputs.take(~held_out), outputs)).values
    return dataclasses.replace(inputs, values=logits).take(np.bincount(inputs.targets)[inputs.targets] > 1)


def resting_logits(distribution: str, read_targets: Callable[[], np.ndarray]) -> np.ndarray | float:
    """What a model that knows nothing should say. For one flag among many, that is far below even odds."""
    if distribution != "flags":
        return 0.0
    targets = read_targets()
    return special.logit((targets.sum(0) + 0.5) / (len(targets) + 1)).astype(np.float32)


def best_temperature(logits: Sample, resting: np.ndarray | float = 0.0) -> float:
    """The divisor of the logits' distance from `resting` under which the targets are likeliest (Guo et al. 2017)."""
    losses, runners_up = _LINKS[logits.distribution].losses, np.argsort(-logits.values)[:, :2][:, -1]

    def cost(log_factor: float) -> float:
        scaled = (logits.values.astype(float) - resting) * np.exp(log_factor) + resting
        # One more mistake is imagined, as in Platt's scaling: 50 right answers do not show that 999 of 1,000 are.
        doubt = losses(scaled, runners_up)[0].mean() if logits.distribution == "classes" else 0
        return losses(scaled, logits.targets)[0].sum() + doubt + (log_factor / _LOG_FACTOR_DEVIATION) ** 2 / 2

    return float(np.exp(-optimize.minimize_scalar(cost, bounds=(-3, 3), method="bounded").x))


def best_thresholds(logits: Sample) -> np.ndarray:
    """For calibrated probabilities, F1 is highest at a threshold of half its own value (Lipton et al. 2014).

    That is far steadier than the best cut through a label's few rows.
    """
    probabilities, true = special.expit(logits.values), logits.targets > 0
    common = _best_f1(probabilities.ravel(), true.ravel())
    own = np.array([_best_f1(*column) for column in zip(probabilities.T, true.T, strict=True)])
    trust = true.sum(0) / (true.sum(0) + _PRIOR_POSITIVES)
    return np.maximum((trust * own + (1 - trust) * common) / 2, _LOWEST_THRESHOLD)


def _best_f1(probabilities: np.ndarray, true: np.ndarray) -> float:
    hits = np.cumsum(true[np.argsort(-probabilities)])
    return float((2 * hits / (true.sum() + np.arange(1, len(true) + 1))).max())
