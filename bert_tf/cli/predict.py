"""`bert-tf predict`"""

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import orjson
import tqdm
from absl import flags, logging

from bert_tf.cli.files import TEST, check_not_input, describe, load_model, naming_lines, one_source
from bert_tf.cli.reports import local_file
from bert_tf.data.labels import label_ids
from bert_tf.data.texts import PREDICT_BATCH_SIZE, encode
from bert_tf.errors import InputError, RowError, counted, listing, printable
from bert_tf.readers.cells import Cell, spelt
from bert_tf.readers.glue import GLUE, STSB_RANGE, GlueTask
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from bert_tf.tasks.answering import Answerer, warn_of_truncation

Row = dict[str, Any]


def run(values: flags.FlagValues) -> None:
    if values.submission and values.task not in GLUE:
        raise InputError(f"--submission needs --task, one of: {listing(GLUE)}")
    model = load_model(values)
    source = one_source(values.data, TEST, values, model.task)
    if values.submission:
        _write_submission(model, source, GLUE[values.task], values.submission)
        return
    for row in _answers(model, source):
        sys.stdout.buffer.write(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))


def _answers(model: Answerer, source: Source) -> Iterator[Row]:
    """One for each row, with its line and any id. Holds one batch of rows at a time."""
    reading = read_examples(model.task.name, source, labelled=False)
    examples = iter(tqdm.tqdm(reading, unit=" rows", leave=False, disable=None))
    total = truncated = 0
    while batch := list(itertools.islice(examples, PREDICT_BATCH_SIZE)):
        if not total:
            describe(reading, model.task.name, batch[0])
        with naming_lines(source, batch):
            for example, row in zip(batch, model.predict_rows([example.texts for example in batch]), strict=True):
                total, truncated = total + 1, truncated + int(row.get("truncated", 0))
                place = {"line": example.line} | ({"id": _plain(example.id)} if reading.has_ids else {})
                yield place | model.task.repeated_input(example.texts) | row
    logging.info("Answered %s.", counted(total, "row"))
    warn_of_truncation(truncated, total)


def _plain(id: Cell) -> Cell:
    """A number stays one, as far as every reader of JSON keeps its digits."""
    if id is None or (isinstance(id, int) and abs(id) < 2**63):
        return id
    return encode(id if isinstance(id, str) else spelt(id)).decode()


def _write_submission(model: Answerer, source: Source, task: GlueTask, path: str) -> None:
    check_not_input(path, source)
    spell, count = _spelling(model, task), 0
    with local_file(path) as staged, staged.open("w", encoding="utf-8", newline="\n") as output:
        print("index\tprediction", file=output)
        for count, row in enumerate(_answers(model, source), 1):
            print(f"{printable(row.get('id', count - 1))}\t{spell(row)}", file=output)
    logging.info("Wrote %d predictions to %s.", count, path)


def _spelling(model: Answerer, task: GlueTask) -> Callable[[Row], str]:
    """A published model may name its labels otherwise, such as NEGATIVE and POSITIVE for 0 and 1."""
    if not task.labels:
        return lambda row: f"{np.clip(row['score'], *STSB_RANGE):.3f}"
    try:
        names = dict(zip(label_ids(task.labels, model.labels).tolist(), task.labels, strict=True))
    except RowError:
        names = {}
    if len(names) != len(model.labels):
        raise InputError(f"the model's labels ({listing(model.labels)}) are not this task's: {listing(task.labels)}")
    return lambda row: names[int(row["probabilities"].argmax())]
