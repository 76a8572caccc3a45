"""An int8 TFLite export on one text at a time, beside ONNX Runtime and KerasHub's conversion."""

import statistics
import tempfile
from pathlib import Path

import texts
from absl import flags
from harness import DATA, Case, contenders, print_table, rounds, run_case

import bert_tf

PEERS = ("OnnxRuntime", "KerasHubLiteInt8", "KerasHubLite")
CASES = (Case("One sentence", 1, 30), Case("128 tokens", 1, 12, is_long=True))

_MODEL = flags.DEFINE_string("model", "google-bert/bert-base-uncased", "A BERT.")


def main() -> None:
    data = Path(DATA.value)
    model = bert_tf.TextClassifier.from_pretrained(_MODEL.value, labels=["0", "1"], max_length=128)
    short, long = texts.sentences(data), texts.passages(data, model.tokenizer, shortest=128)
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained((folder := Path(temporary, "int8")) / "model")
        model.export(folder / "export", "int8", short["SMS"][:32], max_loss=1, format="tflite")
        with contenders(folder, "ours.Lite", [f"peers.{name}" for name in PEERS]) as workers:
            for case in CASES:
                sets = run_case(case, long if case.is_long else short, workers, rounds(5), len(PEERS), False).values()
                ratios = [statistics.geometric_mean(each.ratios[name] for each in sets) for name in PEERS]
                typical = statistics.geometric_mean(each.speed for each in sets)
                rows.append([case.title, f"{typical:.1f}", *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["Work", "Ours, a second", *PEERS], rows)
