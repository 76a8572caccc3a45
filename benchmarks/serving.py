"""What the server adds to a request, its throughput, and ten times its capacity."""

import asyncio
import collections
import contextlib
import gc
import http.client
import itertools
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import grpc
import numpy as np
import orjson
from absl import flags
from harness import (
    DATA,
    rounds,
)
from servers import PATH, Callers, RefusedError, Server, grpc_stub

import bert_tf
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source

MODELS = {"tiny": "google/bert_uncased_L-2_H-128_A-2", "base": "google-bert/bert-base-uncased"}
CLIENTS, ROUND_SENTENCES, OVERLOAD_SECONDS = 32, 320, 20

_CASES = flags.DEFINE_list("cases", ["overhead", "throughput", "overload"], "Which cases to run.")
_FORMAT = flags.DEFINE_enum("format", "saved_model", ["saved_model", "tflite"], "The kind of export.")

Caller = Callable[[list[str]], Awaitable[object]]


async def timed(call: Caller, texts: list[str]) -> float:
    """Milliseconds."""
    start = time.perf_counter()
    await call(texts)
    return (time.perf_counter() - start) * 1000


def percentiles(times: list[float]) -> str:
    return "p50 {:.1f} ms, p99 {:.1f} ms".format(*np.percentile(times, [50, 99]))


async def overhead(server: Server, in_process: Caller, sentences: list[str]) -> None:
    """With the plainest blocking clients, whose own time counts too."""
    connection = http.client.HTTPConnection("127.0.0.1", server.rest_port)
    stub, request_for = grpc_stub(grpc.insecure_channel(f"127.0.0.1:{server.port}"))

    async def rest(texts: list[str]) -> object:
        connection.request("POST", f"{PATH}:predict", orjson.dumps({"instances": texts}))
        return connection.getresponse().read()

    async def rpc(texts: list[str]) -> object:
        return stub.Predict(request_for(texts))

    times = collections.defaultdict(list)
    for start in range(0, len(sentences) - 50, 50):
        for name, call in {"in process": in_process, "REST": rest, "gRPC": rpc}.items():
            times[name].append([await timed(call, [text]) for text in sentences[start : start + 50] * 2][-50:])
    own = np.concatenate(times.pop("in process"))
    for name, repeats in times.items():
        print(f"{name} and its client add {np.median(np.concatenate(repeats) - own):.2f} ms to {np.median(own):.2f} ms")


async def first_request(callers: Callers, sentences: list[str]) -> None:
    with contextlib.suppress(RefusedError):  # Connects, and warms this side up. It never reaches the model.
        await callers.rest([])
    typical = sorted(sentences, key=len)[len(sentences) // 2]
    first, *others = [await timed(callers.rest, [text]) for text in [typical, *sentences[:100]]]
    print(f"One client: {percentiles(others)}. The first request took {first / np.median(others):.2f} times p50")


async def throughput(ways: dict[str, Caller], sentences: list[str]) -> float:
    """Returns the requests that the server answers in a second."""
    seconds, latencies = collections.defaultdict(list), collections.defaultdict(list)

    async def client(name: str, texts: Iterator[str]) -> None:
        for text in texts:
            latencies[name].append(await timed(ways[name], [text]))

    stream = itertools.cycle(sentences)
    for number in range(rounds(5)):
        texts = list(itertools.islice(stream, ROUND_SENTENCES))
        for name in list(ways)[:: -1 if number % 2 else 1]:
            start, shared = time.perf_counter(), iter(texts)
            if name == "in process":
                for row in range(0, len(texts), CLIENTS):
                    await ways[name](texts[row : row + CLIENTS])
            else:
                await asyncio.gather(*(client(name, shared) for _ in range(CLIENTS)))
            seconds[name].append(time.perf_counter() - start)
    own = seconds["in process"]
    print(f"In process, batches of {CLIENTS}: {ROUND_SENTENCES / np.median(own):.1f} sentences a second")
    for name, times in latencies.items():
        print(
            f"{name}, {CLIENTS} clients: {np.median(np.divide(own, seconds[name])):.0%} of that; {percentiles(times)}"
        )
    return ROUND_SENTENCES / np.median(seconds["REST"])


async def overload(server: Server, callers: Callers, sentences: list[str], capacity: float) -> None:
    """Requests arrive by the clock, however many are waiting, on both protocols in turn."""
    outcomes, stream = collections.defaultdict(list), itertools.cycle(sentences)

    async def ask(call: Caller) -> None:
        start, outcome = time.perf_counter(), "answered"
        try:
            await call([next(stream)])
        except RefusedError as error:
            outcome = f"refused with {error}"
        outcomes[outcome].append((time.perf_counter() - start) * 1000)

    gc.disable()  # A collection in this process would count as the server's delay.
    before, start = server.megabytes(), time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for number in range(int(10 * capacity * OVERLOAD_SECONDS)):
            await asyncio.sleep(start + number / (10 * capacity) - time.perf_counter())
            group.create_task(ask((callers.rest, callers.grpc)[number % 2]))
        print(f"Sent {number / (time.perf_counter() - start):.0f} a second; {before} MB grew to {server.megabytes()}")
    for outcome, times in outcomes.items():
        print(f"  {len(times)} {outcome}: {percentiles(times)}, at most {max(times):.0f} ms")
    print(f"  Afterwards, one client: {percentiles([await timed(callers.rest, [text]) for text in sentences[:100]])}")


async def measure(size: str, folder: Path, sentences: list[str]) -> None:
    print(f"\nBERT-{size.capitalize()}")
    model = bert_tf.TextClassifier.from_pretrained(MODELS[size], labels=["0", "1"])
    model = bert_tf.load(model.export(folder / size, format=_FORMAT.value))

    async def in_process(texts: list[str]) -> object:
        return model.run("serving_default", {"text": np.array([text.encode() for text in texts], object)})

    await in_process(sentences[:CLIENTS])
    with Server(folder / size) as server:
        async with Callers(server) as callers:
            ways = {"in process": in_process, "REST": callers.rest, "gRPC": callers.grpc}
            print(f"Ready in {server.ready_seconds:.1f} s, with {server.megabytes()} MB")
            await first_request(callers, sentences)
            if size == "tiny":
                return await overhead(server, in_process, sentences)
            print(f"The server holds {server.megabytes()} MB")
            capacity = await throughput(ways, sentences)
            print(f"The server holds {server.megabytes()} MB")
            if "overload" in _CASES.value:
                await overload(server, callers, sentences, capacity)


def main() -> None:
    sentences = [
        example.texts[0] for example in read_examples("classify", Source(Path(DATA.value, "glue/SST-2/dev.tsv")))
    ]
    with tempfile.TemporaryDirectory() as temporary:
        for size in sorted({"tiny" if case == "overhead" else "base" for case in _CASES.value}, reverse=True):
            asyncio.run(measure(size, Path(temporary), sentences))
