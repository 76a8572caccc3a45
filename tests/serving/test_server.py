"""The embedded server with one of our exports, and no flags for batching."""

import base64
import gzip
import json
import reprlib
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tensorflow as tf
from bert_tf.serving import Client
from bert_tf.serving.limits import MAX_AXES, MAX_REQUEST_BYTES, MAX_ROWS, MAX_TEXT_BYTES
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow_serving.apis import (
    predict_pb2,
    prediction_service_pb2_grpc,
)

from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from tests.resources import (
    MONITORING,
    SAMPLE,
    TEXTS,
    Server,
    assert_same,
    bert_tf_command,
    free_ports,
)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("logs") / "server"


@pytest.fixture(scope="module")
def server(exported, log):
    with log.open("w") as file, Server(exported.parent, log=file, monitoring_config_file=MONITORING) as server:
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
    [found] = server.predict(signature_name="from_ids", instances=[ids])[1]["predictions"]
    assert_same(found, server.predict(instances=["Hi 😀"])[1]["predictions"][0])


def test_rest_status_and_metadata(server):
    available = {"version": "1", "state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    assert server.rest("/v1/models/m") == (200, {"model_version_status": [available]})
    metadata = server.rest("/v1/models/m/metadata")[1]
    assert metadata["model_spec"] == {"name": "m", "signature_name": "", "version": "1"}
    signatures = metadata["metadata"]["signature_def"]["signature_def"]
    assert set(signatures) == {
        "serving_default",
        "tokenize",
        "from_ids",
        "classify",
        "settings",
        "__saved_model_init_op",
    }
    assert signatures["serving_default"]["inputs"]["text"]["dtype"] == "DT_STRING"
    assert signatures["serving_default"]["outputs"]["probabilities"]["tensor_shape"]["dim"][1]["size"] == "4"


def from_ids(token_ids, length):
    return {"signature_name": "from_ids", "inputs": {"token_ids": token_ids, "length": length}}


@pytest.mark.parametrize(
    ("path", "body", "code", "message"),
    [
        ("/m:predict", b"[" * 100_000, 400, "JSON Parse error"),
        ("/m:predict", {"inputs": np.full([1] * (MAX_AXES + 1), "a").tolist()}, 400, f"limit of {MAX_AXES}"),
        ("/m:predict", {"instances": ["a" * (MAX_TEXT_BYTES + 1)]}, 400, f"the limit is {MAX_TEXT_BYTES}"),
        ("/m:predict", {"instances": ["a" * 10**6, *[""] * 300]}, 400, "send fewer at a time"),
        ("/m:predict", {"instances": [["a", "b"], ["c", "d"]]}, 400, "The input text must have 1 axis"),
        ("/m:predict", {"instances": ["ab  " * 2**21, *["a"] * 31], "signature_name": "tokenize"}, 400, "in the reply"),
        ("/m:predict", {"instances": [[]] * 1_600_000}, 400, "3000000 values, lists and keys"),
        ("/m:classify", {"examples": [{"text": "a"}]}, 400, 'give "classify" as the signature_name'),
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
    ids=lambda value: reprlib.repr(value)[:30],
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


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ({"inputs": {"text": tf.make_tensor_proto([1])}}, "INVALID_ARGUMENT"),
        ({"inputs": {"text": {"dtype": 7, "tensor_shape": {"dim": [{"size": 10**12}]}}}}, "INVALID_ARGUMENT"),
        ({"inputs": {"text": tf.make_tensor_proto([b"a" * MAX_REQUEST_BYTES])}}, "RESOURCE_EXHAUSTED"),
    ],
)
def test_a_bad_grpc_request_gets_tf_servings_code(channel, arguments, code):
    with pytest.raises(grpc.RpcError) as caught:
        grpc_predict(channel, **arguments)
    assert caught.value.code().name == code


def test_concurrent_requests_are_batched_and_each_gets_the_answer_that_it_gets_alone(server):
    texts = [" ".join(["refund", "parcel", "login"][index % 3 :] * (1 + 5 * index)) for index in range(41)]
    bodies = [{"signature_name": name, "inputs": [text]} for name in ("serving_default", "tokenize") for text in texts]
    bodies += [from_ids([[101, 99999 if index % 4 == 0 else 2000 + index, 102]], [3]) for index in range(32)]
    bodies += [{"inputs": "a scalar"}, {"inputs": ["more rows than a batch holds"] * 100}]
    alone = [server.predict(**body) for body in bodies]
    before = server.metric("batch_rows_count")
    with ThreadPoolExecutor(32) as clients:
        together = list(clients.map(lambda body: server.predict(**body), bodies))
    assert server.metric("batch_rows_count") - before < len(bodies)
    assert [code for code, _ in together] == [code for code, _ in alone]
    assert [code for code, _ in together].count(400) == 8
    for (_, found), (_, expected) in zip(together, alone, strict=True):
        assert_same(found.get("outputs", {}), expected.get("outputs", {}))


@pytest.mark.skipif(not Path("/proc/net/tcp").exists(), reason="reads Linux's table of sockets")
def test_both_ports_are_bound_to_loopback(server):
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
    listening = [line.split()[1].split(":") for table in tables for line in table if line.split()[3] == "0A"]
    addresses = [address for address, port in listening if int(port, 16) in (server.port, server.rest_port)]
    assert [address[-8:] for address in addresses] == ["0100007F"] * 2


@pytest.mark.slow
def test_a_port_in_use_is_refused(server, exported):
    for ports in ((server.port, 0), (free_ports(1)[0], server.rest_port)):
        flags = [f"--port={ports[0]}", f"--rest_api_port={ports[1]}"]
        done = bert_tf_command("serve", "--model_base_path", exported.parent, *flags)
        assert done.returncode == 1
        assert "cannot listen on 127.0.0.1:" in done.stderr


def test_the_client_splits_a_long_list_and_gives_the_models_answers(server, trained):
    texts = TEXTS * 3 + [b"not UTF-8: \xff"]
    for address in (server.url, server.grpc_url):
        with Client(address, batch_size=4) as client:
            before = server.metric("request_count", status="OK")
            assert_same(client.predict(texts), trained.predict(texts))
            assert server.metric("request_count", status="OK") == before + 4
            assert_same(client.predict(texts[:3], "tokenize"), trained.tokenizer.tokenize(tf.constant(texts[:3])))
            assert client.predict([])["probabilities"].shape == (0, 4)


def test_evaluate_and_predict_take_an_address(server, trained, sample):
    scored = bert_tf_command("evaluate", "--model", server.url, "--data", SAMPLE)
    assert json.loads(scored.stdout) == pytest.approx(trained.score(*sample))
    predicted = bert_tf_command("predict", "--model", server.grpc_url, "--data", SAMPLE)
    texts = [example.texts[0] for example in read_examples("classify", Source(SAMPLE))]
    assert [json.loads(line)["label"] for line in predicted.stdout.splitlines()] == list(
        trained.predict(texts)["label"]
    )


def test_no_request_text_reaches_the_log(server, log):
    server.predict(instances=["confidential", 5])
    server.predict(instances=["confidential"], signature_name="confidential")
    server.rest("/v1/models/m:predict", b'{"confidential', {"Content-Encoding": "gzip"})
    server.predict(**from_ids([[101, 7654321]], [2]))
    with socket.create_connection(("127.0.0.1", server.rest_port)) as connection:
        connection.sendall(b"POST /v1/models/m:predict HTTP/1.1\r\nconfidential text\r\n\r\n")
        assert b" 400 " in connection.recv(1000)
    assert "Serving m" in (text := log.read_text())
    assert "confidential" not in text and "7654321" not in text


def test_a_body_is_limited_as_it_inflates(server):
    body = gzip.compress(b" " * 4 * MAX_REQUEST_BYTES, 1)
    status, reply = server.rest("/v1/models/m:predict", body, {"Content-Encoding": "gzip"})
    assert (status, reply["error"]) == (400, f"The request is larger than the limit of {MAX_REQUEST_BYTES} bytes")


def test_commas_and_quotes_in_a_text_do_not_count_as_values(server):
    assert server.predict(instances=["\\", '\\",' + "," * 3_100_000])[0] == 200


def test_a_long_reply_is_the_same_over_both_protocols_and_the_client_halves_one_that_is_too_long(server, trained):
    texts = ["a " * 4000, *["b c"] * 99]
    expected = trained.tokenizer.tokenize(texts)
    assert_same(server.predict(signature_name="tokenize", inputs=texts)[1]["outputs"], expected)
    rows = server.predict(signature_name="tokenize", instances=texts)[1]["predictions"]
    assert_same({name: [row[name] for row in rows] for name in rows[0]}, expected)
    assert_same(Client(server.grpc_url, batch_size=100).predict(texts, "tokenize"), expected)

    texts = ["a " * 4000, *[""] * 2999]
    before = server.metric("request_count", status="INVALID_ARGUMENT")
    assert Client(server.grpc_url, batch_size=3000).predict(texts, "tokenize")["length"].tolist() == [4002] + [2] * 2999
    assert server.metric("request_count", status="INVALID_ARGUMENT") == before + 1
