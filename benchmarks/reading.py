"""Reads a million rows in each format, beside pandas, and prints the time and the peak memory."""

import contextlib
import csv
import itertools
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet
from absl import flags
from contender import Job
from harness import (
    DATA,
    Worker,
    alternate,
    print_table,
    rounds,
)

from bert_tf.readers.layouts import DataFile
from bert_tf.readers.sources import Source

SEPARATORS = {".csv": ",", ".tsv": "\t"}

_ROWS = flags.DEFINE_integer("rows", 1_000_000, "Rows in each large file. A small one has a tenth.")


class Ours:
    def __init__(self, folder: Path) -> None:
        pass

    def count(self, path: Path) -> int:
        file = DataFile(Source(path))
        return sum(1 for _ in file.read(file.task()))

    def run(self, job: Job) -> Job:
        start = time.perf_counter()
        examples = self.count(Path(job["path"]))
        return {"seconds": time.perf_counter() - start, "examples": examples}


class Pandas(Ours):
    def count(self, path: Path) -> int:
        import pandas as pd

        if path.suffix in (".json", ".jsonl"):
            return len(pd.read_json(path, lines=path.suffix == ".jsonl"))
        return len(
            pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path, sep=SEPARATORS[path.suffix])
        )


def write_files(folder: Path, count: int) -> list[Path]:
    source = DataFile(Source(Path(DATA.value, "banking77/train.csv"))).read("classify")
    cycled = itertools.cycle([(" ".join(example.texts[0].split()), example.label) for example in source])
    rows = [
        {"id": number, "text": text, "label": label}
        for number, (text, label) in zip(range(count), cycled, strict=False)
    ]
    stem = folder / str(count)
    for suffix, separator in SEPARATORS.items():
        with stem.with_suffix(suffix).open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=separator)
            writer.writeheader()
            writer.writerows(rows)
    stem.with_suffix(".jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    stem.with_suffix(".json").write_text(json.dumps(rows))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), stem.with_suffix(".parquet"))
    return sorted(folder.glob(f"{count}.*"))


def measure(folder: Path, count: int) -> Iterator[list[object]]:
    for file in write_files(folder, count):
        with contextlib.ExitStack() as stack:
            workers = {
                name: stack.enter_context(Worker(sys.executable, "reading", name, folder))
                for name in ("Ours", "Pandas")
            }
            results = alternate(workers, [{"path": str(file)}] * rounds()).values()
        if any(done[0]["examples"] != count for done in results):
            sys.exit(f"{file.name} was not read whole")
        seconds = (f"{statistics.median(each['seconds'] for each in done):.1f}" for done in results)
        yield [file.suffix, f"{count:,}", *seconds, *(done[-1]["peak_megabytes"] for done in results)]


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        rows = (row for count in (_ROWS.value // 10, _ROWS.value) for row in measure(Path(temporary), count))
        print_table(["Format", "Rows", "Our seconds", "pandas' seconds", "Our peak MB", "pandas' peak MB"], rows)
