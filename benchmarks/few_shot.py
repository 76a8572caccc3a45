"""Default fine-tuning on 8 rows a class, beside SetFit and logistic regression on the frozen embeddings."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from absl import flags
from contender import Job
from harness import Worker, alternate, peer_python, print_table, rounds
from labelled import columns, draw_by_class, frozen_regression, train_and_test

ROWS_A_CLASS = 8

_MODEL = flags.DEFINE_string("model", "sentence-transformers/all-MiniLM-L6-v2", "The encoder.")
_SETS = flags.DEFINE_list("sets", ["banking77", "hwu64", "ag_news"], "The data sets.")
_PEER_DRAWS = flags.DEFINE_integer("peer_draws", None, "Give SetFit only so many of the draws.")


class Ours:
    def __init__(self, folder: Path) -> None:
        """It needs no files."""

    def run(self, job: Job) -> Job:
        import bert_tf

        texts, labels = columns(job["train"])
        model = bert_tf.TextClassifier.from_pretrained(job["model"], sorted(set(labels)))
        start = time.perf_counter()
        model.fit(texts, labels, seed=job["seed"], verbose=0)
        return {"seconds": time.perf_counter() - start, **model.score(*columns(job["test"]))}


class SetFit:
    """With its paper's 20 pairs of each kind for a row. Its default takes all pairs, 15 times as many on Banking77."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def run(self, job: Job) -> Job:
        import datasets
        import setfit

        (texts, labels), (test_texts, test_labels) = columns(job["train"]), columns(job["test"])
        model = setfit.SetFitModel.from_pretrained(job["model"], device="cpu")
        quiet = {"output_dir": str(self._folder), "save_strategy": "no", "report_to": "none"}
        arguments = setfit.TrainingArguments(num_iterations=20, seed=job["seed"], **quiet)
        start = time.perf_counter()
        setfit.Trainer(model, arguments, datasets.Dataset.from_dict({"text": texts, "label": labels})).train()
        seconds = time.perf_counter() - start
        return {"seconds": seconds, "accuracy": float(np.mean(np.equal(model.predict(test_texts), test_labels)))}


def measure(name: str, workers: dict[str, Worker]) -> list[str]:
    draws, test = [draw_by_class(name, ROWS_A_CLASS, seed) for seed in range(rounds())], train_and_test(name)[1]
    jobs = [{"model": _MODEL.value, "seed": seed, "train": rows, "test": test} for seed, rows in enumerate(draws)]
    ours, theirs = alternate(workers, jobs[: _PEER_DRAWS.value]).values()
    ours += map(workers["ours"], jobs[len(theirs) :])

    def mean(results: list[Job], key: str = "accuracy") -> float:
        return statistics.mean([result[key] for result in results] or [np.nan])

    alike = ours[: len(theirs)]
    return [
        name,
        f"{mean(ours):.3f}",
        f"{statistics.mean(map(frozen_regression(name, _MODEL.value), draws)):.3f}",
        f"{mean(ours, 'calibration_error'):.3f}",
        f"{mean(alike):.3f} in {mean(alike, 'seconds'):.0f} s",
        f"{mean(theirs):.3f} in {mean(theirs, 'seconds'):.0f} s",
    ]


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        Worker(sys.executable, "few_shot", "Ours", Path(folder)) as ours,
        Worker(peer_python(), "few_shot", "SetFit", Path(folder)) as theirs,
    ):
        header = ["Data", "Ours", "Frozen regression", "Our calibration error", "Ours on SetFit's draws", "SetFit"]
        print_table(header, (measure(name, {"ours": ours, "theirs": theirs}) for name in _SETS.value))
