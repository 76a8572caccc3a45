"""Runs both interfaces until the process is told to stop."""

import asyncio
import logging as python_logging
import signal
import threading

from aiohttp import web

from bert_tf.errors import InputError, listing, log

from .config_files import read_batching, read_metrics_path
from .core import Core
from .grpc_api import grpc_server
from .limits import STALL_SECONDS
from .models import Models
from .pages import PLAYGROUND
from .rest_api import RestApi
from .settings import ServerSettings

_EVERY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}
_DRAIN_SECONDS = 30
_REPLY_SECONDS = 5  # For the last replies to reach their callers.


def serve(settings: ServerSettings) -> None:
    """Block until SIGINT or SIGTERM, then finish the requests in flight. The ports open once the models are warm."""
    if settings.batching_parameters_file and not settings.enable_batching:
        raise InputError("--batching_parameters_file needs --enable_batching")
    read_batching(settings.batching_parameters_file)  # So that a fault in it does not pass for a model's.
    metrics_path = read_metrics_path(settings.monitoring_config_file)
    models, stop_polling = Models(settings), threading.Event()
    threading.Thread(target=models.poll, args=[stop_polling]).start()
    try:
        asyncio.run(_listen(Core(models, settings), metrics_path))
    finally:
        stop_polling.set()


async def _listen(core: Core, metrics_path: str | None) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)

    host, port, rest_port = core.settings.host, core.settings.port, core.settings.rest_api_port
    address = f"[{host}]" if ":" in host else host
    rpc = await grpc_server(core)
    silent = python_logging.Logger("rest", python_logging.CRITICAL + 1)  # aiohttp quotes a malformed request.
    # This is how long aiohttp waits for a whole header, on a new connection or an idle one.
    idle_seconds = max(
        (core.settings.rest_api_timeout_in_ms or ServerSettings.rest_api_timeout_in_ms) / 1000, STALL_SECONDS
    )
    handler = web.Server(
        RestApi(core, metrics_path).handle,
        handler_cancellation=True,
        access_log=None,
        logger=silent,
        keepalive_timeout=idle_seconds,
    )
    rest = web.ServerRunner(handler, shutdown_timeout=_REPLY_SECONDS)
    await rest.setup()
    try:
        try:
            port = rpc.add_insecure_port(f"{address}:{port}")
        except RuntimeError as error:
            raise InputError(f"cannot listen on {address}:{port}; is it in use? Choose another --port") from error
        if rest_port:
            try:
                await web.TCPSite(rest, host, rest_port, backlog=4096).start()
            except OSError as error:
                raise InputError(
                    f"cannot listen on {address}:{rest_port} ({error.strerror}); choose another --rest_api_port"
                ) from error
        await rpc.start()
        names = core.models.names
        path = f"/v1/models/{names[0] if len(names) == 1 else 'NAME'}"
        rest_address = f"REST at http://{address}:{rest_port}{path}" if rest_port else "no --rest_api_port"
        log.info("Serving %s: gRPC at %s:%d, %s", listing(names), address, port, rest_address)
        if rest_port:
            log.info("Try it at http://%s:%d%s", _EVERY_ADDRESS.get(host, address), rest_port, PLAYGROUND)
        await stop.wait()
        for site in list(rest.sites):
            await site.stop()
        await core.drain(_DRAIN_SECONDS)
    finally:
        await asyncio.gather(rpc.stop(_REPLY_SECONDS), rest.cleanup())
