"""The settings of a fine-tune that has no recipe. They follow the data and the model, as docs/accuracy.md measures."""

import dataclasses
import math
from typing import TYPE_CHECKING

from bert_tf.settings import Settings
from bert_tf.training.recipe import Recipe

if TYPE_CHECKING:
    from bert_tf.tasks.model import TaskModel

_BASE_WIDTH, _BASE_DEPTH = 768, 12  # The paper's rate is for this size.
_HIGHEST_RATE = 8e-4
_MOST_STEPS = 2000  # To which a small file is stretched.
_TAGGING_LABELS = 32  # A tagger learns about as slowly as a classifier of so many classes.
_LORA_FACTOR = 10  # Adapters start at zero.


def starting_recipe(model: "TaskModel") -> Recipe:
    """All but what `for_rows` chooses."""
    if not model.adapts_defaults:
        return Recipe(accumulation_steps=None if model.task.splits_batches else 1)
    return Recipe(accumulation_steps=None, fit_head=True, calibrate=model.task.distribution != "value")


def for_rows(model: "TaskModel", recipe: Recipe, epoch_steps: int, fits_head: bool) -> Settings:
    """The epochs and the rate."""
    config, labels = model.encoder.config, _TAGGING_LABELS if model.has_token_targets else len(model.labels)
    narrowness, shallowness = _BASE_WIDTH / config.hidden_size, _BASE_DEPTH / config.num_hidden_layers
    rate = Recipe.learning_rate * narrowness * shallowness**0.25
    patience = narrowness**0.45  # A small encoder learns more slowly, even at its higher rate.
    # Two classes need the paper's settings, and each doubling a little more. Sets of labels are noisier, and overfit.
    are_classes = model.task.distribution == "classes"
    doublings = math.log2(max(labels, 2) / 2) if are_classes else 0
    if are_classes and fits_head and model.task.pools_mean:  # A sentence embedder then starts near its goal.
        rate, least_steps = rate * 0.8, 24.0 + labels
    else:
        rate, least_steps = rate * (1 + doublings / 8), 50 + (4 if are_classes else 2) * labels * patience
    passes = round(Recipe.epochs + 0.45 * patience * doublings)
    rate = min(rate, _HIGHEST_RATE) * (_LORA_FACTOR if recipe.lora_rank or model.encoder.lora_rank else 1)
    return {
        "epochs": max(passes, math.ceil(min(least_steps, _MOST_STEPS) / epoch_steps)),
        "learning_rate": float(f"{rate:.1e}"),
    }


def resumed_recipe(stored: Settings) -> Recipe:
    """That of a checkpoint. Its `max_length` is the model's, and its `keep_best` needs the caller's dev data."""
    names = {field.name for field in dataclasses.fields(Recipe)} - {"max_length", "keep_best"}
    return Recipe(**{name: stored[name] for name in names & stored.keys()})
