"""The models, data and processes that tests run against."""

import contextlib
import json
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
SAMPLE = ROOT / "demo" / "support_messages.csv"
BERT_TF = Path(sys.executable).with_name("bert-tf")

TINY = "google/bert_uncased_L-2_H-128_A-2"
UNCASED = "google-bert/bert-base-uncased"
CASED = "google-bert/bert-base-cased"
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

TEXTS = ["A gripping, funny film.", "", "Dull.", "Café naïve: 好 😀 [SEP] unaffable " * 4, "It was not bad at all"]


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return path


def bert_tf_command(*arguments):
    return subprocess.run([BERT_TF, *map(str, arguments)], capture_output=True, text=True, timeout=600)


def weights_of(model):
    return np.concatenate([weight.numpy().ravel() for weight in model.named_weights().values()])


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


class Server:
    """`bert-tf serve` in a process of its own, serving a model named `m`."""

    def __init__(self, base_path):
        self.port, self.rest_port = free_ports(2)
        flags = [f"--model_base_path={base_path}", f"--port={self.port}", f"--rest_api_port={self.rest_port}"]
        self.process = subprocess.Popen([BERT_TF, "serve", "--model_name=m", *flags])

    def __enter__(self):
        def answers():
            assert self.process.poll() is None, "the server exited"
            with contextlib.suppress(OSError):
                return self.rest("/v1/models/m")[0] == 200

        wait_until(answers)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def rest(self, path, body=None, headers=None):
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{self.rest_port}{path}", data, headers or {})
        try:
            with urllib.request.urlopen(request, timeout=60) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            return error.code, json.load(error)

    def predict(self, **body):
        return self.rest("/v1/models/m:predict", body)
