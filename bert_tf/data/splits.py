"""Holds out part of the training data."""

import numpy as np

from bert_tf.errors import InputError


def stratified_split(strata: np.ndarray, fraction: float, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to train on and those to hold out. Each stratum gives its share, and keeps one row at least."""
    if not 0 < fraction < 1:
        raise InputError(f"validation_split must be between 0 and 1, not {fraction}")
    rows = np.random.default_rng(seed).permutation(len(strata))
    rows = rows[np.argsort(strata[rows], kind="stable")]
    eligible = rows[1:][strata[rows[1:]] == strata[rows[:-1]]]
    count = min(max(round(fraction * len(rows)), 1), len(eligible))
    if count == 0:
        raise InputError(f"validation_split needs more than one row of some label, and there are {len(rows)} rows")
    held_out = eligible[((np.arange(count) + 0.5) * len(eligible) / count).astype(int)]
    return np.setdiff1d(rows, held_out), np.sort(held_out)
