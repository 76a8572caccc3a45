"""Dense, embedding and normalization layers over `[tokens, hidden]`, in the forms that TensorFlow runs fastest."""

import functools
from typing import Any

import keras
import tensorflow as tf

from bert_tf.modeling.config import BertConfig


def _gelu(values: tf.Tensor) -> tf.Tensor:
    """`tf.nn.gelu` is built on erfc, which takes a CPU twice as long as erf. 1 + erf needs float32."""
    share = 0.5 + 0.5 * tf.math.erf(tf.cast(values, tf.float32) * 0.5**0.5)
    return values * tf.cast(share, values.dtype)


ACTIVATIONS = {
    "linear": lambda values: values,
    "gelu": _gelu,
    "gelu_new": functools.partial(tf.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(tf.nn.gelu, approximate=True),
    "relu": tf.nn.relu,
    "tanh": tf.nn.tanh,
}


def dense(product: tf.Tensor, bias: tf.Tensor, activation: str) -> tf.Tensor:
    """What follows a dense layer's matrix product."""
    # The extra axis is free, and keeps Grappler from fusing the product with the bias. With weights in
    # variables, oneDNN's fused kernel ran at as little as half the speed of the plain one.
    return ACTIVATIONS[activation](tf.squeeze(tf.nn.bias_add(tf.expand_dims(product, 0), bias), 0))


def normalize(hidden: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> tf.Tensor:
    values, gamma, beta = (tf.cast(tensor, tf.float32) for tensor in (hidden, gamma, beta))
    centred = values - tf.reduce_mean(values, axis=-1, keepdims=True)
    scale = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), axis=-1, keepdims=True) + epsilon)
    return tf.cast(tf.nn.bias_add(centred * scale * gamma, beta), hidden.dtype)


def _initializer(config: BertConfig) -> keras.initializers.Initializer:
    deviation = config.initializer_range
    return keras.initializers.TruncatedNormal(stddev=deviation) if deviation else keras.initializers.Zeros()


def sublayers(root: keras.Layer) -> list[keras.Layer]:
    """A layer and all inside it. Keras has no public walk over layers."""
    return root._flatten_layers()


def set_policy(root: keras.Layer, policy: Any) -> None:
    """Keras passes no dtype policy down."""
    for layer in sublayers(root):
        layer.dtype_policy = policy


class Dense(keras.Layer):
    def __init__(self, inputs: int, outputs: int, config: BertConfig, activation: str = "linear", **kwargs: Any):
        super().__init__(**kwargs)
        self.activation = activation
        self.kernel = self.add_weight((inputs, outputs), _initializer(config), name="kernel")
        self.bias = self.add_weight((outputs,), "zeros", name="bias")
        self.adapter: Any = None

    def call(self, hidden: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(hidden, self.kernel)
        if self.adapter is not None:
            product += self.adapter(hidden)
        return dense(product, self.bias, self.activation)

    def on_grid(self, hidden: tf.Tensor) -> tf.Tensor:
        """For `[batch, length, hidden]`."""
        inputs, outputs = self.kernel.shape
        return tf.reshape(self(tf.reshape(hidden, [-1, inputs])), [tf.shape(hidden)[0], tf.shape(hidden)[1], outputs])


class Embedding(keras.Layer):
    def __init__(self, count: int, config: BertConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Mixed precision casts the rows that were read, not the whole table.
        self.table = self.add_weight((count, config.hidden_size), _initializer(config), name="table", autocast=False)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(self.table.value, ids), self.compute_dtype)


class LayerNorm(keras.Layer):
    def __init__(self, config: BertConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = config.layer_norm_eps
        self.gamma = self.add_weight((config.hidden_size,), "ones", name="gamma", autocast=False)
        self.beta = self.add_weight((config.hidden_size,), "zeros", name="beta", autocast=False)

    def call(self, hidden: tf.Tensor) -> tf.Tensor:
        return normalize(hidden, self.gamma, self.beta, self.epsilon)
