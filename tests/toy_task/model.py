"""The Keras half of that task."""

import tensorflow as tf
from bert_tf.schema.count import Counting

from bert_tf.modeling.heads import PooledHead
from bert_tf.tasks.model import TaskModel


class Counter(TaskModel[Counting]):
    task_type = Counting
    uses_pooler = True

    def new_head(self):
        return PooledHead(self.encoder, 1)

    def decode(self, values, features):
        return {"number": tf.minimum(tf.cast(values[:, 0] + 0.5, tf.int32), self.task.most)}

    def compile(self, optimizer=None, loss="mean_squared_error", **kwargs):
        super().compile(optimizer=optimizer, loss=loss, **kwargs)
