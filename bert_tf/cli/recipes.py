"""How `finetune` and `distill` call `fit`: the recipe that the flags give, checkpoints and progress."""

import dataclasses
import sys
from typing import Any

from absl import flags

from bert_tf import storage
from bert_tf.cli.commands import typed_flags
from bert_tf.cli.outputs import CHECKPOINTS
from bert_tf.training.epochs import EpochScores
from bert_tf.training.recipe import Recipe


def typed_recipe(values: flags.FlagValues, default: str | None) -> Recipe:
    recipe = Recipe.from_file(name) if (name := values.config or default) else Recipe()
    changes = {"seed": recipe.seed or 0, **typed_flags(values, [field.name for field in dataclasses.fields(Recipe)])}
    if values.epochs is not None:
        changes.setdefault("max_steps", None)
    return dataclasses.replace(recipe, **changes)


def fit_options(recipe: Recipe, out: str, scores: EpochScores | None) -> dict[str, Any]:
    """`scores` takes the place of Keras's validation, which would read the dev file once more for an unused loss."""
    return {
        "recipe": dataclasses.replace(recipe, keep_best=None),
        "checkpoint_folder": storage.join(out, CHECKPOINTS),
        "callbacks": [scores] if scores else [],
        "verbose": 1 if sys.stderr.isatty() else 2,
    }
