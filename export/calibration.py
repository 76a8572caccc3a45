"""Chooses each dense layer's 256 input levels, or its 4-bit weights, from what goes into it on the user's own texts.

A few of BERT's channels are many times larger than the rest. Either each channel gets a step of its own, which is
folded into the weights (SmoothQuant, Xiao et al. 2023), or the largest stay in float (LLM.int8, Dettmers et al. 2022).
"""

import math
from typing import NamedTuple

import numpy as np

from bert_tf.modeling.layers import Dense
from bert_tf.tasks.observing import Observed

LEVELS = 255

_STRENGTHS = (0.5, 0.8)  # How far the steps follow the channels' ranges.
_OUTLIER_SHARE = 1 / 48
_HEADROOM = 1.1
_GELU_LOW = -0.17
# Errors are of a layer's output, as a share of its size.
_MAX_SHARED_ERROR = 0.07
_MAX_ERROR = 0.08

_MOST_LEVEL = 7
_CLIPPINGS = (1, 0.85, 0.7, 0.55, 0.4)  # Where the last level lies, as a share of an output's largest weight.
_DAMPING = 0.1  # The sample has fewer rows than some layers have channels.
_ROUNDED_TOGETHER = 64


class Grid(NamedTuple):
    """A channel's value is `low + step * level`."""

    low: np.ndarray  # [channels], or [1] if they share it
    step: np.ndarray
    mean: np.ndarray  # [channels]
    outliers: np.ndarray  # The channels that stay in float.


class Product(NamedTuple):
    """A dense layer without its outliers, as `levels @ kernel * scale + bias`."""

    kernel: np.ndarray  # int8
    scale: np.ndarray  # [outputs]
    bias: np.ndarray


def product(layer: Dense, grid: Grid) -> Product:
    """The bias makes it exact at the mean input."""
    weights = layer.kernel.numpy().copy()
    weights[grid.outliers] = 0
    scaled = weights * grid.step[:, None]
    scale = np.maximum(np.abs(scaled).max(0), 1e-20) / 127
    kernel = np.rint(scaled / scale)
    bias = layer.bias.numpy() + grid.mean @ weights - ((grid.mean - grid.low) / grid.step) @ kernel * scale
    return Product(kernel.astype(np.int8), scale, bias)


def channel_grid(layers: list[Dense], seen: Observed) -> Grid | None:
    """A step for each channel, if that is exact enough for all the layers that read this input."""

    def grid(low: np.ndarray, high: np.ndarray, strength: float) -> Grid:
        # A narrow channel gets room to spare, on each side in proportion to how far it reaches there.
        widths = np.maximum(high - low, 1e-6)
        spans = widths.max() * (np.maximum(widths, np.median(widths)) / widths.max()) ** strength
        return Grid(np.maximum(low * spans / widths, low.min()), spans / LEVELS, seen.sample.mean(0), np.zeros(0, int))

    errors = {
        strength: max(_error(layer, grid(seen.low, seen.high, strength), seen.sample) for layer in layers)
        for strength in _STRENGTHS
    }
    best = min(errors, key=errors.__getitem__)
    return grid(*seen.extremes(), best) if errors[best] <= _MAX_ERROR else None


def shared_grid(layer: Dense, seen: Observed) -> Grid | None:
    """For GELU's output: one step for all channels but the largest, if that is exact enough."""

    def grid(high: np.ndarray) -> Grid:
        *_, highest = ranked = np.argsort(-high)[: math.ceil(len(high) * _OUTLIER_SHARE) + 1]
        # The range is compiled into the kernel, for each number of tokens. With few ranges, layers share kernels.
        span = 2 ** (math.ceil(2 * math.log2(max(high[highest], 1) * _HEADROOM)) / 2)
        low, step = np.array([[_GELU_LOW], [span / LEVELS]], np.float32)
        return Grid(low, step, seen.sample.mean(0), ranked[:-1])

    return grid(seen.extremes()[1]) if _error(layer, grid(seen.high), seen.sample) <= _MAX_SHARED_ERROR else None


def _error(layer: Dense, grid: Grid, rows: np.ndarray) -> float:
    """The rows had no part in the grid's range, as those of later requests will not."""
    weights, (kernel, scale, bias) = layer.kernel.numpy(), product(layer, grid)
    exact = rows @ weights + layer.bias.numpy()
    levels = np.clip(np.rint((rows - grid.low) / grid.step), 0, LEVELS)
    found = levels @ kernel.astype(np.float32) * scale + bias + rows[:, grid.outliers] @ weights[grid.outliers]
    return _relative_error(found, exact)


def error_by_token(weights: np.ndarray, bias: np.ndarray, rows: np.ndarray) -> float:
    """That of LiteRT's int8, in which each token has its own step, and each of the layer's outputs too."""
    steps, scale = np.ptp(rows, axis=1, keepdims=True) / LEVELS + 1e-20, np.abs(weights).max(0) / 127 + 1e-20
    return _relative_error(
        (np.rint(rows / steps) * steps) @ (np.rint(weights / scale) * scale) + bias, rows @ weights + bias
    )


class Rounded(NamedTuple):
    levels: np.ndarray  # [inputs, outputs], from -7 to 7
    step: np.ndarray  # [outputs]
    error: float


def four_bit_weights(weights: np.ndarray, rows: np.ndarray) -> Rounded:
    """GPTQ (Frantar et al. 2023): the weights still to be rounded make up for the errors of those before them."""
    largest = np.abs(weights).max(0) + 1e-12
    steps = np.array(_CLIPPINGS, np.float32)[:, None] * largest / _MOST_LEVEL
    step = np.choose(np.argmin([np.square(_nearest(weights, each) - weights).sum(0) for each in steps], axis=0), steps)

    order = np.argsort(-np.square(rows).sum(0))  # The loudest channels have the most others left to help them.
    moments = (rows[:, order].T @ rows[:, order])[::-1, ::-1] / len(rows)
    moments[np.diag_indices_from(moments)] += _DAMPING * moments.diagonal().mean() + 1e-12
    # With moments = U @ U.T for an upper U, channel j's share of channel i's error is U[i, j] / U[j, j].
    upper = np.linalg.cholesky(moments)[::-1, ::-1]
    shares, exact = np.ascontiguousarray((upper / upper.diagonal()).T), weights[order]
    errors = np.zeros_like(exact)
    for start in range(0, len(order), _ROUNDED_TOGETHER):
        block = slice(start, start + _ROUNDED_TOGETHER)
        for at, wanted in enumerate(exact[block] + shares[block, :start] @ errors[:start], start):
            errors[at] = exact[at] - _nearest(wanted + shares[at, start:at] @ errors[start:at], step)
    kernel = (exact - errors)[np.argsort(order)]
    return Rounded(np.rint(kernel / step).astype(np.int8), step, _relative_error(rows @ kernel, rows @ weights))


def _nearest(values: np.ndarray, step: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values / step), -_MOST_LEVEL, _MOST_LEVEL) * step


def _relative_error(found: np.ndarray, exact: np.ndarray) -> float:
    # Row by row, or the huge outputs at [SEP] would hide the errors of all other tokens.
    sizes = np.square(exact).sum(1)
    return float(np.sqrt(np.mean(np.square(found - exact).sum(1) / np.maximum(sizes, np.median(sizes) + 1e-20))))
