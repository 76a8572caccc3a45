"""bert-tf as a contender, through each of its interfaces. The folder holds `model/` and `export/`."""

import atexit
import http.client
import itertools
import json
import time
from pathlib import Path

import bert_tf  # isort: skip  (before TensorFlow, as in the README)

import grpc
import keras
import tensorflow as tf
from servers import Server
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc
from timing import Job, Predictor, training_result

from bert_tf.training.precision import training_policy


class Python(Predictor):
    def __init__(self, folder: Path) -> None:
        model = bert_tf.load(folder / "model")
        super().__init__({"predict()": lambda texts: model.predict(texts)["probabilities"]})


class Rest(Predictor):
    def __init__(self, folder: Path) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", _serve(folder)[1])

        def predict(texts: list[str]) -> list[list[float]]:
            connection.request("POST", "/v1/models/default:predict", json.dumps({"instances": texts}).encode())
            return [row["probabilities"] for row in json.load(connection.getresponse())["predictions"]]

        super().__init__({"bert-tf serve": predict})


class Grpc(Predictor):
    def __init__(self, folder: Path) -> None:
        stub = prediction_service_pb2_grpc.PredictionServiceStub(
            grpc.insecure_channel(f"127.0.0.1:{_serve(folder)[0]}")
        )

        def predict(texts: list[str]) -> list[list[float]]:
            inputs = {"text": tf.make_tensor_proto(texts)}
            reply = stub.Predict(predict_pb2.PredictRequest(model_spec={"name": "default"}, inputs=inputs))
            return tf.make_ndarray(reply.outputs["probabilities"])

        super().__init__({"bert-tf serve": predict})


class Fit:
    def __init__(self, folder: Path) -> None:
        self.model = bert_tf.load(folder / "model", max_length=128)

    def run(self, job: Job) -> Job:
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter()))
        texts, labels = (list(itertools.chain(*job[key])) for key in ("batches", "labels"))
        self.model.fit(texts, labels, len(job["batches"][0]), epochs=1, shuffle=False, verbose=0, callbacks=[clock])
        return training_result(ends, job, training_policy("auto"))


class Tokenize(Predictor):
    def __init__(self, folder: Path) -> None:
        tokenizer = bert_tf.Tokenizer.from_pretrained(folder / "model")
        count = tf.function(lambda text: tokenizer.tokenize(text)["length"], [tf.TensorSpec([None], tf.string)])
        super().__init__({"tf.function": lambda texts: count(tf.constant(texts)).numpy()[:, None]})


def _serve(folder: Path) -> tuple[int, int]:
    server = Server(folder / "export")
    atexit.register(server.stop)
    return server.port, server.rest_port
