"""Merges requests along their first axis, and splits the outputs again."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from bert_tf.data.answers import Arrays
from bert_tf.hardware import CPUS

from .limits import MAX_PADDED_BYTES, MAX_ROWS, MAX_RUN_WORK, Size
from .status import RequestError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batching:
    """TF Serving's `BatchingParameters`, and then some settings of ours."""

    max_batch_size: int
    max_enqueued_batches: int
    num_batch_threads: int
    batch_timeout_micros: int = 0
    allowed_batch_sizes: tuple[int, ...] = ()
    pad_variable_length_inputs: bool = False
    max_batch_bytes: int = MAX_PADDED_BYTES
    max_wait_seconds: float = math.inf  # The queue is full when its rows would take this long.
    strict: bool = True  # Refuse what cannot be batched, as TF Serving does. Otherwise it runs alone.

    def accepts(self, inputs: Arrays, size: Size) -> bool:
        if any(values.shape[:1] != (size.rows,) for values in inputs.values()) or not inputs:
            problem = "With batching on, all inputs must have the same first axis, of at least one row"
        elif size.rows > self.max_batch_size:
            problem = f"The request has {size.rows} rows, and max_batch_size is {self.max_batch_size}"
        else:
            return self.fits(size)
        if self.strict:
            raise RequestError(problem)
        return False

    def fits(self, size: Size) -> bool:
        is_light = size.rows * size.row_bytes <= self.max_batch_bytes and size.rows * size.row_work <= MAX_RUN_WORK
        return is_light and size.rows <= self.max_batch_size

    def kind(self, inputs: Arrays) -> Hashable:
        """Requests of one kind can be merged."""
        padded = self.pad_variable_length_inputs
        return tuple(inputs[name].ndim if padded else inputs[name].shape[1:] for name in sorted(inputs))


CPUS_PER_BATCH = 8
# For bert-tf's exports. A long request runs alone, so that it neither holds up short ones nor widens their outputs.
AUTOMATIC = Batching(
    max_batch_size=64,
    max_enqueued_batches=32,
    num_batch_threads=max(CPUS // CPUS_PER_BATCH, 1),
    max_batch_bytes=64 * 2**10,
    max_wait_seconds=15,
    strict=False,
)


def unbatched(threads: int) -> Batching:
    return Batching(max_batch_size=1, max_enqueued_batches=MAX_ROWS, num_batch_threads=max(threads, 1), strict=False)


def run_together(
    run: Callable[[Arrays], Arrays], requests: Sequence[Arrays], batching: Batching
) -> list[Arrays | Exception]:
    """Each request's outputs, or its own error: a batch that fails is halved until the request at fault is alone."""
    try:
        if len(requests) == 1 and not batching.strict:
            return [run(requests[0])]
        return list(_run_merged(run, requests, batching.allowed_batch_sizes))
    except Exception as error:
        if len(requests) == 1:
            return [error]
    half = len(requests) // 2
    return run_together(run, requests[:half], batching) + run_together(run, requests[half:], batching)


def _run_merged(run: Callable[[Arrays], Arrays], requests: Sequence[Arrays], sizes: Sequence[int]) -> list[Arrays]:
    bounds = list(itertools.accumulate((len(next(iter(request.values()))) for request in requests), initial=0))
    rows = next((size for size in sizes if size >= bounds[-1]), bounds[-1])
    outputs = run({name: _merged([request[name] for request in requests], rows) for name in requests[0]})
    for name, values in outputs.items():
        if values.shape[:1] != (rows,):
            raise RequestError(f'With batching on, output "{name}" must have a row for each row of the input')
    return [{name: values[start:end] for name, values in outputs.items()} for start, end in itertools.pairwise(bounds)]


def _merged(parts: list[np.ndarray], rows: int) -> np.ndarray:
    """As in TF Serving, a narrow part is widened with its own first element, and a short batch with a real row."""
    shape = tuple(map(max, zip(*(part.shape[1:] for part in parts), strict=True)))

    def widened(part: np.ndarray) -> np.ndarray:
        if part.shape[1:] == shape:
            return part
        if not part.size:
            raise RequestError("An empty input cannot be padded")
        wide = np.empty((len(part), *shape), part.dtype)
        wide.fill(part.flat[0])
        wide[tuple(map(slice, part.shape))] = part
        return wide

    whole = np.concatenate(list(map(widened, parts)))
    return whole if len(whole) == rows else np.concatenate([whole, whole[:1].repeat(rows - len(whole), 0)])
