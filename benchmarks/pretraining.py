"""The train step beside transformers, the input pipeline alone, and `prepare`."""

import itertools
import json
import queue
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from absl import flags
from contender import Job, process_megabytes
from harness import (
    DATA,
    alternate,
    contenders,
    print_table,
    ratio_with_range,
    rounds,
)

import bert_tf

VOCABULARY = "google-bert/bert-base-uncased"
# The tokens in a batch, and the steps in a round.
SIZES = {"mini": (4096, 4), "base": (2048, 1)}
LENGTHS = (128, 512)

_CORPUS = flags.DEFINE_string("corpus", "wikipedia-en", "A folder of text files, under --data.")
_CASES = flags.DEFINE_list("cases", [*SIZES, "pipeline", "prepare"], "Which cases to run.")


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
    from bert_tf.pretraining.batches import SplitCorpus, training_batches
    from bert_tf.pretraining.prepared import PreparedCorpus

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


def time_step(folder: Path, tokenizer: object, size: str, length: int) -> list[object]:
    tokens, steps = SIZES[size]
    recipe = {"batch_size": tokens // length, "short_length": length, "max_length": length, "max_steps": 10**6}
    bert_tf.Pretrainer.from_scratch(tokenizer, size=size).save_pretrained(folder / "model")
    (folder / "recipe.json").write_text(json.dumps(recipe | {"seed": 0, "xla": size == "mini"}))
    stream = (unpacked(*batch) for batch in batches(folder.parent / "corpus", **recipe).as_numpy_iterator())
    jobs = [{"steps": list(itertools.islice(stream, steps if number else 2))} for number in range(rounds() + 1)]
    with contenders(folder, "pretraining.Ours", ["peers.Pretraining"]) as workers:
        both = [results[1:] for results in alternate(workers, jobs).values()]  # The first holds tracing.
    real = [sum(len(example["input_ids"]) for step in job["steps"] for example in step) for job in jobs[1:]]
    speeds = (np.median(np.divide(real, [each["seconds"] for each in results])) for results in both)
    return [size, length, *(f"{typical:,.0f}" for typical in speeds), ratio_with_range(*both)]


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


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        folder, tokenizer = Path(temporary), bert_tf.Tokenizer.from_pretrained(VOCABULARY)
        bert_tf.prepare(Path(DATA.value, _CORPUS.value), folder / "corpus", tokenizer)
        if "prepare" in _CASES.value:
            for case in (("articles", 1), ("articles", 10), ("one line", 10, True)):
                print(time_prepare(folder, *case), flush=True)
        for length in LENGTHS if "pipeline" in _CASES.value else ():
            print(time_pipeline(folder / "corpus", length), flush=True)
        cases = itertools.product([size for size in SIZES if size in _CASES.value], LENGTHS)
        rows = (time_step(folder / f"{size}-{length}", tokenizer, size, length) for size, length in cases)
        print_table(["Size", "Length", "Our tokens a second", "transformers", "Ratio: median (range)"], rows)
