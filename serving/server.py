"""Runs both interfaces until the process is told to stop."""

import asyncio
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from absl import logging
from aiohttp import web

from bert_tf.errors import InputError

from .grpc_api import grpc_server
from .rest_api import rest_application
from .versions import ModelVersions

_DRAIN_SECONDS = 30


def serve(name: str, base_path: Path, host: str, port: int, rest_port: int, poll_seconds: float) -> None:
    """Block until SIGINT or SIGTERM, then finish the requests in flight. The ports open once the model is warm."""
    models = ModelVersions(name, base_path)
    stop_polling = threading.Event()
    poller = threading.Thread(target=models.poll, args=(poll_seconds, stop_polling))
    if poll_seconds > 0:
        poller.start()
    try:
        with ThreadPoolExecutor(4 * (os.cpu_count() or 1)) as workers:
            asyncio.run(_listen(models, workers, host, port, rest_port))
    finally:
        stop_polling.set()


async def _listen(models: ModelVersions, workers: ThreadPoolExecutor, host: str, port: int, rest_port: int) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    address = f"[{host}]" if ":" in host else host
    rpc = grpc_server(models, workers)
    rest = web.AppRunner(rest_application(models, workers), access_log=None, shutdown_timeout=_DRAIN_SECONDS)
    await rest.setup()
    try:
        try:
            port = rpc.add_insecure_port(f"{address}:{port}")
        except RuntimeError as error:
            raise InputError(f"cannot listen on {address}:{port}; is it in use? Choose another --port") from error
        if rest_port:
            try:
                await web.TCPSite(rest, host, rest_port).start()
            except OSError as error:
                raise InputError(
                    f"cannot listen on {address}:{rest_port} ({error.strerror}); choose another --rest_api_port"
                ) from error
        rpc.start()
        rest_address = (
            f"REST at http://{address}:{rest_port}/v1/models/{models.name}" if rest_port else "no --rest_api_port"
        )
        logging.info("Serving %s: gRPC at %s:%d, %s", models.name, address, port, rest_address)
        await stop.wait()
    finally:
        drained = rpc.stop(_DRAIN_SECONDS)
        await rest.cleanup()
        drained.wait()
