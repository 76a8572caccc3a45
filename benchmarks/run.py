"""`make benchmark`: times an export over REST beside the peers in process, and prints our ratio to the fastest."""

import contextlib
import dataclasses
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import texts
from absl import app, flags
from ceiling import matrix_flops, peak_flops
from plots import plot_ratios
from timing import Job
from worker import Worker, alternate

import bert_tf
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.cli.startup import start_quietly
from bert_tf.data.examples import read_examples
from bert_tf.data.sources import Source

HERE = Path(__file__).resolve().parent
TOLERANCE = 1e-4
FINALISTS = {"float32": 2, "bfloat16": 2, "int8": 3}  # The int8 peers are too close for a trial to rank.

# Class names in peers.py, for each precision that they have on a CPU.
PEERS = {
    "float32": ("OpenVino", "OnnxRuntime", "CTranslate2", "PyTorch", "KerasHub"),
    "bfloat16": ("OpenVino", "PyTorch", "KerasHub"),
    "int8": ("OpenVino", "OnnxRuntime", "CTranslate2"),
}


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    rows: int  # In a request.
    requests: int  # In a round. Each round takes the next rows of the file.
    is_long: bool = False
    may_sort: bool = False


CASES = {
    "batch": Case("32 sentences", 32, 2),
    "passages": Case("8 passages", 8, 1, is_long=True),
    "file": Case("A whole file", 192, 1, may_sort=True),
    "single": Case("One sentence", 1, 30),
}

_MODEL = flags.DEFINE_string("model", "google-bert/bert-base-uncased", "A BERT. One for SST-2 is also scored.")
_DATA = flags.DEFINE_string("data", str(HERE.parents[1] / "shared" / "data"), "The folder with the data sets.")
_CASES = flags.DEFINE_list("cases", list(CASES), "Which cases to run.")
_PRECISIONS = flags.DEFINE_list("precisions", list(PEERS), "Which precisions to run.")
_WITHOUT = flags.DEFINE_list("without", [], "Peers to leave out.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed rounds on each data set.")
_PLOT = flags.DEFINE_string("plot", None, "A picture of the ratios to write.")
_PYTHON = flags.DEFINE_string("peer_python", str(HERE.parent / ".venv-peers" / "bin" / "python"), "The peers' Python.")
flags.register_validator("cases", lambda names: set(names) <= set(CASES), f"choose from {', '.join(CASES)}")


def job(case: Case, rows: list[str], number: int, trial: bool = False) -> Job:
    starts = range(number * case.requests * case.rows, (number + 1) * case.requests * case.rows, case.rows)
    batches = [[rows[(start + row) % len(rows)] for row in range(case.rows)] for start in starts]
    return {"batches": batches, "may_sort": case.may_sort, "trial": trial}


def speed(result: Job) -> float:
    return result["examples"] / result["seconds"]


def run_case(case: Case, sets: dict[str, list[str]], workers: dict[str, Worker], precision: str) -> dict[str, list]:
    """An untimed trial on other rows settles each peer's best setting, and which of the peers go on."""
    last_rows = [text for rows in zip(*(rows[::-1] for rows in sets.values()), strict=False) for text in rows]
    trial = job(dataclasses.replace(case, rows=case.rows // 2 or 1) if case.may_sort else case, last_rows, 0, True)
    tried = {name: worker.run(trial) for name, worker in workers.items()}
    print(f"{precision}, {case.title}. Trial:", *(f"{n} ({r['variant']}) {speed(r):.1f};" for n, r in tried.items()))
    finalists = sorted(list(workers)[1:], key=lambda name: -speed(tried[name]))[: FINALISTS[precision]]
    chosen = {name: workers[name] for name in ("Rest", *finalists)}
    measured = {}
    for title, rows in sets.items():
        results = alternate(chosen, [job(case, rows, number) for number in range(_ROUNDS.value)])
        ours = results.pop("Rest")
        ratios = {}
        for name, rounds in results.items():
            pairs = list(zip(ours, rounds, strict=True))
            gap = max(np.abs(np.subtract(own["values"], theirs["values"])).max() for own, theirs in pairs)
            if precision == "float32" and gap > TOLERANCE:
                sys.exit(f"{name}'s answers differ from ours by {gap:.2g}, so the times cannot be compared")
            ratios[name] = statistics.median(theirs["seconds"] / own["seconds"] for own, theirs in pairs)
        best = min(ratios, key=ratios.__getitem__)
        measured[title] = [ratios[best], best, statistics.median(map(speed, ours)), sum(r["seconds"] for r in ours)]
        print(f"  {title}: {measured[title][2]:.1f} a second;", *(f"{r:.2f} times {n};" for n, r in ratios.items()))
    return measured


def print_accuracy(workers: dict[str, Worker], precision: str) -> None:
    examples = list(read_examples(Source(Path(_DATA.value) / "glue/SST-2/dev.tsv")))
    request = {"batches": [[example.texts[0] for example in examples]], "may_sort": True, "trial": False}
    for name, worker in workers.items():
        labels = np.reshape(worker.run(request)["values"], (len(examples), -1)).argmax(1)
        accuracy = np.mean(labels == [int(example.label) for example in examples])
        print(f"{precision}, SST-2 dev accuracy: {name} {accuracy:.4f}", flush=True)


def main(_: list[str]) -> None:
    start_quietly()
    data, table = Path(_DATA.value), {}
    model = bert_tf.TextClassifier.from_pretrained(_MODEL.value, labels=["0", "1"], max_length=512)
    is_trained = model.has_head(Checkpoint(_MODEL.value))
    short, long = texts.sentences(data), texts.passages(data, model.tokenizer)
    calibration = sorted(texts.column(data / "glue/SST-2/train.tsv")[:1500], key=len)[
        -300:
    ]  # Most rows are short phrases.
    with tempfile.TemporaryDirectory() as temporary:
        model.save_pretrained(Path(temporary, "model"))
        for precision in _PRECISIONS.value:
            model.export((folder := Path(temporary, precision)) / "export", precision, calibration, max_loss=1)
            (folder / "calibration.json").write_text(json.dumps(calibration))
            (folder / "model").symlink_to(Path(temporary, "model"))
            with contextlib.ExitStack() as stack:
                homes = [(sys.executable, "ours", "Rest")]
                homes += [(_PYTHON.value, "peers", name) for name in PEERS[precision] if name not in _WITHOUT.value]
                workers = {home[2]: stack.enter_context(Worker(*home, folder)) for home in homes}
                for case in (CASES[name] for name in _CASES.value):
                    measured = run_case(case, long if case.is_long else short, workers, precision)
                    table[case.title, precision] = measured
                    if case.may_sort:
                        rows = [text for rows in short.values() for text in rows[: case.rows * _ROUNDS.value]]
                        flops = matrix_flops(model, rows) / sum(seconds for *_, seconds in measured.values())
                        print(f"  {flops / peak_flops(precision):.0%} of the matrix products' ceiling", flush=True)
                if is_trained and precision != "float32":  # In float32 the answers were found equal.
                    print_accuracy(workers, precision)

    print("\n| Work | Precision | Ours, a second | Fastest peer | Ratio | By data set |\n" + "| --- " * 6 + "|")
    for (title, precision), measured in sorted(table.items()):
        ratios, peers, speeds, _ = zip(*measured.values(), strict=True)
        cells = [title, precision, f"{statistics.geometric_mean(speeds):.1f}", ", ".join(dict.fromkeys(peers))]
        cells += [f"{statistics.geometric_mean(ratios):.2f}", ", ".join(f"{ratio:.2f}" for ratio in ratios)]
        print(f"| {' | '.join(cells)} |")
    if _PLOT.value:
        plot_ratios({key: [ratio for ratio, *_ in sets.values()] for key, sets in table.items()}, Path(_PLOT.value))


if __name__ == "__main__":
    app.run(main)
