"""The throughput of `/v1/embeddings`, `/embed` and `/rerank`, as a share of that of `:predict` on the same export."""

import functools
import http.client
import tempfile
from collections.abc import Iterator
from pathlib import Path

import orjson
from absl import flags
from harness import alternate, print_table, ratio_with_range, rounds, timed
from labelled import columns, train_and_test
from servers import PATH, Server

_FORMATS = flags.DEFINE_list("formats", ["saved_model", "tflite"], "Those of the exports.")
QUERY, TEXTS_A_ROUND = "Where is my card?", 64
# For each model, its routes, each with the body for some texts.
BODIES = {
    "sentence-transformers/all-MiniLM-L6-v2": {
        f"{PATH}:predict": lambda texts: {"instances": texts},
        "/v1/embeddings": lambda texts: {"input": texts, "model": "default", "encoding_format": "base64"},
        "/embed": lambda texts: {"inputs": texts},
    },
    "cross-encoder/ms-marco-MiniLM-L6-v2": {
        f"{PATH}:predict": lambda texts: {"inputs": {"text": [QUERY] * len(texts), "text_pair": texts}},
        "/rerank": lambda texts: {"query": QUERY, "texts": texts},
    },
}


def measure(model: str, format: str) -> Iterator[list[object]]:
    import bert_tf

    texts, bodies = columns(train_and_test("banking77")[1])[0], BODIES[model]

    def send(route: str, job: dict) -> None:
        for first in range(job["first"], job["first"] + TEXTS_A_ROUND, job["size"]):
            connection.request("POST", route, orjson.dumps(bodies[route](texts[first : first + job["size"]])))
            response = connection.getresponse()
            assert orjson.loads(response.read()) and response.status == 200

    with tempfile.TemporaryDirectory() as folder:
        bert_tf.load(model).export(folder, format=format)
        with Server(Path(folder)) as server:
            connection = http.client.HTTPConnection("127.0.0.1", server.rest_port)
            workers = {route: timed(functools.partial(send, route)) for route in bodies}
            for size in (1, 32):
                jobs = [{"first": number * TEXTS_A_ROUND, "size": size} for number in range(rounds(8))]
                alternate(dict(list(workers.items())[:1]), jobs)  # So that no route pays for compiling the kernels.
                (_, plain), *others = alternate(workers, jobs).items()
                yield from ([route, format, size, ratio_with_range(results, plain)] for route, results in others)


def main() -> None:
    rows = (row for model in BODIES for format in _FORMATS.value for row in measure(model, format))
    print_table(["Route", "Export", "Texts in a request", "Throughput over :predict's"], rows)
