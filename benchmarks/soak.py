"""64 clients on both protocols, with malformed requests, disconnections and three version swaps.

Each version has a head of its own, and each answer is compared with that version's, computed in this process.
"""

import asyncio
import collections
import contextlib
import random
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from absl import flags
from servers import PATH, Callers, RefusedError, Server

import bert_tf
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source

CLIENTS, VERSIONS = 64, 4
MALFORMED = [b"{", b'{"instances": [1]}', b"[" * 5000, b'{"instances": [["a"], "b"]}', b"\xff\xfe", b"{}"]
FAILS_IN_THE_GRAPH = b'{"signature_name": "from_ids", "inputs": {"token_ids": [[101, 99999]], "length": [2]}}'

_MINUTES = flags.DEFINE_float("minutes", 10, "How long to run.")
_MODEL = flags.DEFINE_string("model", "google/bert_uncased_L-2_H-128_A-2", "The encoder.")
_FORMAT = flags.DEFINE_enum("format", "saved_model", ["saved_model", "tflite"], "The kind of export.")


class Soak:
    def __init__(self, folder: Path) -> None:
        sample = Path(__file__).resolve().parents[1] / "demo" / "support_messages.csv"
        words = " ".join(example.texts[0] for example in read_examples("classify", Source(sample))).split()
        draw = random.Random(0)
        self.texts = [" ".join(draw.choices(words, k=int(600 ** draw.random() ** 2))) for _ in range(500)]
        self.folder, self.expected, self.counts = folder, {}, collections.Counter()
        for version in range(1, VERSIONS + 1):
            model = bert_tf.TextClassifier.from_pretrained(_MODEL.value, labels=["a", "b", "c"], max_length=512)
            model.export(folder / "waiting" / (str(version) if _FORMAT.value == "tflite" else ""), format=_FORMAT.value)
            self.expected[version] = model.predict(self.texts, verbose=0)["probabilities"]
        (folder / "live").mkdir()
        self.oldest = 1
        self.publish(1)

    def publish(self, version: int) -> None:
        self.newest = version
        (self.folder / "waiting" / str(version)).rename(self.folder / "live" / str(version))

    async def ask(self, server: Server, callers: Callers, draw: random.Random) -> str:
        rows = draw.choices(range(len(self.texts)), k=draw.choices([1, 4, 32, 100], [80, 15, 4, 1])[0])
        texts, call, chance = (
            [self.texts[row] for row in rows],
            draw.choice([callers.rest, callers.grpc]),
            draw.random(),
        )
        if chance < 0.04:
            async with callers.session.post(
                f"{PATH}:predict", data=draw.choice([*MALFORMED, FAILS_IN_THE_GRAPH])
            ) as reply:
                return "malformed, refused" if reply.status == 400 else f"FAULT: malformed got {reply.status}"
        if chance < 0.06:
            try:
                await callers.grpc(texts, "no_such_input")
            except RefusedError as error:
                if error.args == ("INVALID_ARGUMENT",):
                    return "malformed, refused"
            return "FAULT: malformed gRPC was not refused as such"
        if chance < 0.08:
            _, writer = await asyncio.open_connection("127.0.0.1", server.rest_port)
            writer.write(f"POST {PATH}:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999\r\n\r\n{{".encode())
            writer.close()
            return "left while sending"
        if chance < 0.11:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(call(texts), draw.random() / 20)
            return "left while waiting"
        oldest = self.oldest
        found = np.reshape(await call(texts), (len(rows), -1))
        for version in range(oldest, self.newest + 1):
            if np.abs(found - self.expected[version][rows]).max() < 1e-4:
                self.oldest = max(self.oldest, version)
                return f"right, from version {version}"
        return "FAULT: wrong answer"

    async def run(self, server: Server) -> None:
        seconds = _MINUTES.value * 60
        end = time.monotonic() + seconds

        async def client(callers: Callers, draw: random.Random) -> None:
            while time.monotonic() < end:
                try:
                    outcome = await self.ask(server, callers, draw)
                except Exception as error:
                    outcome = f"FAULT: {error!r}"
                self.counts[outcome] += 1

        async with Callers(server) as callers, asyncio.TaskGroup() as group:
            for seed in range(CLIENTS):
                group.create_task(client(callers, random.Random(seed)))
            for version in range(1, VERSIONS + 1):
                if version > 1:
                    self.publish(version)
                sizes = []
                for _ in range(5):
                    await asyncio.sleep(seconds / VERSIONS / 5)
                    sizes.append(server.megabytes())
                print(f"Version {version}, MB: {sizes}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        soak = Soak(Path(temporary))
        with Server(soak.folder / "live") as server:
            asyncio.run(soak.run(server))
    print("\n".join(f"{count:8} {outcome}" for outcome, count in sorted(soak.counts.items())))
    sys.exit(soak.oldest != VERSIONS or any(outcome.startswith("FAULT") for outcome in soak.counts))
