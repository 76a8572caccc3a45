"""`make benchmark ARGS="NAME FLAGS"` runs one benchmark. `NAME --help` lists its flags."""

import ast
import importlib
import sys
from pathlib import Path

from absl import app, flags

from bert_tf.cli.main import start_tensorflow

NAMES = (
    *("classification", "stock", "lite", "students", "tasks", "fitting", "pretraining", "gpu", "retrieval", "reading"),
    *("serving", "soak", "limits", "accuracy", "few_shot", "defaults", "precisions", "releases", "long_text"),
    *("unlabelled", "routes", "on_device"),
)


def usage() -> str:
    summaries = {name: ast.get_docstring(ast.parse(Path(__file__).with_stem(name).read_text())) for name in NAMES}
    return "\n".join([__doc__, "", *(f"  {name:16}{summaries[name].splitlines()[0]}" for name in NAMES)])


if __name__ == "__main__":
    name, *arguments = sys.argv[1:] or [""]
    if name not in NAMES:
        sys.exit(usage())
    benchmark = importlib.import_module(name)
    if "--help" in arguments:
        print(benchmark.__doc__, *map(flags.FLAGS.module_help, (name, "harness")), sep="\n")
    else:
        app.run(lambda _: start_tensorflow() or benchmark.main(), argv=[name, *arguments])
