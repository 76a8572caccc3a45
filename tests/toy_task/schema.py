"""The half that needs no TensorFlow, of a task that counts things: how many a text speaks of."""

import dataclasses

import numpy as np

from bert_tf.readers.cells import parse_numbers
from bert_tf.schema.metrics import Report
from bert_tf.schema.task import Task
from bert_tf.settings import setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class Counting(Task):
    name = "count"
    transformers_head = "ForCounting"
    layout = "regress"
    metrics = ("accuracy",)
    distribution = "value"

    most: int = setting(9, "The highest count.")

    def targets(self, columns, y):
        return parse_numbers(y)

    def report(self, model, columns, targets):
        return Report({"accuracy": float(np.mean(model.all_answers_to(columns)["number"] == targets))}, [])

    def label_of(self, answer):
        return answer["number"]
