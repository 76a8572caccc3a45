"""Queues requests, and merges those that wait into batches."""

import asyncio
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bert_tf.hardware import CPUS
from bert_tf.schema.inputs import Arrays

from .limits import MAX_PADDED_BYTES, MAX_ROWS, MAX_RUN_WORK, Size
from .protocol import Code, RequestError

_ROWS_PER_THREAD = 256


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
    max_wait_seconds=10,  # A third of the REST time-out, since refusing a flood can halve the speed.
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


@dataclasses.dataclass(eq=False)
class Job:
    run: Callable[[Arrays], Arrays]
    inputs: Arrays
    size: Size
    kind: Hashable  # Jobs of one kind have the same `run`, and can be merged.
    started: bool = False
    ended: bool = False
    on_end: Callable[[], None] | None = None


class Queue:
    def __init__(self, batching: Batching) -> None:
        self._batching, self._threads = batching, ThreadPoolExecutor(batching.num_batch_threads)
        self._waiting: dict[Job, tuple[float, asyncio.Future[Arrays]]] = {}  # In order of arrival, with its time.
        self._waiting_rows = self._running = self._rows_on_threads = 0
        self._row_seconds = 0.0  # A moving average over full batches, which show the speed under load.
        self._timer: asyncio.TimerHandle | None = None

    async def run(self, job: Job) -> Arrays:
        """A job whose caller is cancelled, by a time-out or a disconnection, leaves the queue at once."""
        if self._is_full():
            raise RequestError(f"The queue is full, with {self._waiting_rows} rows; try again later", Code.UNAVAILABLE)
        loop = asyncio.get_running_loop()
        result: asyncio.Future[Arrays] = loop.create_future()
        self._waiting[job] = loop.time(), result
        self._waiting_rows += job.size.rows
        self._start_batches()
        try:
            return await result
        finally:
            if not job.started:
                self._remove(job)

    def _is_full(self) -> bool:
        rows, limits = self._waiting_rows, self._batching
        wait = rows * self._row_seconds / limits.num_batch_threads
        return rows >= limits.max_batch_size * limits.max_enqueued_batches or wait > limits.max_wait_seconds

    def _remove(self, job: Job) -> asyncio.Future[Arrays]:
        self._waiting_rows -= job.size.rows
        return self._waiting.pop(job)[1]

    def _start_batches(self) -> None:
        loop = asyncio.get_running_loop()
        while self._running < self._batching.num_batch_threads:
            batch, is_full = self._next_batch()
            if not batch:
                return
            due = self._waiting[batch[0]][0] + self._batching.batch_timeout_micros / 1e6
            if not is_full and due > loop.time():
                if self._timer:
                    self._timer.cancel()
                self._timer = loop.call_at(due, self._start_batches)
                return
            for job in batch:
                job.started = True
            finish = functools.partial(self._finish, {job: self._remove(job) for job in batch})
            self._running += 1
            self._threads.submit(self._work, batch, is_full, functools.partial(loop.call_soon_threadsafe, finish))
            self._renew_threads(sum(job.size.rows for job in batch))

    def _renew_threads(self, rows: int) -> None:
        """TensorFlow keeps a quarter of a megabyte for each kernel and shape that a thread has met, until it ends."""
        self._rows_on_threads += rows
        if self._rows_on_threads >= _ROWS_PER_THREAD:
            self._threads.shutdown(wait=False)
            self._threads, self._rows_on_threads = ThreadPoolExecutor(self._batching.num_batch_threads), 0

    def _next_batch(self) -> tuple[list[Job], bool]:
        """The oldest job, and the later ones of its kind that fit beside it."""
        batch: list[Job] = []
        size = Size(0, 0)
        for job, (_, result) in self._waiting.items():
            if result.cancelled() or (batch and job.kind != batch[0].kind):
                continue
            size += job.size
            if batch and not self._batching.fits(size):
                return batch, True
            batch.append(job)
        return batch, size.rows >= self._batching.max_batch_size

    def _work(self, batch: list[Job], is_full: bool, report: Callable[[list[Arrays | Exception]], object]) -> None:
        start = time.perf_counter()
        outcomes = run_together(batch[0].run, [job.inputs for job in batch], self._batching)
        if is_full:
            seconds = (time.perf_counter() - start) / sum(job.size.rows for job in batch)
            self._row_seconds += (seconds - self._row_seconds) * (0.25 if self._row_seconds else 1)
        report(outcomes)

    def _finish(self, results: dict[Job, asyncio.Future[Arrays]], outcomes: list[Arrays | Exception]) -> None:
        self._running -= 1
        for (job, result), outcome in zip(results.items(), outcomes, strict=True):
            job.ended = True
            if job.on_end:
                job.on_end()
            if result.cancelled():
                continue
            if isinstance(outcome, Exception):
                result.set_exception(outcome)
            else:
                result.set_result(outcome)
        self._start_batches()
