"""The half of each task that needs no weights, and the table of all tasks. Nothing here imports TensorFlow."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

from bert_tf.errors import InputError, listing
from bert_tf.schema.choice import Choosing
from bert_tf.schema.classify import Classification
from bert_tf.schema.embed import Embedding
from bert_tf.schema.features import Extraction
from bert_tf.schema.fill_mask import MaskFilling
from bert_tf.schema.multi_label import MultiLabelClassification
from bert_tf.schema.qa import QuestionAnswering
from bert_tf.schema.regress import Regression
from bert_tf.schema.tag import Tagging
from bert_tf.schema.task import Task
from bert_tf.settings import Settings

if TYPE_CHECKING:
    from bert_tf.tasks.model import TaskModel


class TaskRow(NamedTuple):
    """The commands, the export, distillation, the server and the TFLite runner know a task only through its row."""

    schema: type[Task]
    model: str  # The other half, as `module:Class`. It is imported on first use, since it loads TensorFlow.

    def model_type(self) -> "type[TaskModel]":
        module, name = self.model.split(":")
        return getattr(importlib.import_module(module), name)


TASKS = {
    row.schema.name: row
    for row in (
        TaskRow(Classification, "bert_tf.tasks.classify:TextClassifier"),
        TaskRow(MultiLabelClassification, "bert_tf.tasks.multi_label:MultiLabelClassifier"),
        TaskRow(Regression, "bert_tf.tasks.regress:TextRegressor"),
        TaskRow(Tagging, "bert_tf.tasks.tag:TokenTagger"),
        TaskRow(QuestionAnswering, "bert_tf.tasks.qa:QuestionAnswerer"),
        TaskRow(Choosing, "bert_tf.tasks.choice:MultipleChoice"),
        TaskRow(Embedding, "bert_tf.tasks.embed:TextEmbedder"),
        TaskRow(Extraction, "bert_tf.tasks.features:FeatureExtractor"),
        TaskRow(MaskFilling, "bert_tf.tasks.fill_mask:MaskFiller"),
    )
}
OWN_MODEL = "own"  # The "task" in the export of a caller's own Keras model.


def task_row(name: str) -> TaskRow:
    if name == OWN_MODEL:
        raise InputError(
            "this is the export of a Keras model of your own; call its :predict, or use tf.saved_model.load"
        )
    if name not in TASKS:
        raise InputError(f'"{name}" is not one of the tasks of this release: {listing(TASKS)}')
    return TASKS[name]


def check_teacher(task: Task) -> None:
    if not task.distribution:
        names = (name for name, row in TASKS.items() if row.schema.distribution)
        raise InputError(f'the teacher\'s task is "{task.name}"; it must be fine-tuned for one of: {listing(names)}')


def check_unlabelled(task: Task) -> None:
    if not task.spreads_labels:
        raise InputError(f'the task "{task.name}" takes no unlabelled texts; adapt the model to them with pretrain')


def stored_task(settings: Settings) -> Task:
    """The task that an export's settings describe."""
    schema = task_row(settings["task"]).schema
    return schema(**schema.own_settings(settings))


_BINARY = ("0", "1")
_ENTAILMENT = ("entailment", "not_entailment")


class GlueTask(NamedTuple):
    """One of the nine tasks of GLUE (Wang et al. 2019)."""

    labels: tuple[str, ...]  # As a submission spells them. STS-B, a regression, has none.
    pairs: bool = True

    @property
    def task(self) -> str:
        return (Classification if self.labels else Regression).name


GLUE = {
    "cola": GlueTask(_BINARY, pairs=False),
    "sst2": GlueTask(_BINARY, pairs=False),
    "mrpc": GlueTask(_BINARY),
    "stsb": GlueTask(()),
    "qqp": GlueTask(_BINARY),
    "mnli": GlueTask(("entailment", "neutral", "contradiction")),
    "qnli": GlueTask(_ENTAILMENT),
    "rte": GlueTask(_ENTAILMENT),
    "wnli": GlueTask(_BINARY),
}
STSB_RANGE = (0.0, 5.0)
