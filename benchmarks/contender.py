"""A contender's own process: it reads a job a line from stdin, times it, and writes the result as a line.

A job has `batches` of texts and, for training, `labels` in the same shape. The peers' Python runs this too.
"""

import importlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Job = dict[str, Any]
Predict = Callable[[list[str]], Sequence[Sequence[float]]]
UNTIMED_STEPS = 2


class Predictor:
    """Times texts to probabilities. With several variants, it keeps the fastest on the job marked `trial`."""

    sorted_batches: tuple[int, ...] = (8, 32)  # The sizes to try, where a request may be sorted by length and split.

    def __init__(self, variants: dict[str, Predict]) -> None:
        self.variants = variants
        self.chosen, self.size = next(iter(variants)), max(self.sorted_batches, default=0)

    def run(self, job: Job) -> Job:
        if not job["trial"]:
            return self._time(self.chosen, self.size, job)
        if not job["may_sort"]:
            for variant in self.variants:  # Warms it up.
                self._time(variant, 0, {**job, "batches": [batch[:2] for batch in job["batches"]]})
        sizes = (job["may_sort"] and self.sorted_batches) or [self.size]
        tried = {(variant, size): self._time(variant, size, job) for variant in self.variants for size in sizes}
        self.chosen, self.size = min(tried, key=lambda setting: tried[setting]["seconds"])
        return tried[self.chosen, self.size]

    def lengths(self, texts: list[str]) -> list[int]:
        return list(map(len, texts))

    def _time(self, variant: str, size: int, job: Job) -> Job:
        predict, sorts = self.variants[variant], job["may_sort"] and size
        start = time.perf_counter()
        answers = [self._sorted(predict, batch, size) if sorts else predict(batch) for batch in job["batches"]]
        seconds = time.perf_counter() - start
        values = [float(value) for batch in answers for row in batch for value in row]
        setting = f"{variant}, {size} at a time" if sorts else variant
        return {"seconds": seconds, "examples": sum(map(len, answers)), "values": values, "variant": setting}

    def _sorted(self, predict: Predict, texts: list[str], size: int) -> list[Sequence[float]]:
        order = sorted(range(len(texts)), key=self.lengths(texts).__getitem__)
        parts = [predict([texts[row] for row in order[start : start + size]]) for start in range(0, len(order), size)]
        answers = dict(zip(order, (row for part in parts for row in part), strict=True))
        return [answers[row] for row in range(len(texts))]


def training_result(step_ends: list[float], job: Job, variant: str) -> Job:
    """The first steps hold tracing and allocation, and are left out for every contender."""
    examples = sum(map(len, job["batches"][UNTIMED_STEPS:]))
    return {"seconds": step_ends[-1] - step_ends[UNTIMED_STEPS - 1], "examples": examples, "variant": variant}


def process_megabytes(pid: int, field: str) -> int:
    """VmRSS is the memory now, and VmHWM its peak. `getrusage` would start a child's peak from its parent's."""
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) // 1024 if found else 0


def main(module: str, name: str, folder: str) -> None:
    # Libraries print to stdout, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    contender = getattr(importlib.import_module(module), name)(Path(folder))
    print(json.dumps({}), file=replies)
    for line in sys.stdin:
        result = contender.run(json.loads(line))
        peak_megabytes = process_megabytes(os.getpid(), "VmHWM")
        print(json.dumps({**result, "peak_megabytes": peak_megabytes}), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
