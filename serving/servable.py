"""One loaded version of a model. It may be any SavedModel, or one of our TFLite exports."""

import json
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2
from tensorflow_serving.apis import get_model_metadata_pb2, model_pb2

from bert_tf.devices import check_gpu_is_usable, describe
from bert_tf.errors import InputError, listing
from bert_tf.hardware import CPUS, check_cpu
from bert_tf.runtime.examples import answer_examples, as_examples, example_signatures
from bert_tf.runtime.lite import LiteModel, is_lite_folder
from bert_tf.runtime.saved_model import CALLERS_THREAD, GraphModel
from bert_tf.schema import OWN_MODEL, formats
from bert_tf.schema.inputs import Arrays
from bert_tf.schema.task import DEFAULT_SIGNATURE, SETTINGS_SIGNATURE
from bert_tf.tokenization.size_checks import size_check_nodes

from .batching import AUTOMATIC, CPUS_PER_BATCH, Batching
from .config_files import read_batching
from .limits import Cost, Rates, Size, checked_size
from .protocol import Code, RequestError
from .settings import ServerSettings

_CODES = {code.value[0]: code for code in Code}
_WIDTH_OUTPUTS = ("count", "length")


class Servable:
    def __init__(self, name: str, version: int, folder: Path, settings: ServerSettings) -> None:
        self.name, self.version, self.folder, self.settings = name, version, folder, settings
        is_lite = is_lite_folder(folder)
        # The stamp promises that rows are independent, and that a width output tells how much of a row is real.
        stored = formats.TFLITE if is_lite else formats.SAVED_MODEL
        self.stamp = stamp = stored.read(folder)
        self.is_stamped = bool(stamp)
        check_cpu(folder, stamp)
        self.batching, threads = self._batching(), settings.tensorflow_intra_op_parallelism
        between_ops = settings.tensorflow_inter_op_parallelism or (CALLERS_THREAD if self.is_stamped else 0)
        tags = settings.saved_model_tags.split(",")
        # Left to itself, TensorFlow counts the machine's CPUs, whatever the quota.
        self._graph = LiteGraph(folder, threads) if is_lite else GraphModel(folder, tags, threads or CPUS, between_ops)
        if not self._graph.needs_cpu:
            check_gpu_is_usable()
        precision = stamp.get("precision", "float32") if stamp else "its own precision"
        self.runs_as = f"on {describe(self._graph.device)}, in {precision}"
        self._offered = {key: value for key, value in self._graph.signatures.items() if not key.startswith("__")}
        is_current = isinstance(self._graph, LiteGraph) or size_check_nodes(self._graph.meta_graph.graph_def.library)
        if is_current and not stamp:
            raise InputError(f"{folder} is incomplete: it lacks {stored.stamp}")
        self._rates = {key: Rates.of(key, each, stamp, not is_current) for key, each in self._offered.items() if stamp}

    def signature(self, name: str, method: str) -> meta_graph_pb2.SignatureDef:
        """`method` is predict, classify or regress."""
        if (found := self._offered.get(name or DEFAULT_SIGNATURE)) is None:
            raise RequestError(
                f'Serving signature "{name or DEFAULT_SIGNATURE}" not found; this model has:'
                f" {listing(sorted(self._offered))}",
                Code.FAILED_PRECONDITION if method == "predict" else Code.INVALID_ARGUMENT,
            )
        suited = ("predict", "classify", "regress") if method == "predict" else (method,)
        if (
            self.settings.enable_signature_method_name_check
            and found.method_name.removeprefix("tensorflow/serving/") not in suited
        ):
            raise RequestError(f'A signature with the method_name "{found.method_name}" cannot {method}')
        return found

    def offers(self, signature: str) -> bool:
        return signature in self._offered

    def measure(self, signature: str, inputs: Arrays) -> tuple[Size, Cost | None]:
        """Refuse a request that is plainly past a limit. Only of our own exports do we know the cost."""
        size = checked_size(inputs)
        if not self.is_stamped:
            return size, None
        cost = Cost(self._rates[signature], inputs)
        return Size(size.rows, size.row_bytes, int(cost.work.max(initial=0))), cost

    def run(self, signature: str, inputs: Arrays) -> Arrays:
        try:
            return self._graph.run(signature, inputs)
        except tf.errors.OpError as error:
            raise RequestError(error.message, _CODES[int(error.error_code)]) from None

    def as_if_alone(self, signature: str, outputs: Arrays) -> Arrays:
        """Cut off the padding that a request's outputs owe to its batch-mates."""
        widths = [outputs[name] for name in _WIDTH_OUTPUTS if name in outputs]
        if not (self.is_stamped and widths) or (self.stamp["task"] == OWN_MODEL and signature == DEFAULT_SIGNATURE):
            return outputs
        width, described = widths[0].max(initial=1), self._offered[signature].outputs
        return {
            name: values[:, :width] if values.ndim > 1 and _has_open_width(described[name]) else values
            for name, values in outputs.items()
        }

    def metadata(self) -> get_model_metadata_pb2.GetModelMetadataResponse:
        response = get_model_metadata_pb2.GetModelMetadataResponse(model_spec=self.spec())
        response.metadata["signature_def"].Pack(
            get_model_metadata_pb2.SignatureDefMap(signature_def=self._graph.signatures)
        )
        return response

    def spec(self, signature: str = "") -> model_pb2.ModelSpec:
        return model_pb2.ModelSpec(name=self.name, version={"value": self.version}, signature_name=signature)

    def _batching(self) -> Batching | None:
        if not self.settings.enable_batching:
            can_merge = self.is_stamped and not self.stamp.get("has_padded_outputs")
            return AUTOMATIC if self.settings.enable_batching is None and can_merge else None
        if not self.settings.enable_per_model_batching_parameters:
            return read_batching(self.settings.batching_parameters_file)
        return read_batching(file) if (file := self.folder / "batching_params.pbtxt").is_file() else None


def _has_open_width(tensor: meta_graph_pb2.TensorInfo) -> bool:
    return tensor.tensor_shape.unknown_rank or tensor.tensor_shape.dim[1].size < 0


class LiteGraph:
    """Stands in for a `GraphModel`."""

    needs_cpu, device = True, "CPU"

    def __init__(self, folder: Path, threads: int) -> None:
        threads = threads or min(CPUS, CPUS_PER_BATCH)
        self._model = LiteModel(folder, threads, interpreters=max(CPUS // threads, 1))
        blanks = self._model.blank_requests | {SETTINGS_SIGNATURE: {"text": np.array([b""], object)}}
        self._over_examples = example_signatures(self._model.task, blanks)
        blanks |= {name: as_examples(blanks[other]) for name, other in self._over_examples.items()}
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
        if other := self._over_examples.get(signature):

            def answer(**texts: tf.Tensor) -> Arrays:
                return self.run(other, {name: values.numpy() for name, values in texts.items()})

            names, serialized = list(self._model.blank_requests[other]), tf.constant(inputs["inputs"], tf.string)
            outputs = answer_examples(self._model.task, answer, names, serialized)
            return {name: np.asarray(values) for name, values in outputs.items()}
        try:
            outputs = self._model.run(signature, inputs)
        except InputError as error:
            raise RequestError(str(error)) from None
        encode = np.vectorize(str.encode, [object])
        return {name: encode(values) if values.dtype == object else values for name, values in outputs.items()}

    def _described(self, arrays: Arrays) -> dict[str, meta_graph_pb2.TensorInfo]:
        """The second axis is open, unless it runs over the labels or a vector."""
        fixed = {"embedding", *(["probabilities", "classes"] if "labels" in self._model.settings else [])}
        described = {}
        for name, values in arrays.items():
            shape = [size if axis > 1 or (axis and name in fixed) else None for axis, size in enumerate(values.shape)]
            dtype = tf.as_dtype(values.dtype).as_datatype_enum
            described[name] = meta_graph_pb2.TensorInfo(
                name=name, dtype=dtype, tensor_shape=tf.TensorShape(shape).as_proto()
            )
        return described
