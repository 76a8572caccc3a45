"""What goes into a model's dense layers on the user's texts, by which they are quantized or pruned."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from bert_tf.internals import swapped
from bert_tf.modeling.layers import Dense
from bert_tf.schema.inputs import Columns, as_request, in_batches
from bert_tf.tasks.model import TaskModel, input_specs, trace

_ENOUGH_TOKENS = 12_000
_BATCH_ROWS = 16


class Observed:
    """A random sample of a layer's input rows, and each channel's extremes over all the others."""

    def __init__(self, channels: int, most: int) -> None:
        self.tokens, self._most = 0, most
        self.sample = np.zeros((0, channels), np.float32)
        self.low, self.high = np.zeros((2, channels), np.float32)
        self._random, self._priorities = np.random.default_rng(0), np.zeros(0)

    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """Over all the rows, the sample's too."""
        return np.minimum(self.low, self.sample.min(0)), np.maximum(self.high, self.sample.max(0))

    def add(self, rows: np.ndarray) -> None:
        self.tokens += len(rows)
        self._priorities = np.concatenate([self._priorities, self._random.random(len(rows))])
        kept = np.zeros(len(self._priorities), bool)
        kept[np.argsort(self._priorities)[: min(self._most, (self.tokens + 1) // 2)]] = True
        rows = np.concatenate([self.sample, rows])
        self.low = np.minimum(self.low, rows[~kept].min(0, initial=0))
        self.high = np.maximum(self.high, rows[~kept].max(0, initial=0))
        self.sample, self._priorities = rows[kept], self._priorities[kept]


def observe(model: TaskModel, layers: list[Dense], columns: Columns, most: int = 768) -> dict[Dense, Observed]:
    """The first rows are run. `most` is the size of each layer's sample."""
    observed = {layer: Observed(layer.kernel.shape[0], most) for layer in layers}

    def watching(layer: Dense) -> Callable[[tf.Tensor], tf.Tensor]:
        def call(values: tf.Tensor) -> tf.Tensor:
            with tf.control_dependencies([tf.numpy_function(observed[layer].add, [values], [])]):
                return Dense.call(layer, tf.identity(values))

        return call

    function = None
    for batch in in_batches(columns, _BATCH_ROWS):
        request = as_request(batch)
        if function is None:
            with swapped({layer: watching(layer) for layer in layers}):
                function = trace(model.signatures()[model.task.signature(batch)], input_specs(request))
        function(**request)
        if observed[layers[0]].tokens >= _ENOUGH_TOKENS:
            break
    return observed
