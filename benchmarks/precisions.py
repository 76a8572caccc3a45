"""What each lower precision loses, with the models that the `accuracy` benchmark has trained."""

import random
import tempfile
from pathlib import Path

from absl import flags
from harness import (
    DATA,
    MODELS,
)

import bert_tf
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source

CALIBRATING_ROWS = 96
# A run of accuracy.py, the file that calibrates, the file that scores, its metric, and the most rows to score.
TASKS = {
    "sst2": ("glue/SST-2/test.tsv", "glue/SST-2/dev.tsv", "accuracy", 872),
    "mrpc_lora": ("glue/MRPC/test.tsv", "glue/MRPC/dev.tsv", "accuracy", 408),
    "conll": ("conll2003/eng.train", "conll2003/eng.testa", "f1", 2000),
    "squad": ("squad/train-v1.1-part.json", "squad/dev-v1.1.json", "f1", 1000),
}

_TASKS = flags.DEFINE_list("tasks", list(TASKS), "Which tasks to run.")
_EXPORTS = flags.DEFINE_list("exports", ["saved_model:bfloat16", "saved_model:int8", "tflite:int8"], "Which to make.")


def sample(model: object, file: str, labelled: bool, count: int) -> tuple[list, list]:
    examples = list(read_examples(model.task.name, Source(Path(DATA.value) / file), labelled))
    examples = random.Random(0).sample(examples, min(count, len(examples)))
    return [example.texts for example in examples], [example.label for example in examples]


def main() -> None:
    for name in _TASKS.value:
        calibrating, scoring, metric, count = TASKS[name]
        model = bert_tf.load(Path(MODELS.value) / name)
        texts, dev = sample(model, calibrating, False, CALIBRATING_ROWS)[0], sample(model, scoring, True, count)
        print(f"{name}, float32: {metric} {model.score(*dev)[metric]:.4f}, {model.count_params() * 4e-6:.0f} MB")
        for kind in _EXPORTS.value:
            form, precision = kind.split(":")
            with tempfile.TemporaryDirectory() as temporary:
                folder = model.export(Path(temporary, "export"), precision, texts, max_loss=1, format=form)
                size = sum(file.stat().st_size for file in folder.rglob("*")) / 1e6
                print(f"  {kind}: {bert_tf.load(folder).score(*dev)[metric]:.4f}, {size:.0f} MB", flush=True)
