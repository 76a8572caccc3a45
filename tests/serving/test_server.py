import base64
import gzip
import json
import math
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
from bert_tf.serving.status import MAX_REQUEST_BYTES, MAX_ROWS
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow_serving.apis import (
    get_model_metadata_pb2,
    get_model_status_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_service_pb2_grpc,
)

from tests.resources import TEXTS, Server, bert_tf_command, free_ports, wait_until


@pytest.fixture(scope="module")
def server(exported):
    with Server(exported.parent) as server:
        yield server


@pytest.fixture(scope="module")
def channel(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        yield channel


def grpc_predict(channel, inputs=None, output_filter=(), **spec):
    tensors = {"text": tf.make_tensor_proto(TEXTS)} if inputs is None else inputs
    request = predict_pb2.PredictRequest(model_spec={"name": "m", **spec}, inputs=tensors, output_filter=output_filter)
    return prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=60)


def test_rows_and_columns_give_the_models_answers(server, trained):
    expected = trained.predict(TEXTS)
    encoded = [{"b64": base64.b64encode(text.encode()).decode()} for text in TEXTS]
    for instances in (TEXTS, [{"text": text} for text in TEXTS], encoded):
        rows = server.predict(instances=instances)[1]["predictions"]
        assert [row["label"] for row in rows] == expected["label"].tolist()
        np.testing.assert_allclose([row["probabilities"] for row in rows], expected["probabilities"], atol=1e-5)
    for inputs in (TEXTS, {"text": TEXTS, "ignored": 1}):
        columns = server.predict(inputs=inputs)[1]["outputs"]
        assert columns == {name: [row[name] for row in rows] for name in expected}


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_gets_a_label(server):
    url = f"http://127.0.0.1:{server.rest_port}/v1/models/m/versions/1:predict"
    reply = subprocess.check_output(["curl", "-sS", "-d", '{"instances": ["My parcel has not arrived"]}', url])
    assert json.loads(reply)["predictions"][0]["label"] == "delivery"


def test_other_signatures_and_gzip(server):
    body = gzip.compress(json.dumps({"signature_name": "tokenize", "instances": ["Hi 😀"]}).encode())
    [tokens] = server.rest("/v1/models/m:predict", body, {"Content-Encoding": "gzip"})[1]["predictions"]
    assert tokens == {"token_ids": [101, 7632, 100, 102], "start": [0, 0, 3, 0], "end": [0, 2, 4, 0], "length": 4}
    ids = {"token_ids": tokens["token_ids"], "length": 4}
    assert server.predict(signature_name="from_ids", instances=[ids]) == server.predict(instances=["Hi 😀"])


def test_rest_status_and_metadata(server):
    available = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert server.rest("/v1/models/m") == (200, {"model_version_status": [available]})
    metadata = server.rest("/v1/models/m/metadata")[1]
    assert metadata["model_spec"] == {"name": "m", "signature_name": "", "version": "1"}
    signatures = metadata["metadata"]["signature_def"]["signature_def"]
    assert set(signatures) == {"serving_default", "tokenize", "from_ids", "__saved_model_init_op"}
    assert signatures["serving_default"]["inputs"]["text"]["dtype"] == "DT_STRING"
    assert signatures["serving_default"]["outputs"]["probabilities"]["tensor_shape"]["dim"][1]["size"] == "4"


def from_ids(token_ids, length):
    return {"signature_name": "from_ids", "inputs": {"token_ids": token_ids, "length": length}}


@pytest.mark.parametrize(
    ("path", "body", "code", "message"),
    [
        ("/other:predict", {"instances": ["a"]}, 404, "Servable not found for request: Latest(other)"),
        ("/m/versions/7:predict", {"instances": ["a"]}, 404, "Servable not found for request: Specific(m, 7)"),
        ("/m/labels/canary:predict", {"instances": ["a"]}, 400, "label: canary"),
        ("/other", None, 404, "Could not find any versions of model other"),
        ("", None, 400, "Missing model name"),
        ("/m:predict", None, 400, "Malformed request"),
        ("/m:predict?a=b", {"instances": ["a"]}, 400, "Malformed request"),
        ("/other:predict", b"{", 400, "JSON Parse error"),
        ("/m:predict", b"[" * 100_000, 400, "JSON Parse error"),
        ("/m:predict", {"instances": ["a"], "inputs": ["a"]}, 400, "exactly one"),
        ("/m:predict", {"instances": []}, 400, "at least one"),
        ("/m:predict", {"instances": ["a", 5]}, 400, "of type string"),
        ("/m:predict", {"instances": [{"sentence": "a"}]}, 400, "exactly the keys: text"),
        ("/m:predict", {"instances": ["a"], "signature_name": "nope"}, 400, '"nope" not found'),
        ("/m:predict", {"instances": [""] * (MAX_ROWS + 1)}, 400, f"the limit is {MAX_ROWS}"),
        ("/m:predict", {"instances": ["a" * MAX_REQUEST_BYTES]}, 400, "larger than the limit"),
        ("/m:predict", from_ids([[101, 1.0]], [2]), 400, "of type int32"),
        ("/m:predict", from_ids([[101, 2**40]], [2]), 400, "of type int32"),
        ("/m:predict", from_ids([[101, 102], [101]], [2, 1]), 400, "lists of equal length"),
        ("/m:predict", from_ids([[101, 102]], [3]), 400, "a length from 1 to its width"),
        ("/m:predict", from_ids([[101, 99999]], [2]), 400, "99999 is not in"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_rest_request_gets_tf_servings_code_and_a_reason(server, path, body, code, message):
    status, reply = server.rest(f"/v1/models{path}", body)
    assert status == code
    assert message in reply["error"]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 200) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "b64"]), inner),
    max_leaves=6,
)
SHAPES = st.lists(st.integers(0, 3), max_size=3)
BODIES = st.one_of(
    st.builds(lambda key, value: {key: value}, st.sampled_from(["instances", "inputs"]), JSON),
    st.builds(
        lambda name, shape: {"signature_name": name, "inputs": np.full(shape, "a b").tolist()},
        st.sampled_from(["serving_default", "tokenize"]),
        SHAPES,
    ),
    st.builds(lambda *shapes: from_ids(*(np.ones(shape, int).tolist() for shape in shapes)), SHAPES, SHAPES),
)


@settings(max_examples=400)
@given(body=BODIES)
def test_any_json_of_any_shape_is_answered_or_refused(server, body):
    assert server.predict(**body)[0] in (200, 400)


def test_grpc_predict_fills_the_typed_fields(channel, trained):
    expected, response = trained.predict(TEXTS), grpc_predict(channel)
    spec = response.model_spec
    assert (spec.name, spec.version.value, spec.signature_name) == ("m", 1, "serving_default")
    assert [label.decode() for label in response.outputs["label"].string_val] == expected["label"].tolist()
    np.testing.assert_allclose(response.outputs["score"].float_val, expected["score"], atol=1e-5)
    np.testing.assert_allclose(tf.make_ndarray(response.outputs["probabilities"]), expected["probabilities"], atol=1e-5)
    assert list(grpc_predict(channel, output_filter=["label"]).outputs) == ["label"]


def test_grpc_status_and_metadata(channel):
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "m"})
    [status] = model_service_pb2_grpc.ModelServiceStub(channel).GetModelStatus(request).model_version_status
    assert (status.version, status.state) == (1, status.AVAILABLE)

    request = get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": "m"}, metadata_field=["signature_def"])
    response = prediction_service_pb2_grpc.PredictionServiceStub(channel).GetModelMetadata(request)
    signatures = get_model_metadata_pb2.SignatureDefMap()
    assert response.metadata["signature_def"].Unpack(signatures)
    assert set(signatures.signature_def["serving_default"].outputs) == {"label", "score", "probabilities", "truncated"}


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"name": "other"}, "NOT_FOUND"),
        ({"version": {"value": 2}}, "NOT_FOUND"),
        ({"signature_name": "nope"}, "FAILED_PRECONDITION"),
        ({"inputs": {}}, "INVALID_ARGUMENT"),
        ({"inputs": {"text": tf.make_tensor_proto([1])}}, "INVALID_ARGUMENT"),
        ({"inputs": {"text": {"dtype": 7, "tensor_shape": {"dim": [{"size": 10**12}]}}}}, "INVALID_ARGUMENT"),
        ({"output_filter": ["label", "label"]}, "INVALID_ARGUMENT"),
        ({"output_filter": ["nope"]}, "INVALID_ARGUMENT"),
    ],
)
def test_a_bad_grpc_request_gets_tf_servings_code(channel, arguments, code):
    with pytest.raises(grpc.RpcError) as caught:
        grpc_predict(channel, **arguments)
    assert caught.value.code().name == code


def test_concurrent_requests_each_get_their_own_answer(server, trained):
    texts = [" ".join(["refund", "parcel", "login"][index % 3 :] * (1 + 5 * index)) for index in range(40)]
    with ThreadPoolExecutor(16) as clients:
        replies = list(clients.map(lambda text: server.predict(instances=[text])[1]["predictions"][0], texts))
    found = [reply["probabilities"] for reply in replies]
    np.testing.assert_allclose(found, trained.predict(texts)["probabilities"], atol=1e-5)


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's table of sockets")
def test_both_ports_are_bound_to_loopback(server):
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
    listening = [line.split()[1].split(":") for table in tables for line in table if line.split()[3] == "0A"]
    addresses = [address for address, port in listening if int(port, 16) in (server.port, server.rest_port)]
    assert [address[-8:] for address in addresses] == ["0100007F"] * 2


def test_a_port_in_use_is_refused(server, exported):
    for ports in ((server.port, 0), (free_ports(1)[0], server.rest_port)):
        flags = [f"--port={ports[0]}", f"--rest_api_port={ports[1]}"]
        done = bert_tf_command("serve", "--model_base_path", exported.parent, *flags)
        assert done.returncode == 1
        assert "cannot listen on 127.0.0.1:" in done.stderr


def save_multiplier(folder, factor):
    root = tf.Module()
    root.factor = tf.Variable(factor)
    tf.saved_model.save(root, folder, tf.function(lambda x: x * root.factor, [tf.TensorSpec([None])]))
    return folder


def test_a_new_version_takes_over_without_a_failed_request_and_a_broken_one_does_not(tmp_path):
    base_path = tmp_path / "models"
    save_multiplier(base_path / "1", 1.0)
    replies, stop = [], threading.Event()

    def states():
        return [(each["version"], each["state"]) for each in server.rest("/v1/models/m")[1]["model_version_status"]]

    def ask():
        while not stop.wait(0.002):
            replies.append(server.predict(instances=[1.5]))

    with Server(base_path) as server, ThreadPoolExecutor(1) as client:
        asking = client.submit(ask)
        try:
            whole = save_multiplier(tmp_path / "whole", 2.0)
            shutil.copytree(whole, base_path / "2", ignore=shutil.ignore_patterns("variables.data*"))
            wait_until(lambda: states() == [("2", "END"), ("1", "AVAILABLE")])
            shutil.copytree(whole, base_path / "2", dirs_exist_ok=True)
            wait_until(lambda: states() == [("2", "AVAILABLE"), ("1", "END")] and replies[-1][1] != replies[0][1])
        finally:
            stop.set()
        asking.result()
        assert {(code, *reply["predictions"]) for code, reply in replies} == {(200, 1.5), (200, 3.0)}
        assert server.predict(inputs=[math.inf])[1] == {"outputs": [math.inf]}

        server.process.terminate()
        assert server.process.wait(30) == 0
