"""The encoder's small layers, over `[tokens, hidden]`, in the forms that TensorFlow runs fastest."""

import functools

import keras
import tensorflow as tf

from bert_tf.internals import sublayers, unlocked
from bert_tf.modeling.config import BertConfig

LORA_SCALE = 2  # The LoRA paper's alpha over the rank.


class Dropout:
    """The dropout of one forward pass. Without a seed it does nothing.

    Keras's layer keeps its state outside `weights` and draws the same mask on every replica.
    """

    def __init__(self, seed: tf.Tensor | None = None) -> None:
        """`seed` is two integers, such as the run's seed and the step."""
        self._seed = None
        self._uses = 0
        if seed is not None:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            self._seed = tf.random.fold_in(tf.cast(seed, tf.int32), replica)

    @property
    def in_training(self) -> bool:
        return self._seed is not None

    def __call__(self, values: tf.Tensor, rate: float) -> tf.Tensor:
        if self._seed is None or rate == 0:
            return values
        self._uses += 1
        # A draw for each value would be a tenth of a CPU's train step. The product of an odd draw for its row and one
        # for its column, modulo 2**32, is as uniform, and independent of all others in that row or that column.
        rows, columns = tf.size(values) // tf.maximum(tf.shape(values)[-1], 1), tf.shape(values)[-1]
        seed = self._seed + tf.constant([0, self._uses])
        odd = tf.random.stateless_uniform([rows + columns], seed, None, None, tf.uint32) * 2 + 1
        kept = odd[:rows, None] * odd[rows:] >= tf.constant(int(rate * (2**32 - 1)), tf.uint32)
        return values * tf.reshape(tf.cast(kept, values.dtype) * (1 / (1 - rate)), tf.shape(values))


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


def first_column(grid: tf.Tensor) -> tf.Tensor:
    """`grid[:, 0]`. This and the next are in forms whose ops LiteRT's GPU delegate has."""
    return tf.squeeze(grid[:, :1], 1)


def unit_rows(values: tf.Tensor) -> tf.Tensor:
    """Each row scaled to length 1."""
    return values * tf.math.rsqrt(tf.reduce_mean(tf.square(values), axis=1, keepdims=True) * values.shape[1] + 1e-24)


def _initializer(config: BertConfig) -> keras.initializers.Initializer:
    deviation = config.initializer_range
    return keras.initializers.TruncatedNormal(stddev=deviation) if deviation else keras.initializers.Zeros()


def _zeros(size: int) -> tf.Tensor:
    """In place of a bias that a layer lacks, for the fused kernels that must be given one."""
    with tf.init_scope():
        return tf.zeros([size])


def set_policy(root: keras.Layer, policy: str | keras.DTypePolicy) -> None:
    """Keras passes no dtype policy down."""
    for layer in sublayers(root):
        layer.dtype_policy = policy


class Dense(keras.Layer):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        config: BertConfig,
        activation: str = "linear",
        has_bias: bool = True,
        **kwargs: object,
    ):
        super().__init__(**kwargs)
        self.activation, self.has_bias = activation, has_bias
        self.kernel = self.add_weight((inputs, outputs), _initializer(config), name="kernel")
        self.bias = self.add_weight((outputs,), "zeros", name="bias") if has_bias else _zeros(outputs)
        self.adapter: Adapter | None = None

    def call(self, hidden: tf.Tensor) -> tf.Tensor:
        product = tf.matmul(hidden, self.kernel)
        if self.adapter is not None:
            product += self.adapter(hidden)
        return dense(product, self.bias, self.activation) if self.has_bias else ACTIVATIONS[self.activation](product)

    def on_grid(self, hidden: tf.Tensor) -> tf.Tensor:
        """For `[batch, length, hidden]`."""
        inputs, outputs = self.kernel.shape
        return tf.reshape(self(tf.reshape(hidden, [-1, inputs])), [tf.shape(hidden)[0], tf.shape(hidden)[1], outputs])


class Activation(keras.Layer):
    """One that no dense layer applies. It is a layer so that an export can put another form in its place."""

    def __init__(self, activation: str, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.activation, self.built = activation, True

    def call(self, hidden: tf.Tensor) -> tf.Tensor:
        return ACTIVATIONS[self.activation](hidden)


class Embedding(keras.Layer):
    def __init__(self, count: int, config: BertConfig, size: int | None = None, **kwargs: object) -> None:
        super().__init__(**kwargs)
        # Mixed precision casts the rows that were read, not the whole table.
        shape = (count, size or config.hidden_size)
        self.table = self.add_weight(shape, _initializer(config), name="table", autocast=False)

    def call(self, ids: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(self.table.value, ids), self.compute_dtype)


class LayerNorm(keras.Layer):
    def __init__(self, config: BertConfig, size: int | None = None, **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.epsilon, size = config.layer_norm_eps, size or config.hidden_size
        self.gamma = self.add_weight((size,), "ones", name="gamma", autocast=False)
        self.beta = (
            self.add_weight((size,), "zeros", name="beta", autocast=False) if config.has_biases else _zeros(size)
        )

    def call(self, hidden: tf.Tensor) -> tf.Tensor:
        return normalize(hidden, self.gamma, self.beta, self.epsilon)


class Adapter(keras.Layer):
    """LoRA (Hu et al. 2021): a trainable low-rank update beside a frozen matrix."""

    def __init__(self, inputs: int, outputs: int, rank: int, seed: int, **kwargs: object) -> None:
        super().__init__(**kwargs)
        bound = inputs**-0.5
        self.down = self.add_weight((inputs, rank), keras.initializers.RandomUniform(-bound, bound, seed), name="down")
        self.up = self.add_weight((rank, outputs), "zeros", name="up")
        self.built = True

    def call(self, hidden: tf.Tensor) -> tf.Tensor:
        return tf.matmul(tf.matmul(hidden, self.down) * LORA_SCALE, self.up)

    def update(self) -> tf.Tensor:
        """What merging adds to the layer's matrix."""
        return tf.matmul(self.down, self.up) * LORA_SCALE


def add_adapter(layer: Dense, rank: int, seed: int) -> None:
    inputs, outputs = layer.kernel.shape
    with unlocked(layer):
        layer.adapter = Adapter(inputs, outputs, rank, seed, dtype=layer.dtype_policy, name="adapter")
