"""Teaching a small model what a large one knows."""

from pathlib import Path
from typing import Any

import numpy as np

from bert_tf.distillation.loss import DistillationLoss, LossWeights
from bert_tf.distillation.students import StudentSource, student_for
from bert_tf.errors import InputError, log
from bert_tf.runtime.loading import find_trainable
from bert_tf.runtime.predictor import row_progress
from bert_tf.schema import check_teacher
from bert_tf.schema.inputs import Columns, Inputs, Labels, row_count
from bert_tf.settings import given
from bert_tf.tasks.model import TaskModel


def distill(
    teacher: TaskModel | str | Path,
    student: StudentSource,
    x: Inputs,
    y: Labels | None = None,
    unlabelled: "Inputs | None" = None,
    *,
    blocks: int | None = None,
    units: int | None = None,
    temperature: float | None = None,
    teacher_weight: float | None = None,
    hidden_weight: float | None = None,
    **fit_arguments: Any,
) -> TaskModel:
    """Train a student on a fine-tuned teacher's outputs and hidden states, and return it.

    Args:
        teacher: A fine-tuned model, or its Hub name or folder.
        student: A pretrained model; a number of the teacher's blocks; or a list of them.
        x: The inputs.
        y: Their labels. Without them, the teacher's answers are the labels.
        unlabelled: Further inputs, which the teacher labels.
        blocks: Keep only this many of the student's blocks.
        units: Keep only this many feed-forward units in each block: those that matter most on `x`.
        temperature: Softens both models' probabilities; 2 by default.
        teacher_weight: The share of the teacher's outputs in the loss, 0.8 by default. The labels have the rest.
        hidden_weight: The weight of the distance between the hidden states; 1 by default.
        fit_arguments: Those of the student's `fit`. The default recipe is "distill".

    >>> teacher = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    >>> texts = ["A joy to watch.", "A dull mess."]
    >>> student = bert_tf.distill(teacher, "google/bert_uncased_L-2_H-128_A-2", texts, epochs=20, verbose=0)
    >>> student.predict(texts)["label"].tolist()
    ['POSITIVE', 'NEGATIVE']
    """
    teacher = teacher if isinstance(teacher, TaskModel) else find_trainable(teacher, None, {})[1]()
    check_teacher(teacher.task)
    weights = LossWeights(**given(temperature=temperature, teacher_weight=teacher_weight, hidden_weight=hidden_weight))
    model = student_for(teacher, student, blocks, units, x)
    if unlabelled is not None and fit_arguments.get("validation_split"):
        raise InputError("validation_split would hold out the teacher's own answers; give validation_data")
    if y is None:
        x, y = _taught(teacher, x, None)
    if unlabelled is not None:
        columns = teacher.task.labelled(x, y).columns
        more, answers = _taught(teacher, unlabelled, columns)
        if columns.keys() != more.keys():
            raise InputError("one of the labelled and the unlabelled data has pairs of texts, and the other has not")
        x, y = {name: np.concatenate([columns[name], more[name]]) for name in columns}, [*y, *answers]
    model.fit(x, y, step_loss=DistillationLoss(teacher, model, weights), **{"recipe": "distill", **fit_arguments})
    return model


def _taught(teacher: TaskModel, x: Inputs, like: Columns | None) -> tuple[Columns, list[object]]:
    """The rows, with the teacher's answers as their labels."""
    columns = teacher.task.for_labels(teacher.task.columns(x), like)
    log.info("The teacher labels %d examples.", row_count(columns))
    return columns, list(map(teacher.task.label_of, row_progress(row_count(columns), teacher.predict_rows(columns))))
