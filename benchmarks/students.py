"""The students of the `accuracy` benchmark over REST, beside the peers on their teachers."""

import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

import texts
from absl import flags
from harness import (
    DATA,
    MODELS,
    Case,
    Worker,
    accuracy,
    alternate,
    median_ratio,
    peer_python,
    print_table,
    rounds,
    speed,
)
from plots import plot_students

import bert_tf
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source

ROWS = 32
# A teacher's run in accuracy.py, the file that calibrates, and the file that is timed and scored.
TASKS = {
    "SST-2": ("sst2", "glue/SST-2/train.tsv", "glue/SST-2/dev.tsv"),
    "Banking77": ("banking77", "banking77/train.csv", "banking77/test.csv"),
}
# What follows the teacher's name in each model's run, and the exports of it that we serve.
OURS = {
    "Teacher": ("", ("tflite:int8",)),
    "Student": ("_student", ("float32", "bfloat16", "tflite:int8")),
    "Without a teacher": ("_alone", ("tflite:int8",)),
}
# The fastest in the `classification` benchmark.
PEERS = {"float32": ("CTranslate2",), "bfloat16": ("OpenVino",), "int8": ("OpenVino", "OnnxRuntime", "CTranslate2")}
BY_PEERS = "Teacher, by a peer"

_TASKS = flags.DEFINE_list("tasks", list(TASKS), "Which data sets to run.")
_PLOT = flags.DEFINE_string("plot", None, "A picture of accuracy against speed to write.")

Key = tuple[str, str]  # The model, and what runs it.


def start(teacher: Path, calibration: list[str], temporary: Path, stack: contextlib.ExitStack) -> dict[Key, Worker]:
    workers = {}
    for name, (suffix, kinds) in OURS.items():
        model = bert_tf.load(f"{teacher}{suffix}")
        for kind in kinds:
            (form, _, precision), folder = kind.rpartition(":"), temporary / name / kind
            model.export(folder / "export", precision, calibration[::10], max_loss=1, format=form or "saved_model")
            for file in folder.glob("export/*.tflite"):
                print(f"  {name}: the TFLite file has {file.stat().st_size / 1e6:.1f} MB")
            workers[name, kind] = stack.enter_context(Worker(sys.executable, "ours", "Rest", folder))
    for precision, names in PEERS.items():
        (folder := temporary / precision).mkdir()
        (folder / "calibration.json").write_text(json.dumps(calibration))
        (folder / "model").symlink_to(teacher.resolve())
        for name in names:
            worker = Worker(peer_python(), "peers", name, folder)
            workers[BY_PEERS, f"{name} {precision}"] = stack.enter_context(worker)
    return workers


def measure(run: str, calibrating: str, scoring: str) -> dict[Key, tuple[float, float]]:
    """The rounds cover the file once, so the answers that are timed are the ones that are scored."""
    teacher, calibration = Path(MODELS.value, run), texts.for_calibration(Path(DATA.value, calibrating))
    examples = list(read_examples("classify", Source(Path(DATA.value, scoring))))
    names = json.loads((teacher / "bert_tf.json").read_text())["labels"]
    batches = [[each.texts[0] for each in examples[first : first + ROWS]] for first in range(0, len(examples), ROWS)]
    count = rounds(5)
    parts = [batches[len(batches) * n // count : len(batches) * (n + 1) // count] for n in range(count)]
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as stack:
        workers = start(teacher, calibration, Path(temporary), stack)
        trial = Case("Trial", ROWS, 4).job(texts.column(Path(DATA.value, calibrating))[::50], 0, trial=True)
        for worker in workers.values():
            worker(trial)
        results = alternate(workers, [{"batches": part, "may_sort": False, "trial": False} for part in parts])

    labels = [names.index(example.label) for example in examples]
    points = {key: (statistics.median(map(speed, done)), accuracy(done, labels)) for key, done in results.items()}
    rows = []
    for key, (typical, score) in points.items():
        ratio = min(median_ratio(results[key], done) for (model, _), done in results.items() if model == BY_PEERS)
        rows.append([*key, f"{score:.4f}", f"{typical:.0f}", f"{ratio:.2f}"])
    print_table(["Model", "Runtime", "Accuracy", "Texts a second", "Ratio to the fastest peer"], rows)
    return points


def main() -> None:
    points = {}
    for title in _TASKS.value:
        print(title, flush=True)
        points[title] = measure(*TASKS[title])
    if _PLOT.value:
        plot_students(points, Path(_PLOT.value))
