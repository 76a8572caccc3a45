"""What all benchmarks share: their places, the peers' processes, alternating rounds, and tables."""

import contextlib
import dataclasses
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from absl import flags
from contender import Job

ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 1e-4

DATA = flags.DEFINE_string("data", str(ROOT.parent / "shared" / "data"), "The folder with the data sets.")
MODELS = flags.DEFINE_string("models", str(ROOT / "runs" / "accuracy"), "Where the accuracy runs are kept.")
_PEER_PYTHON = flags.DEFINE_string("peer_python", None, "The peers' Python. By default, .venv-peers is built.")
_ROUNDS = flags.DEFINE_integer("rounds", None, "Timed rounds. By default, as many as docs/performance.md says.")


def rounds(default: int = 3) -> int:
    return _ROUNDS.value or default


def peer_python() -> str:
    if not _PEER_PYTHON.value:
        subprocess.run(["make", "--silent", "--directory", ROOT, ".venv-peers/installed"], check=True)
    return _PEER_PYTHON.value or str(ROOT / ".venv-peers" / "bin" / "python")


class Worker:
    """The class `name` of a benchmark's `module`, in a process of its own. Calling it runs a job."""

    def __init__(self, python: str, module: str, name: str, folder: Path) -> None:
        self._log = folder / f"{name}.log"
        with self._log.open("w") as log:
            command = [python, ROOT / "benchmarks" / "contender.py", module, name, str(folder)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self._reply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def __call__(self, job: Job) -> Job:
        time.sleep(0.2)  # Lets the threads of the contender before stop spinning.
        print(json.dumps(job), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Job:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self._log.stem} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)


@contextlib.contextmanager
def contenders(folder: Path, ours: str, peers: Iterable[str]) -> Iterator[dict[str, Worker]]:
    """Ours comes first. Each is given as `module.Class`, and goes by the name of its class."""
    with contextlib.ExitStack() as stack:
        homes = [(sys.executable, *ours.split(".")), *((peer_python(), *peer.split(".")) for peer in peers)]
        yield {home[2]: stack.enter_context(Worker(*home, folder)) for home in homes}


def alternate(workers: Mapping[Hashable, Callable[[Job], Job]], jobs: Iterable[Job]) -> dict[Hashable, list[Job]]:
    """Every worker does every job, in an order that reverses from one job to the next."""
    results: dict[Hashable, list[Job]] = {name: [] for name in workers}
    for number, job in enumerate(jobs):
        for name in list(workers)[:: -1 if number % 2 else 1]:
            results[name].append(workers[name](job))
    return results


def timed(function: Callable[[Job], object]) -> Callable[[Job], Job]:
    """A worker in this process."""

    def run(job: Job) -> Job:
        start = time.perf_counter()
        function(job)
        return {"seconds": time.perf_counter() - start}

    return run


def ratio_with_range(ours: list[Job], theirs: list[Job]) -> str:
    ratios = [other["seconds"] / own["seconds"] for own, other in zip(ours, theirs, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, each row as soon as it is known."""
    print("\n| " + " | ".join(header) + " |\n" + "| --- " * len(header) + "|", flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    rows: int  # In a request.
    requests: int  # In a round. Each round takes the next rows of the file.
    is_long: bool = False
    may_sort: bool = False

    def job(self, rows: list[str], number: int, trial: bool = False) -> Job:
        starts = range(number * self.requests * self.rows, (number + 1) * self.requests * self.rows, self.rows)
        batches = [[rows[(start + row) % len(rows)] for row in range(self.rows)] for start in starts]
        return {"batches": batches, "may_sort": self.may_sort, "trial": trial}


class Measured(NamedTuple):
    ratios: dict[str, float]  # Our speed over each peer's.
    speed: float
    seconds: float

    @property
    def fastest_peer(self) -> str:
        return min(self.ratios, key=self.ratios.__getitem__)


def speed(result: Job) -> float:
    return result["examples"] / result["seconds"]


def median_ratio(ours: list[Job], theirs: list[Job]) -> float:
    return statistics.median(other["seconds"] / own["seconds"] for own, other in zip(ours, theirs, strict=True))


def accuracy(results: list[Job], labels: list[int]) -> float:
    return float(np.mean(_values(results).reshape(len(labels), -1).argmax(1) == labels))


def _values(results: list[Job]) -> np.ndarray:
    return np.concatenate([result["values"] for result in results])


def run_case(
    case: Case, sets: dict[str, list[str]], workers: dict[str, Worker], count: int, finalists: int, is_exact: bool
) -> dict[str, Measured]:
    """The first worker is ours. An untimed trial on other rows settles each peer's best setting, and which go on."""
    last_rows = [text for rows in zip(*(rows[::-1] for rows in sets.values()), strict=False) for text in rows]
    trial = (dataclasses.replace(case, rows=case.rows // 2) if case.may_sort else case).job(last_rows, 0, True)
    tried = {name: worker(trial) for name, worker in workers.items()}
    print(f"{case.title}. Trial:", *(f"{name} ({each['variant']}) {speed(each):.1f};" for name, each in tried.items()))
    own_name, *peers = workers
    peers = sorted(peers, key=lambda name: -speed(tried[name]))[:finalists]
    chosen, measured = {name: workers[name] for name in (own_name, *peers)}, {}
    for title, rows in sets.items():
        results = alternate(chosen, [case.job(rows, number) for number in range(count)])
        ours = results.pop(own_name)
        gaps = {name: np.abs(_values(ours) - _values(theirs)).max() for name, theirs in results.items()}
        for name, gap in gaps.items():
            if is_exact and gap > TOLERANCE:
                sys.exit(f"{name}'s answers differ from ours by {gap:.2g}, so the times cannot be compared")
        ratios = {name: median_ratio(ours, theirs) for name, theirs in results.items()}
        measured[title] = Measured(ratios, statistics.median(map(speed, ours)), sum(each["seconds"] for each in ours))
        times = (f"{ratio:.2f} times {name} (answers within {gaps[name]:.1g});" for name, ratio in ratios.items())
        print(f"  {title}: {measured[title].speed:.1f} a second;", *times, flush=True)
    return measured
