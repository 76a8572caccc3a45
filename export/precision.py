"""Gives the encoder's layers other arithmetic while an export is traced. The encoder's own code stays as it is."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from bert_tf.checkpoints.fused_kernels import DENSE, DENSE_GELU, LAYER_NORM
from bert_tf.modeling.encoder import Encoder
from bert_tf.modeling.layers import ACTIVATIONS, Dense, LayerNorm, dense, normalize, set_policy
from bert_tf.modeling.swapping import Calls, swapped
from bert_tf.training.precision import computing_in

_FEW_TOKENS = 64  # Up to here, oneDNN's float32 norm takes longer to wake its threads than the plain one to finish.


class Arithmetic:
    """The dense layers and norms in one floating-point type, marked so that a loader may fuse each into a kernel."""

    def __init__(self, encoder: Encoder, dtype: tf.DType = tf.float32) -> None:
        self._encoder, self._dtype = encoder, dtype
        norms = [encoder.embeddings.norm]
        norms += [norm for block in encoder.blocks for norm in (block.attention_norm, block.output_norm)]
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

        def encode(*arguments: Any, **options: Any) -> Any:
            outputs = type(encoder).call(encoder, *arguments, **options)
            return {name: tf.cast(values, tf.float32) for name, values in outputs.items()}

        with computing_in(encoder, f"mixed_{self._dtype.name}"), swapped(self.norms | self.dense | {encoder: encode}):
            if encoder.pooler is not None:
                set_policy(encoder.pooler, "float32")
            yield

    def _weights(self, *weights: keras.Variable) -> list[Any]:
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
def marked_dense(gelu: bool) -> Any:
    return tf.function(
        lambda values, kernel, bias: dense(tf.matmul(values, kernel), bias, "gelu" if gelu else "linear"),
        autograph=False,
        experimental_implements=DENSE_GELU if gelu else DENSE,
    )


@functools.cache
def _marked_norm(epsilon: float) -> Any:
    return tf.function(
        lambda values, gamma, beta: normalize(values, gamma, beta, epsilon),
        autograph=False,
        experimental_implements=f"{LAYER_NORM}{epsilon!r}",
    )
