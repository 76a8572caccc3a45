"""TF Serving's REST interface."""

import asyncio
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from aiohttp import web
from tensorflow_serving.apis import model_pb2

from .core import Core, Ticket
from .json_calls import plan_call
from .limits import MAX_REQUEST_BYTES, STALL_SECONDS
from .proto_tensors import as_json
from .status import HTTP_CODES, Code, RequestError

_PATH = re.compile(
    r"(?i:/v1/models(?:/(?P<name>[^/:?]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:?]+))?)?)"
    r"(?P<call>(?i:/metadata)|:predict|:classify|:regress)?"
)
_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "POST, GET",
    "Access-Control-Allow-Headers": "Content-Type",
}


class RestApi:
    def __init__(self, core: Core, metrics_path: str | None) -> None:
        self._core, self._metrics_path = core, metrics_path
        self._headers = _CORS_HEADERS if core.settings.rest_api_enable_cors_support else {}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.raw_path == self._metrics_path:
            return web.Response(body=self._core.metrics.text(), content_type="text/plain")
        if not request.raw_path.lower().startswith("/v1/"):
            raise web.HTTPNotFound
        try:
            body = await self._reply(request)
        except RequestError as error:
            return web.json_response(
                {"error": str(error)}, status=HTTP_CODES.get(error.code, 500), headers=self._headers
            )
        if isinstance(body, dict):
            return web.json_response(body, headers=self._headers)
        if isinstance(body, web.StreamResponse):
            return body
        return web.Response(body=body, content_type="application/json", headers=self._headers)

    async def _reply(self, request: web.BaseRequest) -> bytes | dict[str, Any] | web.StreamResponse:
        if request.method == "OPTIONS":
            if not re.match(r"https?://.", request.headers.get("Origin", "")):
                raise RequestError("An OPTIONS request needs an http or https Origin header")
            return b""
        verb, spec = _route(request)
        if verb == "status":
            return as_json(self._core.models.status(spec))
        if verb == "metadata":
            metadata = as_json(self._core.models.find(spec).metadata())
            del metadata["metadata"]["signature_def"]["@type"]
            return metadata
        limit = self._core.settings.rest_api_timeout_in_ms
        with self._core.request("REST", verb, spec.name) as ticket:
            try:
                async with asyncio.timeout(limit / 1000 or None):
                    body = await self._read(request, ticket)
                    servable, call = await self._core.convert(len(body), plan_call, self._core.models, spec, verb, body)
                    reply = await self._core.answer(ticket, servable, call)
            except TimeoutError:
                if ticket.job and not ticket.job.started:
                    raise RequestError(f"Timed out after {limit} ms in the queue", Code.RESOURCE_EXHAUSTED) from None
                raise RequestError(f"Timed out after {limit} ms", Code.DEADLINE_EXCEEDED) from None
            return reply if isinstance(reply, bytes) else await self._stream(request, reply)

    async def _stream(self, request: web.BaseRequest, pieces: Iterator[bytes]) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "application/json", **self._headers})
        try:
            await response.prepare(request)
            for piece in pieces:
                await asyncio.wait_for(response.write(piece), STALL_SECONDS)
                await asyncio.sleep(0)  # A write to a quick reader never waits.
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
            raise RequestError("The caller stopped reading", Code.CANCELLED) from None
        return response

    async def _read(self, request: web.BaseRequest, ticket: Ticket) -> bytes:
        """The limits count a body as it arrives and inflates, so an upload that stalls holds only what it has sent."""
        _check_length(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue":  # curl waits for this before a large body.
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        body = bytearray()
        try:
            while not request.content.at_eof():
                async with asyncio.timeout(STALL_SECONDS):
                    body += await request.content.readany()
                _check_length(len(body))
                self._core.hold(ticket, len(body))
        except TimeoutError:
            raise RequestError(f"No more of the request came for {STALL_SECONDS} s", Code.DEADLINE_EXCEEDED) from None
        except web.RequestPayloadError as error:
            raise RequestError(f"The request's body cannot be read: {error}") from None
        except ConnectionError:
            raise RequestError("The caller has left", Code.CANCELLED) from None
        return bytes(body)


def _check_length(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise RequestError(f"The request is larger than the limit of {MAX_REQUEST_BYTES} bytes")


def _route(request: web.BaseRequest) -> tuple[str, model_pb2.ModelSpec]:
    path = _PATH.fullmatch(request.raw_path)
    verb = (path["call"] or "/status")[1:].lower() if path else ""
    if not path or request.method != ("GET" if verb in ("status", "metadata") else "POST"):
        raise RequestError(f"Malformed request: {request.method} {request.raw_path}")
    name, label = (unquote((path[part] or "").encode(errors="surrogateescape")) for part in ("name", "label"))
    spec = model_pb2.ModelSpec(name=name)
    if path["version"]:
        spec.version.value = int(path["version"])
    if label:
        spec.version_label = label
    return verb, spec
