"""The signatures over serialized `tf.Example`, which TF Serving's Classify and Regress calls need."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from bert_tf.schema.inputs import COLUMNS, Arrays, objects
from bert_tf.schema.task import DEFAULT_SIGNATURE, PAIRS_SIGNATURE, Task

Tensors = dict[str, tf.Tensor]

_OUTPUTS: dict[str, Callable[[Task, Tensors], Tensors]] = {
    "classify": lambda task, answers: {
        "classes": tf.broadcast_to(task.settings()["labels"], tf.shape(answers["probabilities"])),
        "scores": answers["probabilities"],
    },
    "regress": lambda task, answers: {"outputs": answers["score"]},
}


def example_signatures(task: Task, others: Mapping[str, object]) -> dict[str, str]:
    """Their names, each with that of the signature among the `others` that answers for it."""
    names = {task.serving_method: DEFAULT_SIGNATURE, f"{task.serving_method}_pairs": PAIRS_SIGNATURE}
    return {name: other for name, other in names.items() if task.serving_method and other in others}


def answer_examples(task: Task, answer: Callable[..., Tensors], names: Sequence[str], inputs: tf.Tensor) -> Tensors:
    """An example has a string under each of the `names` that `answer` takes."""
    found, checks = tf.io.parse_example(inputs, dict.fromkeys(COLUMNS, tf.io.VarLenFeature(tf.string))), []
    for name in COLUMNS:
        examples = found[name].indices[:, 0]
        counts = tf.math.unsorted_segment_sum(tf.ones_like(examples), examples, tf.size(inputs))
        wrong = tf.where(counts != int(name in names))[:1, 0]
        rule = f"Each example needs one string under {name}" if name in names else "This signature reads single texts"
        checks.append(tf.raw_ops.Assert(condition=tf.size(wrong) == 0, data=[f"{rule}. See example", wrong + 1]))
    with tf.control_dependencies(checks):
        texts = {name: tf.identity(found[name].values) for name in names}
    return _OUTPUTS[task.serving_method](task, answer(**texts))


def as_examples(request: Arrays) -> dict[str, np.ndarray]:
    """The same request, for such a signature."""
    examples = [tf.train.Example() for _ in request["text"]]
    for name, texts in request.items():
        for example, text in zip(examples, texts, strict=True):
            example.features.feature[name].bytes_list.value.append(text)
    return {"inputs": objects([example.SerializeToString() for example in examples])}
