"""Replaces the encoder's dense layers and norms with lower-precision or fusable ones while an export is traced.

The 8-bit scales are fixed at export, so no answer depends on the other rows of its batch.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bert_tf import internals
from bert_tf.internals import Calls, sublayers, swapped
from bert_tf.modeling.attention import SelfAttention
from bert_tf.modeling.blocks import FeedForward, TransformerBlock
from bert_tf.modeling.encoder import Encoder
from bert_tf.modeling.layers import ACTIVATIONS, Dense, LayerNorm, dense, normalize, set_policy
from bert_tf.runtime.saved_model import DENSE, DENSE_GELU, INT8_OP, LAYER_NORM
from bert_tf.schema.inputs import Columns
from bert_tf.tasks.model import TaskModel
from bert_tf.tasks.observing import observe
from bert_tf.tokenization.tokenizer import Features
from bert_tf.training.strategies import computing_in

from .calibration import LEVELS, Grid, Product, channel_grid, product, shared_grid

_FEW_TOKENS = 64  # Up to here, oneDNN's float32 norm takes longer to wake its threads than the plain one to finish.


class LayerPrecision:
    """The dense layers and norms in one floating-point type, marked so that a loader may fuse each into a kernel."""

    def __init__(self, encoder: Encoder, dtype: tf.DType = tf.float32) -> None:
        self._encoder, self._dtype = encoder, dtype
        norms = [
            layer for layer in sublayers(encoder) if isinstance(layer, LayerNorm) and layer is not encoder.pooler_norm
        ]
        self.norms: Calls = {layer: self._norm(layer) for layer in norms}
        self.dense: Calls = {layer: self._dense(layer) for layer in encoder.dense_layers()}
        self.quantized: Calls = {}  # These take the place of their float32 calls.

    @contextlib.contextmanager
    def applied(self, is_main_signature: bool) -> Iterator[None]:
        """A fused product holds a copy of its weights for each signature, which in float32 only one is worth."""
        encoder = self._encoder
        if self._dtype == tf.float32:
            with swapped(self.norms | (self.dense if is_main_signature else {}) | self.quantized):
                yield
            return

        def encode(*arguments: Any, **options: Any) -> Features:
            outputs = type(encoder).call(encoder, *arguments, **options)
            return {name: tf.cast(values, tf.float32) for name, values in outputs.items()}

        with computing_in(encoder, f"mixed_{self._dtype.name}"), swapped(self.norms | self.dense | {encoder: encode}):
            for layer in encoder.pooler_layers():
                set_policy(layer, "float32")
            yield

    def _weights(self, *weights: keras.Variable) -> list[keras.Variable | tf.Variable]:
        if self._dtype == tf.float32:
            return list(weights)
        return [tf.Variable(tf.cast(weight.numpy(), self._dtype), trainable=False) for weight in weights]

    def _dense(self, layer: Dense) -> Callable[[tf.Tensor], tf.Tensor]:
        weights, fused = self._weights(layer.kernel, layer.bias), layer.activation == "gelu"
        after = ACTIVATIONS["linear" if fused else layer.activation]
        return lambda values: after(marked_dense(fused)(values, *map(tf.convert_to_tensor, weights)))

    def _norm(self, layer: LayerNorm) -> Callable[[tf.Tensor], tf.Tensor]:
        weights = self._weights(layer.gamma, layer.beta)

        def call(values: tf.Tensor) -> tf.Tensor:
            gamma, beta = map(tf.convert_to_tensor, weights)
            fused = functools.partial(_marked_norm(layer.epsilon), values, gamma, beta)
            if self._dtype != tf.float32:
                return fused()
            return tf.cond(
                tf.shape(values)[0] > _FEW_TOKENS, fused, lambda: normalize(values, gamma, beta, layer.epsilon)
            )

        return call


@functools.cache
def marked_dense(gelu: bool) -> Callable[..., tf.Tensor]:
    return tf.function(
        lambda values, kernel, bias: dense(tf.matmul(values, kernel), bias, "gelu" if gelu else "linear"),
        autograph=False,
        experimental_implements=DENSE_GELU if gelu else DENSE,
    )


@functools.cache
def _marked_norm(epsilon: float) -> Callable[..., tf.Tensor]:
    return tf.function(
        lambda values, gamma, beta: normalize(values, gamma, beta, epsilon),
        autograph=False,
        experimental_implements=f"{LAYER_NORM}{epsilon!r}",
    )


def int8_layers(model: TaskModel, columns: Columns) -> Calls:
    """The calls of those dense layers that can be in 8 bits, calibrated on these inputs. The rest stay in float."""
    encoder = model.encoder
    # Only BERT's kind of block passes levels from one layer to the next.
    blocks = [
        block
        for block in encoder.blocks
        if (type(block.attention), type(block.feed_forward)) == (SelfAttention, FeedForward)
    ]
    seen = observe(model, [layer for layer in encoder.dense_layers() if layer.name != "value"], columns)
    tokens = max(each.tokens for each in seen.values())
    others = [layer for block in encoder.blocks if block not in blocks for layer in block.in_order() if layer in seen]
    calls: Calls = {layer: _dense(layer, grid) for layer in others if (grid := channel_grid([layer], seen[layer]))}
    for block in blocks:
        # The layers of a group read one input. Where a last block computes only [CLS], that part costs little.
        groups = [[block.key, block.value]]
        if 2 * seen[block.query].tokens > tokens:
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

    def expanding(values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return expand(values), marked_dense(gelu=True)(values, tf.convert_to_tensor(up), tf.convert_to_tensor(bias))

    return {block.expand: expanding, block.contract: lambda both: contract(both[0]) + tf.matmul(both[1], down)}


def int8_product(
    levels: tf.Tensor,
    kernel: tf.Variable,
    scale: np.ndarray,
    bias: np.ndarray,
    gelu: bool,
    output_range: tuple[float, float] | None,
) -> tf.Tensor:
    """`levels @ kernel * scale + bias`, then perhaps GELU. In float32, or as uint8 levels of `output_range`."""
    ranges = [0.0, float(LEVELS), -127 * scale, 127 * scale, *(output_range or ())]
    inputs = [tf.bitcast(levels, tf.quint8), tf.bitcast(kernel, tf.qint8)]
    inputs += [tf.constant(values, tf.float32) for values in (bias, *ranges)]
    outputs = [tf.quint8, tf.float32, tf.float32] if output_range else [tf.float32]
    result, *_ = internals.apply_op(
        INT8_OP,
        name="int8_product",
        device_inputs=[],
        host_inputs=inputs,
        Tdevice_outputs=[],
        Thost_outputs=outputs,
        T1=tf.quint8,
        T2=tf.qint8,
        Tout=outputs[0],
        fused_ops=["BiasAdd", *["GeluExact"] * gelu, "Requantize" if output_range else "Dequantize"],
        is_weight_const=True,
        is_bias_const=True,
        input_quant_mode="SCALED",
        output_quant_mode="MIN_FIRST",
        # `apply_op` wants even the attributes that have defaults.
        **dict.fromkeys(("Tbias", "U", "transpose_a", "transpose_b", "leakyrelu_alpha")),
    )
    result.set_shape([None, len(scale)])
    return tf.bitcast(result, tf.uint8) if output_range else result
