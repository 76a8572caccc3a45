"""A kind of request, and how ours is timed on it beside the peers."""

import dataclasses
import statistics
import sys
from typing import NamedTuple

import numpy as np
from timing import Job
from worker import Worker, alternate

TOLERANCE = 1e-4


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
    case: Case, sets: dict[str, list[str]], workers: dict[str, Worker], rounds: int, finalists: int, is_exact: bool
) -> dict[str, Measured]:
    """The first worker is ours. An untimed trial on other rows settles each peer's best setting, and which go on."""
    last_rows = [text for rows in zip(*(rows[::-1] for rows in sets.values()), strict=False) for text in rows]
    trial = (dataclasses.replace(case, rows=case.rows // 2) if case.may_sort else case).job(last_rows, 0, True)
    tried = {name: worker.run(trial) for name, worker in workers.items()}
    print(f"{case.title}. Trial:", *(f"{name} ({each['variant']}) {speed(each):.1f};" for name, each in tried.items()))
    own_name, *peers = workers
    peers = sorted(peers, key=lambda name: -speed(tried[name]))[:finalists]
    chosen, measured = {name: workers[name] for name in (own_name, *peers)}, {}
    for title, rows in sets.items():
        results = alternate(chosen, [case.job(rows, number) for number in range(rounds)])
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
