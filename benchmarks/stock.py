"""An export's graph as stock TF Serving has it, beside the same with our loader's kernels."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import texts
from harness import DATA, alternate, median_ratio, print_table, rounds, timed

import bert_tf
from bert_tf.schema.inputs import strings
from bert_tf.schema.task import DEFAULT_SIGNATURE


def measure() -> Iterator[list[object]]:
    from bert_tf.runtime.saved_model import GraphModel

    sentences = strings(texts.column(Path(DATA.value) / "sms_spam/spam.csv")[:32], "text")
    model = bert_tf.TextClassifier.from_pretrained("google-bert/bert-base-uncased", labels=["0", "1"])

    def run(graph: GraphModel, job: dict[str, int]) -> None:
        for first in range(0, len(sentences), job["rows"]):
            graph.run(DEFAULT_SIGNATURE, {"text": sentences[first : first + job["rows"]]})

    for precision in ("float32", "bfloat16"):
        with tempfile.TemporaryDirectory() as temporary:
            folder = model.export(temporary, precision, sentences, max_loss=1)
            graphs = {fuse: timed(functools.partial(run, GraphModel(folder, fuse=fuse))) for fuse in (True, False)}
        for rows in (32, 1):
            results = alternate(graphs, [{"rows": rows}] * (rounds() + 1))  # The first is not timed.
            yield [precision, rows, f"{median_ratio(results[False][1:], results[True][1:]):.2f}"]


def main() -> None:
    print_table(["Precision", "Rows at a time", "Share of our loader's speed"], measure())
