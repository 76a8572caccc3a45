"""A TFLite export behind the signatures that its SavedModel would have."""

import json
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2

from bert_tf import formats
from bert_tf.checkpoints.graph_model import SETTINGS_SIGNATURE
from bert_tf.data.answers import Arrays
from bert_tf.errors import InputError
from bert_tf.hardware import CPUS
from bert_tf.lite.model import LiteModel

from .batching import CPUS_PER_BATCH
from .status import RequestError


class LiteGraph:
    """Has `GraphModel`'s `signatures` and `run`."""

    def __init__(self, folder: Path, threads: int) -> None:
        threads = threads or min(CPUS, CPUS_PER_BATCH)
        self._model = LiteModel(folder, threads, interpreters=max(CPUS // threads, 1))
        blanks = self._model.blank_requests | {SETTINGS_SIGNATURE: {"text": np.array([b""], object)}}
        self.signatures = {
            name: meta_graph_pb2.SignatureDef(
                inputs=self._described(inputs),
                outputs=self._described(self.run(name, inputs)),
                method_name=tf.saved_model.PREDICT_METHOD_NAME,
            )
            for name, inputs in blanks.items()
        }

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        if signature == SETTINGS_SIGNATURE:
            settings = json.dumps(formats.SAVED_MODEL.stamped(self._model.settings)).encode()
            return {"settings": np.full(inputs["text"].shape, settings, object)}
        try:
            outputs = self._model.run(signature, inputs)
        except InputError as error:
            raise RequestError(str(error)) from None
        encode = np.vectorize(str.encode, [object])
        return {name: encode(values) if values.dtype == object else values for name, values in outputs.items()}

    def _described(self, arrays: Arrays) -> dict[str, meta_graph_pb2.TensorInfo]:
        """The second axis is open, unless it runs over the labels or a vector."""
        fixed = {"embedding", *(["probabilities"] if "labels" in self._model.settings else [])}
        described = {}
        for name, values in arrays.items():
            shape = [size if axis > 1 or (axis and name in fixed) else None for axis, size in enumerate(values.shape)]
            dtype = tf.as_dtype(values.dtype).as_datatype_enum
            described[name] = meta_graph_pb2.TensorInfo(
                name=name, dtype=dtype, tensor_shape=tf.TensorShape(shape).as_proto()
            )
        return described
