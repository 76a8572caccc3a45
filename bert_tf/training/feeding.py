"""Has the input of each call of the train function ready before the call: packed, and stacked for a loop of steps."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import tensorflow as tf

from bert_tf.training.batching import Batch
from bert_tf.training.packing import SAMPLED_BATCHES, Packer

if TYPE_CHECKING:
    from bert_tf.training.trainer import Trainer

BatchesFrom = Callable[[int], tf.data.Dataset]  # The batches from a step on, without end.
Call = tuple[Batch, Batch | None]  # A batch, or a stack of them; and its spec, where its shape may vary.


def calls(
    model: "Trainer", batches_from: BatchesFrom, steps: range, start: int, counts: Iterable[int]
) -> Iterator[list[Call]]:
    """From step `start` of the run's `steps`, the calls that take each of the `counts` of steps."""
    dataset, packer = batches_from(start), None
    is_static = model.needs_static_shapes
    if is_static and "example_ids" not in dataset.element_spec[0]:
        # A run that resumes must choose the same shapes, on which dropout depends.
        batches: Iterator[Batch] = iter(batches_from(steps.start))
        sample = list(itertools.islice(batches, min(SAMPLED_BATCHES, len(steps))))
        packer = Packer(model, sample, is_whole_run=len(sample) == len(steps)) if sample else None
        batches = itertools.islice(itertools.chain(sample, batches), start - steps.start, None)
    else:
        batches = iter(dataset)
    for count in counts:
        group = list(itertools.islice(batches, count))
        if not is_static:
            yield [(batch, dataset.element_spec) for batch in group]
            continue
        if packer:
            alike = itertools.groupby(group, lambda batch: len(batch[1]))
            group = [batch for _, some in alike for batch in packer.pack(list(some))]
        if model.loops_on_device:
            group = [_stacked(*some) for _, some in itertools.groupby(group, _shapes)]
        yield [(batch, None) for batch in group]


@contextlib.contextmanager
def prefetched[Item](items: Iterator[list[Item]]) -> Iterator[Iterator[list[Item]]]:
    """A thread makes each while the one before it is in use. After the last, they are empty."""

    def make() -> list[Item]:
        return next(items, [])

    def ahead() -> Iterator[list[Item]]:
        coming = thread.submit(make)
        while True:
            ready = coming.result()
            coming = thread.submit(make)
            yield ready

    with ThreadPoolExecutor(1) as thread:
        yield ahead()


def _shapes(batch: Batch) -> list[tf.TensorShape]:
    return [values.shape for values in tf.nest.flatten(batch)]


def _stacked(*batches: Batch) -> Batch:
    return tf.nest.map_structure(lambda *values: tf.stack(values), *batches)
