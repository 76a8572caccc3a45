"""The settings of a pretraining run."""

import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, Self

from bert_tf.errors import InputError, listing
from bert_tf.settings import Settings, read_settings, shipped_names
from bert_tf.training.recipe import StepRecipe, take_changes

OBJECTIVES = ("masked", "left_to_right", "replaced", "span_boundary")
SENTENCE_TASKS = ("next", "order", "none")
MASK_UNITS = ("token", "word", "span")
_SHORTEST_ROW = 8
_CAN_BE_CHOSEN = (
    *("max_steps", "batch_size", "learning_rate", "short_length", "max_length", "long_fraction"),
    *("mask_share", "sentence_task", "anchor_weight"),
)


class Phase(NamedTuple):
    steps: range
    length: int
    batch_size: int

    def __str__(self) -> str:
        return f"{len(self.steps):,} steps of {self.batch_size} rows of {self.length} tokens"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainingRecipe(StepRecipe):
    """The defaults are those of the BERT paper's appendix A.2.

    >>> bert_tf.PretrainingRecipe.from_file("large").size
    'large'
    """

    size: str = "base"  # Of a new model: a shipped size, or a TOML file of `BertConfig`'s fields.
    vocab_size: int = 30522  # Of a vocabulary that the run has to learn.
    objective: str = "masked"  # "replaced" is ELECTRA's, and "span_boundary" SpanBERT's.
    sentence_task: str | None = None  # None is "next" with the masked objective, and "none" with the others.
    mask_unit: str = "token"
    mask_share: float = 0.15
    anchor_weight: float = 0.0  # Of a loss that holds the encoder's outputs to those that it started with.
    max_steps: int = 1_000_000
    epochs: float | None = None  # Passes over the corpus, in place of `max_steps`.
    batch_size: int = 256  # Rows of `short_length`.
    learning_rate: float = 1e-4
    warmup_fraction: float = 0.01
    short_length: int = 128
    max_length: int = 512
    long_fraction: float = 0.1  # The share of steps, at the end, whose rows have `max_length`.
    long_batch_size: int | None = None  # None keeps the tokens in a batch, and so the memory, about the same.
    evaluation_steps: int | None = None  # Held-out text is scored this often. None is ten times in the run.
    keep_best: bool = False  # The run ends with its best model on that text, and stops once that no longer improves.
    checkpoint_steps: int = 1000
    chosen: tuple[str, ...] = ()  # The settings that follow the corpus and the model, unless they are given by name.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("mask_share", "long_batch_size", "evaluation_steps", "vocab_size", "epochs")
        self._at_most(mask_share=1, long_fraction=1, anchor_weight=10_000)
        object.__setattr__(self, "chosen", tuple(self.chosen))
        if fixed := [name for name in self.chosen if name not in _CAN_BE_CHOSEN]:
            raise InputError(f"chosen cannot have {listing(fixed)}, only: {listing(_CAN_BE_CHOSEN)}")
        if self.anchor_weight and self.objective != "masked":
            raise InputError('anchor_weight needs the objective "masked"')
        self._one_of(objective=OBJECTIVES, sentence_task=SENTENCE_TASKS, mask_unit=MASK_UNITS)
        if min(self.short_length, self.max_length) < _SHORTEST_ROW:
            raise InputError(f"short_length and max_length must be {_SHORTEST_ROW} or more")
        if self.objective != "masked" and self.pair_task != "none":
            raise InputError(f'the objective "{self.objective}" has no sentence_task')

    @classmethod
    def from_file(cls, name_or_file: str | Path) -> Self:
        """Read a TOML file of these fields, or a shipped recipe by name. A size's name is `laptop` at that size."""
        if str(name_or_file) in shipped_names("sizes") - shipped_names("pretraining"):
            return dataclasses.replace(cls.from_file("laptop"), size=str(name_or_file))
        return read_settings(cls, "pretraining", name_or_file)

    @property
    def pair_task(self) -> str:
        return self.sentence_task or ("next" if self.objective == "masked" else "none")

    @property
    def pair_target(self) -> str | None:
        """The name of the pairs' targets and metrics."""
        return {"next": "nsp", "order": "sop"}.get(self.pair_task)

    def phases(self) -> list[Phase]:
        """Those that have steps."""
        short, switch = min(self.short_length, self.max_length), round(self.max_steps * (1 - self.long_fraction))
        if short == self.max_length:
            return [Phase(range(self.max_steps), short, self.batch_size)]
        long_rows = self.long_batch_size or max(self.batch_size * short // self.max_length, 1)
        both = (
            Phase(range(switch), short, self.batch_size),
            Phase(range(switch, self.max_steps), self.max_length, long_rows),
        )
        return [phase for phase in both if phase.steps]

    def deciding(self) -> dict[str, object]:
        """The vocabulary counts through the corpus's checksum."""
        settings = super().deciding()
        free = ("evaluation_steps", "vocab_size", "epochs", "chosen")
        return {name: value for name, value in settings.items() if name not in free}

    def within(self, positions: int, given: Collection[str]) -> Self:
        """For a model with that many positions. Of the settings `given` by name, each takes effect or is refused."""
        if self.max_length > positions and ("max_length" in given or self.max_length > PretrainingRecipe.max_length):
            raise InputError(f"max_length is {self.max_length}, but the model has {positions} positions; give no more")
        recipe = dataclasses.replace(self, max_length=min(self.max_length, positions))
        if "short_length" in given and recipe.short_length > recipe.max_length:
            raise InputError(
                f"short_length {recipe.short_length} is over max_length {recipe.max_length}; give a max_length too"
            )
        if "long_batch_size" in given and recipe.phases()[-1].length <= recipe.short_length:
            raise InputError("long_batch_size has no effect, as no step has rows over short_length; give batch_size")
        if recipe.objective == "left_to_right" and (unused := sorted({"mask_unit", "mask_share"}.intersection(given))):
            raise InputError(f'the objective "left_to_right" masks nothing; leave out {listing(unused)}')
        if recipe.objective == "span_boundary" and "mask_unit" in given and recipe.mask_unit != "span":
            raise InputError('the objective "span_boundary" masks spans; leave out mask_unit')
        return recipe


RecipeSource = PretrainingRecipe | str | Path


def resolved(recipe: RecipeSource, changes: Settings) -> PretrainingRecipe:
    """A recipe, a file or a shipped name, with some fields changed."""
    base = recipe if isinstance(recipe, PretrainingRecipe) else PretrainingRecipe.from_file(recipe)
    known = take_changes(PretrainingRecipe, unknown := dict(changes))
    if unknown:
        raise InputError(f"a pretraining recipe has no setting {listing(unknown)}")
    if {"epochs", "max_steps"} <= known.keys():
        raise InputError("epochs and max_steps both state the length of the run; give one")
    stated = {*known, *["max_length"] * ("long_batch_size" in known or "long_fraction" in known)}
    left: Settings = {"chosen": tuple(name for name in base.chosen if name not in stated)}
    left |= {"epochs": None} if "max_steps" in known else {}
    recipe = dataclasses.replace(base, **left | known)
    if base.long_batch_size and "long_batch_size" not in known:
        # A batch that is made to fit a device must still fit it when the long steps begin.
        in_proportion = max(base.long_batch_size * recipe.batch_size // base.batch_size, 1)
        return dataclasses.replace(recipe, long_batch_size=in_proportion)
    return recipe
