"""Fine-tuning BERT-Base, and tokenizing, each beside its peers in alternating rounds."""

import random
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import texts
from absl import flags
from contender import UNTIMED_STEPS, Job
from harness import (
    DATA,
    alternate,
    contenders,
    print_table,
    ratio_with_range,
    rounds,
    speed,
)

import bert_tf

BATCH_SIZE = 32
# Our class in ours.py, the peers' in peers.py, and the batches in a round.
CASES = {
    "fit": ("Fit", ("Transformers", "KerasHubFit"), 3 + UNTIMED_STEPS),
    "tokenize": ("Tokenize", ("Tokenizers",), 30),
}

_CASES = flags.DEFINE_list("cases", list(CASES), "Which cases to run.")


def job(sets: list[list[str]], count: int, seed: int) -> Job:
    draw = random.Random(seed)
    batches = [draw.sample(sets[number % len(sets)], BATCH_SIZE) for number in range(count)]
    labels = [draw.choices([0, 1], k=BATCH_SIZE) for _ in batches]
    return {"batches": batches, "labels": labels, "may_sort": False, "trial": False}


def measure(folder: Path, sets: list[list[str]]) -> Iterator[list[str]]:
    for ours, peers, count in (CASES[name] for name in _CASES.value):
        with contenders(folder, f"ours.{ours}", [f"peers.{name}" for name in peers]) as workers:
            results = alternate(workers, [job(sets, count, seed) for seed in range(rounds())])
        for name, done in results.items():
            typical, ratio = statistics.median(map(speed, done)), ratio_with_range(results[ours], done)
            yield [name, done[-1]["variant"], f"{typical:.1f}", ratio, done[-1]["peak_megabytes"]]


def main() -> None:
    sets = list(texts.sentences(Path(DATA.value)).values())
    with tempfile.TemporaryDirectory() as temporary:
        model = bert_tf.TextClassifier.from_pretrained("google-bert/bert-base-uncased", labels=["0", "1"])
        model.save_pretrained((folder := Path(temporary)) / "model")
        print_table(["Contender", "Setting", "Texts a second", "Our ratio", "Peak MB"], measure(folder, sets))
