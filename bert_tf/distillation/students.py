"""Makes a student for a teacher's task."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.errors import InputError
from bert_tf.pretraining.prepared import vocabulary_digest
from bert_tf.tasks.task_model import TaskModel

StudentSource = TaskModel | str | Path | int | Sequence[int]


def student_for(teacher: TaskModel, source: StudentSource) -> TaskModel:
    """From a model, a Hub name or a folder; a number of the teacher's blocks; or a list of them, counted from 1."""
    if isinstance(source, str) and re.fullmatch(r"\d+(,\d*)*", source):
        source = [int(number) for number in source.split(",") if number] if "," in source else int(source)
    settings, depth = teacher.task_type.own_settings(teacher.settings()), len(teacher.encoder.blocks)
    if isinstance(source, int):
        if not 0 < source <= depth:
            raise InputError(f"the student can have from 1 to {depth} of the teacher's blocks, not {source}")
        # The first of each run of blocks, as in DistilBERT. Each then learns to do the work of its run.
        source = [depth * number // source + 1 for number in range(source)]
    if isinstance(source, str | Path):
        source = type(teacher).from_pretrained(source, **settings)
    student = source if isinstance(source, TaskModel) else _of_blocks(teacher, source, settings)
    if student is teacher or type(student) is not type(teacher) or student.labels != teacher.labels:
        raise InputError("the student must be another model, with the teacher's task and its labels in the same order")
    if vocabulary_digest(student.tokenizer) != vocabulary_digest(teacher.tokenizer):
        raise InputError(
            "the student and the teacher must split text into the same tokens, but their vocabularies differ;"
            " choose another student, or give a number of the teacher's own blocks"
        )
    return student


def _of_blocks(teacher: TaskModel, numbers: Sequence[int], settings: dict[str, object]) -> TaskModel:
    source = teacher.encoder
    if not numbers or not all(1 <= number <= len(source.blocks) for number in numbers):
        raise InputError(f"the teacher's blocks are numbered from 1 to {len(source.blocks)}, unlike {list(numbers)}")
    config = dataclasses.replace(source.config, num_hidden_layers=len(numbers))
    encoder = BertEncoder(config, pooler=source.pooler is not None, randomize=False)
    encoder.origin = f"blocks {list(numbers)} of {source.origin}"
    student = type(teacher)(encoder, teacher.tokenizer, **settings)
    stored = (teacher.merged_copy() if source.lora_rank else teacher).named_weights()
    for name, weight in student.named_weights().items():
        name = re.sub(r"(?<=layer\.)\d+", lambda found: str(numbers[int(found[0])] - 1), name)
        weight.assign(stored[name])
    return student
