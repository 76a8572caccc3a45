"""Requests that wait for a thread. A queue is used from the event loop alone, so it needs no lock."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor

from bert_tf.data.answers import Arrays

from .batching import Batching, run_together
from .limits import Size
from .status import Code, RequestError

_ROWS_PER_THREAD = 256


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
