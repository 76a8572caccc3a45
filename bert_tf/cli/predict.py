"""`bert-tf predict`"""

import itertools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import tqdm
from absl import flags, logging

from bert_tf.cli.files import load_model, naming_lines, one_source
from bert_tf.data.labels import label_ids
from bert_tf.data.texts import PREDICT_BATCH_SIZE
from bert_tf.errors import InputError, RowError, listing
from bert_tf.readers.glue import GLUE, STSB_RANGE, GlueTask
from bert_tf.readers.layouts import read_examples
from bert_tf.readers.sources import Source
from bert_tf.storage import writing
from bert_tf.tasks.answering import Answerer, warn_of_truncation

Row = dict[str, Any]


def run(values: flags.FlagValues) -> None:
    if values.submission and values.task not in GLUE:
        raise InputError(f"--submission needs --task, one of: {listing(GLUE)}")
    model = load_model(values)
    source = one_source(values.data, "test*", values, model.task)
    if values.submission:
        _write_submission(model, source, GLUE[values.task], Path(values.submission).expanduser())
        return
    for row in _answers(model, source):
        sys.stdout.buffer.write(orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE))


def _answers(model: Answerer, source: Source) -> Iterator[Row]:
    """Holds one batch of rows at a time."""
    examples = iter(tqdm.tqdm(read_examples(model.task.name, source, False), unit=" rows", leave=False, disable=None))
    total = truncated = 0
    while batch := list(itertools.islice(examples, PREDICT_BATCH_SIZE)):
        with naming_lines(source, batch):
            for example, row in zip(batch, model.predict_rows([example.texts for example in batch]), strict=True):
                total, truncated = total + 1, truncated + int(row.get("truncated", 0))
                yield {"id": example.id, **row} if example.id else row
    warn_of_truncation(truncated, total)


def _write_submission(model: Answerer, source: Source, task: GlueTask, path: Path) -> None:
    if path.resolve() == source.file().resolve():
        raise InputError(f"{path} is the file to predict, and would be overwritten")
    spell, index = _spelling(model, task), -1
    with writing(path) as staged, Path(staged).open("w", encoding="utf-8", newline="\n") as output:
        print("index\tprediction", file=output)
        for index, row in enumerate(_answers(model, source)):
            print(f"{index}\t{spell(row)}", file=output)
    logging.info("Wrote %d predictions to %s.", index + 1, path)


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
