"""What the commands do with a user's table: read it, run a model over it and score the answers."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tqdm
from absl import flags, logging

from bert_tf.cli.commands import typed_flags
from bert_tf.data.columns import ColumnChoice
from bert_tf.data.examples import Example, read_examples
from bert_tf.data.labels import label_ids
from bert_tf.data.texts import PREDICT_BATCH_SIZE
from bert_tf.tasks.metrics import classification_metrics


def read_table(path: str, values: flags.FlagValues, labelled: bool = True) -> Iterator[Example]:
    choice = ColumnChoice(**typed_flags(values, [field.name for field in dataclasses.fields(ColumnChoice)]))
    return read_examples(path, labelled, choice, values.encoding)


def texts_of(examples: Iterable[Example]) -> list[tuple[str, ...]]:
    return [example.texts for example in examples]


def ids_of(examples: Sequence[Example], labels: Sequence[str], path: str) -> np.ndarray:
    return label_ids((example.label for example in examples), labels, lambda row: f"{path} line {examples[row].line}")


def answer_batches(model: Any, examples: Iterable[Example]) -> Iterator[dict[str, np.ndarray]]:
    """Yield `model.predict` of each batch, holding one batch at a time."""
    rows = iter(tqdm.tqdm(examples, unit=" texts", leave=False, disable=None))
    total = truncated = 0
    while texts := texts_of(itertools.islice(rows, PREDICT_BATCH_SIZE)):
        answers = model.predict(texts, verbose=0)
        total, truncated = total + len(texts), truncated + answers["truncated"].sum()
        yield answers
    if truncated:
        logging.warning("%d of %d texts were longer than the model's max_length, and were cut.", truncated, total)


def score(model: Any, examples: Sequence[Example], path: str) -> dict[str, float]:
    """Score the answers of `model.predict`, which are those that its export serves."""
    true = ids_of(examples, model.labels, path)
    predicted = np.concatenate(
        [answers["probabilities"].argmax(axis=-1) for answers in answer_batches(model, examples)]
    )
    return classification_metrics(true, predicted, len(model.labels))
