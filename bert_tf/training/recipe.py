"""The settings of a training run."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from bert_tf.errors import InputError, listing
from bert_tf.settings import Settings, read_settings

PRECISIONS = ("auto", "float32", "bfloat16", "float16")
OPTIMIZERS = ("adamw", "lamb")
STRATEGIES = ("one_device", "mirrored", "multi_worker", "tpu")


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepRecipe:
    """What fine-tuning and pretraining share."""

    max_steps: int | None = None
    batch_size: int = 32  # Rows in an update, over all replicas and micro-batches.
    # A replica takes its rows in this many micro-batches, to save memory. None takes as many as long rows need.
    accumulation_steps: int | None = 1
    optimizer: str = "adamw"
    learning_rate: float = 5e-5
    warmup_fraction: float = 0.1
    weight_decay: float = 0.01
    clip_norm: float = 1.0
    max_length: int | None = None  # None keeps the model's.
    precision: str = "auto"  # Of the train step. "auto" is bfloat16 where the hardware has it.
    xla: bool | None = None  # None follows `compile`, which turns it on for GPUs and TPUs.
    steps_per_execution: int | None = None  # None follows `compile`, or on a TPU is 25.
    seed: int | None = None  # None draws one from the state that `keras.utils.set_random_seed` sets.
    checkpoint_steps: int = 500

    def __post_init__(self) -> None:
        self._positive("max_steps", "batch_size", "accumulation_steps", "learning_rate", "clip_norm", "max_length")
        self._positive("checkpoint_steps", "steps_per_execution")
        self._at_most(warmup_fraction=1, weight_decay=1, seed=2**31 - 1, accumulation_steps=self.batch_size)
        self._one_of(precision=PRECISIONS, optimizer=OPTIMIZERS)

    def deciding(self) -> Settings:
        """The settings on which the trained weights depend."""
        free = ("checkpoint_steps", "xla", "steps_per_execution")
        return {name: value for name, value in vars(self).items() if name not in free}

    def _positive(self, *names: str) -> None:
        for name in names:
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be positive, not {value}")

    def _at_most(self, **limits: float) -> None:
        for name, highest in limits.items():
            if (value := getattr(self, name)) is not None and not 0 <= value <= highest:
                raise InputError(f"{name} must be from 0 to {highest}, not {value}")

    def _one_of(self, **choices: Sequence[str]) -> None:
        for name, allowed in choices.items():
            if (value := getattr(self, name)) is not None and value not in allowed:
                raise InputError(f'{name} "{value}" is not one of: {listing(allowed)}')


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe(StepRecipe):
    """For fine-tuning. The defaults are those of the BERT paper and its code.

    >>> bert_tf.Recipe.from_file("banking77").epochs
    5
    """

    epochs: int = 3  # Unless `max_steps` is set.
    keep_best: str | None = None  # A metric. The epoch that scores best on the dev data is kept, not the last.
    freeze_layers: int = 0  # The lowest blocks, and with them the embeddings.
    lora_rank: int = 0  # If not 0, only adapters of this rank, the pooler and the head are trained.
    fit_head: bool = False  # A new head is first fitted on the frozen encoder's outputs.
    calibrate: bool = False  # After training, the head is scaled so that a score is the chance of being right.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("epochs")
        self._at_most(freeze_layers=1000, lora_rank=1024)

    @classmethod
    def from_file(cls, name_or_file: str | Path) -> Self:
        """Read a TOML file of these fields, or a shipped recipe by name."""
        return read_settings(cls, "recipes", name_or_file)


def take_changes(kind: type, arguments: Settings) -> Settings:
    """Take the recipe's fields out of a call's keyword arguments. None leaves a field as it is."""
    given = {field.name: arguments.pop(field.name, None) for field in dataclasses.fields(kind)}
    return {name: value for name, value in given.items() if value is not None}


def check_metric(keep_best: str | None, metrics: tuple[str, ...], has_dev: bool) -> None:
    if keep_best and keep_best not in metrics:
        raise InputError(f'keep_best "{keep_best}" is not one of this task\'s metrics: {listing(metrics)}')
    if keep_best and not has_dev:
        raise InputError("keep_best needs data to compare the epochs on: --dev, validation_data or validation_split")
