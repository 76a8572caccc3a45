"""Batching, time-outs, overload and shutdown, with a model that waits for the test's word."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import grpc
import pytest
import tensorflow as tf
from bert_tf.serving import Client, RequestError
from bert_tf.serving.limits import MAX_REQUEST_BYTES
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

from tests.resources import MONITORING, Server, wait_until
from tests.serving.toys import model_config, save_multiplier, save_tf1, vector

TIMEOUT_MS = 4000


def hold(folder):
    """Writes `started` in the folder, and returns once it has `go`."""
    with tf.control_dependencies([tf.io.write_file(folder[0] + "/started", "")]):
        [go] = tf.while_loop(
            lambda found: found == 0, lambda _: [tf.size(tf.io.matching_files(folder[0] + "/go"))], [tf.identity(0)]
        )
    return {"y": go[None]}


def show(x):
    """Each row is told the size of its batch. A negative number fails the batch."""
    with tf.control_dependencies([tf.debugging.assert_non_negative(x)]):
        return {"x": tf.identity(x), "rows": tf.fill(tf.shape(x)[:1], tf.shape(x)[0])}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root, numbers = tmp_path_factory.mktemp("queueing"), [tf.TensorSpec(None, tf.int32)]
    signatures = {"hold": (hold, [vector(tf.string)]), "show": (show, numbers)}
    signatures["total"] = (lambda x: {"y": tf.reduce_sum(x)}, numbers)
    common = "max_batch_size { value: 8 } max_enqueued_batches { value: 1 } num_batch_threads { value: 1 }"
    parameters = {
        "m": f"{common} pad_variable_length_inputs: true",
        "patient": f"{common} batch_timeout_micros {{ value: 300000 }} allowed_batch_sizes: [4, 8]",
    }
    for name, text in parameters.items():
        (save_multiplier(root / name / "1", 2, **signatures) / "batching_params.pbtxt").write_text(text)
    save_tf1(root / "old" / "1")
    (root / "models.config").write_text(model_config(**{name: [root / name] for name in (*parameters, "old")}))
    switches = (
        *("enable_batching", "enable_per_model_batching_parameters", "rest_api_enable_cors_support"),
        *("enable_signature_method_name_check", "enable_serialization_as_tensor_content"),
    )
    flags = {"monitoring_config_file": MONITORING, "rest_api_timeout_in_ms": TIMEOUT_MS}
    with Server(model_config_file=root / "models.config", **flags, **dict.fromkeys(switches, True)) as server:
        yield server


@contextlib.contextmanager
def held(server, folder, address=None):
    """The model's one thread is busy inside. Yields a pool for clients, and the future of the holding request."""
    with ThreadPoolExecutor(32) as pool:
        holding = pool.submit(Client(address or server.grpc_url, 60).predict, [str(folder)], "hold")
        try:
            wait_until((folder / "started").exists)
            yield pool, holding
        finally:
            (folder / "go").touch()


def fill_queue(server, pool, inputs):
    """Send one request more than the queue takes. Once that is refused, the others are known to be waiting."""
    futures = [pool.submit(server.predict, signature_name="show", inputs=value) for value in inputs]
    refused = next(as_completed(futures))
    assert refused.result() == (503, {"error": "The queue is full, with 8 rows; try again later"})
    return [(value, future) for value, future in zip(inputs, futures, strict=True) if future is not refused]


def test_waiting_requests_are_padded_with_their_first_element_and_run_as_one_batch(server, tmp_path):
    with held(server, tmp_path) as (pool, _):
        waiting = fill_queue(server, pool, [[[n, 0, 0][: 2 + n % 2]] for n in range(1, 10)])
    for [row], future in waiting:
        assert future.result() == (200, {"outputs": {"x": [[*row, row[0]][:3]], "rows": [8]}})
    assert server.predict(signature_name="show", inputs=[5]) == (200, {"outputs": {"x": [5], "rows": [1]}})


def test_a_bad_request_does_not_fail_its_batch_mates(server, tmp_path):
    with held(server, tmp_path) as (pool, _):
        waiting = fill_queue(server, pool, [[n] for n in (1, -1000, 3, 4, -2000, 6, 7, 8, 9)])
    for [n], future in waiting:
        status, reply = future.result()
        assert (status, reply["outputs"]["x"]) == (200, [n]) if n > 0 else status == 400 and str(n) in reply["error"]


def test_requests_that_were_given_up_or_timed_out_never_run(server, tmp_path):
    before, cancelled = server.metric("batch_rows_sum"), server.metric("request_count", status="CANCELLED")
    with held(server, tmp_path, server.url) as (_, holding):
        for address in (server.url, server.grpc_url):
            with Client(address, timeout=0.5) as client, pytest.raises(RequestError) as caught:
                client.predict([1], "show")
            assert caught.value.code == grpc.StatusCode.DEADLINE_EXCEEDED
        wait_until(lambda: server.metric("request_count", status="CANCELLED") == cancelled + 2)
        assert server.predict(inputs=[1]) == (429, {"error": f"Timed out after {TIMEOUT_MS} ms in the queue"})
        assert holding.exception().code == grpc.StatusCode.DEADLINE_EXCEEDED
    assert server.predict(inputs=[1]) == (200, {"outputs": [2]})
    assert server.metric("batch_rows_sum") == before + 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"inputs": 1}, "the same first axis"),
        ({"inputs": [1] * 9}, "max_batch_size is 8"),
        ({"inputs": [1], "signature_name": "total"}, "a row for each row"),
    ],
)
def test_batching_that_was_asked_for_refuses_what_tf_serving_refuses(server, body, message):
    status, reply = server.predict(**body)
    assert status == 400 and message in reply["error"]


def test_a_batch_that_stays_short_runs_after_its_timeout_at_an_allowed_size(server):
    reply = server.rest("/v1/models/patient:predict", {"signature_name": "show", "inputs": [7]})
    assert reply == (200, {"outputs": {"x": [7], "rows": [4]}})


def test_the_other_switches(server):
    # A model without batching parameters is not batched, so it takes its scalar.
    status, headers, reply = server.raw("/v1/models/old:predict", {"inputs": {"word": ["one"], "offset": 1}})
    assert (status, json.loads(reply), headers["Access-Control-Allow-Origin"]) == (200, {"outputs": [11]}, "*")
    assert "method_name" in server.rest("/v1/models/m:regress", {"examples": [{}]})[1]["error"]
    assert server.rest("/v1/models/old:regress", {"signature_name": "regress", "examples": [{"x": 1.0}]})[0] == 200
    with grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        request = predict_pb2.PredictRequest(model_spec={"name": "m"}, inputs={"x": tf.make_tensor_proto([1.0, 2.0])})
        outputs = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request).outputs
        assert outputs["y"] == tf.make_tensor_proto([2.0, 4.0])
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())


def test_connections_that_stall_keep_no_one_out_and_are_closed(server):
    head = f"POST /v1/models/m:predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_REQUEST_BYTES}\r\n"
    with contextlib.ExitStack() as stack:
        header, *uploads = (
            stack.enter_context(socket.create_connection(("127.0.0.1", server.rest_port), 60)) for _ in range(17)
        )
        header.sendall(head.encode())
        for upload in uploads:
            upload.sendall(f"{head}Expect: 100-continue\r\n\r\n".encode())
            assert b"100 Continue" in upload.recv(1000)
        assert server.predict(inputs=[1], ignored=" " * 2**20) == (200, {"outputs": [2]})
        assert all(b" 504 " in upload.recv(1000) for upload in uploads)
        assert header.recv(1000) == b""


def test_sigterm_lets_running_and_waiting_requests_finish(server, tmp_path):
    """It ends the server, so it comes last."""

    def refuses_connections():
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", server.rest_port)) != 0

    with held(server, tmp_path) as (pool, holding):
        waiting = fill_queue(server, pool, [[n] for n in range(9)])
        server.process.terminate()
        wait_until(refuses_connections)
    assert holding.result()["y"] == 1
    assert [future.result()[1]["outputs"]["x"] for _, future in waiting] == [value for value, _ in waiting]
    assert server.process.wait(30) == 0
