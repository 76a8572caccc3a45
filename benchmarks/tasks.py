"""Times each task beside transformers, in Python and as a command, on short and long inputs."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from absl import flags
from contender import Predictor
from harness import (
    DATA,
    ROOT,
    Worker,
    alternate,
    contenders,
    median_ratio,
    peer_python,
    print_table,
    ratio_with_range,
    rounds,
    timed,
)

import bert_tf
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from bert_tf.schema import TASKS

# A file, and the texts in a round: about 2,000 tokens of them.
INPUTS = {"short": ("sms_spam/spam.csv", 72), "long": ("imdb/imdb_small.csv", 8)}
LABELS = {"classify": ["a", "b"], "multi_label": ["a", "b"], "tag": ["O", "B-X", "I-X"]}
# The output whose first number the peer must agree on. For the other tasks it stops short of the answer.
COMPARED = {
    **dict.fromkeys(("classify", "multi_label", "choice"), "probabilities"),
    **{"regress": "score", "embed": "embedding", "fill_mask": "scores", "features": "features"},
}

_MODEL = flags.DEFINE_string("model", "distilbert/distilbert-base-uncased", "The encoder under every head.")
_COMMAND_ROUNDS = flags.DEFINE_integer("command_rounds", 1, "Timed rounds of the commands.", lower_bound=1)
_TASKS = flags.DEFINE_list("tasks", list(TASKS), "Which tasks to time.")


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


def in_python(task: str, batches: list[list[dict]], workers: dict[str, Worker]) -> tuple[str, str]:
    """Our ratio, and the batch size that the peer did best with. The first batch is the trial."""
    jobs = [{"batches": [batch], "trial": number == 0} for number, batch in enumerate(batches)]
    ours, theirs = (results[1:] for results in alternate(workers, jobs).values())
    for own, other in zip(ours, theirs, strict=True):
        if task in COMPARED and not np.allclose(own["values"], other["values"], atol=1e-4):
            sys.exit(f"{task}: the answers differ, so the times cannot be compared")
    return ratio_with_range(ours, theirs), theirs[-1]["variant"]


def as_commands(folder: Path, rows: list[dict], batch_size: str) -> str:
    (file := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    ours = (Path(sys.executable).with_name("bert-tf"), "predict", "--model", folder, "--data", file)
    theirs = (peer_python(), ROOT / "benchmarks/task_peer.py", folder, file, batch_size)
    commands = {
        command: timed(lambda _, command=command: subprocess.run(command, check=True, capture_output=True))
        for command in (ours, theirs)
    }
    return f"{median_ratio(*alternate(commands, [{}] * _COMMAND_ROUNDS.value).values()):.2f}"


def measure(task: str) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        settings = {"max_length": 384 if task == "qa" else 512} | ({"labels": LABELS[task]} if task in LABELS else {})
        TASKS[task].model_type().from_pretrained(_MODEL.value, **settings).save_pretrained(folder)
        with contenders(folder, "tasks.Ours", ["task_peer.Transformers"]) as workers:
            for name, (file, size) in INPUTS.items():
                texts = [row.texts[0] for row in read_examples("classify", Source(Path(DATA.value) / file))]
                batches = [rows_for(task, texts[at * size : (at + 1) * size]) for at in range(rounds() + 1)]
                ratio, batch_size = in_python(task, batches, workers)
                yield [task, name, ratio, as_commands(folder, [row for batch in batches for row in batch], batch_size)]


def main() -> None:
    rows = (row for task in _TASKS.value for row in measure(task))
    print_table(["Task", "Inputs", "Our ratio in Python: median (range)", "As a command"], rows)
