"""What REST and gRPC share: admitting a request, queueing it, counting it."""

import asyncio
import contextlib
import dataclasses
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from absl import logging

from bert_tf.data.answers import Arrays

from .batching import unbatched
from .calls import Call
from .limits import MAX_HELD_BYTES, checked_size
from .metrics import Metrics
from .models import Models
from .queues import Job, Queue
from .servable import Servable
from .settings import ServerSettings
from .status import Code, RequestError

_SMALL_BYTES = 2**15  # Converting this much takes the event loop less time than a thread would add.


@dataclasses.dataclass
class Ticket:
    """A request's stay in the server."""

    entrypoint: str  # REST or GRPC.
    api: str
    held_bytes: int = 0
    job: Job | None = None


class Core:
    def __init__(self, models: Models, settings: ServerSettings) -> None:
        self.models, self.settings, self.metrics = models, settings, Metrics()
        self._converter = ThreadPoolExecutor(1)
        self._unbatched = {
            "REST": Queue(unbatched(settings.rest_api_num_threads)),
            "GRPC": Queue(unbatched(settings.grpc_max_threads)),
        }
        self._batched: weakref.WeakKeyDictionary[Servable, Queue] = weakref.WeakKeyDictionary()
        self._held_bytes = self._in_flight = 0
        self._is_draining = False

    @contextlib.contextmanager
    def request(self, entrypoint: str, api: str, model_name: str) -> Iterator[Ticket]:
        """Any failure inside comes out as a `RequestError`."""
        ticket, code, start = Ticket(entrypoint, api), Code.CANCELLED, time.perf_counter()
        self._in_flight += 1
        try:
            if self._is_draining:
                raise RequestError("The server is shutting down", Code.UNAVAILABLE)
            yield ticket
            code = Code.OK
        except RequestError as error:
            code = error.code
            raise
        except Exception as error:
            code = Code.INTERNAL
            # The error's own text may quote the request.
            logging.error("%s in %s:\n%s", type(error).__name__, api, "".join(traceback.format_tb(error.__traceback__)))
            raise RequestError(f"The server failed, with {type(error).__name__}", code) from None
        finally:
            self._in_flight -= 1
            self._held_bytes -= ticket.held_bytes
            name = model_name if model_name in self.models.names else ""  # Else callers could add series without end.
            self.metrics.request_count.labels(name, code.name).inc()
            if code is Code.OK:
                self.metrics.request_latency.labels(name, api, entrypoint).observe(_micros_since(start))

    def hold(self, ticket: Ticket, size: int) -> None:
        """Count this many bytes of the request against the server's memory, until it is answered."""
        extra = max(size - ticket.held_bytes, 0)
        if self._held_bytes + extra > MAX_HELD_BYTES:
            message = f"The requests in the server are at their limit of {MAX_HELD_BYTES} bytes; try again later"
            raise RequestError(message, Code.UNAVAILABLE)
        self._held_bytes, ticket.held_bytes = self._held_bytes + extra, ticket.held_bytes + extra

    async def convert(self, size: int, function: Callable[..., Any], *arguments: Any) -> Any:
        """Read or write a message. A large one goes to a thread, so that other requests are not kept waiting."""
        if size <= _SMALL_BYTES:
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._converter, function, *arguments)

    async def answer(self, ticket: Ticket, servable: Servable, call: Call) -> Any:
        self.hold(ticket, _byte_count(call.inputs))  # A short message may describe a large tensor.
        size, start = checked_size(call.inputs), time.perf_counter()

        def run(inputs: Arrays) -> Arrays:
            rows = max((len(values) for values in inputs.values() if values.ndim), default=1)
            self.metrics.batch_rows.labels(servable.name).observe(rows)
            return servable.run(call.signature, inputs)

        if (batching := servable.batching) and batching.accepts(call.inputs, size):
            if servable not in self._batched:
                self._batched[servable] = Queue(batching)
            ticket.job = Job(run, call.inputs, size, (call.signature, batching.kind(call.inputs)))
            outputs = servable.as_if_alone(call.signature, await self._batched[servable].run(ticket.job))
        else:
            ticket.job = Job(run, call.inputs, size, kind=None)
            outputs = await self._unbatched[ticket.entrypoint].run(ticket.job)
        self.metrics.runtime_latency.labels(servable.name, ticket.api.capitalize(), "TF1").observe(_micros_since(start))
        return await self.convert(_byte_count(outputs), call.respond, outputs)

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, and wait for the others."""
        self._is_draining, deadline = True, time.monotonic() + seconds
        while self._in_flight and time.monotonic() < deadline:
            await asyncio.sleep(0.02)


def _byte_count(arrays: Arrays) -> int:
    return sum(values.nbytes for values in arrays.values())


def _micros_since(start: float) -> float:
    return (time.perf_counter() - start) * 1e6
