"""8-bit dense layers. Their scales are fixed at export, so no answer depends on the other rows of its batch."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from bert_tf.data.texts import Columns
from bert_tf.modeling.encoder import TransformerBlock
from bert_tf.modeling.layers import ACTIVATIONS, Dense
from bert_tf.modeling.swapping import Calls
from bert_tf.tasks.task_model import TaskModel

from .calibration import observe
from .int8_grids import Grid, channel_grid, product, shared_grid
from .onednn_int8 import LEVELS, int8_product, to_levels
from .precision import marked_dense


def int8_layers(model: TaskModel, columns: Columns) -> Calls:
    """The calls of those dense layers that can be in 8 bits, calibrated on these inputs. The rest stay in float."""
    encoder = model.encoder
    seen = observe(model, [layer for layer in encoder.dense_layers() if layer.name != "value"], columns)
    tokens = seen[encoder.blocks[0].key].tokens
    calls: Calls = {}
    for block in encoder.blocks:
        # The layers of a group read one input. Where a last block computes only [CLS], that part costs little.
        groups = [[block.key, block.value]]
        if seen[block.query].tokens == tokens:
            groups = [[block.key, block.value, block.query], [block.attention_output], [block.expand]]
        grids = {layer: grid for group in groups if (grid := channel_grid(group, seen[group[0]])) for layer in group}
        if block.expand in grids:
            if block.expand.activation == "gelu" and (shared := shared_grid(block.contract, seen[block.contract])):
                calls |= _feed_forward(block, grids.pop(block.expand), shared)
            elif grid := channel_grid([block.contract], seen[block.contract]):
                grids[block.contract] = grid
        calls |= {layer: _dense(layer, grid) for layer, grid in grids.items()}
    return calls


def _dense(layer: Dense, grid: Grid, output: Grid | None = None) -> Callable[[tf.Tensor], tf.Tensor]:
    """It takes floats or the levels of `grid`, and returns floats or those of `output`."""
    weights, is_gelu = product(layer, grid), layer.activation == "gelu"
    kernel, after = tf.Variable(weights.kernel, trainable=False), ACTIVATIONS["linear" if is_gelu else layer.activation]
    output_range = output and (output.low[0], output.low[0] + LEVELS * output.step[0])

    def call(values: tf.Tensor) -> tf.Tensor:
        if values.dtype != tf.uint8:
            values = to_levels(tf.nn.bias_add(values * (1 / grid.step), -grid.low / grid.step))
        return after(int8_product(values, kernel, weights.scale, weights.bias, is_gelu, output_range))

    return call


def _feed_forward(block: TransformerBlock, narrow: Grid, wide: Grid) -> Calls:
    """With one step for all the wide channels, `expand` writes their levels itself. The outliers go beside them."""
    expand, contract = _dense(block.expand, narrow, wide), _dense(block.contract, wide)
    parts = (
        block.expand.kernel.numpy()[:, wide.outliers],
        block.expand.bias.numpy()[wide.outliers],
        block.contract.kernel.numpy()[wide.outliers],
    )
    up, bias, down = (tf.Variable(part, trainable=False) for part in parts)

    def expanding(values: tf.Tensor) -> Any:
        return expand(values), marked_dense(gelu=True)(values, tf.convert_to_tensor(up), tf.convert_to_tensor(bias))

    return {block.expand: expanding, block.contract: lambda both: contract(both[0]) + tf.matmul(both[1], down)}
