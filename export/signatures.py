"""The entry points of an export, and sample requests for each."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from bert_tf import formats
from bert_tf.data.answers import Arrays
from bert_tf.data.texts import as_request, strings
from bert_tf.tasks.task import Answers
from bert_tf.tasks.task_model import TaskModel


class Signature(NamedTuple):
    function: Callable[..., Answers]  # Takes the inputs by name.
    samples: list[Arrays]  # Warm the server up, and check the export. The first also gives the inputs' types.


def signatures(model: TaskModel) -> dict[str, Signature]:
    task, plain = model.task, ["A first request."]
    awkward = ["", "Café naïve, 好 😀 [SEP]\x00!", b"not UTF-8: \xff\xfe", "A word. " * (model.max_length // 3 + 1)]
    found = {name: Signature(function, []) for name, function in model.signatures().items()}
    for x in (*task.samples(plain), *task.samples(awkward)):
        columns = task.columns(x)
        found[task.signature(columns)].samples.append(as_request(columns))
    found["tokenize"].samples.append({"text": strings(awkward, "text")})

    pairs = task.reads_pairs
    features = model.tokenizer(plain, plain if pairs else None, model.max_length)
    ids = {name: features[name].numpy() for name in ("token_ids", "segment_ids")[: 1 + pairs]}
    found["from_ids"].samples.append(ids | {"length": features["padding_mask"].numpy().sum(1, np.int32)})
    return found


def short_requests(model: TaskModel) -> list[Arrays]:
    """A text of each length at which compiling the kernels for it would be a large part of the first answer."""
    return [as_request(model.task.columns(model.task.samples(["a " * count])[0])) for count in range(2, 64, 2)]


def settings_signature(settings: dict[str, Any]) -> Signature:
    """A client cannot read the export's files. The input is there because batching needs rows."""
    return Signature(
        lambda text: {"settings": tf.fill(tf.shape(text), json.dumps(formats.SAVED_MODEL.stamped(settings)))},
        [{"text": strings([""], "text")}],
    )
