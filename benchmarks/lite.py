"""`make benchmark-lite`: an int8 TFLite export on one text at a time, beside ONNX Runtime and KerasHub's conversion."""

import contextlib
import statistics
import sys
import tempfile
from pathlib import Path

import texts
from absl import app, flags
from cases import Case, run_case
from places import DATA, PEER_PYTHON
from worker import Worker

import bert_tf
from bert_tf.cli.startup import start_quietly

PEERS = ("OnnxRuntime", "KerasHubLiteInt8", "KerasHubLite")
CASES = (Case("One sentence", 1, 30), Case("128 tokens", 1, 12, is_long=True))

_MODEL = flags.DEFINE_string("model", "google-bert/bert-base-uncased", "A BERT.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed rounds on each data set.")


def main(_: list[str]) -> None:
    start_quietly()
    data = Path(DATA.value)
    model = bert_tf.TextClassifier.from_pretrained(_MODEL.value, labels=["0", "1"], max_length=128)
    short, long = texts.sentences(data), texts.passages(data, model.tokenizer, shortest=128)
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        model.save_pretrained((folder := Path(temporary, "int8")) / "model")
        model.export(folder / "export", "int8", short["SMS"][:32], max_loss=1, format="tflite")
        homes = [(sys.executable, "ours", "Lite"), *((PEER_PYTHON.value, "peers", name) for name in PEERS)]
        workers = {home[2]: stack.enter_context(Worker(*home, folder)) for home in homes}
        for case in CASES:
            sets = run_case(case, long if case.is_long else short, workers, _ROUNDS.value, len(PEERS), False).values()
            ratios = {name: statistics.geometric_mean(each.ratios[name] for each in sets) for name in PEERS}
            speed = statistics.geometric_mean(each.speed for each in sets)
            print(f"  In all: {speed:.1f} a second;", *(f"{ratio:.2f} times {name};" for name, ratio in ratios.items()))


if __name__ == "__main__":
    app.run(main)
