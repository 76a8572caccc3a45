"""bert-tf as a contender. The folder holds `model/` and `export/`."""

import atexit
import http.client
import itertools
import json
import time
from pathlib import Path

import bert_tf  # isort: skip  (before TensorFlow, as in the README)

import keras
import tensorflow as tf
from contender import Job, Predictor, training_result
from servers import Server

from bert_tf.training.strategies import training_policy


class Rest(Predictor):
    sorted_batches = ()  # The graph sorts.

    def __init__(self, folder: Path) -> None:
        server = Server(folder / "export")
        atexit.register(server.stop)
        self._connection = connection = http.client.HTTPConnection("127.0.0.1", server.rest_port)

        def predict(texts: list[str]) -> list[list[float]]:
            connection.request("POST", "/v1/models/default:predict", json.dumps({"instances": texts}).encode())
            return [row["probabilities"] for row in json.load(connection.getresponse())["predictions"]]

        super().__init__({"bert-tf serve": predict})

    def run(self, job: Job) -> Job:
        """The server closes a connection that is idle while slow peers have their turn."""
        self._connection.close()
        self._connection.connect()
        return super().run(job)


class Lite(Predictor):
    sorted_batches = ()  # It sorts by itself.

    def __init__(self, folder: Path) -> None:
        model = bert_tf.LiteModel(folder / "export")
        super().__init__({"LiteModel": lambda texts: model.predict(texts)["probabilities"]})


class Fit:
    def __init__(self, folder: Path) -> None:
        self.model = bert_tf.load(folder / "model", max_length=128)

    def run(self, job: Job) -> Job:
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter()))
        texts, labels = (list(itertools.chain(*job[key])) for key in ("batches", "labels"))
        recipe = bert_tf.Recipe(batch_size=len(job["batches"][0]), epochs=1)
        self.model.fit(texts, labels, recipe=recipe, shuffle=False, verbose=0, callbacks=[clock])
        return training_result(ends, job, training_policy("auto"))


class Tokenize(Predictor):
    def __init__(self, folder: Path) -> None:
        tokenizer = bert_tf.Tokenizer.from_pretrained(folder / "model")
        count = tf.function(lambda text: tokenizer.tokenize(text)["length"], [tf.TensorSpec([None], tf.string)])
        super().__init__({"tf.function": lambda texts: count(tf.constant(texts)).numpy()[:, None]})
