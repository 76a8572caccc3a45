"""How every contender is timed. A job has `batches` of texts and, for training, `labels` in the same shape."""

import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

Job = dict[str, Any]
Predict = Callable[[list[str]], Sequence[Sequence[float]]]
UNTIMED_STEPS = 2


class Predictor:
    """Times texts to probabilities. With several variants, it keeps the fastest on the job marked `trial`."""

    def __init__(self, variants: dict[str, Predict]) -> None:
        self.variants = variants
        self.chosen = next(iter(variants))

    def run(self, job: Job) -> Job:
        if job["trial"]:
            self.chosen = min(self.variants, key=lambda name: min(self._time(name, job)["seconds"] for _ in range(2)))
            return {}
        return self._time(self.chosen, job)

    def _time(self, variant: str, job: Job) -> Job:
        start = time.perf_counter()
        answers = [self.variants[variant](batch) for batch in job["batches"]]
        seconds = time.perf_counter() - start
        values = [float(value) for batch in answers for row in batch for value in row]
        return {"seconds": seconds, "examples": sum(map(len, answers)), "values": values, "variant": variant}


def training_result(step_ends: list[float], job: Job, variant: str) -> Job:
    """The first steps hold tracing and allocation, and are left out for every contender."""
    examples = sum(map(len, job["batches"][UNTIMED_STEPS:]))
    return {"seconds": step_ends[-1] - step_ends[UNTIMED_STEPS - 1], "examples": examples, "variant": variant}


def process_megabytes(pid: int, field: str) -> int:
    """VmRSS is the memory now, and VmHWM its peak. `getrusage` would start a child's peak from its parent's."""
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) // 1024 if found else 0
