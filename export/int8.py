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
from .int8_grids import Grid, Product, channel_grid, product, shared_grid
from .onednn_int8 import LEVELS, int8_product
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
        if block.value in grids and block.attention_output in grids:
            calls |= _attended(block, grids.pop(block.value), grids.pop(block.attention_output))
        calls |= {layer: _dense(layer, grid) for layer, grid in grids.items()}
    return calls


def _in_steps(values: tf.Tensor, grid: Grid) -> tf.Tensor:
    """With half a step added, so that dropping the fraction rounds."""
    return tf.nn.bias_add(values * (1 / grid.step), 0.5 - grid.low / grid.step)


def _levels(steps: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.raw_ops.ClipByValue(t=steps, clip_value_min=0.0, clip_value_max=float(LEVELS)), tf.uint8)


def _on_levels(weights: Product, activation: str, output: Grid | None = None) -> Callable[[tf.Tensor], tf.Tensor]:
    """Returns floats, or the levels of `output`, whose channels must share their step."""
    kernel, is_gelu = tf.Variable(weights.kernel, trainable=False), activation == "gelu"
    after = ACTIVATIONS["linear" if is_gelu else activation]
    output_range = output and (output.low[0], output.low[0] + LEVELS * output.step[0])
    return lambda levels: after(int8_product(levels, kernel, weights.scale, weights.bias, is_gelu, output_range))


def _dense(layer: Dense, grid: Grid, output: Grid | None = None) -> Callable[[tf.Tensor], tf.Tensor]:
    multiply = _on_levels(product(layer, grid), layer.activation, output)
    return lambda values: multiply(_levels(_in_steps(values, grid)))


def _attended(block: TransformerBlock, inputs: Grid, attended: Grid) -> Calls:
    """Attention takes means of the values, so `value` can write them in the steps that the layer after it reads."""
    kernel, scale, bias = product(block.value, inputs)
    value = _on_levels(Product(kernel, scale / attended.step, (bias - attended.low) / attended.step + 0.5), "linear")
    output = _on_levels(product(block.attention_output, attended), "linear")
    return {
        block.value: lambda values: value(_levels(_in_steps(values, inputs))),
        block.attention_output: lambda steps: output(_levels(steps)),
    }


def _feed_forward(block: TransformerBlock, narrow: Grid, wide: Grid) -> Calls:
    """With one step for all the wide channels, `expand` writes their levels itself. The outliers go beside them."""
    expand, contract = _dense(block.expand, narrow, wide), _on_levels(product(block.contract, wide), "linear")
    parts = (
        block.expand.kernel.numpy()[:, wide.outliers],
        block.expand.bias.numpy()[wide.outliers],
        block.contract.kernel.numpy()[wide.outliers],
    )
    up, bias, down = (tf.Variable(part, trainable=False) for part in parts)

    def expanding(values: tf.Tensor) -> Any:
        return expand(values), marked_dense(gelu=True)(values, tf.convert_to_tensor(up), tf.convert_to_tensor(bias))

    return {block.expand: expanding, block.contract: lambda both: contract(both[0]) + tf.matmul(both[1], down)}
