"""The train step, and the function through which Keras's `fit` and `evaluate` run a step."""

import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from bert_tf.errors import InputError
from bert_tf.modeling.dropout import Dropout
from bert_tf.training.precision import computing_in

Logs = dict[str, tf.Tensor]


def train_step(model: keras.Model, batch: Any, seed: int, policy: str) -> Logs:
    features, targets, weights = keras.utils.unpack_x_y_sample_weight(batch)
    dropout = Dropout(tf.stack([seed, tf.cast(model.optimizer.iterations, tf.int32)]))
    with tf.GradientTape() as tape:
        with computing_in(model, policy):
            outputs = model(features, training=True, dropout=dropout)
        loss = model.compute_loss(features, targets, outputs, weights)
        scaled_loss = model.optimizer.scale_loss(loss)
    model.optimizer.apply(tape.gradient(scaled_loss, model.trainable_weights), model.trainable_weights)

    loss_tracker = next(metric for metric in model.metrics if metric.name == "loss")
    loss_tracker.update_state(loss, sample_weight=tf.shape(outputs)[0])
    return model.compute_metrics(features, targets, outputs, weights)


def step_function(model: keras.Model, step: Callable[[Any], Logs]) -> Callable[[Any], Logs]:
    """Return a function that runs `step` on the next batches of an iterator.

    It is traced once, from the data set's spec. Keras's own traces again for each of the first few batch
    shapes, which costs BERT-Base several seconds each time.
    """
    if (replicas := model.distribute_strategy.num_replicas_in_sync) > 1:
        raise InputError(f"the model was made under a strategy with {replicas} replicas; only one is supported")

    functions: dict[str, Callable[[Any], Logs]] = {}

    def run(iterator: Any) -> Logs:
        # `train_on_batch` and `test_on_batch` pass a plain generator, which has no spec.
        signature = [iterator.element_spec] if hasattr(iterator, "element_spec") else None
        if (key := repr(signature)) not in functions:
            traced = tf.function(step, signature, jit_compile=model.jit_compile, autograph=False)
            functions[key] = step if model.run_eagerly else traced.get_concrete_function() if signature else traced
        logs = [functions[key](batch) for batch in itertools.islice(iterator, model.steps_per_execution)]
        if not logs:
            raise StopIteration
        return logs[-1]

    return run


class StopAfter(keras.callbacks.Callback):
    """Ends `fit` in the middle of an epoch, after this many steps."""

    def __init__(self, steps: int) -> None:
        super().__init__()
        self.steps_left = steps

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.steps_left -= self.model.steps_per_execution
        if self.steps_left <= 0:
            self.model.stop_training = True
