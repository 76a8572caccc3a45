"""`make benchmark`: times BERT-Base beside its peers in alternating rounds, and prints our ratio to each."""

import contextlib
import dataclasses
import itertools
import random
import statistics
import sys
import tempfile
from pathlib import Path

from absl import app, flags
from timing import UNTIMED_STEPS, Job
from worker import Worker

import bert_tf
from bert_tf.cli.startup import start_quietly
from bert_tf.data.examples import read_examples
from bert_tf.data.sources import Source

HERE = Path(__file__).resolve().parent
MODEL = "google-bert/bert-base-uncased"
TOLERANCE = 1e-4

# Class names in ours.py and peers.py. The ratios are those of our first.
PREDICTORS = (("Rest", "Grpc", "Python"), ("OpenVino", "OnnxRuntime", "PyTorch"))
TRAINERS = (("Fit",), ("Transformers",))
TOKENIZERS = (("Tokenize",), ("Tokenizers",))


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    file: str
    batch_size: int
    batches: int  # In a round. Each round takes the next rows of the file.
    contenders: tuple[tuple[str, ...], tuple[str, ...]] = PREDICTORS


CASES = {
    "sst2": Case("SST-2, requests of 32 in file order", "glue/SST-2/dev.tsv", 32, 5),
    "banking": Case("Banking77, requests of 32 in file order", "banking77/test.csv", 32, 5),
    "single": Case("SST-2, one sentence at a time", "glue/SST-2/dev.tsv", 1, 30),
    "long": Case("IMDB reviews, requests of 8, cut at 512 tokens", "imdb/imdb_small.csv", 8, 1),
    "fit": Case(
        "Fine-tuning on SST-2, shuffled batches of 32", "glue/SST-2/train.tsv", 32, 8 + UNTIMED_STEPS, TRAINERS
    ),
    "tokenize": Case("Tokenizing IMDB reviews with offsets, batches of 32", "imdb/imdb_small.csv", 32, 18, TOKENIZERS),
}

_DATA = flags.DEFINE_string("data", str(HERE.parents[1] / "shared" / "data"), "The folder with the cases' files.")
_CASES = flags.DEFINE_list("cases", list(CASES), "Which cases to run.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed rounds of each case.")
_PEERS = flags.DEFINE_string("peer_python", str(HERE.parent / ".venv-peers" / "bin" / "python"), "The peers' Python.")
flags.register_validator("cases", lambda names: set(names) <= set(CASES), f"choose from {', '.join(CASES)}")


def jobs(case: Case) -> list[Job]:
    """An untimed trial, then the rounds."""
    examples = list(read_examples(Source(Path(_DATA.value) / case.file)))
    if case.contenders is TRAINERS:
        random.Random(0).shuffle(examples)
    rows = itertools.cycle(examples)
    sizes = [*[case.batches] * _ROUNDS.value, *([] if case.contenders is TRAINERS else [max(case.batches // 4, 1)])]
    made = []
    for number, size in enumerate(sizes):
        batches = [list(itertools.islice(rows, case.batch_size)) for _ in range(size)]
        texts = [[example.texts[0] for example in batch] for batch in batches]
        labels = [[int(example.label == "1") for example in batch] for batch in batches]
        made.append({"batches": texts, "labels": labels, "trial": number == _ROUNDS.value})
    return sorted(made, key=lambda job: not job["trial"])


def measure(case: Case, workers: dict[str, Worker]) -> dict[str, list[Job]]:
    results: dict[str, list[Job]] = {name: [] for name in workers}
    for number, job in enumerate(jobs(case)):
        for name in list(workers)[:: -1 if number % 2 else 1]:
            result = workers[name].run(job)
            if not job["trial"]:
                results[name].append(result)
    return results


def report(case: Case, results: dict[str, list[Job]]) -> None:
    ours, _ = case.contenders
    reference = results[ours[0]]
    print(
        f"\n{case.title}\n\n| Contender | Setting | Examples/s | Our ratio: median (range) |\n| --- | --- | --- | --- |"
    )
    for name, rounds in results.items():
        pairs = list(zip(rounds, reference, strict=True))
        for theirs, own in pairs:
            if any(
                abs(a - b) > TOLERANCE for a, b in zip(theirs.get("values", []), own.get("values", []), strict=True)
            ):
                sys.exit(f"{name} and {ours[0]} give different answers, so their times cannot be compared")
        speed = statistics.median(result["examples"] / result["seconds"] for result in rounds)
        ratios = [theirs["seconds"] / own["seconds"] for theirs, own in pairs]
        ratio = "" if name in ours else f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        setting = rounds[-1]["variant"] + (
            f", peak {rounds[-1]['peak_megabytes']} MB" if case.contenders is TRAINERS else ""
        )
        print(f"| {'bert-tf ' * (name in ours)}{name} | {setting} | {speed:.1f} | {ratio} |", flush=True)


def main(_: list[str]) -> None:
    cases = [CASES[name] for name in _CASES.value]
    if absent := sorted({case.file for case in cases if not (Path(_DATA.value) / case.file).is_file()}):
        sys.exit(f"{_DATA.value} lacks {', '.join(absent)}; give --data or --cases (see docs/performance.md)")
    start_quietly()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = bert_tf.TextClassifier.from_pretrained(MODEL, labels=["0", "1"], max_length=512)
        model.save_pretrained(folder / "model")
        model.export(folder / "export")
        for (ours, peers), group in itertools.groupby(cases, key=lambda case: case.contenders):
            with contextlib.ExitStack() as stack:
                homes = [(sys.executable, "ours", name) for name in ours] + [
                    (_PEERS.value, "peers", name) for name in peers
                ]
                workers = {name: stack.enter_context(Worker(*home, name, folder)) for *home, name in homes}
                for case in group:
                    report(case, measure(case, workers))


if __name__ == "__main__":
    app.run(main)
