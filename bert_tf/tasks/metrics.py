"""Scores of a classifier's predictions."""

import numpy as np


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
