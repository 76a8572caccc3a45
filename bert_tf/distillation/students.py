"""What a student starts as: some blocks of a model, with some of their feed-forward units."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.linalg

from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.errors import InputError
from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.layers import Dense
from bert_tf.schema.inputs import Columns, Inputs, row_count
from bert_tf.tasks.model import TaskModel, fresh_copy
from bert_tf.tasks.observing import observe

StudentSource = TaskModel | str | Path | int | Sequence[int]

_SAMPLED_TOKENS = 4096
_RIDGE = 0.03


def student_for(
    teacher: TaskModel, source: StudentSource, blocks: int | None = None, units: int | None = None, x: Inputs = ()
) -> TaskModel:
    """The arguments are those of `distill`."""
    if isinstance(source, str) and re.fullmatch(r"\d+(,\d*)*", source):
        source = [int(number) for number in source.split(",") if number] if "," in source else int(source)
    if isinstance(source, str | Path):
        source = type(teacher).from_settings(source, teacher.task.own_settings(teacher.settings()))
    student = source if isinstance(source, TaskModel) else _of_blocks(teacher, source)
    student = student if blocks is None else _of_blocks(student, blocks)
    student = student if units is None else _pruned(student, units, student.task.columns(x))
    if student is teacher or type(student) is not type(teacher) or student.labels != teacher.labels:
        raise InputError("the student must be another model, with the teacher's task and its labels in the same order")
    if student.has_token_targets and student.tokenizer.splitting != teacher.tokenizer.splitting:
        raise InputError(
            f'for the task "{teacher.task.name}", the student and the teacher must split text into the same tokens, but'
            " their vocabularies differ; choose another student, or give a number of the teacher's own blocks"
        )
    return student


def _of_blocks(model: TaskModel, numbers: int | Sequence[int]) -> TaskModel:
    config, depth = model.encoder.config, model.encoder.config.num_hidden_layers
    if isinstance(numbers, int):
        if not 0 < numbers <= depth:
            raise InputError(f"the student can have from 1 to {depth} blocks of that model, not {numbers}")
        # The first of each run of blocks, as in DistilBERT. Each then learns to do the work of its run.
        numbers = [depth * number // numbers + 1 for number in range(numbers)]
    if not numbers or not all(1 <= number <= depth for number in numbers):
        raise InputError(f"the teacher's blocks are numbered from 1 to {depth}, unlike {list(numbers)}")
    blocks, config = [config.block_of(number - 1) for number in numbers], config.of_layers([n - 1 for n in numbers])
    return _copied(model, config, blocks, f"blocks {list(numbers)}")


def _copied(model: TaskModel, config: BertConfig, blocks: Sequence[int], part: str) -> TaskModel:
    """A model of that shape with these blocks' weights, where they fit."""
    encoder = BertEncoder(config, pooler=model.encoder.pooler is not None, randomize=False)
    encoder.origin = f"{part} of {model.encoder.origin}"
    copy = model.like(encoder)
    if model.head.own:
        copy.use_head(fresh_copy(model.head.own))
    stored = (model.merged_copy() if model.encoder.lora_rank else model).named_weights()
    for name, weight in copy.named_weights().items():
        name = re.sub(r"(?<=layer\.)\d+", lambda found: str(blocks[int(found[0])]), name)
        if name in stored and stored[name].shape == weight.shape:  # ModernBERT's first block lacks a norm.
            weight.assign(stored[name])
    return copy


def _pruned(model: TaskModel, units: int, columns: Columns) -> TaskModel:
    """All blocks keep the same number, since a model folder has one width."""
    config = model.encoder.config
    if not 0 < units <= config.intermediate_size:
        raise InputError(f"units must be from 1 to the student's {config.intermediate_size}, not {units}")
    if not row_count(columns):
        raise InputError("there are no texts on which to measure the units")
    model = model.merged_copy() if model.encoder.lora_rank else model
    narrow = dataclasses.replace(config, intermediate_size=units)
    pruned = _copied(model, narrow, range(config.block_count), f"{units} units")
    order = np.random.default_rng(0).permutation(row_count(columns))
    olds, news = ([block.feed_forward for block in each.encoder.blocks] for each in (model, pruned))
    shuffled = {name: values[order] for name, values in columns.items()}
    seen = observe(model, [old.contract for old in olds], shuffled, _SAMPLED_TOKENS)
    for old, new in zip(olds, news, strict=True):
        kept = _refit(old.contract, new.contract, seen[old.contract].sample)
        # A gated part expands to its gates and then to their values.
        outputs = np.add.outer(range(0, old.expand.kernel.shape[1], config.intermediate_size), kept).ravel()
        for weight, whole in zip(new.expand.weights, old.expand.weights, strict=True):
            weight.assign(whole.numpy()[..., outputs])
    return pruned


def _refit(old: Dense, new: Dense, rows: np.ndarray) -> np.ndarray:
    """Returns the units that move the output most. They make up for the others, by ridge regression on the `rows`."""
    kernel, mean = old.kernel.numpy(), rows.mean(0) * old.has_bias
    centred = rows - mean
    importance = np.abs(centred).mean(0) * np.linalg.norm(kernel, axis=1)
    kept, dropped = np.split(np.argsort(-importance), [new.kernel.shape[0]])
    moments = centred[:, kept].T @ centred[:, kept]
    moments[np.diag_indices_from(moments)] += _RIDGE * moments.diagonal().mean() + 1e-6
    lost = centred[:, dropped] @ kernel[dropped]
    new.kernel.assign(fitted := kernel[kept] + scipy.linalg.solve(moments, centred[:, kept].T @ lost, assume_a="pos"))
    if new.has_bias:
        new.bias.assign(old.bias.numpy() + mean @ kernel - mean[kept] @ fitted)
    return kept
