"""Times an export over REST beside the peers in process, and prints our ratio to the fastest."""

import json
import statistics
import tempfile
import timeit
from pathlib import Path

import numpy as np
import texts
from absl import flags
from harness import (
    DATA,
    Case,
    Worker,
    accuracy,
    contenders,
    print_table,
    rounds,
    run_case,
)
from plots import plot_ratios

import bert_tf
from bert_tf.checkpoints.folder import Checkpoint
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

_MODEL = flags.DEFINE_string("model", "google-bert/bert-base-uncased", "A model. One for SST-2 is also scored.")
_CASES = flags.DEFINE_list("cases", list(CASES), "Which cases to run.")
_PRECISIONS = flags.DEFINE_list("precisions", [*PEERS, "tflite:int8"], "Which of our exports to run.")
_WITHOUT = flags.DEFINE_list("without", [], "Peers to leave out.")
_FINALISTS = flags.DEFINE_integer("finalists", None, "How many of the fastest peers are timed after the trial.")
_PLOT = flags.DEFINE_string("plot", None, "A picture of the ratios to write.")
flags.register_validator("cases", lambda names: set(names) <= set(CASES), f"choose from {', '.join(CASES)}")


_ROWS, _INPUTS, _OUTPUTS = 4096, 768, 3072


def matrix_flops(model: object, texts: list[str]) -> float:
    """What a classifier cannot avoid: in its last block, only the keys and values are needed for every token."""
    config, tokens = model.encoder.config, float(np.minimum(model.tokenizer.tokenize(texts)["length"], 512).sum())
    block = 4 * config.hidden_size**2 + 2 * config.hidden_size * config.intermediate_size
    return 2 * tokens * ((config.num_hidden_layers - 1) * block + 2 * config.hidden_size**2)


def peak_flops(precision: str) -> float:
    """How fast this CPU does nothing but one large product."""
    import tensorflow as tf
    from bert_tf.export.precision import int8_product

    if precision == "int8":
        left, right = tf.ones([_ROWS, _INPUTS], tf.uint8), tf.ones([_INPUTS, _OUTPUTS], tf.int8)
        ones = np.ones(_OUTPUTS, np.float32)
        multiply = tf.function(lambda a, b: int8_product(a, b, ones, ones, False, None))
    else:
        left, right = tf.ones([_ROWS, _INPUTS], precision), tf.ones([_INPUTS, _OUTPUTS], precision)
        multiply = tf.function(tf.matmul)
    return 2 * _ROWS * _INPUTS * _OUTPUTS / min(timeit.repeat(lambda: multiply(left, right), number=1, repeat=20))


def print_accuracy(workers: dict[str, Worker], precision: str) -> None:
    examples = list(read_examples("classify", Source(Path(DATA.value) / "glue/SST-2/dev.tsv")))
    request = {"batches": [[example.texts[0] for example in examples]], "may_sort": True, "trial": False}
    for name, worker in workers.items():
        score = accuracy([worker(request)], [int(example.label) for example in examples])
        print(f"{precision}, SST-2 dev accuracy: {name} {score:.4f}", flush=True)


def main() -> None:
    data, table = Path(DATA.value), {}
    model = bert_tf.TextClassifier.from_pretrained(_MODEL.value, labels=["0", "1"], max_length=512)
    is_trained = model.task.has_head(Checkpoint(_MODEL.value))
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
            peers = [f"peers.{name}" for name in PEERS[precision] if name not in _WITHOUT.value]
            with contenders(folder, "ours.Rest", peers) as workers:
                for case in (CASES[name] for name in _CASES.value):
                    print(end=f"{kind}, ")
                    sets, is_exact = long if case.is_long else short, precision == "float32"
                    measured = run_case(
                        case, sets, workers, rounds(), _FINALISTS.value or FINALISTS[precision], is_exact
                    )
                    table[case.title, kind] = measured
                    if case.may_sort:
                        rows = [text for rows in short.values() for text in rows[: case.rows * rounds()]]
                        flops = matrix_flops(model, rows) / sum(each.seconds for each in measured.values())
                        print(f"  {flops / peak_flops(precision):.0%} of the matrix products' ceiling", flush=True)
                if is_trained and precision != "float32":  # In float32 the answers were found equal.
                    print_accuracy(workers, kind)

    ratios = {key: [min(each.ratios.values()) for each in measured.values()] for key, measured in table.items()}
    rows = []
    for key, measured in sorted(table.items()):
        typical = statistics.geometric_mean(each.speed for each in measured.values())
        peers = ", ".join(dict.fromkeys(each.fastest_peer for each in measured.values()))
        by_set = ", ".join(f"{ratio:.2f}" for ratio in ratios[key])
        rows.append([*key, f"{typical:.1f}", peers, f"{statistics.geometric_mean(ratios[key]):.2f}", by_set])
    print_table(["Work", "Precision", "Ours, a second", "Fastest peer", "Ratio", "By data set"], rows)
    if _PLOT.value:
        plot_ratios(ratios, Path(_PLOT.value))
