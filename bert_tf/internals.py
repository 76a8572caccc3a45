"""Every use of TensorFlow's and Keras's private parts, each with its reason. Check them when either is upgraded."""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType

import keras
import tensorflow as tf
from keras.src.trainers.trainer import model_supports_jit
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import op_def_library
from tensorflow.python.saved_model.loader_impl import SavedModelLoader
from tensorflow.python.util import _pywrap_util_port

Calls = dict[keras.Layer, Callable[..., object]]


class WholeBatchModel(keras.Model):
    """Its `train_step` and `test_step` get whole batches, under any strategy.

    Keras deals rows out to the replicas without telling them their share of the loss, and it clips each replica's
    gradients before it sums them. Our step does both jobs, so Keras must be kept from them.
    """

    @property
    def strategy(self) -> tf.distribute.Strategy:
        """That under whose scope the model was made."""
        return super().distribute_strategy

    @property
    def distribute_strategy(self) -> "_WithWholeBatches":
        return _WithWholeBatches(self.strategy)

    def build_metrics(self, batch: object) -> None:
        """Keras makes their variables on first use, which a replica cannot do, and which has the step traced twice."""
        with self.strategy.scope():
            self._symbolic_build(data_batch=batch)

    def build_metrics_for(self, targets: tf.Tensor, outputs: tf.Tensor) -> None:
        """For a model whose loss does not get the model's own outputs."""
        with self.strategy.scope():
            for part in (self._compile_metrics, self._compile_loss):
                if part is not None and not part.built:
                    part.build(targets, outputs)

    def _maybe_symbolic_build(self, *_: object, **__: object) -> None:
        """Keras's reads a batch, which would change the order of the epochs. `build_metrics` does the rest."""

    @property
    def jit_compile(self) -> bool:
        return super().jit_compile

    @jit_compile.setter
    def jit_compile(self, wanted: bool) -> None:
        """Keras's refuses under several replicas, as it would compile the exchange between them too."""
        self._jit_compile = wanted and model_supports_jit(self)

    def _resolve_auto_jit_compile(self) -> bool:
        """Keras says no under any strategy."""
        return bool(tf.config.get_visible_devices("GPU")) and not self.run_eagerly and model_supports_jit(self)

    def forget_backup(self) -> None:
        """`BackupAndRestore` leaves its epoch in the model, where the next `fit` would start from it too."""
        self._initial_epoch = None

    def track_loss(self, loss: tf.Tensor, weight: tf.Tensor) -> None:
        self._loss_tracker.update_state(loss, sample_weight=weight)

    def update_metrics(self, targets: tf.Tensor, outputs: tf.Tensor, weights: tf.Tensor | None) -> None:
        """`compute_metrics` also reads them, which under a strategy is an exchange between the replicas."""
        if self._compile_metrics is not None:
            self._compile_metrics.update_state(targets, outputs, weights)


class _WithWholeBatches:
    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy

    def experimental_distribute_dataset(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        return dataset

    def __getattr__(self, name: str) -> object:
        return getattr(self._strategy, name)


def apply_summed(
    optimizer: keras.optimizers.Optimizer, gradients: list[tf.Tensor], weights: list[keras.Variable]
) -> None:
    """Apply gradients that have been summed over the replicas already."""
    summing = getattr(optimizer, "inner_optimizer", optimizer)
    # Replicas are traced in turn and may be anywhere in `apply`, so this cannot be undone after each.
    vars(summing)["_all_reduce_sum_gradients"] = list
    optimizer.apply(gradients, weights)


@contextlib.contextmanager
def swapped(calls: Mapping[keras.Layer, Callable[..., object]]) -> Iterator[None]:
    """Each of these layers is called through its function."""
    try:
        for layer, call in calls.items():
            vars(layer)["call"] = call
        yield
    finally:
        for layer in calls:
            vars(layer).pop("call", None)


def sublayers(root: keras.Layer) -> list[keras.Layer]:
    """A layer and all inside it. Keras has no public walk over layers."""
    return root._flatten_layers()


@contextlib.contextmanager
def unlocked(layer: keras.Layer) -> Iterator[None]:
    """Keras refuses new weights in a built layer. Its own LoRA opens the same lock."""
    layer._tracker.unlock()
    try:
        yield
    finally:
        layer._tracker.lock()


def forget(layer: keras.Layer, parts: list[keras.Layer | keras.Metric]) -> None:
    """Keras keeps a layer's sublayers and metrics even after their attributes are replaced."""
    for part in parts:
        layer._tracker.untrack(part)


def is_under_xla() -> bool:
    """Whether XLA is compiling the code that is being traced."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def is_default_device_remote() -> bool:
    """No public call tells the device that `connect_to_cluster` has made the default."""
    eager, server = context.context(), context.get_server_def()
    return server is not None and eager.device_spec.job not in (None, server.job_name)


def has_onednn() -> bool:
    return _pywrap_util_port.IsMklEnabled()


def apply_op(op: str, **arguments: object) -> list[tf.Tensor]:
    """Add an op that `tf.raw_ops` does not list, and return its last list of outputs."""
    return op_def_library.apply_op(op, **arguments)[-1]


def saved_model_loader(folder: Path) -> SavedModelLoader:
    """Unlike the public loader, it lets the graph be edited first, and prints no deprecation notice."""
    return SavedModelLoader(str(folder))


def session_callable(session: tf.compat.v1.Session, feeds: list[str], fetches: list[str]) -> Callable[..., list]:
    """`Session.run` parses its arguments on every call, and checks shapes that TF Serving does not check."""
    return session._make_callable_from_options(config_pb2.CallableOptions(feed=feeds, fetch=fetches))


def sentencepiece_model(model: bytes, name: str) -> tf.Tensor:
    """The public tokenizer gives its model no name, and so loses it whenever a random seed is set."""
    return _sentencepiece_ops().sentencepiece_op(model=model, shared_name=name)


def sentencepiece_pieces(model: tf.Tensor, strings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The likeliest pieces' numbers, their row splits, and their sizes in bytes."""
    plain = {"nbest_size": 0, "alpha": 1.0, "add_bos": False, "add_eos": False, "reverse": False}
    numbers, splits, start, end = _sentencepiece_ops().sentencepiece_tokenize_with_offsets_op(
        model, strings, **plain, Tsplits=tf.int32
    )
    return numbers, splits, tf.cast(end - start, tf.int32)


def _sentencepiece_ops() -> ModuleType:
    return importlib.import_module("tensorflow_text.python.ops.sentencepiece_tokenizer").gen_sentencepiece_tokenizer
