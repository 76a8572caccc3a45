"""The JSON bodies of predict, classify and regress."""

import json
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import classification_pb2, input_pb2, model_pb2, regression_pb2

from bert_tf.checkpoints.graph_model import DEFAULT_SIGNATURE

from . import calls
from .json_tensors import format_outputs, read_inputs, to_array, to_json
from .limits import MAX_AXES, MAX_ROWS, REQUEST_VALUES, check
from .models import Models
from .servable import Servable
from .status import RequestError


def plan_call(models: Models, spec: model_pb2.ModelSpec, verb: str, body: bytes) -> tuple[Servable, calls.Call]:
    """The call responds with JSON."""
    if len(body) > REQUEST_VALUES.most and not models.is_foreign(spec):
        check(REQUEST_VALUES, _value_count(body))
    request = _parse(body)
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


def _parse(body: bytes) -> dict[str, Any]:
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


def _examples(request: dict[str, Any]) -> input_pb2.Input:
    examples = request.get("examples")
    if not isinstance(examples, list) or not 0 < len(examples) <= MAX_ROWS:
        raise RequestError(f"'examples' must be a list of 1 to {MAX_ROWS} objects")
    parts = {"examples": list(map(_example, examples)), "context": _example(request.get("context", {}))}
    return input_pb2.Input(example_list_with_context=parts)


def _example(features: Any) -> tf.train.Example:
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
            field.value.extend(to_array(name, values, dtype).tolist())
    return example


def _results(result: Any) -> bytes:
    if isinstance(result, regression_pb2.RegressionResult):
        scores = np.array([each.value for each in result.regressions], np.float32)
        return to_json({"results": scores}, [scores])
    rows = [[[each.label, np.float32(each.score)] for each in row.classes] for row in result.classifications]
    return to_json({"results": rows}, [np.array([score for row in rows for _, score in row])])
