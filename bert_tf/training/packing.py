"""Packs fine-tuning batches into a few fixed shapes, as XLA compiles anew for each.

A batch keeps its rows, so heads, losses and metrics see it as it was. It gains the feature `packing`, by which the
encoder lays those rows end to end in a grid with hardly any padding.
"""

import heapq
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from bert_tf.training.batching import Batch

if TYPE_CHECKING:
    from bert_tf.training.trainer import Trainer

SAMPLED_BATCHES = 200
_WIDTHS = 3  # An epoch's last batch has fewer rows, which makes a fourth shape.
_WIDTH_STEP = 8
_HEADROOM = 1.2  # Of the largest width, for batches that the sample did not have.
_ROW_SHARES = 2 ** -np.arange(0, 6.5, 0.5)  # The grid's rows for each example that are tried.
_COSTLY_WIDTH = 4000  # In a row this wide, attention takes as long as the dense layers.


class Packer:
    """It chooses its shapes from a sample of the run's batches. Each replica and micro-batch gets a grid of its own."""

    def __init__(self, model: "Trainer", sample: Sequence[Batch], is_whole_run: bool) -> None:
        self._model = model
        self._parts = model.strategy.num_replicas_in_sync * model.step_settings.accumulation_steps
        self._batch_size = max(len(batch[1]) for batch in sample)
        masks = [self._masks(batch) for batch in sample]
        lengths = [mask.sum(2) for mask in masks]
        plans = []
        for rows in np.unique(np.ceil(max(each.shape[1] for each in lengths) * _ROW_SHARES).astype(int)).tolist():
            needed = np.array([_needed_width(each, rows) for each in lengths])
            widths = _best_widths(needed, 1 if is_whole_run else _HEADROOM)
            used = np.take(widths, np.searchsorted(widths, needed))
            plans.append((rows * np.mean(used * (1 + used / _COSTLY_WIDTH)), rows, widths))
        _, self._rows, self._widths = min(plans)

    def pack(self, batches: Sequence[Batch]) -> list[Batch]:
        """They all get one width, so that they can be stacked."""
        masks = [self._masks(batch) for batch in batches]
        needed = max(_needed_width(mask.sum(2), self._rows) for mask in masks)
        widths = self._widths if len(batches[0][1]) == self._batch_size else self._widths[-1:]
        doubled = (widths[-1] * 2**times for times in itertools.count(1))
        width = next(width for width in itertools.chain(widths, doubled) if width >= needed)
        packed = []
        for batch, parts in zip(batches, masks, strict=True):
            features, *rest = self._model.with_width(batch, width)
            grids = [_grid(mask, features["token_ids"].shape[1], self._rows, width) for mask in parts]
            packed.append((features | {"packing": tf.constant(np.concatenate(grids))}, *rest))
        return packed

    def _masks(self, batch: Batch) -> np.ndarray:
        """`[parts, rows, length]`: the padding masks as the step deals the batch out."""
        features, count = batch[0], len(batch[1])
        if self._parts == 1:
            return features["padding_mask"].numpy()[None]
        rows = np.minimum(np.arange(math.ceil(count / self._parts) * self._parts, dtype=np.int32), count - 1)
        parts = np.split(rows, self._parts)
        return np.stack([self._model.take_features(features, tf.constant(part))["padding_mask"] for part in parts])


def _places(lengths: np.ndarray, rows: int) -> tuple[list[tuple[int, int]], int]:
    """Each example's row and first column, and the width. The longest example goes to the emptiest row."""
    filled, places, sizes = [(0, row) for row in range(rows)], [(0, 0)] * len(lengths), lengths.tolist()
    for example in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        column, row = filled[0]
        places[example] = row, column
        heapq.heapreplace(filled, (column + sizes[example], row))
    return places, max(filled)[0]


def _needed_width(lengths: np.ndarray, rows: int) -> int:
    return max(_places(part, rows)[1] for part in lengths)


def _best_widths(needed: np.ndarray, headroom: float) -> list[int]:
    """Those that waste least, if each batch takes the narrowest that holds it."""
    widths, counts = np.unique(np.ceil(needed / _WIDTH_STEP).astype(int) * _WIDTH_STEP, return_counts=True)
    largest = math.ceil(widths[-1] * headroom / _WIDTH_STEP) * _WIDTH_STEP

    def cells(chosen: list[int]) -> int:
        return np.take(chosen, np.searchsorted(chosen, widths)) @ counts

    tried = np.unique(np.quantile(np.repeat(widths, counts), np.linspace(0, 1, 21), method="higher")).tolist()
    options = itertools.combinations_with_replacement(tried, _WIDTHS - 1)
    return sorted(set(min(([*narrower, largest] for narrower in options), key=cells)))


def _grid(mask: np.ndarray, length: int, rows: int, width: int) -> np.ndarray:
    """For each cell, the token that it holds, counted through the batch when that is `length` wide; or -1."""
    lengths, (example, column) = mask.sum(1), mask.nonzero()
    starts = np.array(_places(lengths, rows)[0]) @ [width, 1]
    grid = np.full(rows * width, -1, np.int32)
    grid[(starts - lengths.cumsum() + lengths)[example] + np.arange(len(example))] = example * length + column
    return grid.reshape(rows, width)
