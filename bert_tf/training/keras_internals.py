"""The private parts of Keras that training under a strategy has to touch.

Keras deals rows out to the replicas itself, without telling them their share of the loss, and it clips each replica's
gradients before it sums them. Our step does both jobs, so Keras must be kept from them.
"""

from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers.trainer import model_supports_jit


class WholeBatchModel(keras.Model):
    """Its `train_step` and `test_step` get whole batches, under any strategy."""

    @property
    def strategy(self) -> tf.distribute.Strategy:
        """That under whose scope the model was made."""
        return super().distribute_strategy

    @property
    def distribute_strategy(self) -> Any:
        return _WithWholeBatches(self.strategy)

    def build_metrics(self, batch: Any) -> None:
        """Keras makes their variables on first use, which a replica cannot do inside a loop or under XLA."""
        with self.strategy.scope():
            self._symbolic_build(data_batch=batch)

    def _maybe_symbolic_build(self, *_: Any, **__: Any) -> None:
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

    def __getattr__(self, name: str) -> Any:
        return getattr(self._strategy, name)


def apply_summed(optimizer: keras.optimizers.Optimizer, gradients: list[tf.Tensor], weights: list[Any]) -> None:
    """Apply gradients that have been summed over the replicas already."""
    summing = getattr(optimizer, "inner_optimizer", optimizer)
    # Replicas are traced in turn and may be anywhere in `apply`, so this cannot be undone after each.
    vars(summing)["_all_reduce_sum_gradients"] = list
    optimizer.apply(gradients, weights)
