"""The settings of a fine-tuning run."""

import dataclasses
import math
from pathlib import Path
from typing import Self

from bert_tf.errors import InputError, listing
from bert_tf.settings import read_settings

PRECISIONS = ("auto", "float32", "bfloat16")


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The defaults are those of the BERT paper and its code.

    >>> bert_tf.Recipe.from_file("banking77").epochs
    5
    """

    epochs: int = 3
    max_steps: int | None = None  # When set, this many steps are taken, whatever `epochs` says.
    batch_size: int = 32
    learning_rate: float = 5e-5
    warmup_fraction: float = 0.1
    weight_decay: float = 0.01
    clip_norm: float = 1.0
    max_length: int | None = None  # None keeps the model's.
    precision: str = "auto"  # Of the train step. "auto" is bfloat16 where the hardware has it.
    seed: int | None = None  # None draws one from the state that `keras.utils.set_random_seed` sets.
    keep_best: str | None = None  # A metric. The epoch that scores best on the dev data is kept, not the last.
    freeze_layers: int = 0  # The lowest blocks, and with them the embeddings.
    lora_rank: int = 0  # If not 0, only adapters of this rank, the pooler and the head are trained.

    def __post_init__(self) -> None:
        for name in ("epochs", "max_steps", "batch_size", "learning_rate", "clip_norm", "max_length"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be positive, not {value}")
        limits = {"warmup_fraction": 1, "weight_decay": 1, "seed": 2**31 - 1, "freeze_layers": 1000, "lora_rank": 1024}
        for name, highest in limits.items():
            if (value := getattr(self, name)) is not None and not 0 <= value <= highest:
                raise InputError(f"{name} must be from 0 to {highest}, not {value}")
        if self.precision not in PRECISIONS:
            raise InputError(f'precision "{self.precision}" is not one of: {listing(PRECISIONS)}')

    @classmethod
    def from_file(cls, name_or_file: str | Path) -> Self:
        """Read a TOML file of these fields, or a shipped recipe by name."""
        return read_settings(cls, "recipes", name_or_file)
