"""The main job in a few minutes: fine-tune, export, serve, and ask over REST and gRPC. Run it with `make demo`."""

import json
import math
import shlex
import socket
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import grpc
from absl import app, flags

from bert_tf import InputError
from bert_tf.cli.main import start_tensorflow
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source

SAMPLE = Path(__file__).with_name("support_messages.csv")
NEW_MESSAGES = ["You took the money twice!", "Still waiting for the courier.", "It won't let me sign in."]

_TRAIN = flags.DEFINE_string("train", None, "Your own CSV or TSV file of texts and labels.")
_MODEL = flags.DEFINE_string("model", "sentence-transformers/all-MiniLM-L6-v2", "The pretrained model.")


def start(*arguments: object) -> subprocess.Popen[bytes]:
    words = [str(argument) for argument in arguments]
    print(f"\n$ bert-tf {shlex.join(words)}", flush=True)
    return subprocess.Popen([Path(sys.executable).with_name("bert-tf"), *words])


def run(*arguments: object) -> None:
    if code := start(*arguments).wait():
        sys.exit(code)


def ask_rest(port: int, columns: dict[str, list[str]]) -> list[tuple[str, float]]:
    body = json.dumps({"inputs": columns}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}/v1/models/demo:predict", body) as reply:
        outputs = json.load(reply)["outputs"]
    return list(zip(outputs["label"], outputs["score"], strict=True))


def ask_grpc(channel: grpc.Channel, columns: dict[str, list[str]]) -> list[tuple[str, float]]:
    # These import TensorFlow, which has to wait for start_tensorflow().
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    request = predict_pb2.PredictRequest(model_spec={"name": "demo"})
    for name, texts in columns.items():
        request.inputs[name].dtype = "DT_STRING"
        request.inputs[name].tensor_shape.dim.add(size=len(texts))
        request.inputs[name].string_val.extend(text.encode() for text in texts)
    outputs = prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request).outputs
    return list(zip(map(bytes.decode, outputs["label"].string_val), outputs["score"].float_val, strict=True))


def serve_and_ask(base_path: Path, rows: list[tuple[str, ...]]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        port, rest_port = first.getsockname()[1], second.getsockname()[1]
    columns = dict(zip(("text", "text_pair"), map(list, zip(*rows, strict=True)), strict=False))
    server = start(
        "serve", "--model_name=demo", f"--model_base_path={base_path}", f"--port={port}", f"--rest_api_port={rest_port}"
    )
    try:
        options = [("grpc.max_reconnect_backoff_ms", 500), ("grpc.enable_http_proxy", 0)]
        with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
            grpc.channel_ready_future(channel).result(timeout=120)
            for protocol, answers in {"REST": ask_rest(rest_port, columns), "gRPC": ask_grpc(channel, columns)}.items():
                print(f"\nOver {protocol}:")
                for texts, (label, score) in zip(rows, answers, strict=True):
                    print(f"  {label} ({score:.2f})  {' | '.join(texts)[:100]!r}", flush=True)
    finally:
        server.terminate()
        server.wait()


def main(_: list[str]) -> None:
    start_tensorflow()
    train = _TRAIN.value or SAMPLE
    try:
        rows = [example.texts for example in read_examples("classify", Source(train))]
    except InputError as error:
        sys.exit(f"{error}\n(The demo takes no flags for the file. `bert-tf finetune` does: see docs/cli.md.)")
    Path("runs").mkdir(exist_ok=True)
    folder = Path("runs", Path(tempfile.mkdtemp(prefix="demo-", dir="runs")).name)

    recipe = ["--max_steps=500"] if len(rows) > 3000 else []  # So that a large file stays a demo.
    run("finetune", f"--model={_MODEL.value}", f"--train={train}", f"--out={folder / 'model'}", *recipe)
    run("export", f"--model={folder / 'model'}", f"--out={folder / 'export'}")
    questions = rows[:: math.ceil(len(rows) / 3)]
    serve_and_ask(folder / "export", questions if _TRAIN.value else [(text,) for text in NEW_MESSAGES])
    print(f"\nThe model folder and its export are in {folder}.")


if __name__ == "__main__":
    app.run(main)
