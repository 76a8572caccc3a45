"""The REST port: TF Serving's interface, and the way to the other routes."""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Iterator
from typing import Any
from urllib.parse import unquote

import numpy as np
import tensorflow as tf
from aiohttp import web
from tensorflow_serving.apis import classification_pb2, input_pb2, model_pb2, regression_pb2

from bert_tf.schema.inputs import Arrays
from bert_tf.schema.task import DEFAULT_SIGNATURE

from . import calls
from .core import Core, Ticket
from .embedding_apis import ROUTES, Route, chosen_model
from .limits import MAX_AXES, MAX_REQUEST_BYTES, MAX_ROWS, REQUEST_VALUES, STALL_SECONDS, check
from .models import Models
from .pages import PLAYGROUND, SiteCheck, playground
from .protocol import HTTP_CODES, Code, Json, RequestError
from .servable import Servable
from .tensors import as_json, format_outputs, json_to_array, read_inputs, to_json

_PATH = re.compile(
    r"(?i:/v1/models(?:/(?P<name>[^/:?]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:?]+))?)?)"
    r"(?P<call>(?i:/metadata)|:predict|:classify|:regress)?"
)
_OF_ONE_MODEL = re.compile(r"(?s)(?:/models/([^/]+))?(.*)")
_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "POST, GET",
    "Access-Control-Allow-Headers": "Content-Type",
}


class RestApi:
    def __init__(self, core: Core, metrics_path: str | None) -> None:
        self._core, self._metrics_path = core, metrics_path
        self._check_site = SiteCheck(core.settings)
        self._headers = _CORS_HEADERS if core.settings.rest_api_enable_cors_support else {}

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            self._check_site(request)
            body = await self._dispatch(request)
        except RequestError as error:
            return web.json_response(
                {"error": str(error)}, status=HTTP_CODES.get(error.code, 500), headers=self._headers
            )
        if isinstance(body, dict):
            return web.json_response(body, headers=self._headers)
        if isinstance(body, web.StreamResponse):
            return body
        return web.Response(body=body, content_type="application/json", headers=self._headers)

    async def _dispatch(self, request: web.BaseRequest) -> bytes | Json | web.StreamResponse:
        if request.raw_path == self._metrics_path:
            return web.Response(body=self._core.metrics.text(), content_type="text/plain")
        name, path = _OF_ONE_MODEL.fullmatch(request.path).groups()  # type: ignore[union-attr]
        is_read = request.method in ("GET", "HEAD")
        if request.method == "POST" and path in ROUTES:
            return await self._other_api(request, ROUTES[path], name)
        if is_read and path == "/health":
            is_ready = len(self._core.models.latest()) == len(self._core.models.names) and not self._core.is_draining
            problem = {"error": "unhealthy", "error_type": "Unhealthy"}
            return b"" if is_ready else web.json_response(problem, status=503, headers=self._headers)
        if is_read and request.path.startswith(PLAYGROUND):
            return playground(request.path, self._core.models)
        if request.raw_path.lower().startswith("/v1/") or (request.method == "OPTIONS" and path in ROUTES):
            return await self._reply(request)
        raise web.HTTPNotFound

    async def _other_api(self, request: web.BaseRequest, route: Route, name: str | None) -> bytes | web.Response:
        core = self._core
        try:
            with core.request("REST", route.name, "") as ticket:
                async with self._in_time(ticket):
                    body = await self._read(request, ticket)
                    fields = await core.convert(len(body), _parse, body, True)
                    servable = chosen_model(core.models, route, name, fields)
                    ticket.model_name, sizes = servable.name, list[int]()

                    async def run(signature: str, inputs: Arrays) -> Arrays:
                        outputs = await core.answer(ticket, servable, calls.Call(signature, inputs, dict))
                        sizes.extend(values.nbytes for values in outputs.values())
                        return outputs

                    write = await route.answer(servable, fields, run)
                    return await core.convert(sum(sizes), write)
        except RequestError as error:
            status, reply = route.error(error)
            return web.json_response(reply, status=status, headers=self._headers)

    @contextlib.asynccontextmanager
    async def _in_time(self, ticket: Ticket) -> AsyncIterator[None]:
        limit = self._core.settings.rest_api_timeout_in_ms
        try:
            async with asyncio.timeout(limit / 1000 or None):
                yield
        except TimeoutError:
            if ticket.job and not ticket.job.started:
                raise RequestError(f"Timed out after {limit} ms in the queue", Code.RESOURCE_EXHAUSTED) from None
            raise RequestError(f"Timed out after {limit} ms", Code.DEADLINE_EXCEEDED) from None

    async def _reply(self, request: web.BaseRequest) -> bytes | Json | web.StreamResponse:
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
        with self._core.request("REST", verb, spec.name) as ticket:
            async with self._in_time(ticket):
                body = await self._read(request, ticket)
                servable, call = await self._core.convert(len(body), plan_call, self._core.models, spec, verb, body)
                reply = await self._core.answer(ticket, servable, call)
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


def plan_call(models: Models, spec: model_pb2.ModelSpec, verb: str, body: bytes) -> tuple[Servable, calls.Call]:
    """The call responds with JSON."""
    request = _parse(body, is_limited=not models.is_foreign(spec))
    servable, name = models.find(spec), request.get("signature_name", "")
    if not isinstance(name, str) or not name.isprintable():
        raise RequestError("'signature_name' must be a printable string")
    if verb == "predict":
        if ("instances" in request) == ("inputs" in request):
            raise RequestError("The request must have exactly one of the keys 'instances' and 'inputs'")
        inputs, as_rows = read_inputs(request, servable.signature(name, verb)), "instances" in request
        return servable, calls.Call(name or DEFAULT_SIGNATURE, inputs, lambda outputs: format_outputs(outputs, as_rows))
    fields = {"model_spec": {"signature_name": name}, "input": _examples(request)}
    if verb == "classify":
        call = calls.classify(servable, classification_pb2.ClassificationRequest(**fields))
    else:
        call = calls.regress(servable, regression_pb2.RegressionRequest(**fields))
    return servable, call._replace(respond=lambda outputs: _results(call.respond(outputs).result))


def _value_count(body: bytes) -> int:
    """Without parsing: each value, list or key follows one of four marks, outside any string."""
    codes = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    return sum(int(np.count_nonzero(outside == mark)) for mark in b",:[{")


def _parse(body: bytes, is_limited: bool) -> Json:
    if is_limited and len(body) > REQUEST_VALUES.most:
        check(REQUEST_VALUES, _value_count(body))
    try:
        # Like TF Serving, this reads NaN and ignores what follows the closing brace.
        request, _ = json.JSONDecoder().raw_decode(body.decode(errors="surrogateescape").lstrip())
    except RecursionError:
        raise RequestError(f"JSON Parse error: it is nested far deeper than the limit of {MAX_AXES}") from None
    except ValueError as error:
        raise RequestError(f"JSON Parse error: {error}") from None
    if not isinstance(request, dict):
        raise RequestError("The request must be a JSON object")
    return request


def _examples(request: Json) -> input_pb2.Input:
    examples = request.get("examples")
    if not isinstance(examples, list) or not 0 < len(examples) <= MAX_ROWS:
        raise RequestError(f"'examples' must be a list of 1 to {MAX_ROWS} objects")
    parts = {"examples": list(map(_example, examples)), "context": _example(request.get("context", {}))}
    return input_pb2.Input(example_list_with_context=parts)


def _example(features: object) -> tf.train.Example:
    if not isinstance(features, dict):
        raise RequestError("An example or a context must be an object of features")
    example = tf.train.Example()
    for name, given in features.items():
        if not name.isprintable():
            raise RequestError("A feature's name must be printable")
        feature = example.features.feature[name]
        values = given if isinstance(given, list) else [given]
        values = [int(value) if isinstance(value, bool) else value for value in values]
        # The spelling sets the type: 2 is an integer, and 2.0 is not.
        kinds = {{int: tf.int64, float: tf.float32}.get(type(value), tf.string) for value in values}
        if len(kinds) > 1 or any(isinstance(value, list) for value in values):
            raise RequestError(f'Feature "{name}" must be a value, or a flat list of values of one type')
        for dtype in kinds:
            field = {tf.int64: feature.int64_list, tf.float32: feature.float_list}.get(dtype, feature.bytes_list)
            field.value.extend(json_to_array(name, values, dtype).tolist())
    return example


def _results(result: Any) -> bytes:
    if isinstance(result, regression_pb2.RegressionResult):
        scores = np.array([each.value for each in result.regressions], np.float32)
        return to_json({"results": scores}, [scores])
    rows = [[[each.label, np.float32(each.score)] for each in row.classes] for row in result.classifications]
    return to_json({"results": rows}, [np.array([score for row in rows for _, score in row])])
