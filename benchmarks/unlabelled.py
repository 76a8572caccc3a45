"""What a few labelled rows gain from the other training texts: by `unlabelled=`, and by adapting the model first."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from absl import flags
from harness import print_table, rounds
from labelled import columns, draw_by_class, new_model, train_and_test

_MODEL = flags.DEFINE_string("model", "sentence-transformers/all-MiniLM-L6-v2", "The encoder.")
_SETS = flags.DEFINE_list("sets", ["banking77", "hwu64"], "The data sets.")
_ROWS = flags.DEFINE_integer("rows", 3, "Labelled rows of each class.")
_WAYS = flags.DEFINE_list("ways", ["plain", "spread", "adapted"], "Those to run.")
_STEPS = flags.DEFINE_integer("steps", None, "Of the adaptation, if not the default.")


def adapt(name: str, folder: Path) -> str:
    import bert_tf

    (corpus := folder / "texts.txt").write_text("\n\n".join(columns(train_and_test(name)[0])[0]))
    start, model = time.perf_counter(), bert_tf.Pretrainer.from_pretrained(_MODEL.value, seed=0)
    model.fit(corpus, max_steps=_STEPS.value)
    model.save_pretrained(folder / "adapted")
    print(f"Adapting took {time.perf_counter() - start:.0f} s.")
    return str(folder / "adapted")


def neighbours_alike(name: str, encoder: str) -> float:
    """The share of the test rows whose nearest other one has the same class."""
    import bert_tf

    texts, labels = map(np.array, columns(train_and_test(name)[1]))
    vectors = bert_tf.load(encoder, task="embed", normalize=True).predict(texts.tolist(), verbose=0)["embedding"]
    return float(np.mean(labels[(vectors @ vectors.T - 2 * np.eye(len(texts))).argmax(1)] == labels))


def accuracy(name: str, encoder: str, seed: int, spreads: bool) -> float:
    (train, test), model = train_and_test(name), new_model(name, encoder, seed)
    rows, unlabelled = draw_by_class(name, _ROWS.value, seed), columns(train)[0] if spreads else None
    model.fit(*columns(rows), unlabelled=unlabelled, seed=seed, calibrate=False, verbose=0)
    return model.score(*columns(test))["accuracy"]


def measure(name: str, way: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        encoder = adapt(name, Path(folder)) if way == "adapted" else _MODEL.value
        scores = [accuracy(name, encoder, seed, way == "spread") for seed in range(rounds())]
        return [name, way, f"{statistics.mean(scores):.3f}", f"{neighbours_alike(name, encoder):.3f}"]


def main() -> None:
    header = ["Data", "Way", "Fine-tuned accuracy", "Nearest neighbour alike, before fine-tuning"]
    print_table(header, (measure(name, way) for name in _SETS.value for way in _WAYS.value))
