"""`distill`"""

from pathlib import Path
from typing import Any

import numpy as np
from absl import logging

from bert_tf.data.texts import Columns, row_count
from bert_tf.distillation.lesson import Lesson, Weights
from bert_tf.distillation.students import StudentSource, student_for
from bert_tf.errors import InputError, listing
from bert_tf.tasks.answering import row_progress
from bert_tf.tasks.loading import load_trainable
from bert_tf.tasks.task_model import TaskModel
from bert_tf.training.recipe import take_changes

TASKS = ("classify", "multi_label", "regress", "tag", "qa")


def distill(
    teacher: TaskModel | str | Path,
    student: StudentSource,
    x: Any,
    y: Any = None,
    unlabelled: Any = None,
    **options: Any,
) -> TaskModel:
    """Train a student on a fine-tuned teacher's outputs and hidden states, and on any labels `y`. Returns the student.

    `student` is a pretrained model with the teacher's vocabulary, a number of the teacher's blocks, or a list of them.
    The other arguments are those of `fit`, and `temperature`, `teacher_weight` and `hidden_weight`.

    >>> teacher = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    >>> texts = ["A joy to watch.", "A dull mess."]
    >>> student = bert_tf.distill(teacher, "google/bert_uncased_L-2_H-128_A-2", texts, epochs=20, verbose=0)
    >>> student.predict(texts)["label"].tolist()
    ['POSITIVE', 'NEGATIVE']
    """
    teacher = teacher if isinstance(teacher, TaskModel) else load_trainable(teacher)
    check_teacher(teacher)
    weights = Weights(**take_changes(Weights, options))
    model = student_for(teacher, student)
    if unlabelled is not None and options.get("validation_split"):
        raise InputError("validation_split would hold out the teacher's own answers; give validation_data")
    parts = (
        [] if y is None else [(teacher.labelled(x, y).held().columns, list(y)) if unlabelled is not None else (x, y)]
    )
    for rows in (x if y is None else None, unlabelled):
        if rows is not None:
            parts.append(_taught(teacher, rows, like=parts[0][0] if parts else None))
    if len(parts) > 1:
        if parts[0][0].keys() != parts[1][0].keys():
            raise InputError("one of the labelled and the unlabelled data has pairs of texts, and the other has not")
        columns = {name: np.concatenate([part[0][name] for part in parts]) for name in parts[0][0]}
        parts = [(columns, parts[0][1] + parts[1][1])]
    model.lesson = Lesson(teacher, model, weights)
    try:
        model.fit(*parts[0], **{"recipe": "distill", **options})
    finally:
        model.lesson = None
    return model


def check_teacher(teacher: TaskModel) -> None:
    if teacher.task.name not in TASKS:
        raise InputError(
            f'the teacher\'s task is "{teacher.task.name}"; it must be fine-tuned for one of: {listing(TASKS)}'
        )


def _taught(teacher: TaskModel, x: Any, like: Columns | None) -> tuple[Columns, list[Any]]:
    """The teacher's answers become the labels. A tagger's rows become words or raw texts, `like` the others."""
    task, columns = teacher.task, teacher.task.columns(x)
    if like and "words" in like and "text" in columns:
        columns = task.columns([text.decode(errors="replace").split() for text in columns["text"]])
    elif like and "text" in like and "words" in columns:
        columns = task.columns([b" ".join(words) for words in columns["words"]])
    logging.info("The teacher labels %d examples.", row_count(columns))
    rows = row_progress(columns, teacher.predict_rows(columns))
    if task.name == "qa":
        return columns, [
            {"text": row["answer"], "answer_start": row["start"]} if row["answer"] else None for row in rows
        ]
    output = {"classify": "label", "multi_label": "labels", "regress": "score", "tag": "tags"}[task.name]
    return columns, [row.get(output, row) for row in rows]  # On raw text, a tagger's row is its spans.
