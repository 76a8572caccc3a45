"""What REST and gRPC share: admitting a request, queueing it, and counting it in Prometheus metrics."""

import asyncio
import contextlib
import dataclasses
import functools
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import prometheus_client

from bert_tf.errors import log
from bert_tf.schema.inputs import Arrays
from bert_tf.schema.task import TOKENIZE_SIGNATURE

from .batching import AUTOMATIC, Job, Queue, unbatched
from .calls import Call
from .limits import (
    MAX_HELD_BYTES,
    MAX_HELD_REPLY_BYTES,
    MAX_RUN_WORK,
    Budget,
    Cost,
    Run,
    Size,
    check_tokens,
    needs_counting,
    run_in_parts,
)
from .models import Models
from .protocol import Code, RequestError
from .servable import Servable
from .settings import ServerSettings

_PREFIX = ":tensorflow:serving:"
_BUCKETS = [10 * 1.8**power for power in range(33)]

_SMALL_BYTES = 2**15  # Converting this much takes the event loop less time than a thread would add.
# A row cannot be split or stopped. Requests with one this long take turns, so that retries do not add up in memory.
_LONG_ROW_WORK = 4 * MAX_RUN_WORK


class Metrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()
        self._registry = registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)

        def histogram(name: str, help: str, labels: list[str], buckets: list[float]) -> prometheus_client.Histogram:
            return prometheus_client.Histogram(
                _PREFIX + name, help, ["model_name", *labels], registry=registry, buckets=buckets
            )

        # A Counter's name would get the suffix "_total".
        self.request_count = prometheus_client.Gauge(
            _PREFIX + "request_count", "Requests so far.", ["model_name", "status"], registry=registry
        )
        self.request_latency = histogram("request_latency", "Time in the server.", ["API", "entrypoint"], _BUCKETS)
        self.runtime_latency = histogram("runtime_latency", "Time in queue and graph.", ["API", "runtime"], _BUCKETS)
        self.batch_rows = histogram("batch_rows", "Rows in a run of the graph.", [], [2**power for power in range(14)])

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)


@dataclasses.dataclass(eq=False)
class Ticket:
    """A request's stay in the server."""

    entrypoint: str  # REST or GRPC.
    api: str
    model_name: str
    held_bytes: int = 0
    job: Job | None = None
    is_over: bool = False  # It has been answered, or its caller has left.

    def while_wanted(self, run: Run) -> Run:
        def run_or_stop(inputs: Arrays) -> Arrays:
            if self.is_over:
                raise RequestError("The caller has left", Code.CANCELLED)
            return run(inputs)

        return run_or_stop


class Core:
    def __init__(self, models: Models, settings: ServerSettings) -> None:
        self.models, self.settings, self.metrics = models, settings, Metrics()
        self._converter = ThreadPoolExecutor(1)
        self._unbatched = {
            "REST": Queue(unbatched(settings.rest_api_num_threads)),
            "GRPC": Queue(unbatched(settings.grpc_max_threads)),
        }
        self._long = Queue(unbatched(AUTOMATIC.num_batch_threads))
        self._batched: weakref.WeakKeyDictionary[Servable, Queue] = weakref.WeakKeyDictionary()
        self._requests, self._replies = Budget("requests", MAX_HELD_BYTES), Budget("replies", MAX_HELD_REPLY_BYTES)
        self._in_flight = 0
        self.is_draining = False

    @contextlib.contextmanager
    def request(self, entrypoint: str, api: str, model_name: str) -> Iterator[Ticket]:
        """Any failure inside comes out as a `RequestError`."""
        ticket, code, start = Ticket(entrypoint, api, model_name), Code.CANCELLED, time.perf_counter()
        self._in_flight += 1
        try:
            if self.is_draining:
                raise RequestError("The server is shutting down", Code.UNAVAILABLE)
            yield ticket
            code = Code.OK
        except RequestError as error:
            code = error.code
            raise
        except Exception as error:
            code = Code.INTERNAL
            # The error's own text may quote the request.
            log.error("%s in %s:\n%s", type(error).__name__, api, "".join(traceback.format_tb(error.__traceback__)))
            raise RequestError(f"The server failed, with {type(error).__name__}", code) from None
        finally:
            self._in_flight -= 1
            self._release(ticket)
            # Else callers could add series without end.
            name = ticket.model_name if ticket.model_name in self.models.names else ""
            self.metrics.request_count.labels(name, code.name).inc()
            if code is Code.OK:
                self.metrics.request_latency.labels(name, api, entrypoint).observe(_micros_since(start))

    def hold(self, ticket: Ticket, size: int) -> None:
        """Count this many bytes of the request against the server's memory, until it is answered and has stopped."""
        self._requests.hold(ticket, size)
        ticket.held_bytes = max(ticket.held_bytes, size)

    def _release(self, ticket: Ticket) -> None:
        ticket.is_over, job, ticket.job = True, ticket.job, None
        if job and job.started and not job.ended:
            job.on_end = functools.partial(self._release, ticket)
            return
        self._requests.release(ticket)
        self._replies.release(ticket)

    async def convert[Result](self, size: int, function: Callable[..., Result], *arguments: object) -> Result:
        """Read or write a message. A large one goes to a thread, so that other requests are not kept waiting."""
        if size <= _SMALL_BYTES:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._converter, function, *arguments)

    async def answer(self, ticket: Ticket, servable: Servable, call: Call) -> Any:
        self.hold(ticket, _byte_count(call.inputs))  # A short message may describe a large tensor.
        start = time.perf_counter()
        size, cost = await self.convert(ticket.held_bytes, servable.measure, call.signature, call.inputs)
        inputs = cost.inputs if cost else call.inputs

        def run(inputs: Arrays) -> Arrays:
            rows = max((len(values) for values in inputs.values() if values.ndim), default=1)
            self.metrics.batch_rows.labels(servable.name).observe(rows)
            return servable.run(call.signature, inputs)

        if (batching := servable.batching) and batching.accepts(inputs, size):
            if servable not in self._batched:
                self._batched[servable] = Queue(batching)
            ticket.job = Job(run, inputs, size, (call.signature, batching.kind(inputs)))
            outputs = servable.as_if_alone(call.signature, await self._batched[servable].run(ticket.job))
        elif cost and size.rows * size.row_work > MAX_RUN_WORK:
            outputs = await self._run_large(
                ticket, cost, size, run, functools.partial(servable.run, TOKENIZE_SIGNATURE)
            )
        else:
            ticket.job = Job(run, inputs, size, kind=None)
            outputs = await self._unbatched[ticket.entrypoint].run(ticket.job)
        self.metrics.runtime_latency.labels(servable.name, ticket.api.capitalize(), "TF1").observe(_micros_since(start))
        return await self.convert(_byte_count(outputs), call.respond, outputs)

    async def _run_large(self, ticket: Ticket, cost: Cost, size: Size, run: Run, tokenize: Run) -> Arrays:
        def count(_: Arrays) -> Arrays:
            check_tokens(cost, ticket.while_wanted(tokenize))
            return {}

        def answer(_: Arrays) -> Arrays:
            return run_in_parts(cost, ticket.while_wanted(run), functools.partial(self._replies.hold, ticket))

        queue = self._unbatched[ticket.entrypoint]
        if needs_counting(cost):
            ticket.job = Job(count, cost.inputs, size, kind=None)
            await queue.run(ticket.job)
        ticket.job = Job(answer, cost.inputs, size, kind=None)
        return await (self._long if size.row_work > _LONG_ROW_WORK else queue).run(ticket.job)

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait for the others."""
        self.is_draining, deadline = True, time.monotonic() + seconds
        while self._in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.02)


def _byte_count(arrays: Arrays) -> int:
    return sum(values.nbytes for values in arrays.values())


def _micros_since(start: float) -> float:
    return (time.perf_counter() - start) * 1e6
