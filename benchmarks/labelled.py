"""Labelled data sets, draws from them, and the two models that the defaults are compared with."""

import collections
import csv
import functools
import random
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import DATA

Rows = list[tuple]  # Of a text, or a list of words, and its label.
TEST_ROWS = 3080


class DataSet(NamedTuple):
    task: str
    train: str
    test: str

    @property
    def metric(self) -> str:
        return "accuracy" if self.task == "classify" else "f1"


SETS = {
    "banking77": DataSet("classify", "banking77/train.csv", "banking77/test.csv"),
    "hwu64": DataSet("classify", "hwu64/train.csv", "hwu64/test.csv"),
    "ag_news": DataSet("classify", "ag_news/test.csv", "ag_news/test.csv"),
    "sst2": DataSet("classify", "glue/SST-2/train.tsv", "glue/SST-2/dev.tsv"),
    "conll": DataSet("tag", "conll2003/eng.train", "conll2003/eng.testa"),
    "wnut": DataSet("tag", "wnut17/wnut17train.conll", "wnut17/emerging.dev.conll"),
    "goemotions": DataSet("multi_label", "goemotions/train.tsv", "goemotions/dev.tsv"),
}


@functools.cache
def train_and_test(name: str) -> tuple[Rows, Rows]:
    """AG News has one file here, whose first 1,500 rows are the test set."""
    task, *files = SETS[name]
    train, test = (_read(task, Path(DATA.value, file)) for file in files)
    train, test = (train[1500:], test[:1500]) if files[0] == files[1] else (train, test)
    return train, random.Random(0).sample(test, min(TEST_ROWS, len(test)))


def _read(task: str, file: Path) -> Rows:
    from bert_tf.readers.layouts import read_examples
    from bert_tf.readers.sources import Source

    if file.parent.name == "ag_news":
        return [(f"{title} {text}", label) for label, title, text in csv.reader(file.read_text().splitlines())]
    if file.parent.name == "goemotions":
        rows = (line.split("\t") for line in file.read_text().splitlines())
        return [(text, labels.split(",")) for text, labels, *_ in rows]
    return [(each.texts if task == "tag" else each.texts[0], each.label) for each in read_examples(task, Source(file))]


def draw(name: str, count: int, seed: int) -> Rows:
    train = train_and_test(name)[0]
    return random.Random(seed).sample(train, min(count, len(train)))


def draw_by_class(name: str, count: int, seed: int) -> Rows:
    classes, chance = collections.defaultdict(list), random.Random(seed)
    for row in train_and_test(name)[0]:
        classes[row[1]].append(row)
    return [row for rows in classes.values() for row in chance.sample(rows, count)]


def columns(rows: Rows) -> tuple[list, list]:
    return [text for text, _ in rows], [label for _, label in rows]


def new_model(name: str, encoder: str, seed: int):
    import keras

    from bert_tf.readers.sources import Example
    from bert_tf.schema import task_row

    row = task_row(SETS[name].task)
    keras.utils.set_random_seed(seed)
    examples = [Example(line, *each) for line, each in enumerate(train_and_test(name)[0])]
    return row.model_type().from_pretrained(encoder, row.schema.labels_for(examples, [], [], []))


def frozen_regression(name: str, encoder: str) -> Callable[[Rows], float]:
    """From training rows to the test accuracy of logistic regression on normalized mean embeddings, at its best."""
    from sklearn.linear_model import LogisticRegression

    import bert_tf

    embedder = bert_tf.TextEmbedder.from_pretrained(encoder, pooling="mean", normalize=True)

    def embedded(rows: Rows) -> tuple[np.ndarray, list]:
        texts, labels = columns(rows)
        return embedder.predict(texts, verbose=0)["embedding"], labels

    test = embedded(train_and_test(name)[1])

    def accuracy(rows: Rows) -> float:
        train = embedded(rows)
        probes = (LogisticRegression(alpha=alpha, max_iter=1000) for alpha in (1, 0.1, 0.01, 0.001))
        return max(probe.fit(*train).score(*test) for probe in probes)

    return accuracy
