"""`make benchmark-tasks`: times each task beside transformers, in Python and as a command, on short and long inputs."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from absl import app, flags
from places import DATA, PEER_PYTHON, ROOT
from timing import Predictor
from worker import Worker

import bert_tf
from bert_tf.cli.commands import TASK_NAMES
from bert_tf.cli.startup import start_quietly
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source

# A file, and the texts in a round: about 2,000 tokens of them.
INPUTS = {"short": ("sms_spam/spam.csv", 72), "long": ("imdb/imdb_small.csv", 8)}
LABELS = {"classify": ["a", "b"], "multi_label": ["a", "b"], "tag": ["O", "B-X", "I-X"]}
# The output whose first number the peer must agree on. For the other tasks it stops short of the answer.
COMPARED = {
    **dict.fromkeys(("classify", "multi_label", "choice"), "probabilities"),
    **{"regress": "score", "embed": "embedding", "fill_mask": "scores", "features": "features"},
}

_MODEL = flags.DEFINE_string("model", "distilbert/distilbert-base-uncased", "The encoder under every head.")
_TASKS = flags.DEFINE_list("tasks", list(TASK_NAMES), "Which tasks to time.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed rounds in Python.")
_COMMAND_ROUNDS = flags.DEFINE_integer("command_rounds", 1, "Timed rounds of the commands, on all of those rows.")


class Ours(Predictor):
    def __init__(self, folder: Path) -> None:
        model = bert_tf.load(folder)
        output = COMPARED.get(model.task.name, "start")
        super().__init__({"": lambda rows: [np.ravel(row[output])[:1] for row in model.predict_rows(rows)]})


def rows_for(task: str, texts: list[str]) -> list[dict]:
    if task == "qa":
        return [{"question": "What is it about?", "context": text} for text in texts]
    if task == "choice":
        return [{"context": text, "choices": ["Yes.", "No, not at all.", "Maybe.", "Never."]} for text in texts[::4]]
    return [{"text": "It [MASK] " * (task == "fill_mask") + text} for text in texts]


def in_python(task: str, batches: list[list[dict]], workers: list[Worker]) -> tuple[list[float], str]:
    """The peer's time over ours in each round, and the batch size that it did best with."""
    ratios = []
    for number, batch in enumerate(batches):
        job = {"batches": [batch], "trial": number == 0}
        results = {worker: worker.run(job) for worker in workers[:: -1 if number % 2 else 1]}
        ours, theirs = map(results.get, workers)
        if number:
            if task in COMPARED and not np.allclose(ours["values"], theirs["values"], atol=1e-4):
                sys.exit(f"{task}: the answers differ, so the times cannot be compared")
            ratios.append(theirs["seconds"] / ours["seconds"])
    return ratios, theirs["variant"]


def as_commands(folder: Path, rows: list[dict], batch_size: str) -> list[float]:
    (file := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ours = (Path(sys.executable).with_name("bert-tf"), "predict", "--model", folder, "--data", file)
    theirs = (PEER_PYTHON.value, ROOT / "benchmarks/task_peer.py", folder, file, batch_size)
    ratios = []
    for number in range(_COMMAND_ROUNDS.value):
        seconds = {}
        for command in (ours, theirs)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds[command] = time.perf_counter() - start
        ratios.append(seconds[theirs] / seconds[ours])
    return ratios


def main(_: list[str]) -> None:
    start_quietly()
    from bert_tf.tasks.loading import TASKS

    print("| Task | Inputs | Our ratio in Python: median (range) | As a command |\n| --- | --- | --- | --- |")
    for task in _TASKS.value:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            settings = {"max_length": 384 if task == "qa" else 512} | (
                {"labels": LABELS[task]} if task in LABELS else {}
            )
            TASKS[task].from_pretrained(_MODEL.value, **settings).save_pretrained(folder)
            with (
                Worker(sys.executable, "tasks", "Ours", folder) as ours,
                Worker(PEER_PYTHON.value, "task_peer", "Transformers", folder) as peer,
            ):
                for name, (file, size) in INPUTS.items():
                    texts = [row.texts[0] for row in read_examples("classify", Source(Path(DATA.value) / file))]
                    batches = [rows_for(task, texts[at * size : (at + 1) * size]) for at in range(_ROUNDS.value + 1)]
                    ratios, batch_size = in_python(task, batches, [ours, peer])
                    commands = as_commands(folder, [row for batch in batches for row in batch], batch_size)
                    spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
                    print(f"| {task} | {name} | {spread} | {statistics.median(commands or [np.nan]):.2f} |", flush=True)


if __name__ == "__main__":
    app.run(main)
