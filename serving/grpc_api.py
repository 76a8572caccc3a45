"""TF Serving's gRPC interface: Predict, GetModelMetadata and GetModelStatus."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from tensorflow_serving.apis import model_service_pb2_grpc, prediction_service_pb2_grpc

from .status import MAX_REQUEST_BYTES, RequestError
from .versions import ModelVersions

_MAX_ERROR_BYTES = 1024


def grpc_server(models: ModelVersions, workers: ThreadPoolExecutor) -> grpc.Server:
    # By default gRPC shares a port that is taken, and the two servers would split its requests.
    options = {"grpc.so_reuseport": 0, "grpc.max_receive_message_length": MAX_REQUEST_BYTES}
    server = grpc.server(workers, options=list(options.items()))
    services = _Services(models)
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(services, server)
    model_service_pb2_grpc.add_ModelServiceServicer_to_server(services, server)
    return server


class _Services(prediction_service_pb2_grpc.PredictionServiceServicer, model_service_pb2_grpc.ModelServiceServicer):
    """The calls that are not defined here answer UNIMPLEMENTED."""

    def __init__(self, models: ModelVersions) -> None:
        self._models = models

    def Predict(self, request: Any, context: grpc.ServicerContext) -> Any:
        with _reporting_errors(context):
            return self._models.find(request.model_spec).predict(request)

    def GetModelMetadata(self, request: Any, context: grpc.ServicerContext) -> Any:
        with _reporting_errors(context):
            if set(request.metadata_field) != {"signature_def"}:
                raise RequestError('metadata_field must be "signature_def"')
            return self._models.find(request.model_spec).metadata()

    def GetModelStatus(self, request: Any, context: grpc.ServicerContext) -> Any:
        with _reporting_errors(context):
            return self._models.status(request.model_spec)


@contextlib.contextmanager
def _reporting_errors(context: grpc.ServicerContext) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        context.abort(error.code, str(error).encode()[:_MAX_ERROR_BYTES].decode(errors="ignore"))
