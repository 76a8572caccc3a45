"""How a model did on labelled data: the report, and the scores that several tasks share."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bert_tf.errors import log

Scores = dict[str, float]
_SCORE_BINS = 15
_ANSWERED_SHARES = (1, 0.95, 0.9, 0.8, 0.7, 0.5, 0.25)


class Mistake(NamedTuple):
    row: int
    expected: object
    predicted: object
    severity: float  # Only orders the mistakes of one report.


class ClassScore(NamedTuple):
    precision: float
    recall: float
    f1: float
    support: int


class Confusion(NamedTuple):
    labels: Sequence[str]
    counts: np.ndarray  # [true, predicted]


class Coverage(NamedTuple):
    """How a classifier does if it answers only the rows whose score reaches `threshold`."""

    share: float
    threshold: float
    accuracy: float


@dataclasses.dataclass
class Report:
    metrics: Scores
    mistakes: list[Mistake]  # The worst first.
    classes: dict[str, ClassScore] = dataclasses.field(default_factory=dict)
    confusion: Confusion | None = None
    coverage: list[Coverage] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.mistakes.sort(key=lambda mistake: -mistake.severity)


def goodness(metric: str, value: float) -> float:
    """Higher is better."""
    return -value if metric in ("loss", "mean_squared_error", "perplexity") else value


def class_score(hits: float, actual: float, guessed: float) -> ClassScore:
    shares = (hits / max(guessed, 1), hits / max(actual, 1), 2 * hits / max(actual + guessed, 1))
    return ClassScore(float(shares[0]), float(shares[1]), float(shares[2]), int(actual))


def calibration_error(scores: np.ndarray, is_right: np.ndarray) -> float:
    """How far the mean score lies from the share of right answers, over 15 bins of equal width (Guo et al. 2017)."""
    bins = np.minimum((scores * _SCORE_BINS).astype(int), _SCORE_BINS - 1)
    return float(np.abs(np.bincount(bins, scores.astype(float) - is_right)).sum() / max(len(scores), 1))


def coverage(scores: np.ndarray, is_right: np.ndarray) -> list[Coverage]:
    thresholds = np.unique(np.sort(scores)[-np.ceil(np.multiply(_ANSWERED_SHARES, len(scores))).astype(int)])
    answered = scores >= thresholds[:, None]
    return [
        Coverage(float(rows.mean()), float(threshold), float(is_right[rows].mean()))
        for threshold, rows in zip(thresholds, answered, strict=True)
    ]


def numeric_mistakes(true: np.ndarray, predicted: np.ndarray, errors: np.ndarray) -> list[Mistake]:
    return [Mistake(row, true[row], predicted[row], float(errors[row])) for row in np.flatnonzero(errors).tolist()]


def count_confusion(true: np.ndarray, predicted: np.ndarray, labels: Sequence[str]) -> Confusion:
    counts = np.zeros((len(labels), len(labels)), np.int32)
    np.add.at(counts, (true, predicted), 1)
    return Confusion(labels, counts)


def correlations(true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Pearson's and Spearman's. Where either side is constant they are 0."""
    return {"pearson": _pearson(true, predicted), "spearman": _pearson(ranks(true), ranks(predicted))}


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[groups]


def cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Of the rows of two `[pairs, size]` arrays."""
    return (first * second).sum(1) / np.maximum(np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1), 1e-20)


def warn_of_truncation(truncated: int, total: int) -> None:
    if truncated:
        log.warning("%d of %d texts were longer than the model's max_length, and were cut.", truncated, total)
