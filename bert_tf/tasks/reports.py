"""How a model did on labelled data."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Mistake(NamedTuple):
    row: int
    expected: Any
    predicted: Any
    severity: float  # Only orders the mistakes of one report.


class ClassScore(NamedTuple):
    precision: float
    recall: float
    f1: float
    support: int


class Confusion(NamedTuple):
    labels: Sequence[str]
    counts: np.ndarray  # [true, predicted]


@dataclasses.dataclass
class Report:
    metrics: dict[str, float]
    mistakes: list[Mistake]  # The worst first.
    classes: dict[str, ClassScore] = dataclasses.field(default_factory=dict)
    confusion: Confusion | None = None

    def __post_init__(self) -> None:
        self.mistakes.sort(key=lambda mistake: -mistake.severity)


def class_score(hits: float, actual: float, guessed: float) -> ClassScore:
    shares = (hits / max(guessed, 1), hits / max(actual, 1), 2 * hits / max(actual + guessed, 1))
    return ClassScore(float(shares[0]), float(shares[1]), float(shares[2]), int(actual))


def numeric_mistakes(true: np.ndarray, predicted: np.ndarray, errors: np.ndarray) -> list[Mistake]:
    return [Mistake(row, true[row], predicted[row], float(errors[row])) for row in np.flatnonzero(errors).tolist()]


def count_confusion(true: np.ndarray, predicted: np.ndarray, labels: Sequence[str]) -> Confusion:
    counts = np.zeros((len(labels), len(labels)), np.int32)
    np.add.at(counts, (true, predicted), 1)
    return Confusion(labels, counts)
