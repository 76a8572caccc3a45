"""TF Serving's gRPC interface."""

import contextlib
import importlib
from collections.abc import AsyncIterator, Callable

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import Message
from grpc.aio import ServicerContext as Context
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from tensorflow_serving.apis import (
    inference_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from . import calls
from .core import Core
from .limits import MAX_REQUEST_BYTES, STALL_SECONDS
from .protocol import Code, RequestError

_MAX_ERROR_BYTES = 1024


def _service(module: str, name: str) -> ServiceDescriptor:
    # In tensorflow-serving-api 2.20 these modules fail with any recent protobuf, but only once they have registered.
    with contextlib.suppress(AttributeError):
        importlib.import_module(f"tensorflow_serving.apis.{module}")
    return descriptor_pool.Default().FindServiceByName(f"tensorflow.serving.{name}")


_SERVICES = [_service("prediction_service_pb2", "PredictionService"), _service("model_service_pb2", "ModelService")]


async def grpc_server(core: Core) -> grpc.aio.Server:
    # By default gRPC shares a port that is taken, and the two servers would split its requests.
    options = {"grpc.so_reuseport": 0, "grpc.max_receive_message_length": MAX_REQUEST_BYTES}
    options["grpc.server_handshake_timeout_ms"] = STALL_SECONDS * 1000
    server, services = grpc.aio.server(options=list(options.items())), _Services(core)
    # A method's first handler is used, and this one takes the reply already serialized.
    predict = grpc.unary_unary_rpc_method_handler(services.Predict, predict_pb2.PredictRequest.FromString)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(_SERVICES[0].full_name, {"Predict": predict})]
    )
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(services, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(services, server)
    names = [reflection.SERVICE_NAME, *(service.full_name for service in _SERVICES)]
    if core.settings.enable_grpc_healthcheck_service:
        health_pb2_grpc.add_HealthServicer_to_server(checks := health.aio.HealthServicer(), server)
        names.append(health.SERVICE_NAME)
        for service in _SERVICES:
            await checks.set(service.name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection(names, server)
    return server


class _Services(prediction_service_pb2_grpc.PredictionServiceServicer, model_service_pb2_grpc.ModelServiceServicer):
    """gRPC cancels a method when its caller leaves or its deadline passes."""

    def __init__(self, core: Core) -> None:
        self._core, self._models = core, core.models

    async def Predict(self, request: Message, context: Context) -> Message:
        return await self._infer("Predict", calls.predict, request, context)

    async def Classify(self, request: Message, context: Context) -> Message:
        return await self._infer("Classify", calls.classify, request, context)

    async def Regress(self, request: Message, context: Context) -> Message:
        return await self._infer("Regress", calls.regress, request, context)

    async def MultiInference(self, request: Message, context: Context) -> Message:
        async with _reporting_errors(context):
            if not request.tasks:
                raise RequestError("The MultiInferenceRequest has no tasks")
            spec = request.tasks[0].model_spec
            with self._core.request("GRPC", "MultiInference", spec.name) as ticket:
                self._core.hold(ticket, request.ByteSize())
                servable = self._models.find(spec)
                planned = await self._core.convert(ticket.held_bytes, calls.multi_inference, servable, request)
                results = [await self._core.answer(ticket, servable, call) for call in planned]
                return inference_pb2.MultiInferenceResponse(results=results)

    async def GetModelMetadata(self, request: Message, context: Context) -> Message:
        async with _reporting_errors(context):
            if set(request.metadata_field) != {"signature_def"}:
                raise RequestError('metadata_field must be "signature_def"')
            return self._models.find(request.model_spec).metadata()

    async def GetModelStatus(self, request: Message, context: Context) -> Message:
        async with _reporting_errors(context):
            return self._models.status(request.model_spec)

    async def HandleReloadConfigRequest(self, request: Message, context: Context) -> Message:
        await context.abort(
            Code.UNIMPLEMENTED, "Callers cannot change the models; the server can poll its --model_config_file"
        )

    async def _infer(self, api: str, plan: Callable[..., calls.Call], request: Message, context: Context) -> Message:
        async with _reporting_errors(context):
            with self._core.request("GRPC", api, request.model_spec.name) as ticket:
                self._core.hold(ticket, request.ByteSize())
                servable = self._models.find(request.model_spec)
                call = await self._core.convert(ticket.held_bytes, plan, servable, request)
                return await self._core.answer(ticket, servable, call)


@contextlib.asynccontextmanager
async def _reporting_errors(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(error.code, str(error).encode()[:_MAX_ERROR_BYTES].decode(errors="ignore"))
