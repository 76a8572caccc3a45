"""Predict, Classify, Regress and MultiInference: from a request message to the graph's inputs, and back."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import (
    classification_pb2,
    inference_pb2,
    input_pb2,
    predict_pb2,
    prediction_log_pb2,
    regression_pb2,
)

from bert_tf.errors import InputError, listing
from bert_tf.schema.formats import WARMUP_FILE
from bert_tf.schema.inputs import Arrays
from bert_tf.schema.task import DEFAULT_SIGNATURE

from .limits import MAX_REQUEST_BYTES, REQUEST_VALUES, check
from .protocol import Code, RequestError
from .servable import Servable
from .tensors import proto_to_array, serialized_outputs, unpacked_values

_MAX_RECORDS = 1000


class Call(NamedTuple):
    """One run of a signature."""

    signature: str
    inputs: Arrays
    respond: Callable[[Arrays], Any]  # From the outputs to the response.


def predict(servable: Servable, request: predict_pb2.PredictRequest) -> Call:
    name = request.model_spec.signature_name or DEFAULT_SIGNATURE
    signature, wanted = servable.signature(name, "predict"), list(request.output_filter)
    given = {**signature.defaults, **request.inputs}
    if servable.is_stamped:
        check(REQUEST_VALUES, sum(map(unpacked_values, given.values())))
    if given.keys() != set(signature.inputs):
        expected, sent = listing(sorted(signature.inputs)), listing(sorted(request.inputs))
        raise RequestError(f"Signature {name} takes the inputs {{{expected}}}, but the request has {{{sent}}}")
    if len(set(wanted) & set(signature.outputs)) < len(wanted):
        raise RequestError(f"output_filter must name each at most once of: {listing(sorted(signature.outputs))}")

    def respond(outputs: Arrays) -> bytes:
        chosen = {key: outputs[key] for key in wanted or outputs}
        pieces = serialized_outputs(chosen, servable.settings.enable_serialization_as_tensor_content)
        return b"".join([*pieces, predict_pb2.PredictResponse(model_spec=servable.spec(name)).SerializeToString()])

    return Call(
        name, {key: proto_to_array(key, value, signature.inputs[key].dtype) for key, value in given.items()}, respond
    )


def classify(servable: Servable, request: classification_pb2.ClassificationRequest) -> Call:
    name, inputs = _example_inputs(servable, request, "classify", {"classes": tf.string, "scores": tf.float32})

    def respond(outputs: Arrays) -> classification_pb2.ClassificationResponse:
        shape, *others = {values.shape for values in outputs.values()}
        if others or len(shape) != 2 or shape[0] != len(inputs["inputs"]):
            raise RequestError('"classes" and "scores" must have one shape, [examples, classes]')
        response = classification_pb2.ClassificationResponse(model_spec=servable.spec(name))
        labels, scores = outputs.get("classes", np.full(shape, b"")), outputs.get("scores", np.zeros(shape))
        for row in zip(labels.tolist(), scores.tolist(), strict=True):
            classes = response.result.classifications.add().classes
            for label, score in zip(*row, strict=True):
                classes.add(label=label.decode(errors="replace"), score=score)
        return response

    return Call(name, inputs, respond)


def regress(servable: Servable, request: regression_pb2.RegressionRequest) -> Call:
    name, inputs = _example_inputs(servable, request, "regress", {"outputs": tf.float32})

    def respond(outputs: Arrays) -> regression_pb2.RegressionResponse:
        values, count = outputs["outputs"], len(inputs["inputs"])
        if values.shape not in ((count,), (count, 1)):
            raise RequestError('"outputs" must have the shape [examples] or [examples, 1]')
        result = {"regressions": [{"value": value} for value in values.ravel().tolist()]}
        return regression_pb2.RegressionResponse(model_spec=servable.spec(name), result=result)

    return Call(name, inputs, respond)


_TASKS: dict[str, tuple[Callable[[Servable, Any], Call], Any, str]] = {
    tf.saved_model.CLASSIFY_METHOD_NAME: (classify, classification_pb2.ClassificationRequest, "classification_result"),
    tf.saved_model.REGRESS_METHOD_NAME: (regress, regression_pb2.RegressionRequest, "regression_result"),
}


def multi_inference(servable: Servable, request: inference_pb2.MultiInferenceRequest) -> list[Call]:
    """A call for each task, which responds with an `InferenceResult`."""

    def plan(task: inference_pb2.InferenceTask) -> Call:
        if task.model_spec.name != servable.name:
            raise RequestError("All the tasks of a MultiInferenceRequest must name the same model")
        if task.method_name not in _TASKS:
            raise RequestError(
                f'The method_name "{task.method_name}" is none of: {listing(_TASKS)}', Code.UNIMPLEMENTED
            )
        method, request_type, field = _TASKS[task.method_name]
        call = method(servable, request_type(model_spec=task.model_spec, input=request.input))
        spec = servable.spec(call.signature)
        return call._replace(
            respond=lambda outputs: inference_pb2.InferenceResult(
                model_spec=spec, **{field: call.respond(outputs).result}
            )
        )

    if len({task.model_spec.signature_name or DEFAULT_SIGNATURE for task in request.tasks}) < len(request.tasks):
        raise RequestError("A MultiInferenceRequest may name each signature only once")
    return list(map(plan, request.tasks))


def _example_inputs(servable: Servable, request: Any, method: str, outputs: dict[str, tf.DType]) -> tuple[str, Arrays]:
    name = request.model_spec.signature_name or DEFAULT_SIGNATURE
    signature = servable.signature(name, method)
    takes = {key: tensor.dtype for key, tensor in signature.inputs.items()}
    if takes != {"inputs": tf.string} or any(outputs.get(key) != out.dtype for key, out in signature.outputs.items()):
        remedy = f'give "{method}" as the signature_name' if servable.offers(method) else "use predict"
        raise RequestError(
            f'To {method}, signature {name} must take serialized examples as "inputs" and return only'
            f" {listing(f'{key} ({dtype.name})' for key, dtype in outputs.items())}; {remedy}"
        )
    return name, {"inputs": _serialized(request.input)}


def _serialized(given: input_pb2.Input) -> np.ndarray:
    examples = given.example_list.examples or given.example_list_with_context.examples
    if not examples:
        raise RequestError("The input has no examples")
    # Parsing merges messages that follow each other, so an example's own features override the context's.
    context = given.example_list_with_context.context.SerializeToString()
    if len(context) * len(examples) > MAX_REQUEST_BYTES:
        raise RequestError(f"With the context in each, the examples exceed the limit of {MAX_REQUEST_BYTES} bytes")
    return np.array([context + example.SerializeToString() for example in examples], object)


def warm_up(servable: Servable) -> None:
    """Replay the requests that a version carries, so that its first caller does not pay for setting the graph up."""
    if not servable.settings.enable_model_warmup or not (file := servable.folder / WARMUP_FILE).is_file():
        return
    records = list(itertools.islice(tf.data.TFRecordDataset(str(file)).as_numpy_iterator(), _MAX_RECORDS + 1))
    if len(records) > _MAX_RECORDS:
        raise InputError(f"{file} has more than {_MAX_RECORDS} records")
    for record in records:
        log = prediction_log_pb2.PredictionLog.FromString(record)
        for call in _logged_calls(servable, log) * max(servable.settings.num_request_iterations_for_warmup, 1):
            call.respond(servable.run(call.signature, call.inputs))


def _logged_calls(servable: Servable, log: prediction_log_pb2.PredictionLog) -> list[Call]:
    match log.WhichOneof("log_type"):
        case "predict_log":
            return [predict(servable, log.predict_log.request)]
        case "classify_log":
            return [classify(servable, log.classify_log.request)]
        case "regress_log":
            return [regress(servable, log.regress_log.request)]
        case "multi_inference_log":
            for task in log.multi_inference_log.request.tasks:  # Whoever wrote it could not know the served name.
                task.model_spec.name = servable.name
            return multi_inference(servable, log.multi_inference_log.request)
        case other:
            raise InputError(f"a warm-up record is a {other}, which cannot be replayed")
