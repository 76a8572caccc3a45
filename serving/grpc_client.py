"""A client's side of gRPC."""

from collections.abc import Callable

import grpc
import tensorflow as tf
from google.protobuf.message import Message
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from bert_tf.schema.inputs import Arrays, to_numpy

from .protocol import Address, Json, RequestError
from .tensors import as_json, fill_tensor


class GrpcTransport:
    def __init__(self, address: Address, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
        self._channel = (
            grpc.secure_channel(address.host, grpc.ssl_channel_credentials(), options)
            if address.scheme == "grpcs"
            else grpc.insecure_channel(address.host, options)
        )
        self._predictions = prediction_service_pb2_grpc.PredictionServiceStub(self._channel)
        self._spec: Json = {"name": address.name}
        if address.version is not None:
            self._spec["version"] = {"value": address.version}
        elif address.label:
            self._spec["version_label"] = address.label

    def predict(self, signature: str, inputs: Arrays, outputs: list[str]) -> Arrays:
        request = predict_pb2.PredictRequest(model_spec={**self._spec, "signature_name": signature})
        for name, values in inputs.items():
            fill_tensor(request.inputs[name], values, packed=True)
        reply = self._call(self._predictions.Predict, request).outputs
        return to_numpy({name: tf.make_ndarray(tensor) for name, tensor in reply.items()})

    def metadata(self) -> Json:
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec=self._spec, metadata_field=["signature_def"]
        )
        return as_json(self._call(self._predictions.GetModelMetadata, request))

    def status(self) -> Json:
        request = get_model_status_pb2.GetModelStatusRequest(model_spec=self._spec)
        return as_json(self._call(model_service_pb2_grpc.ModelServiceStub(self._channel).GetModelStatus, request))

    def close(self) -> None:
        self._channel.close()

    def _call(self, method: Callable[..., Message], request: Message) -> Message:
        try:
            return method(request, timeout=self._timeout)
        except grpc.RpcError as error:
            raise RequestError(f"{self._address}: {error.details()}", error.code()) from None
