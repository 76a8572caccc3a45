"""One contender in a process of its own: reads a job a line from stdin, and writes its result as a line."""

import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Self

from timing import Job, process_megabytes


class Worker:
    def __init__(self, python: str, module: str, name: str, folder: Path) -> None:
        self._log = folder / f"{name}.log"
        with self._log.open("w") as log:
            command = [python, __file__, module, name, str(folder)]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
        self._reply()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def run(self, job: Job) -> Job:
        time.sleep(0.2)  # Lets the threads of the contender before stop spinning.
        print(json.dumps(job), file=self._process.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Job:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"{self._log.stem} failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)


def alternate(workers: dict[str, Worker], jobs: list[Job]) -> dict[str, list[Job]]:
    """Every worker does every job, in an order that reverses from one job to the next."""
    results: dict[str, list[Job]] = {name: [] for name in workers}
    for number, job in enumerate(jobs):
        for name in list(workers)[:: -1 if number % 2 else 1]:
            results[name].append(workers[name].run(job))
    return results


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
