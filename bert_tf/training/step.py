"""One step on a whole batch, dealt out to replicas and micro-batches. However it is dealt, the update is the same."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import keras
import numpy as np
import tensorflow as tf

from bert_tf.errors import log
from bert_tf.internals import apply_summed
from bert_tf.modeling.layers import Dropout
from bert_tf.training.batching import Batch
from bert_tf.training.optimizer import RecipeOptimizer
from bert_tf.training.strategies import is_alone, is_tpu, running_step

if TYPE_CHECKING:
    from bert_tf.training.trainer import Trainer

type Nested = tf.Tensor | dict[str, tf.Tensor]  # Like the targets.
Logs = dict[str, tf.Tensor]
_Share = tuple[tf.Tensor, Nested, list[tf.Tensor]]  # Of the loss, the outputs and the gradients.
_ShareOf = Callable[[Batch, tf.Tensor | None, Nested, Dropout], tuple[tf.Tensor, Nested]]


class StepLoss(Protocol):
    """What a step minimizes. A batch is dealt out in parts, to replicas and micro-batches, whose shares add up."""

    def totals(self, batch: Batch) -> Nested:
        """What every part needs to know of the whole batch, such as how many terms the loss is the mean of."""

    def share(self, part: Batch, real: tf.Tensor | None, totals: Nested, dropout: Dropout) -> tuple[tf.Tensor, Nested]:
        """What these rows add to the batch's loss, and their float32 outputs.

        `real` is 0 for rows that must add nothing, and is None if the part is the whole batch.
        """

    def record(self, part: Batch, outputs: Nested) -> None:
        """Update the model's metrics."""


@runtime_checkable
class BatchLoss(StepLoss, Protocol):
    """One that compares rows with each other, so that no part of a batch can tell its own share."""

    def outputs(self, part: Batch, dropout: Dropout) -> tf.Tensor:
        """In float32, with a row for each of the part's."""

    def batch_loss(self, outputs: tf.Tensor, totals: Nested) -> tf.Tensor:
        """From the outputs of all rows."""


def whole_step(model: "Trainer", step_loss: StepLoss, batch: Batch, training: bool) -> Logs:
    strategy, settings = model.strategy, model.step_settings
    replicas, parts = strategy.num_replicas_in_sync, settings.accumulation_steps
    rows, totals = _row_count(batch), step_loss.totals(batch)
    share = -(-rows // (replicas * parts)) * parts

    def for_replica(context: tf.distribute.experimental.ValueContext) -> tuple[Batch, tf.Tensor | None]:
        if replicas * parts == 1:
            return batch, None
        # Where the rows do not divide evenly, the last is repeated, with a weight of 0.
        numbers = (replica := context.replica_id_in_sync_group) * share + tf.range(share)
        shard = _part(model, batch, tf.minimum(numbers, rows - 1), replica, replicas)
        return shard, tf.cast(numbers < rows, tf.float32)

    def on_replica(shard: Batch, real: tf.Tensor | None, totals: Nested) -> None:
        # XLA cannot compile the exchange between mirrored replicas, so there it gets the work on either side.
        compiled = _under_xla(training and model.jit_compile and not is_alone(strategy) and not is_tpu(strategy))

        def accumulate(share_of: _ShareOf, differentiates: bool, shard: Batch) -> _Share:
            return compiled(lambda *given: _accumulate(model, share_of, training, differentiates, *given))(
                shard, real, totals
            )

        if real is not None and isinstance(step_loss, BatchLoss):
            loss, outputs, gradients = _in_two_passes(step_loss, accumulate, training, shard, totals, rows)
        else:
            loss, outputs, gradients = accumulate(step_loss.share, training, shard)
        if training:
            if replicas > 1:
                gradients = tf.distribute.get_replica_context().all_reduce("sum", gradients)
            if isinstance(model.optimizer, RecipeOptimizer):
                compiled(lambda summed: model.optimizer.apply(summed, model.trainable_weights))(gradients)
            else:
                apply_summed(model.optimizer, gradients, model.trainable_weights)
        model.track_loss(loss * replicas, tf.cast(rows, tf.float32) / replicas)
        features, *labelled = shard
        if real is not None and not (isinstance(rows, int) and rows == share * replicas):
            count = tf.cast(tf.reduce_sum(real), tf.int32)
            outputs, labelled = tf.nest.map_structure(lambda values: values[:count], (outputs, labelled))
        step_loss.record((features, *labelled), outputs)

    if is_alone(strategy):
        dealt = for_replica(tf.distribute.experimental.ValueContext())
    else:
        dealt = strategy.experimental_distribute_values_from_function(for_replica)
    strategy.run(on_replica, (*dealt, totals))
    return model.get_metrics_result()


def _in_two_passes(
    step_loss: BatchLoss,
    accumulate: Callable[[_ShareOf, bool, Batch], _Share],
    training: bool,
    shard: Batch,
    totals: Nested,
    rows: int | tf.Tensor,
) -> _Share:
    """Gao et al. 2021: find the whole batch's outputs and the loss's slope in each, then run each part again for it.

    Both passes draw the same dropout, and neither holds more than one part's activations.
    """
    context = tf.distribute.get_replica_context()
    _, own, _ = accumulate(lambda part, _, __, dropout: (tf.zeros([]), step_loss.outputs(part, dropout)), False, shard)
    replicas, size = context.num_replicas_in_sync, tf.shape(own)[0]
    outputs: tf.Tensor = context.all_gather(own, axis=0) if replicas > 1 else own
    with tf.GradientTape() as tape:
        tape.watch(outputs)
        loss = step_loss.batch_loss(outputs[:rows], totals)
    if not training:
        return loss / replicas, own, []
    slopes = tf.gather(tape.gradient(loss, outputs), context.replica_id_in_sync_group * size + tf.range(size))

    def along_slopes(part: Batch, real: tf.Tensor | None, totals: Nested, dropout: Dropout) -> tuple[tf.Tensor, Nested]:
        found = step_loss.outputs(part, dropout)
        return tf.reduce_sum(found * part[1]), found

    return loss / replicas, own, accumulate(along_slopes, True, (shard[0], slopes))[2]


def _accumulate(
    model: "Trainer",
    share_of: _ShareOf,
    training: bool,
    differentiates: bool,
    shard: Batch,
    real: tf.Tensor | None,
    totals: Nested,
) -> _Share:
    """A replica's share of the loss, its outputs, and its share of the gradients."""
    settings = model.step_settings
    parts, weights = settings.accumulation_steps, model.trainable_weights if differentiates else []

    def micro_batch(number: int | tf.Tensor, batch: Batch, real: tf.Tensor | None) -> _Share:
        seed = [settings.seed, tf.cast(model.optimizer.iterations, tf.int32) * parts + number] if training else None
        dropout = Dropout(seed and tf.stack(seed))
        if not differentiates:
            return *share_of(batch, real, totals, dropout), []
        with tf.GradientTape() as tape:
            loss, outputs = share_of(batch, real, totals, dropout)
            scaled = model.optimizer.scale_loss(loss)
        # An embedding's sparse gradient repeats rows, so its norm is only right once it is dense.
        found = zip(weights, tape.gradient(scaled, weights), strict=True)
        return loss, outputs, [tf.zeros(of.shape) if each is None else tf.convert_to_tensor(each) for of, each in found]

    if parts == 1:
        return micro_batch(0, shard, real)
    size = _row_count(shard) // parts

    def add_part(number: tf.Tensor, sums: list[tf.Tensor], arrays: Nested) -> tuple[tf.Tensor, list[tf.Tensor], Nested]:
        rows = number * size + tf.range(size)
        loss, outputs, gradients = micro_batch(number, _part(model, shard, rows, number, parts), tf.gather(real, rows))
        sums = [total + part for total, part in zip(sums, [loss, *gradients], strict=True)]
        return number + 1, sums, tf.nest.map_structure(lambda array, part: array.write(number, part), arrays, outputs)

    arrays = tf.nest.map_structure(lambda _: tf.TensorArray(tf.float32, parts), shard[1])
    start = (0, [tf.zeros([]), *(tf.zeros(weight.shape) for weight in weights)], arrays)
    _, sums, arrays = tf.while_loop(lambda number, *_: number < parts, add_part, start, parallel_iterations=1)
    return sums[0], tf.nest.map_structure(lambda array: _joined(array.stack()), arrays), sums[1:]


def _part(model: "Trainer", batch: Batch, rows: tf.Tensor, number: int | tf.Tensor, count: int) -> Batch:
    """The `number`th of `count` parts, which has these rows. A packed batch has a grid for each part."""
    features = model.take_features({name: values for name, values in batch[0].items() if name != "packing"}, rows)
    if (packing := batch[0].get("packing")) is not None:
        features["packing"] = tf.gather(tf.reshape(packing, [count, -1, packing.shape[1]]), number)
    return features, *tf.nest.map_structure(lambda values: tf.gather(values, rows), batch[1:])


def _joined(parts: tf.Tensor) -> tf.Tensor:
    return keras.ops.reshape(parts, [-1, *keras.ops.shape(parts)[2:]])


def _row_count(batch: Batch) -> int | tf.Tensor:
    """An int if it is known while tracing."""
    return keras.ops.shape(tf.nest.flatten(batch[1])[0])[0]


def _under_xla(wanted: bool) -> Callable[[Callable], Callable]:
    return tf.function(jit_compile=True, autograph=False) if wanted else lambda function: function


class StepFunction:
    """Runs a step on the next batches of an iterator.

    It is traced once, from the data set's spec, or for XLA once for each shape. Keras's own traces again for each of
    the first few shapes, which costs BERT-Base several seconds each time.
    """

    def __init__(self, model: "Trainer", step: Callable[[Batch], Logs], compiles: bool, loops: bool = False) -> None:
        """If it `loops`, it takes a stack of batches of one shape, and runs a step on each without Python."""
        self._model, self._step, self._compiles, self._loops = model, step, compiles, loops
        self._traces: dict[str, Callable[[Batch], Logs]] = {}

    def __call__(self, iterator: Iterator[Batch]) -> Logs:
        # `train_on_batch` and `test_on_batch` pass a plain generator, which has no spec.
        spec = getattr(iterator, "element_spec", None)
        logs = [self.run(batch, spec) for batch in itertools.islice(iterator, self._model.steps_per_execution)]
        if not logs:
            raise StopIteration
        return logs[-1]

    def run(self, batch: Batch, spec: Batch | None = None) -> Logs:
        model = self._model
        if spec is None or self._compiles or is_tpu(model.strategy):
            batch = tf.nest.map_structure(tf.convert_to_tensor, tuple(part for part in batch if part is not None))
            spec = tf.nest.map_structure(lambda values: tf.TensorSpec(values.shape[self._loops :], values.dtype), batch)
        if model.step_settings.splits_long and not model.needs_static_shapes:
            batch = _split_to_fit(model, batch)
        if (key := repr((spec, model.step_settings.accumulation_steps))) not in self._traces:
            self._traces[key] = self._trace(batch, spec)
        with running_step(model.strategy):
            return self._traces[key](batch)

    def _trace(self, batch: Batch, spec: Batch) -> Callable[[Batch], Logs]:
        model, alone = self._model, is_alone(self._model.strategy)
        if not alone or (self._step == model.train_step and not model.run_eagerly):
            model.build_metrics(_unstacked(batch, 0) if self._loops else batch)
        if model.run_eagerly:
            return self._step
        if self._compiles or is_tpu(model.strategy):
            log.info("XLA compiles the step for %s shape.", "another" if self._traces else "its first")
        function = tf.function(self._step, [spec], jit_compile=self._compiles and alone, autograph=False)
        if self._loops:
            stack = tf.nest.map_structure(lambda each: tf.TensorSpec([None, *each.shape], each.dtype), spec)
            looped = functools.partial(self._loop, function if alone else self._step)
            function = tf.function(looped, [stack], autograph=False)
        with model.strategy.scope():
            return function.get_concrete_function()

    def _loop(self, step: Callable[[Batch], Logs], stack: Batch) -> Logs:
        logged: list[str] = []

        def take_step(number: tf.Tensor) -> list[tf.Tensor]:
            logged.extend(step(_unstacked(stack, number)))
            return [number + 1]

        tf.while_loop(lambda number: number < _row_count(stack), take_step, [0], parallel_iterations=1)
        return {name: value for name, value in self._model.get_metrics_result().items() if name in logged}


def _split_to_fit(model: "Trainer", batch: Batch) -> Batch:
    """Set the micro-batches that this batch needs. If it needs several, rows of similar length are brought together."""
    mask = np.asarray(batch[0]["padding_mask"], bool)
    parts = min(model.parts_for(len(mask), mask.shape[1], int(mask.sum())), len(batch[1]))
    if parts != model.step_settings.accumulation_steps:
        model.step_settings = model.step_settings._replace(accumulation_steps=parts)
    if parts == 1 or len(mask) != len(batch[1]):
        return batch
    return _part(model, batch, tf.constant(np.argsort(mask.sum(1), kind="stable"), tf.int32), 0, 1)


def _unstacked(stack: Batch, number: int | tf.Tensor) -> Batch:
    return tf.nest.map_structure(lambda values: values[number], stack)
