"""One loaded version of a model. It may be any SavedModel: nothing here knows about BERT."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2
from tensorflow_serving.apis import get_model_metadata_pb2, predict_pb2, prediction_log_pb2

from bert_tf.checkpoints.graph_model import DEFAULT_SIGNATURE, WARMUP_FILE, GraphModel
from bert_tf.errors import listing

from .proto_tensors import fill_tensor, to_array
from .status import MAX_ROWS, RequestError

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Servable:
    def __init__(self, name: str, version: int, folder: Path) -> None:
        """Load the version and replay its warm-up requests."""
        self.name, self.version = name, version
        self._graph = GraphModel(folder)
        if (folder / WARMUP_FILE).is_file():
            for record in tf.data.TFRecordDataset(str(folder / WARMUP_FILE)).as_numpy_iterator():
                if (log := prediction_log_pb2.PredictionLog.FromString(record)).HasField("predict_log"):
                    self.predict(log.predict_log.request)

    def signature(self, name: str) -> meta_graph_pb2.SignatureDef:
        offered = sorted(key for key in self._graph.signatures if not key.startswith("__"))
        if name not in offered:
            message = f'Serving signature "{name}" not found; this model has: {listing(offered)}'
            raise RequestError(message, grpc.StatusCode.FAILED_PRECONDITION)
        return self._graph.signatures[name]

    def run(
        self, signature: str, inputs: Mapping[str, np.ndarray], outputs: Sequence[str] = ()
    ) -> dict[str, np.ndarray]:
        for name, values in inputs.items():
            if values.ndim and len(values) > MAX_ROWS:
                raise RequestError(f'Input "{name}" has {len(values)} rows, and the limit is {MAX_ROWS}')
        try:
            return self._graph.run(signature, inputs, outputs)
        except tf.errors.OpError as error:
            raise RequestError(error.message, _CODES[int(error.error_code)]) from error

    def predict(self, request: predict_pb2.PredictRequest) -> predict_pb2.PredictResponse:
        name = request.model_spec.signature_name or DEFAULT_SIGNATURE
        signature, wanted = self.signature(name), list(request.output_filter)
        if set(request.inputs) != set(signature.inputs):
            expected, sent = listing(sorted(signature.inputs)), listing(sorted(request.inputs))
            raise RequestError(f"Signature {name} takes the inputs {{{expected}}}, but the request has {{{sent}}}")
        if len(set(wanted) & set(signature.outputs)) < len(wanted):
            raise RequestError(f"output_filter must name each at most once of: {listing(sorted(signature.outputs))}")
        inputs = {key: to_array(key, tensor, signature.inputs[key].dtype) for key, tensor in request.inputs.items()}

        response = predict_pb2.PredictResponse(model_spec=self._spec(signature_name=name))
        for key, values in self.run(name, inputs, wanted).items():
            fill_tensor(response.outputs[key], np.asarray(values), signature.outputs[key].dtype)
        return response

    def metadata(self) -> get_model_metadata_pb2.GetModelMetadataResponse:
        response = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=self._spec())
        response.metadata["signature_def"].Pack(
            get_model_metadata_pb2.SignatureDefMap(signature_def=self._graph.signatures)
        )
        return response

    def _spec(self, **fields: str) -> dict[str, object]:
        return {"name": self.name, "version": {"value": self.version}, **fields}
