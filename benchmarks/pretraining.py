"""`make benchmark-pretraining`: the train step beside transformers, the input pipeline alone, and `prepare`."""

import itertools
import json
import queue
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from absl import app, flags
from places import DATA, PEER_PYTHON
from timing import Job, process_megabytes
from worker import Worker

import bert_tf
from bert_tf.cli.startup import start_quietly

VOCABULARY = "google-bert/bert-base-uncased"
# The tokens in a batch, and the steps in a round.
SIZES = {"mini": (4096, 4), "base": (2048, 1)}
LENGTHS = (128, 512)

_CORPUS = flags.DEFINE_string("corpus", "wikipedia-en", "A folder of text files, under --data.")
_CASES = flags.DEFINE_list("cases", [*SIZES, "pipeline", "prepare"], "Which cases to run.")
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Timed rounds of the train step.")


class Ours:
    """`fit()` runs in a thread, and waits before each step until it is its turn."""

    def __init__(self, folder: Path) -> None:
        import keras

        self._turns, self._ends = queue.Queue(), queue.Queue()
        gate = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: self._turns.get(),
            on_train_batch_end=lambda batch, logs: self._ends.put(None),
        )
        model = bert_tf.Pretrainer.from_pretrained(folder / "model", **json.loads((folder / "recipe.json").read_text()))
        options = {"callbacks": [gate], "verbose": False}
        threading.Thread(target=model.fit, args=[folder.parent / "corpus"], kwargs=options, daemon=True).start()

    def run(self, job: Job) -> Job:
        start = time.perf_counter()
        for _ in job["steps"]:
            self._turns.put(None)
            self._ends.get(timeout=600)  # In case the thread has failed.
        return {"seconds": time.perf_counter() - start}


def batches(corpus: Path, **settings: object):
    from bert_tf.pretraining.batches import training_batches
    from bert_tf.pretraining.prepared import PreparedCorpus
    from bert_tf.pretraining.stream import SplitCorpus

    prepared = PreparedCorpus(corpus)
    return training_batches(SplitCorpus(prepared), prepared.tokenizer, bert_tf.PretrainingRecipe(**settings), 0)


def unpacked(features: dict, targets: dict) -> list[dict]:
    """A batch's examples, already masked, as transformers takes them."""
    labels, real = np.full(features["token_ids"].shape, -100), targets["mlm"] >= 0
    labels[np.nonzero(real)[0], features["positions"][real]] = targets["mlm"][real]
    grids = {"input_ids": features["token_ids"], "token_type_ids": features["segment_ids"], "labels": labels}
    return [
        {name: grid[row][ids == number + 1].tolist() for name, grid in grids.items()}
        | {"next_sentence_label": int(targets["nsp"][row, number])}
        for row, ids in enumerate(features["example_ids"])
        for number in range(ids.max())
    ]


def time_step(folder: Path, tokenizer: object, size: str, length: int) -> str:
    tokens, steps = SIZES[size]
    recipe = {"batch_size": tokens // length, "short_length": length, "max_length": length, "max_steps": 10**6}
    bert_tf.Pretrainer.from_scratch(tokenizer, size=size).save_pretrained(folder / "model")
    (folder / "recipe.json").write_text(json.dumps(recipe | {"seed": 0, "xla": size == "mini"}))
    stream = (unpacked(*batch) for batch in batches(folder.parent / "corpus", **recipe).as_numpy_iterator())
    speeds: dict[Worker, list[float]] = {}
    with (
        Worker(sys.executable, "pretraining", "Ours", folder) as ours,
        Worker(PEER_PYTHON.value, "peers", "Pretraining", folder) as peer,
    ):
        for number in range(_ROUNDS.value + 1):  # The first holds tracing and allocation.
            job = {"steps": list(itertools.islice(stream, steps if number else 2))}
            real = sum(len(example["input_ids"]) for step in job["steps"] for example in step)
            for worker in (ours, peer)[:: -1 if number % 2 else 1]:
                speeds.setdefault(worker, []).append(real / worker.run(job)["seconds"])
    own, theirs = speeds[ours][1:], speeds[peer][1:]
    ratios = np.divide(own, theirs)
    spread = f"{np.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    return f"| {size} | {length} | {statistics.median(own):,.0f} | {statistics.median(theirs):,.0f} | {spread} |"


def time_pipeline(corpus: Path, length: int) -> str:
    stream = batches(corpus, batch_size=32768 // length, short_length=length, max_length=length).take(400)
    start = time.process_time()
    fills = [features["padding_mask"].mean() for features, _ in stream.as_numpy_iterator()]
    speed = sum(fills) * 32768 / (time.process_time() - start)
    return f"Pipeline at {length}: {speed:,.0f} tokens a second of CPU time; {np.mean(fills):.1%} of slots are filled"


def time_prepare(folder: Path, title: str, copies: int, one_line: bool = False) -> str:
    text = b"".join(file.read_bytes() for file in sorted(Path(DATA.value, _CORPUS.value).iterdir()))
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        with (file := Path(temporary, "text")).open("wb") as output:
            output.writelines([b"Start. " + text.replace(b"\n", b" ") if one_line else text] * copies)
        command = [Path(sys.executable).with_name("bert-tf"), "prepare", "--corpus", file, "--out", f"{file}.out"]
        start = time.perf_counter()
        process = subprocess.Popen([*command, "--vocab", folder / "corpus"], stdout=subprocess.DEVNULL)
        peak = 0
        while process.poll() is None:
            peak = max(peak, process_megabytes(process.pid, "VmHWM"))
            time.sleep(0.05)
        seconds, megabytes = time.perf_counter() - start, file.stat().st_size / 1e6
    if process.returncode:
        sys.exit("prepare failed")
    return f"prepare, {title}, {megabytes:.0f} MB: {megabytes / seconds:.1f} MB/s, peak {peak} MB"


def main(_: list[str]) -> None:
    start_quietly()
    with tempfile.TemporaryDirectory() as temporary:
        folder, tokenizer = Path(temporary), bert_tf.Tokenizer.from_pretrained(VOCABULARY)
        bert_tf.prepare(Path(DATA.value, _CORPUS.value), folder / "corpus", tokenizer)
        if "prepare" in _CASES.value:
            for case in (("articles", 1), ("articles", 10), ("one line", 10, True)):
                print(time_prepare(folder, *case), flush=True)
        for length in LENGTHS if "pipeline" in _CASES.value else ():
            print(time_pipeline(folder / "corpus", length), flush=True)
        print("| Size | Length | Our tokens/s | transformers | Ratio: median (range) |\n" + "| --- " * 5 + "|")
        for size, length in itertools.product([size for size in SIZES if size in _CASES.value], LENGTHS):
            print(time_step(folder / f"{size}-{length}", tokenizer, size, length), flush=True)


if __name__ == "__main__":
    app.run(main)
