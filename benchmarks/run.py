"""`make benchmark`: times an export over REST beside the peers in process, and prints our ratio to the fastest."""

import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

import texts
from absl import app, flags
from cases import Case, accuracy, run_case
from ceiling import matrix_flops, peak_flops
from places import DATA, PEER_PYTHON
from plots import plot_ratios
from worker import Worker

import bert_tf
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.cli.startup import start_quietly
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source

FINALISTS = {"float32": 2, "bfloat16": 2, "int8": 3}  # The int8 peers are too close for a trial to rank.

# Class names in peers.py, for each precision that they have on a CPU.
PEERS = {
    "float32": ("OpenVino", "OnnxRuntime", "CTranslate2", "PyTorch", "KerasHub"),
    "bfloat16": ("OpenVino", "PyTorch", "KerasHub"),
    "int8": ("OpenVino", "OnnxRuntime", "CTranslate2"),
}
CASES = {
    "batch": Case("32 sentences", 32, 2),
    "passages": Case("8 passages", 8, 1, is_long=True),
    "file": Case("A whole file", 192, 1, may_sort=True),
    "single": Case("One sentence", 1, 30),
}

_MODEL = flags.DEFINE_string("model", "google-bert/bert-base-uncased", "A BERT. One for SST-2 is also scored.")
_CASES = flags.DEFINE_list("cases", list(CASES), "Which cases to run.")
_PRECISIONS = flags.DEFINE_list("precisions", [*PEERS, "tflite:int8"], "Which of our exports to run.")
_WITHOUT = flags.DEFINE_list("without", [], "Peers to leave out.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed rounds on each data set.")
_PLOT = flags.DEFINE_string("plot", None, "A picture of the ratios to write.")
flags.register_validator("cases", lambda names: set(names) <= set(CASES), f"choose from {', '.join(CASES)}")


def print_accuracy(workers: dict[str, Worker], precision: str) -> None:
    examples = list(read_examples("classify", Source(Path(DATA.value) / "glue/SST-2/dev.tsv")))
    request = {"batches": [[example.texts[0] for example in examples]], "may_sort": True, "trial": False}
    for name, worker in workers.items():
        score = accuracy([worker.run(request)], [int(example.label) for example in examples])
        print(f"{precision}, SST-2 dev accuracy: {name} {score:.4f}", flush=True)


def main(_arguments: list[str]) -> None:
    start_quietly()
    data, table = Path(DATA.value), {}
    model = bert_tf.TextClassifier.from_pretrained(_MODEL.value, labels=["0", "1"], max_length=512)
    is_trained = model.has_head(Checkpoint(_MODEL.value))
    short, long = texts.sentences(data), texts.passages(data, model.tokenizer)
    calibration = texts.for_calibration(data / "glue/SST-2/train.tsv")
    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained(Path(temporary, "model"))
        for kind in _PRECISIONS.value:
            form, _, precision = kind.rpartition(":")
            folder = Path(temporary, form, precision)
            model.export(folder / "export", precision, calibration, max_loss=1, format=form or "saved_model")
            (folder / "calibration.json").write_text(json.dumps(calibration))
            (folder / "model").symlink_to(Path(temporary, "model"))
            with contextlib.ExitStack() as stack:
                homes = [(sys.executable, "ours", "Rest")]
                homes += [(PEER_PYTHON.value, "peers", name) for name in PEERS[precision] if name not in _WITHOUT.value]
                workers = {home[2]: stack.enter_context(Worker(*home, folder)) for home in homes}
                for case in (CASES[name] for name in _CASES.value):
                    print(end=f"{kind}, ")
                    sets, is_exact = long if case.is_long else short, precision == "float32"
                    measured = run_case(case, sets, workers, _ROUNDS.value, FINALISTS[precision], is_exact)
                    table[case.title, kind] = measured
                    if case.may_sort:
                        rows = [text for rows in short.values() for text in rows[: case.rows * _ROUNDS.value]]
                        flops = matrix_flops(model, rows) / sum(each.seconds for each in measured.values())
                        print(f"  {flops / peak_flops(precision):.0%} of the matrix products' ceiling", flush=True)
                if is_trained and precision != "float32":  # In float32 the answers were found equal.
                    print_accuracy(workers, kind)

    print("\n| Work | Precision | Ours, a second | Fastest peer | Ratio | By data set |\n" + "| --- " * 6 + "|")
    ratios = {key: [min(each.ratios.values()) for each in measured.values()] for key, measured in table.items()}
    for key, measured in sorted(table.items()):
        speed = statistics.geometric_mean(each.speed for each in measured.values())
        peers = dict.fromkeys(each.fastest_peer for each in measured.values())
        cells = [*key, f"{speed:.1f}", ", ".join(peers), f"{statistics.geometric_mean(ratios[key]):.2f}"]
        print(f"| {' | '.join(cells)} | {', '.join(f'{ratio:.2f}' for ratio in ratios[key])} |")
    if _PLOT.value:
        plot_ratios(ratios, Path(_PLOT.value))


if __name__ == "__main__":
    app.run(main)
