"""TF Serving's REST and gRPC contract. Each test also runs against `tensorflow_model_server`, if it is on PATH."""

import base64
import gzip
import json
import math
import shutil
import subprocess
import sys

import grpc
import numpy as np
import pytest
import tensorflow as tf
from bert_tf.serving import Client, RequestError
from bert_tf.serving.tensors import serialized_outputs
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from tensorflow_serving.apis import (
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_management_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

from bert_tf import InputError
from tests.resources import BERT_TF, MONITORING, Server, free_ports, wait_until
from tests.serving.toys import REST_TYPES, model_config, save_assortment, save_multiplier, save_tf1

STOCK = shutil.which("tensorflow_model_server")
OLD = "old%20%C3%A9"
CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    root = tmp_path_factory.mktemp("toys")
    save_multiplier(root / "m" / "001", 1)
    save_assortment(root / "m" / "2", 2)
    (root / "m" / "notes").mkdir()
    save_tf1(root / "old" / "7")
    models = {"m": [root / "m", "model_version_policy { all {} }", 'version_labels { key: "a b" value: 1 }']}
    (root / "models.config").write_text(model_config(**models, **{"old é": [root / "old"]}))
    return root / "models.config"


@pytest.fixture(scope="module", params=[(BERT_TF, "serve"), *[(STOCK,)] * bool(STOCK)], ids=lambda program: program[-1])
def server(request, config_file):
    flags = {"enable_grpc_healthcheck_service": True, "allow_version_labels_for_unavailable_models": True}
    with Server(None, request.param, model_config_file=config_file, monitoring_config_file=MONITORING, **flags) as it:
        wait_until(lambda: it.states() == {2: "AVAILABLE", 1: "AVAILABLE"} and it.states(OLD) == {7: "AVAILABLE"})
        yield it


@pytest.fixture
def embedded(server):
    """For what the manual lists as ours alone."""
    if server.process.args[0] == STOCK:
        pytest.skip("TF Serving differs here")
    return server


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return prediction_service_pb2_grpc.PredictionServiceStub(channel)


def code_of(method, request):
    with pytest.raises(grpc.RpcError) as caught:
        method(request, timeout=30)
    return caught.value.code().name


@pytest.mark.parametrize(
    ("path", "factor"),
    [
        ("/v1/models/m", 2),
        ("/v1/models/m/versions/1", 1),
        ("/v1/models/%6D/labels/a%20b", 1),
        ("/v1/MODELS/m/Versions/2", 2),
    ],
)
def test_a_path_names_the_version(server, path, factor):
    reply = server.rest(f"{path}:predict", {"instances": [3]}, {"Content-Type": "image/png"})
    assert reply == (200, {"predictions": [3 * factor]})


@pytest.mark.parametrize(
    ("signature", "body", "expected"),
    [
        ("", {"instances": [{"x": 1}, {"x": 2.5}]}, [2, 5]),
        ("", {"instances": [[[1], [2]]], "unknown": 1, "output_filter": ["no"]}, [[[2], [4]]]),
        ("pair", {"instances": [{"a": 2, "b": 3}]}, [{"sum": 5, "product": 6}]),
        ("", {"inputs": 4}, 8),
        ("", {"inputs": {"x": [4], "extra": "ignored"}}, [8]),
        ("totals", {"inputs": {"a": [1, 2, 3], "b": [7]}}, {"total": 6, "same": [7]}),
        ("string", {"instances": [{"b64": "w6k="}, "😀"]}, ["é", "😀"]),
        ("wrap", {"inputs": {"x": [{"b64": "/wA="}]}}, {"x_bytes": [{"b64": "/wA="}], "size": [2]}),
        ("int64", {"inputs": [2**62 + 1]}, [2**62 + 1]),
        ("uint64", {"inputs": [2**64 - 1]}, [2**64 - 1]),
        ("float64", {"inputs": [0.1 + 0.2]}, [0.1 + 0.2]),
        ("bool", {"inputs": [True, False]}, [True, False]),
        *[(name, {"instances": [0, 127]}, [0, 127]) for name in REST_TYPES[:-2]],
    ],
)
def test_predict_in_rows_and_columns(server, signature, body, expected):
    key = "predictions" if "instances" in body else "outputs"
    assert server.predict(**body, **{"signature_name": signature} if signature else {}) == (200, {key: expected})


def test_floats_round_trip_and_need_not_be_finite(server):
    values = [math.nan, math.inf, -math.inf, 3, 0.1, 1 / 3, 1e-30]
    for given_values in (values, values[3:]):
        text = server.raw("/v1/models/m:predict", {"signature_name": "float32", "inputs": given_values})[2]
        found = json.loads(text)["outputs"]
        assert {type(value) for value in found} == {float}
        np.testing.assert_array_equal(np.float32(found), np.float32(given_values))


def test_gzip_is_inflated_but_never_returned_and_trailing_text_is_ignored(server):
    body = gzip.compress(b'{"instances": [1]} and so on')
    headers = {"Content-Encoding": "gzip", "Accept-Encoding": "gzip"}
    assert server.rest("/v1/models/m:predict", body, headers) == (200, {"predictions": [2]})


def by(signature, **body):
    return {"signature_name": signature, **body}


@pytest.mark.parametrize(
    ("path", "body", "code", "message"),
    [
        ("/other:predict", {"instances": [1]}, 404, "Servable not found for request: Latest(other)"),
        ("/m/versions/7:predict", {"instances": [1]}, 404, "Servable not found for request: Specific(m, 7)"),
        ("/m/labels/canary:predict", {"instances": [1]}, 400, "label: canary"),
        ("/other", None, 404, "Could not find any versions of model other"),
        ("/m/versions/7", None, 404, "Could not find version 7 of model m"),
        ("", None, 400, "Missing model name"),
        ("/m:predict", None, 400, "Malformed request"),
        ("/m", {}, 400, "Malformed request"),
        ("/m:Predict", {"instances": [1]}, 400, "Malformed request"),
        ("/m:predict?a=b", {"instances": [1]}, 400, "Malformed request"),
        ("/m/other", None, 400, "Malformed request"),
        ("/other:predict", b"{", 400, "JSON Parse error"),
        ("/m:predict", by("nope", instances=[1]), 400, '"nope" not found'),
        ("/m:predict", {"instances": [1], "inputs": [1]}, 400, ""),
        ("/m:predict", {}, 400, ""),
        ("/m:predict", {"instances": []}, 400, ""),
        ("/m:predict", {"instances": [[1], [1, 2]]}, 400, ""),
        ("/m:predict", {"instances": [{"x": 1, "extra": 1}]}, 400, ""),
        ("/m:predict", by("pair", instances=[1]), 400, ""),
        ("/m:predict", by("pair", inputs={"a": [1]}), 400, "Missing named input: b"),
        ("/m:predict", by("pair", inputs={"a": [1, 2], "b": [1, 2, 3]}), 400, "Incompatible shapes"),
        ("/m:predict", by("totals", instances=[{"a": 1, "b": 1}]), 400, ""),
        ("/m:predict", by("int32", inputs=[1.0]), 400, ""),
        ("/m:predict", by("float16", inputs=[1.0]), 501, ""),
        ("/m:predict", by("to_half", inputs=[1.0]), 400, ""),
        (f"/{OLD}:predict", {"inputs": {"word": ["one"]}}, 400, "offset"),
        ("/m:classify", by("classify", examples=[]), 400, ""),
        ("/m:classify", by("classify", examples=[{"n": 2.0}]), 400, ""),
        ("/m:classify", by("regress", examples=[{"x": 2.0}]), 400, ""),
        ("/m:regress", by("regress", examples=[{"x": 2}]), 400, ""),
        ("/m:regress", by("regress", examples=[{"x": 2.0, "y": [1, "a"]}]), 400, ""),
        ("/m:regress", {"examples": [{"x": 2.0}]}, 400, ""),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_rest_request_gets_its_code_and_an_error_object(server, path, body, code, message):
    status, headers, reply = server.raw(f"/v1/models{path}", body)
    assert (status, headers.get_content_type(), list(json.loads(reply))) == (code, "application/json", ["error"])
    assert message in json.loads(reply)["error"]


def test_other_paths_and_methods(server):
    for path in ("/", "/v2/models/m"):
        status, headers, _ = server.raw(path)
        assert (status, headers.get_content_type() == "application/json") == (404, False)
    assert server.rest("/v1/models/m", method="DELETE")[0] == 400
    assert server.raw("/v1/models/m", method="OPTIONS")[0] == 400
    status, headers, _ = server.raw("/v1/models/m", headers={"Origin": "https://example.com"}, method="OPTIONS")
    assert (status, headers["Access-Control-Allow-Origin"]) == (403, None)


def test_a_page_from_another_site_cannot_use_a_server_on_loopback(server):
    own = f"localhost:{server.rest_port}"
    for headers, expected in [
        ({"Host": own, "Origin": f"http://{own}"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": own, "Origin": "http://localhost:3000"}, 403),
        ({"Origin": "null"}, 403),
    ]:
        assert {server.raw(path, headers=headers)[0] for path in ("/v1/models/m", "/playground", "/health")} == {
            expected
        }


def test_rest_classify_and_regress(server):
    examples = [{"n": 2}, {"n": True, "word": {"b64": base64.b64encode(b"own").decode()}}]
    reply = server.rest("/v1/models/m:classify", by("classify", examples=examples, context={"word": ["shared"]}))
    assert reply == (200, {"results": [[["shared", 2], ["shared!", -2]], [["own", 1], ["own!", -1]]]})
    reply = server.rest("/v1/models/m:classify", by("scores", examples=[{"n": 3}]))
    assert reply == (200, {"results": [[["", 3], ["", -3]]]})
    examples = [{"x": 1.5}, {"x": [math.inf]}]
    assert server.rest("/v1/models/m:regress", by("regress", examples=examples)) == (200, {"results": [3, math.inf]})
    assert server.rest(f"/v1/models/{OLD}:regress", by("regress", examples=[{"x": 1.5}])) == (200, {"results": [15]})


def test_rest_status(server):
    ok = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    both = [{"version": "2", **ok}, {"version": "1", **ok}]
    for path, expected in (("", both), ("/labels/a%20b", both), ("/versions/1", both[1:])):
        assert server.rest(f"/v1/models/m{path}") == (200, {"model_version_status": expected})


def test_rest_metadata(server):
    status, reply = server.rest("/v1/models/m/versions/1/metadata")
    assert (status, reply["model_spec"]) == (200, {"name": "m", "signature_name": "", "version": "1"})
    assert list(reply["metadata"]["signature_def"]) == ["signature_def"]
    signatures = reply["metadata"]["signature_def"]["signature_def"]
    assert set(signatures) == {"serving_default", "__saved_model_init_op"}
    assert set(signatures["serving_default"]) == {"inputs", "outputs", "method_name", "defaults"}
    shape = {"dim": [{"size": "-1", "name": ""}], "unknown_rank": False}
    expected = {"dtype": "DT_FLOAT", "tensor_shape": shape, "name": "serving_default_x:0"}
    assert signatures["serving_default"]["inputs"] == {"x": expected}


def test_prometheus_counts_and_times_requests(server, stub):
    series = [
        ("request_count", {"status": "OK"}),
        ("request_count", {"status": "INVALID_ARGUMENT"}),
        ("request_latency_count", {"API": "predict", "entrypoint": "REST"}),
        ("request_latency_count", {"API": "Predict", "entrypoint": "GRPC"}),
        ("runtime_latency_count", {"API": "Predict", "runtime": "TF1"}),
    ]
    before = [server.metric(name, model_name="m", **labels) for name, labels in series]
    server.predict(instances=[1])
    server.predict(instances=["a"])
    stub.Predict(predict_request(x=[1.0]))
    after = [server.metric(name, model_name="m", **labels) for name, labels in series]
    assert np.subtract(after, before).tolist() == [2, 1, 1, 1, 2]


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3)
KEYS = st.sampled_from(["x", "a", "b", "n", "word", "b64", "\ud800"])
JSON = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8)


@settings(max_examples=800)
@given(
    call=st.sampled_from(["predict:instances", "predict:inputs", "classify:examples", "regress:examples"]),
    signature=st.sampled_from([*REST_TYPES, "pair", "totals", "wrap", "classify", "regress", "\ud800", None]),
    value=JSON | st.lists(st.dictionaries(KEYS, JSON, max_size=2), max_size=2),
    context=st.just({}) | JSON,
)
def test_no_json_makes_the_server_fail(server, call, signature, value, context):
    verb, key = call.split(":")
    signature = signature if verb == "predict" else verb
    assert server.raw(f"/v1/models/m:{verb}", by(signature, context=context, **{key: value}))[0] in (200, 400)


def predict_request(spec=None, output_filter=(), **inputs):
    tensors = {name: tf.make_tensor_proto(values) for name, values in inputs.items()}
    spec = {"name": "m", **(spec or {})}
    return predict_pb2.PredictRequest(model_spec=spec, inputs=tensors, output_filter=output_filter)


def examples(**features):
    return {"example_list": {"examples": [{"features": {"feature": features}}]}}


BOTH = examples(n={"int64_list": {"value": [3]}}, x={"float_list": {"value": [4]}})


def test_grpc_predict_resolves_its_spec_and_fills_the_typed_fields(stub):
    response = stub.Predict(predict_request({"version_label": "a b"}, x=[1.0, 2.0]))
    spec = response.model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == ("m", 1, "serving_default")
    assert (response.outputs["y"].float_val, response.outputs["y"].tensor_content) == ([1, 2], b"")
    response = stub.Predict(predict_request({"signature_name": "pair"}, ["sum"], a=[1.0], b=[2.0]))
    assert {name: tensor.float_val for name, tensor in response.outputs.items()} == {"sum": [3]}


@pytest.mark.parametrize("name", [*REST_TYPES, "float16"])
def test_grpc_carries_each_type(stub, name):
    values = np.array([[b"\xff", b""]], object) if name == "string" else np.array([[1, 0]], name)
    tensor = stub.Predict(predict_request({"signature_name": name}, x=values)).outputs["y"]
    np.testing.assert_array_equal(tf.make_ndarray(tensor), values, strict=True)
    assert not tensor.tensor_content


def test_grpc_takes_more_than_its_default_4_mib(stub):
    reply = stub.Predict(predict_request({"signature_name": "wrap"}, ["size"], x=[b"a" * 5_000_000]))
    assert reply.outputs["size"].int_val == [5_000_000]


def test_grpc_fills_an_absent_input_of_a_tf1_model_from_its_defaults(stub):
    for inputs, expected in (({}, 20.5), ({"offset": 1.0}, 21)):
        assert stub.Predict(predict_request({"name": "old é"}, word=["two"], **inputs)).outputs["y"].float_val == [
            expected
        ]


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (predict_request({"name": "other"}, x=[1.0]), "NOT_FOUND"),
        (predict_request({"version": {"value": 3}}, x=[1.0]), "NOT_FOUND"),
        (predict_request({"version_label": "nope"}, x=[1.0]), "INVALID_ARGUMENT"),
        (predict_request({"signature_name": "nope"}, x=[1.0]), "FAILED_PRECONDITION"),
        (predict_request(), "INVALID_ARGUMENT"),
        (predict_request(x=[1.0], extra=[1.0]), "INVALID_ARGUMENT"),
        (predict_request(x=[1]), "INVALID_ARGUMENT"),
        (predict_request(None, ["y", "y"], x=[1.0]), "INVALID_ARGUMENT"),
        (predict_request(None, ["nope"], x=[1.0]), "INVALID_ARGUMENT"),
    ],
    ids=range(9),
)
def test_a_bad_grpc_prediction_gets_its_code(stub, message, code):
    assert code_of(stub.Predict, message) == code


def test_grpc_error_text_is_cut(stub):
    with pytest.raises(grpc.RpcError) as caught:
        stub.Predict(predict_request({"signature_name": "complain"}, x=[1.0]))
    assert 1024 <= len(caught.value.details()) < 1050


def test_grpc_classify_and_regress(stub):
    request = classification_pb2.ClassificationRequest(
        model_spec={"name": "m", "signature_name": "classify"}, input=BOTH
    )
    response = stub.Classify(request)
    assert [(each.label, each.score) for each in response.result.classifications[0].classes] == [
        ("none", 3),
        ("none!", -3),
    ]
    assert response.model_spec.version.value == 2
    request = regression_pb2.RegressionRequest(model_spec={"name": "m", "signature_name": "regress"}, input=BOTH)
    assert [each.value for each in stub.Regress(request).result.regressions] == [8]
    request.ClearField("input")
    assert code_of(stub.Regress, request) == "INVALID_ARGUMENT"


def test_grpc_multi_inference(stub):
    def request(*tasks):
        listed = [{"model_spec": {"name": m, "signature_name": name}, "method_name": how} for m, name, how in tasks]
        return inference_pb2.MultiInferenceRequest(tasks=listed, input=BOTH)

    first, second = ("m", "regress", REGRESS), ("m", "classify", CLASSIFY)
    regressed, classified = stub.MultiInference(request(first, second)).results
    assert (regressed.model_spec.signature_name, regressed.regression_result.regressions[0].value) == ("regress", 8)
    assert classified.classification_result.classifications[0].classes[1].score == -3
    for tasks in ([first, first], [second, ("old é", "regress", REGRESS)], []):
        assert code_of(stub.MultiInference, request(*tasks)) == "INVALID_ARGUMENT"
    assert code_of(stub.MultiInference, request(("m", "pair", "tensorflow/serving/predict"))) == "UNIMPLEMENTED"


def test_grpc_status_and_metadata(channel, stub):
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "old é"})
    [status] = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request).model_version_status
    assert (status.version, status.state) == (7, status.AVAILABLE)

    request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": "m"})
    assert code_of(stub.GetModelMetadata, request) == "INVALID_ARGUMENT"
    request.metadata_field.append("signature_def")
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert stub.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
    assert set(signatures.signature_def["pair"].outputs) == {"sum", "product"}


def test_grpc_health_and_reflection(channel):
    check = health_pb2_grpc.HealthStub(channel).Check
    for name in ("", "ModelService", "PredictionService"):
        assert check(health_pb2.HealthCheckRequest(service=name)).status == health_pb2.HealthCheckResponse.SERVING
    assert code_of(check, health_pb2.HealthCheckRequest(service="m")) == "NOT_FOUND"
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"tensorflow.serving.PredictionService", "tensorflow.serving.ModelService"} < set(database.get_services())
    [service] = database.FindFileContainingSymbol("tensorflow.serving.PredictionService").service
    assert {"Predict", "Classify", "Regress", "MultiInference"} < {method.name for method in service.method}


def test_no_caller_can_change_the_models(embedded, channel):
    reload = model_service_pb2_grpc.ModelServiceStub(channel).HandleReloadConfigRequest
    assert code_of(reload, model_management_pb2.ReloadConfigRequest()) == "UNIMPLEMENTED"


@pytest.mark.parametrize("protocol", ["url", "grpc_url"])
def test_the_client_calls_any_model(server, protocol):
    address = getattr(server, protocol)
    with Client(address, batch_size=2) as client:
        np.testing.assert_array_equal(client.predict([1, 2, 3])["y"], np.float32([2, 4, 6]), strict=True)
        assert client.predict({"a": [1, 2, 3], "b": [5]}, "totals")["total"] == 6
        assert client.predict([b"\xff", "é", ""], "wrap")["x_bytes"].tolist() == [b"\xff", "é".encode(), b""]
        assert client.status() == {2: "AVAILABLE", 1: "AVAILABLE"}
        for inputs, signature in (([1.5], "int32"), ([2**40], "int32"), ("text", "string"), ([1], "pair"), ([1], "no")):
            with pytest.raises(InputError):
                client.predict(inputs, signature)
    for suffix in ("/versions/1", "/labels/a b"):
        assert Client(address + suffix).pinned().predict([5])["y"] == 5
    with pytest.raises(RequestError, match="Latest") as caught:
        Client(address + "issing").predict([1])
    assert caught.value.code == grpc.StatusCode.NOT_FOUND


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_the_client_names_a_server_that_is_not_there(scheme):
    with pytest.raises(RequestError, match=r"127\.0\.0\.1") as caught:
        Client(f"{scheme}://127.0.0.1:{free_ports(1)[0]}/m").predict([1])
    assert caught.value.code == grpc.StatusCode.UNAVAILABLE


def test_the_rest_client_imports_no_tensorflow(server):
    answer = f"bert_tf.serving.Client('{server.url}').predict([1])['y']"
    code = f"import sys, bert_tf.serving; print({answer}, 'tensorflow' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[2.] False\n"


@given(
    arrays(st.sampled_from(["float32", "int32", "bool"]), array_shapes(min_dims=0, min_side=0, max_side=40)),
    st.booleans(),
)
def test_protobuf_reads_the_outputs_that_we_serialize(values, packed):
    pieces = serialized_outputs({"é": values, "other": values}, packed)
    outputs = predict_pb2.PredictResponse.FromString(b"".join(pieces)).outputs
    assert outputs.keys() == {"é", "other"} and bool(outputs["é"].tensor_content) == (packed and values.size > 0)
    np.testing.assert_array_equal(tf.make_ndarray(outputs["é"]), values, strict=True)
