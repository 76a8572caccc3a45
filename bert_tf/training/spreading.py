"""A classifier's head from a few labels and many unlabelled texts, by label spreading (Zhou et al. 2004). In NumPy."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from bert_tf.training.linear import Sample, best_temperature, fit_linear, folds_of

_NEIGHBOURS, _BLOCK_ROWS = 10, 1024
_PASSED_ON, _HOPS = 0.9, 20
_LEAST_MASS = 0.01  # A text that gets less of any label is too far from every labelled row.
_ITERATIONS = 20  # More would only fit the wrong guesses.
_FOLDS = 4

Head = tuple[np.ndarray, np.ndarray]  # A kernel and a bias.


class Spread(NamedTuple):
    head: Head
    helps: bool  # By two standard errors.
    logits: Sample  # The labelled rows', by cross-validation.
    accuracy_without: float
    accuracy: float


def spread_labels(labelled: Sample, unlabelled: np.ndarray, classes: int) -> Spread:
    """The mean of two heads: one of the labelled rows alone, and one that also learns the labels guessed from them."""
    values = np.concatenate([labelled.values, unlabelled])
    graph, count = _neighbours(values), len(labelled.targets)

    def both_heads(rows: np.ndarray) -> tuple[Head, Head]:
        known = labelled.take(rows)
        mass = seeds = np.zeros((len(values), classes), np.float32)
        seeds[rows, known.targets] = 1
        for _ in range(_HOPS):
            mass = _PASSED_ON * (graph @ mass) + seeds
        # Otherwise a class whose rows lie where the texts are dense would take its neighbours' texts.
        shares = (mass / np.maximum(mass.sum(0), 1e-9))[count:]
        purity = shares.max(1) / np.maximum(shares.sum(1), 1e-20)
        reached = mass[count:].max(1) * purity > _LEAST_MASS
        targets = np.concatenate([known.targets, shares.argmax(1)[reached]])
        weights = np.concatenate([np.ones(len(rows)), purity[reached]])
        # Each class keeps the weight that its labelled rows have.
        weights *= np.bincount(known.targets, known.weights, classes)[targets] / np.bincount(targets, weights)[targets]
        guessed = Sample("classes", np.concatenate([known.values, unlabelled[reached]]), targets, weights)
        return fit_linear(known, classes), fit_linear(guessed, classes, iterations=_ITERATIONS)

    folds, logits = folds_of(labelled.targets, _FOLDS), np.zeros((2, count, classes), np.float32)
    for fold in np.unique(folds):
        held_out = labelled.take(folds == fold)
        logits[:, folds == fold] = [
            held_out.through(*head).values for head in both_heads(np.flatnonzero(folds != fold))
        ]
    is_scored = np.bincount(labelled.targets)[labelled.targets] > 1
    without, mixed = (
        dataclasses.replace(labelled, values=each).take(is_scored) for each in (logits[0], logits.mean(0))
    )
    gains = _chance_of_truth(mixed) - _chance_of_truth(without)
    kernel, bias = (np.mean(pair, axis=0) for pair in zip(*both_heads(np.arange(count)), strict=True))
    helps = gains.mean() > 2 * gains.std() / np.sqrt(len(gains)) and _accuracy(mixed) >= _accuracy(without)
    return Spread((kernel, bias), bool(helps), mixed, _accuracy(without), _accuracy(mixed))


def _neighbours(values: np.ndarray) -> sparse.csr_array:
    """`[rows, rows]`: the similarity of each row's nearest, made symmetric and normalized."""
    directions = values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-9)
    count, columns, weights = min(_NEIGHBOURS, len(values) - 1), [], []
    for first in range(0, len(values), _BLOCK_ROWS):
        similar = directions[first : first + _BLOCK_ROWS] @ directions.T
        np.fill_diagonal(similar[:, first:], -1)
        columns.append(np.argpartition(-similar, count - 1, axis=1)[:, :count].copy())
        weights.append(np.take_along_axis(similar, columns[-1], axis=1).clip(0) ** 3)
    starts = np.arange(len(values) + 1) * count
    graph = sparse.csr_array((np.vstack(weights).ravel(), np.vstack(columns).ravel(), starts), (len(values),) * 2)
    graph += graph.T
    scale = sparse.diags_array(np.maximum(graph.sum(1), 1e-9) ** -0.5)
    return scale @ graph @ scale


def _chance_of_truth(logits: Sample) -> np.ndarray:
    """Each row's calibrated probability of its own class, which varies less than whether it is right."""
    probabilities = special.softmax(logits.values / best_temperature(logits), axis=1)
    return probabilities[np.arange(len(logits.targets)), logits.targets]


def _accuracy(logits: Sample) -> float:
    return float(np.mean(logits.values.argmax(1) == logits.targets))
