"""A recipe from `--config` and the flags that override it."""

import dataclasses

from absl import flags

from bert_tf.cli.commands import typed_flags
from bert_tf.training.recipe import Recipe


def typed_recipe(values: flags.FlagValues, default: str | None) -> Recipe:
    recipe = Recipe.from_file(name) if (name := values.config or default) else Recipe()
    changes = {"seed": recipe.seed or 0, **typed_flags(values, [field.name for field in dataclasses.fields(Recipe)])}
    if values.epochs is not None:
        changes.setdefault("max_steps", None)
    return dataclasses.replace(recipe, **changes)
