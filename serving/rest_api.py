"""TF Serving's REST interface: Predict, status and metadata."""

import asyncio
import re
from concurrent.futures import Executor
from typing import Any
from urllib.parse import unquote

import grpc
from aiohttp import web
from google.protobuf import json_format
from google.protobuf.message import Message
from tensorflow_serving.apis import model_pb2

from bert_tf.checkpoints.graph_model import DEFAULT_SIGNATURE

from .json_tensors import format_outputs, parse_request, read_inputs
from .status import MAX_REQUEST_BYTES, RequestError
from .versions import ModelVersions

_PATH = re.compile(
    r"(?i:/v1/models(?:/(?P<name>[^/:?]+)(?:/versions/(?P<version>[0-9]{1,18})|/labels/(?P<label>[^/:?]+))?)?)"
    r"(?P<call>(?i:/metadata)|:predict|:classify|:regress)?"
)
_HTTP_CODES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.FAILED_PRECONDITION: 400,
    grpc.StatusCode.OUT_OF_RANGE: 400,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNIMPLEMENTED: 501,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}


def rest_application(models: ModelVersions, workers: Executor) -> web.Application:
    async def handle(request: web.Request) -> web.Response:
        try:
            call, spec = _route(request)
            if call == "status":
                return web.json_response(_as_json(models.status(spec)))
            if call == "metadata":
                metadata = _as_json(models.find(spec).metadata())
                del metadata["metadata"]["signature_def"]["@type"]
                return web.json_response(metadata)
            body = await asyncio.get_running_loop().run_in_executor(
                workers, _predict, models, spec, await _read(request)
            )
            return web.Response(body=body, content_type="application/json")
        except RequestError as error:
            return web.json_response({"error": str(error)}, status=_HTTP_CODES.get(error.code, 500))

    application = web.Application(client_max_size=MAX_REQUEST_BYTES)
    application.router.add_route("*", "/{version:[vV]1}/{rest:.*}", handle)
    return application


def _route(request: web.Request) -> tuple[str, model_pb2.ModelSpec]:
    path = _PATH.fullmatch(request.raw_path)
    call = (path["call"] or "/status")[1:].lower() if path else ""
    if not path or request.method != ("GET" if call in ("status", "metadata") else "POST"):
        raise RequestError(f"Malformed request: {request.method} {request.raw_path}")
    if call in ("classify", "regress"):
        raise RequestError(f"This server has no :{call}; use :predict", grpc.StatusCode.UNIMPLEMENTED)
    spec = model_pb2.ModelSpec(name=unquote(path["name"] or ""))
    if path["version"]:
        spec.version.value = int(path["version"])
    if path["label"]:
        spec.version_label = unquote(path["label"])
    return call, spec


async def _read(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge as error:
        raise RequestError(f"The request is larger than the limit of {MAX_REQUEST_BYTES} bytes") from error
    except web.RequestPayloadError as error:
        raise RequestError(f"The request's body cannot be read: {error}") from error


def _predict(models: ModelVersions, spec: model_pb2.ModelSpec, body: bytes) -> bytes:
    request = parse_request(body)
    servable = models.find(spec)
    name = request.get("signature_name") or DEFAULT_SIGNATURE
    outputs = servable.run(name, read_inputs(request, servable.signature(name)))
    return format_outputs(outputs, as_rows="instances" in request)


def _as_json(message: Message) -> dict[str, Any]:
    return json_format.MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
