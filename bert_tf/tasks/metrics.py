"""Scores of predictions."""

import collections
import re
import string
from collections.abc import Sequence

import numpy as np

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def classification_metrics(true: np.ndarray, predicted: np.ndarray, label_count: int) -> dict[str, float]:
    """Accuracy, Matthews correlation and F1.

    With two labels F1 is that of the second, as in GLUE. With more it is the mean over the labels that occur.
    """
    actual, guessed, hits = (
        np.bincount(ids, minlength=label_count).astype(float) for ids in (true, predicted, true[true == predicted])
    )
    total = len(true)
    f1 = 2 * hits / np.maximum(actual + guessed, 1)
    spread = np.sqrt((total**2 - guessed @ guessed) * (total**2 - actual @ actual))
    return {
        "accuracy": float(hits.sum() / total),
        "f1": float(f1[1] if label_count == 2 else f1[actual + guessed > 0].mean()),
        "matthews": float((hits.sum() * total - actual @ guessed) / spread) if spread else 0.0,
        "examples": total,
    }


def correlations(true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Pearson's and Spearman's. Where either side is constant they are 0."""
    return {"pearson": _pearson(true, predicted), "spearman": _pearson(ranks(true), ranks(predicted))}


def answer_scores(answer: str, accepted: Sequence[str]) -> tuple[float, float]:
    """SQuAD's exact match and F1, each against the accepted answer that suits best. With none, only "" is right."""
    words = _answer_words(answer)
    golds = [gold for gold in map(_answer_words, accepted) if gold] or [[]]

    def f1(gold: list[str]) -> float:
        shared = (collections.Counter(words) & collections.Counter(gold)).total()
        return 2 * shared / (len(words) + len(gold)) if words and gold else float(words == gold)

    return float(words in golds), max(map(f1, golds))


def _answer_words(text: str) -> list[str]:
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0


def ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(sizes) - (sizes - 1) / 2)[groups]
