"""Teaching a small model what a large one knows."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.distillation.loss import DistillationLoss, LossWeights
from bert_tf.errors import InputError, log
from bert_tf.runtime.loading import find_trainable
from bert_tf.runtime.predictor import row_progress
from bert_tf.schema import check_teacher
from bert_tf.schema.inputs import Columns, Inputs, Labels, row_count
from bert_tf.settings import given
from bert_tf.tasks.model import TaskModel, fresh_copy

StudentSource = TaskModel | str | Path | int | Sequence[int]


def distill(
    teacher: TaskModel | str | Path,
    student: StudentSource,
    x: Inputs,
    y: Labels | None = None,
    unlabelled: "Inputs | None" = None,
    *,
    temperature: float | None = None,
    teacher_weight: float | None = None,
    hidden_weight: float | None = None,
    **fit_arguments: Any,
) -> TaskModel:
    """Train a student on a fine-tuned teacher's outputs and hidden states, and return it.

    Args:
        teacher: A fine-tuned model, or its Hub name or folder.
        student: A pretrained model with the teacher's vocabulary; a number of the teacher's blocks; or a list of them.
        x: The inputs.
        y: Their labels. Without them, the teacher's answers are the labels.
        unlabelled: Further inputs, which the teacher labels.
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
    model = student_for(teacher, student)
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


def student_for(teacher: TaskModel, source: StudentSource) -> TaskModel:
    """From a model, a Hub name or a folder; a number of the teacher's blocks; or a list of them, counted from 1."""
    if isinstance(source, str) and re.fullmatch(r"\d+(,\d*)*", source):
        source = [int(number) for number in source.split(",") if number] if "," in source else int(source)
    depth = teacher.encoder.config.num_hidden_layers
    if isinstance(source, int):
        if not 0 < source <= depth:
            raise InputError(f"the student can have from 1 to {depth} of the teacher's blocks, not {source}")
        # The first of each run of blocks, as in DistilBERT. Each then learns to do the work of its run.
        source = [depth * number // source + 1 for number in range(source)]
    if isinstance(source, str | Path):
        source = type(teacher).from_settings(source, teacher.task.own_settings(teacher.settings()))
    student = source if isinstance(source, TaskModel) else _of_blocks(teacher, source)
    if student is teacher or type(student) is not type(teacher) or student.labels != teacher.labels:
        raise InputError("the student must be another model, with the teacher's task and its labels in the same order")
    if student.tokenizer.splitting != teacher.tokenizer.splitting:
        raise InputError(
            "the student and the teacher must split text into the same tokens, but their vocabularies differ;"
            " choose another student, or give a number of the teacher's own blocks"
        )
    return student


def _of_blocks(teacher: TaskModel, numbers: Sequence[int]) -> TaskModel:
    source, config = teacher.encoder, teacher.encoder.config
    if not numbers or not all(1 <= number <= config.num_hidden_layers for number in numbers):
        raise InputError(
            f"the teacher's blocks are numbered from 1 to {config.num_hidden_layers}, unlike {list(numbers)}"
        )
    blocks = [config.block_of(number - 1) for number in numbers]
    config = config.of_layers([number - 1 for number in numbers])
    encoder = BertEncoder(config, pooler=source.pooler is not None, randomize=False)
    encoder.origin = f"blocks {list(numbers)} of {source.origin}"
    student = teacher.like(encoder)
    if teacher.head.own:
        student.use_head(fresh_copy(teacher.head.own))
    stored = (teacher.merged_copy() if source.lora_rank else teacher).named_weights()
    for name, weight in student.named_weights().items():
        name = re.sub(r"(?<=layer\.)\d+", lambda found: str(blocks[int(found[0])]), name)
        weight.assign(stored.get(name, weight))  # Only ModernBERT's first block lacks a layer: a norm.
    return student


def _taught(teacher: TaskModel, x: Inputs, like: Columns | None) -> tuple[Columns, list[object]]:
    """The rows, with the teacher's answers as their labels."""
    columns = teacher.task.for_labels(teacher.task.columns(x), like)
    log.info("The teacher labels %d examples.", row_count(columns))
    return columns, list(map(teacher.task.label_of, row_progress(row_count(columns), teacher.predict_rows(columns))))
