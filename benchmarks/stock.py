"""The graphs of a portable and a fused export as stock TF Serving has them, beside what our loader makes of one."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import texts
from harness import DATA, alternate, print_table, ratio_with_range, rounds, timed

import bert_tf
from bert_tf.hardware import BFLOAT16_FEATURES, cpu_has
from bert_tf.schema.inputs import strings
from bert_tf.schema.task import DEFAULT_SIGNATURE


def measure() -> Iterator[list[object]]:
    from bert_tf.runtime.saved_model import GraphModel

    sentences = strings(texts.column(Path(DATA.value) / "sms_spam/spam.csv")[:32], "text")
    model = bert_tf.TextClassifier.from_pretrained("google-bert/bert-base-uncased", labels=["0", "1"])

    def run(graph: GraphModel, job: dict[str, int]) -> None:
        for first in range(0, len(sentences), job["rows"]):
            graph.run(DEFAULT_SIGNATURE, {"text": sentences[first : first + job["rows"]]})

    for precision in ["float32", *["bfloat16"] * cpu_has(BFLOAT16_FEATURES)]:
        with tempfile.TemporaryDirectory() as temporary:
            portable, fused = (
                model.export(temporary, precision, sentences, max_loss=1, fused=f) for f in (False, True)
            )
            # As serving/deploy/ runs it: with the size checks, and one thread between ops.
            loaded = [
                GraphModel(portable),
                *(GraphModel(each, inter_op_threads=1, fuse=False) for each in (portable, fused)),
            ]
        ours, _, theirs = (graph.run(DEFAULT_SIGNATURE, {"text": sentences})["probabilities"] for graph in loaded)
        graphs = {graph: timed(functools.partial(run, graph)) for graph in loaded}
        for rows in (32, 1):
            own, *others = alternate(graphs, [{"rows": rows}] * (rounds(7) + 1)).values()  # The first is not timed.
            shares = (ratio_with_range(each[1:], own[1:]) for each in others)
            yield [precision, rows, *shares, f"{abs(ours - theirs).max():.1g}"]


def main() -> None:
    header = ["Precision", "Rows at a time", "Portable: share of our loader's speed", "Fused", "Its answers differ by"]
    print_table(header, measure())
