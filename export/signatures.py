"""The entry points of an export, and sample requests for each."""

import functools
import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bert_tf.runtime.examples import answer_examples, as_examples, example_signatures
from bert_tf.schema import formats
from bert_tf.schema.inputs import Arrays, as_request, strings
from bert_tf.schema.limits import REPLY_VALUES, VALUE_BYTES, shared_axes, unequal_shapes, wrong_axes
from bert_tf.schema.task import IDS_SIGNATURE, TOKENIZE_SIGNATURE
from bert_tf.settings import Settings
from bert_tf.tasks.model import Answers, TaskModel
from bert_tf.tokenization.size_checks import limited, size_checks

_LONGEST_SAMPLE = 512  # In tokens. With 8,192, a server on a CPU would take minutes to warm up.

type Functions = dict[str, Callable[..., Answers]]


class Signature(NamedTuple):
    function: Callable[..., Answers]  # Takes the inputs by name.
    samples: list[Arrays]  # Warm the server up, and check the export. The first also gives the inputs' types.


def signatures(
    model: TaskModel, with_examples: bool = False, functions: Functions | None = None
) -> dict[str, Signature]:
    """`functions` take the place of the model's own."""
    task, plain = model.task, ["A first request."]
    awkward = awkward_texts(model.max_length)
    found = {name: Signature(function, []) for name, function in (functions or model.signatures()).items()}
    for x in (*task.samples(plain), *task.samples(awkward)):
        columns = task.columns(x)
        found[task.signature(columns)].samples.append(as_request(columns))
    found[TOKENIZE_SIGNATURE].samples.append({"text": strings(awkward, "text")})

    pairs = task.reads_pairs
    features = model.tokenizer(plain, plain if pairs else None, model.max_length)
    ids = {name: features[name].numpy() for name in ("token_ids", "segment_ids")[: 1 + pairs]}
    found[IDS_SIGNATURE].samples.append(ids | {"length": features["padding_mask"].numpy().sum(1, np.int32)})
    for name, other in example_signatures(task, found).items() if with_examples else ():
        answer, samples = found[other]
        function = functools.partial(answer_examples, task, answer, list(samples[0]))
        found[name] = Signature(function, list(map(as_examples, samples)))
    return {name: checked(signature) for name, signature in found.items()}


def awkward_texts(max_length: int) -> list[str | bytes]:
    too_long = "A word. " * (min(max_length, _LONGEST_SAMPLE) // 3 + 1)
    return ["", "Café naïve, 好 😀 [SEP]\x00!", b"not UTF-8: \xff\xfe", too_long]


def short_requests(model: TaskModel) -> list[Arrays]:
    """A text of each length at which compiling the kernels for it would be a large part of the first answer."""
    return [as_request(model.task.columns(model.task.samples(["a " * count])[0])) for count in range(2, 64, 2)]


def settings_signature(settings: Settings) -> Signature:
    """A client cannot read the export's files. The input is there because batching needs rows."""
    stated = json.dumps(formats.SAVED_MODEL.stamped(settings))

    def answer(text: tf.Tensor) -> Answers:
        shape = limited(tf.shape(text), REPLY_VALUES, [tf.size(text), len(stated) // VALUE_BYTES])
        return {"settings": tf.fill(shape, stated)}

    return checked(Signature(answer, [{"text": strings([""], "text")}]))


def checked(signature: Signature) -> Signature:
    """TF Serving compares no request with its signature, and sets no limit, so the graph does both."""
    axes = {name: values.ndim for name, values in sorted(signature.samples[0].items())}

    def function(**inputs: tf.Tensor) -> Answers:
        with size_checks():
            return signature.function(**_shaped(inputs, axes))

    return signature._replace(function=function)


def _shaped(inputs: dict[str, tf.Tensor], axes: dict[str, int]) -> dict[str, tf.Tensor]:
    """Each input has its axes, and the rows of the input before. A lone value is one row."""
    shaped: dict[str, tf.Tensor] = {}
    for name, rank in axes.items():
        # The trace takes the signature's word for the rank, and would fold the check away.
        values = tf.raw_ops.PlaceholderWithDefault(input=inputs[name], shape=None)
        shape, found = tf.shape(values), tf.rank(values)
        with asserted(found <= 1 if rank == 1 else found == rank, wrong_axes(name, rank), shape):
            values = tf.reshape(values, [-1] if rank == 1 else [shape[axis] for axis in range(rank)])
        for other in shaped:
            shared = shared_axes(name, other)
            agree = tf.reduce_all(tf.shape(values)[:shared] == tf.shape(shaped[other])[:shared])
            with asserted(agree, unequal_shapes(other, name), tf.shape(shaped[other]), shape):
                values = tf.identity(values)
        shaped[name] = values
    return dict(zip(shaped, tf.tuple(list(shaped.values())), strict=True))  # No input is read before all are checked.


def asserted(condition: tf.Tensor, *message: str | tf.Tensor) -> AbstractContextManager[None]:
    return tf.control_dependencies([tf.raw_ops.Assert(condition=condition, data=list(message), summarize=16)])
