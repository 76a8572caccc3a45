"""The models, data and processes that tests run against."""

import contextlib
import http.client
import json
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
SAMPLE = ROOT / "demo" / "support_messages.csv"
CASES = ROOT / "tests" / "cases"  # Model-written, in the layouts that real tools write.
MONITORING = ROOT / "serving" / "deploy" / "monitoring.config"
BERT_TF = Path(sys.executable).with_name("bert-tf")
FOLDERS = {"bert_tf": "bert_tf", "configs": "bert_tf/configs", "export": "bert_tf/export", "serving": "bert_tf/serving"}

TINY = "google/bert_uncased_L-2_H-128_A-2"
UNCASED = "google-bert/bert-base-uncased"
CASED = "google-bert/bert-base-cased"
MULTILINGUAL = "google-bert/bert-base-multilingual-cased"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NER = "dslim/bert-base-NER"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
ROBERTA = "FacebookAI/roberta-base"
MODERNBERT = "answerdotai/ModernBERT-base"
ALBERT = "albert/albert-base-v2"
XLM_ROBERTA = "FacebookAI/xlm-roberta-base"

TEXTS = ["A gripping, funny film.", "", "Dull.", "Café naïve: 好 😀 [SEP] unaffable " * 4, "It was not bad at all"]


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return path


def slow(*values):
    """Parameters of a test that only `make test ARGS="-m slow"` runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def tf220(program):
    """A program in the environment that has a TPU VM's packages."""
    if not (path := ROOT / ".venv-tf220" / "bin" / program).exists():
        pytest.skip("needs .venv-tf220, which `make test` builds where there is a Python 3.13")
    return path


def copy_source(target):
    """All that a wheel is built from, since building leaves files beside the source."""
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, target / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, target)
    return target


def installed_copy(target):
    """The source as it is installed, with `export` and `serving` inside `bert_tf`."""
    for folder, home in FOLDERS.items():
        shutil.copytree(ROOT / folder, target / home, ignore=shutil.ignore_patterns("__pycache__"))
    return target


def bert_tf_command(*arguments):
    return subprocess.run([BERT_TF, *map(str, arguments)], capture_output=True, text=True, timeout=600)


def new_model(model_type, encoder, tokenizer, **settings):
    return model_type(encoder, tokenizer, model_type.task_type.of(encoder.config, settings))


def weights_of(model):
    return np.concatenate([weight.numpy().ravel() for weight in model.named_weights().values()])


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-4, err_msg=name)
        else:
            assert np.asarray(found[name], object).tolist() == np.asarray(values, object).tolist(), name


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


class Server:
    """A server in a process of its own. Given a base path, it serves that as `m`."""

    def __init__(self, base_path=None, program=(BERT_TF, "serve"), log=None, **flags):
        self.port, self.rest_port = free_ports(2)
        self.url = f"http://127.0.0.1:{self.rest_port}/v1/models/m"
        self.grpc_url = f"grpc://127.0.0.1:{self.port}/m"
        flags |= {"port": self.port, "rest_api_port": self.rest_port}
        flags |= {"model_name": "m", "model_base_path": base_path} if base_path else {}
        arguments = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
        self.process = subprocess.Popen([*program, *arguments], stderr=log)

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

    def raw(self, path, body=None, headers=None, method=None):
        """The status, the headers and the body."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.rest_port, timeout=60)) as connection:
            connection.request(method or ("GET" if data is None else "POST"), path, data, headers or {})
            response = connection.getresponse()
            return response.status, response.headers, response.read()

    def rest(self, path, body=None, headers=None, method=None):
        status, _, reply = self.raw(path, body, headers, method)
        return status, json.loads(reply)

    def predict(self, **body):
        return self.rest("/v1/models/m:predict", body)

    def states(self, name="m"):
        statuses = self.rest(f"/v1/models/{name}")[1].get("model_version_status", [])
        return {int(each["version"]): each["state"] for each in statuses}

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        text = self.raw("/monitoring/prometheus/metrics")[2].decode()
        series = [line for line in text.splitlines() if line.startswith(f":tensorflow:serving:{name}{{")]
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        return sum(float(line.split()[-1]) for line in series if all(label in line for label in wanted))
