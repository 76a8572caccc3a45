"""`make benchmark-stock`: an export's graph as stock TF Serving has it, beside the same with our loader's kernels."""

import statistics
import tempfile
import time
from pathlib import Path

import texts
from absl import app
from places import DATA

import bert_tf
from bert_tf.cli.startup import start_quietly

ROUNDS = 4  # The first is not timed.


def main(_: list[str]) -> None:
    start_quietly()
    from bert_tf.checkpoints.graph_model import DEFAULT_SIGNATURE, GraphModel
    from bert_tf.data.texts import strings

    sentences = strings(texts.column(Path(DATA.value) / "sms_spam/spam.csv")[:32], "text")
    model = bert_tf.TextClassifier.from_pretrained("google-bert/bert-base-uncased", labels=["0", "1"])

    def seconds(graph: GraphModel, rows: int) -> float:
        start = time.perf_counter()
        for first in range(0, len(sentences), rows):
            graph.run(DEFAULT_SIGNATURE, {"text": sentences[first : first + rows]})
        return time.perf_counter() - start

    for precision in ("float32", "bfloat16"):
        with tempfile.TemporaryDirectory() as temporary:
            folder = model.export(temporary, precision, sentences, max_loss=1)
            ours, stock = GraphModel(folder), GraphModel(folder, fuse=False)
        for rows in (32, 1):
            ratios = [seconds(ours, rows) / seconds(stock, rows) for _ in range(ROUNDS)][1:]
            print(f"{precision}, {rows} at a time: {statistics.median(ratios):.2f} of our speed", flush=True)


if __name__ == "__main__":
    app.run(main)
