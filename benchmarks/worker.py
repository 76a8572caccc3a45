"""One contender in a process of its own: reads a job a line from stdin, and writes its result as a line."""

import importlib
import json
import os
import resource
import sys
from pathlib import Path


def main(module: str, name: str, folder: str) -> None:
    # Libraries print to stdout, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    contender = getattr(importlib.import_module(module), name)(Path(folder))
    print(json.dumps({}), file=replies)
    for line in sys.stdin:
        result = contender.run(json.loads(line))
        peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(json.dumps({**result, "peak_megabytes": peak_megabytes}), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
