"""`make benchmark-fitting`: fine-tuning BERT-Base, and tokenizing, each beside its peers in alternating rounds."""

import contextlib
import random
import statistics
import sys
import tempfile
from pathlib import Path

import texts
from absl import app, flags
from cases import median_ratio, speed
from places import DATA, PEER_PYTHON
from timing import UNTIMED_STEPS, Job
from worker import Worker, alternate

import bert_tf
from bert_tf.cli.startup import start_quietly

BATCH_SIZE = 32
# Our class in ours.py, the peers' in peers.py, and the batches in a round.
CASES = {
    "fit": ("Fit", ("Transformers", "KerasHubFit"), 3 + UNTIMED_STEPS),
    "tokenize": ("Tokenize", ("Tokenizers",), 30),
}

_CASES = flags.DEFINE_list("cases", list(CASES), "Which cases to run.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed rounds. Each takes its batches from all three data sets in turn.")


def job(sets: list[list[str]], count: int, seed: int) -> Job:
    draw = random.Random(seed)
    batches = [draw.sample(sets[number % len(sets)], BATCH_SIZE) for number in range(count)]
    labels = [draw.choices([0, 1], k=BATCH_SIZE) for _ in batches]
    return {"batches": batches, "labels": labels, "may_sort": False, "trial": False}


def main(_: list[str]) -> None:
    start_quietly()
    sets = list(texts.sentences(Path(DATA.value)).values())
    with tempfile.TemporaryDirectory() as temporary:
        model = bert_tf.TextClassifier.from_pretrained("google-bert/bert-base-uncased", labels=["0", "1"])
        model.save_pretrained((folder := Path(temporary)) / "model")
        for ours, peers, count in (CASES[name] for name in _CASES.value):
            with contextlib.ExitStack() as stack:
                homes = [(sys.executable, "ours", ours), *((PEER_PYTHON.value, "peers", name) for name in peers)]
                workers = {home[2]: stack.enter_context(Worker(*home, folder)) for home in homes}
                results = alternate(workers, [job(sets, count, seed) for seed in range(_ROUNDS.value)])
            for name, rounds in results.items():
                typical, ratio = statistics.median(map(speed, rounds)), median_ratio(results[ours], rounds)
                setting = f"{rounds[-1]['variant']}, peak {rounds[-1]['peak_megabytes']} MB"
                print(f"{name} ({setting}): {typical:.1f} texts a second; our ratio {ratio:.2f}", flush=True)


if __name__ == "__main__":
    app.run(main)
