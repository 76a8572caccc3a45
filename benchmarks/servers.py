"""`bert-tf serve` in a process of its own, and light callers for putting it under load."""

import asyncio
import contextlib
import math
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

import aiohttp
import grpc
import orjson
from contender import process_megabytes

PATH = "/v1/models/default"


class Server:
    def __init__(self, base_path: Path, *further: str, killed_at_megabytes: float = math.inf) -> None:
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            self.port, self.rest_port = first.getsockname()[1], second.getsockname()[1]
        flags = [f"--model_base_path={base_path}", f"--port={self.port}", f"--rest_api_port={self.rest_port}"]
        start = time.perf_counter()
        self._process = subprocess.Popen([Path(sys.executable).with_name("bert-tf"), "serve", *flags, *further])
        threading.Thread(target=self._guard, args=[killed_at_megabytes], daemon=True).start()
        while self._process.poll() is None:
            with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.rest_port)):
                self.ready_seconds = time.perf_counter() - start
                return
            time.sleep(0.05)
        sys.exit("the server did not start")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._process.terminate()
        self._process.wait()

    def megabytes(self, field: str = "VmRSS") -> int:
        return process_megabytes(self._process.pid, field)

    def forget_peak(self) -> None:
        """Linux starts VmHWM again from the memory now."""
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")

    def _guard(self, most: float) -> None:
        with contextlib.suppress(OSError):  # The process has ended.
            while most < math.inf and self._process.poll() is None:
                if self.megabytes() > most:
                    print(f"The server passed {most} MB, and is killed", flush=True)
                    self._process.kill()
                time.sleep(0.05)


class RefusedError(Exception):
    """Its argument is the HTTP code or the name of the gRPC code."""


def grpc_stub(channel: object) -> tuple[object, Callable[..., object]]:
    """Also returns a function from texts to a request."""
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    def request_for(texts: list[str], name: str = "text") -> object:
        request = predict_pb2.PredictRequest(model_spec={"name": "default"})
        request.inputs[name].dtype = "DT_STRING"
        request.inputs[name].tensor_shape.dim.add(size=len(texts))
        request.inputs[name].string_val.extend(map(str.encode, texts))
        return request

    return prediction_service_pb2_grpc.PredictionServiceStub(channel), request_for


class Callers:
    """`rest` and `grpc` each go from texts to their flattened probabilities."""

    def __init__(self, server: Server) -> None:
        self.session = aiohttp.ClientSession(
            f"http://127.0.0.1:{server.rest_port}", connector=aiohttp.TCPConnector(limit=0)
        )
        self._channel = grpc.aio.insecure_channel(f"127.0.0.1:{server.port}", [("grpc.enable_http_proxy", 0)])
        self._stub, self._request_for = grpc_stub(self._channel)

    async def __aenter__(self) -> Self:
        await self._channel.channel_ready()
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(self.session.close(), self._channel.close())

    async def rest(self, texts: list[str]) -> list[float]:
        async with self.session.post(f"{PATH}:predict", data=orjson.dumps({"instances": texts})) as response:
            reply = orjson.loads(await response.read())
        if response.status != 200:
            raise RefusedError(response.status)
        return [value for row in reply["predictions"] for value in row["probabilities"]]

    async def grpc(self, texts: list[str], name: str = "text") -> list[float]:
        request = self._request_for(texts, name)
        try:
            return list((await self._stub.Predict(request, timeout=30)).outputs["probabilities"].float_val)
        except grpc.RpcError as error:
            raise RefusedError(error.code().name) from None
