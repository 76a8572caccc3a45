"""Times the steps that gpu.py wrote, through JAX, beside transformers on PyTorch. Give it the cases' folders.

It needs jax, torch, transformers and absl-py, but neither TensorFlow nor bert-tf.
"""

import contextlib
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from contender import Job
from harness import Worker, alternate, print_table, speed

ROUNDS, WARM_UPS = 5, 3  # A CUDA graph is recorded on a shape's third run.
_ALIAS = re.compile(r"parameter_number = (\d+) : i64}, output_index = array<i64: (\d+)>")


class Ours:
    def __init__(self, folder: Path) -> None:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The peer shares the card.
        import jax
        import jax.extend

        jax.config.update("jax_enable_x64", True)  # For the count of steps.
        self._steps, arrays = json.loads((folder / "steps.json").read_text()), np.load(folder / "arrays.npz")
        backend, options = jax.extend.backend.get_backend(), jax.extend.backend.get_compile_options(1, 1)
        self._programs = {}
        for name in set(self._steps["programs"]):
            text = (folder / name).read_text()
            changed = [(int(given) - self._steps["inputs"], int(result)) for given, result in _ALIAS.findall(text)]
            self._programs[name] = backend.compile_and_load(text, backend.devices()[:1], options), changed
        draw = np.random.default_rng(0).standard_normal
        self._state = [
            jax.device_put(arrays[key] if (key := f"state/{place}") in arrays else draw(shape, np.float32) * deviation)
            for place, (shape, deviation) in enumerate(self._steps["state"])
        ]
        self._batches = [
            [jax.device_put(arrays[f"batch/{number}/{place}"]) for place in range(self._steps["inputs"])]
            for number in range(len(self._steps["programs"]))
        ]

    def run(self, job: Job) -> Job:
        start = time.perf_counter()
        for name, batch in zip(self._steps["programs"], self._batches, strict=True):
            program, changed = self._programs[name]
            results = program.execute([*batch, *self._state])
            for place, result in changed:
                self._state[place] = results[result]
        loss = float(results[self._steps["logs"].index("loss")])  # The mean of all steps so far.
        return {"seconds": time.perf_counter() - start, "examples": sum(self._steps["tokens"]), "loss": loss}


class Compiled:
    """bfloat16, SDPA, `torch.compile` and fused AdamW. Its batches are on the card beforehand, as ours are."""

    mode = "default"

    def __init__(self, folder: Path) -> None:
        import torch
        import transformers

        steps = json.loads((folder / "examples.json").read_text())
        is_pretraining = "next_sentence_label" in steps[0][0]
        kind = transformers.BertForPreTraining if is_pretraining else transformers.BertForSequenceClassification
        self._model = kind(transformers.BertConfig(attn_implementation="sdpa")).cuda().train()
        self._optimizer = torch.optim.AdamW(self._model.parameters(), 1e-5, fused=True)
        self._loss = torch.compile(lambda batch: self._model(**batch).loss, mode=self.mode)
        self._tokens = sum(len(example["input_ids"]) for examples in steps for example in examples)
        self._batches = [{name: torch.tensor(grid).cuda() for name, grid in _padded(each).items()} for each in steps]
        if len({batch["input_ids"].shape for batch in self._batches}) > 1:
            for grid in (grid for batch in self._batches for grid in batch.values() if grid.ndim == 2):
                torch._dynamo.maybe_mark_dynamic(grid, 1)

    def run(self, job: Job) -> Job:
        import torch

        start = time.perf_counter()
        for batch in self._batches:
            with torch.autocast("cuda", torch.bfloat16):
                loss = self._loss(batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()
        last = loss.item()
        return {"seconds": time.perf_counter() - start, "examples": self._tokens, "loss": last}


class CompiledWithCudaGraphs(Compiled):
    mode = "reduce-overhead"


def _padded(examples: list[dict]) -> dict[str, list]:
    """To a multiple of 8, which suits the matrix units."""
    width = -(-max(len(example["input_ids"]) for example in examples) // 8) * 8
    columns = {name: [example[name] for example in examples] for name in examples[0]}
    columns["attention_mask"] = [[1] * len(ids) for ids in columns["input_ids"]]
    return {
        name: [row + [-100 * (name == "labels")] * (width - len(row)) if isinstance(row, list) else row for row in rows]
        for name, rows in columns.items()
    }


def measure(folder: Path) -> Iterator[list[str]]:
    def started(name: str) -> Worker:
        worker = stack.enter_context(Worker(sys.executable, "gpu_run", name, folder))
        for _ in range(WARM_UPS):
            worker({})
        return worker

    names = ["Ours", "Compiled", "CompiledWithCudaGraphs"]
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as compiling:
            workers = dict(zip(names, compiling.map(started, names), strict=True))
        results = alternate(workers, [{}] * ROUNDS)
    for name, done in results.items():
        if not np.isfinite(done[-1]["loss"]):
            sys.exit(f"the loss of {name} is not finite")
        ratios = [speed(ours) / speed(theirs) for ours, theirs in zip(results["Ours"], done, strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        yield [folder.name, name, f"{statistics.median(map(speed, done)):,.0f}", ratio, f"{done[-1]['loss']:.3f}"]


if __name__ == "__main__":
    rows = (row for folder in sys.argv[1:] for row in measure(Path(folder)))
    print_table(["Case", "Contender", "Real tokens a second", "Our ratio", "Loss"], rows)
