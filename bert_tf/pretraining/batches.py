"""Batches of `(features, targets)` for an objective. Targets are named grids, with IGNORED where nothing is scored."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from bert_tf.data.batching import IGNORED, Features, mapped
from bert_tf.errors import InputError
from bert_tf.pretraining.masking import mask_tokens
from bert_tf.pretraining.packing import Row, lay_out
from bert_tf.pretraining.recipe import Phase, PretrainingRecipe
from bert_tf.pretraining.shards import Text
from bert_tf.pretraining.stream import RowStream, SplitCorpus, shuffled_rows
from bert_tf.tokenization.tokenizer import Tokenizer

_GRIDS = ("token_ids", "segment_ids", "example_ids", "starts", "labels")
_PREFETCHED = 16  # Enough to cover the making of a block's rows.
_QUIET_SECONDS = 0.5


class Shutoff:
    """Brings the making of batches to rest, when a run ends before its last step.

    A process that exits while tf.data's thread is in Python hangs: the iterator waits for that thread, and the thread
    for the interpreter.
    """

    def __init__(self) -> None:
        self._is_open, self._in_call, self._was_called = True, threading.Lock(), threading.Event()
        self._has_more = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        while self._has_more and self._was_called.wait(_QUIET_SECONDS):
            with self._in_call:
                self._was_called.clear()

    def rows(self, take: Callable[[], list[Row]], is_last: bool) -> list[Row]:
        """Once it is shut, batches without rows fill the prefetch buffer at once."""
        with self._in_call:
            self._has_more = True
            self._was_called.set()
            rows = take() if self._is_open else []
            self._has_more = not is_last
            return rows


def training_batches(
    corpus: SplitCorpus,
    tokenizer: Tokenizer,
    recipe: PretrainingRecipe,
    seed: int,
    first_step: int = 0,
    shutoff: Shutoff | None = None,
) -> tf.data.Dataset:
    shutoff = shutoff or Shutoff()

    def of_phase(phase: Phase) -> tf.data.Dataset:
        stream = RowStream(corpus, phase.length, recipe.pair_task, seed)

        def rows(step: int) -> list[Row]:
            first = (step - phase.steps.start) * phase.batch_size
            return shutoff.rows(lambda: stream.take(first, phase.batch_size), is_last=step + 1 == recipe.max_steps)

        steps = range(max(phase.steps.start, first_step), phase.steps.stop)
        return _batches(rows, phase._replace(steps=steps), tokenizer, recipe, seed)

    phases = functools.reduce(tf.data.Dataset.concatenate, map(of_phase, recipe.phases()))
    # Of unknown length, or Keras would start it again after its last batch.
    return phases.filter(lambda *_: True).prefetch(_PREFETCHED)


def scoring_batches(text: Text, tokenizer: Tokenizer, recipe: PretrainingRecipe, most_tokens: int) -> tf.data.Dataset:
    """The same rows and masks every time, in the shape of the first phase's."""
    _, length, size = recipe.phases()[0]
    rows = shuffled_rows(text, length, recipe.pair_task, 0)[: max(most_tokens // length, 1)]
    if not rows:
        raise InputError("there is too little text to hold some out; give more, or a corpus of its own as dev")
    rows += [(text.tokens, [])] * (-len(rows) % size)
    phase = Phase(range(len(rows) // size), length, size)
    return _batches(lambda step: rows[step * size : (step + 1) * size], phase, tokenizer, recipe, 0)


def unigram_scores(batches: tf.data.Dataset, training: Text, vocab_size: int, name: str) -> dict[str, float]:
    """What the tokens' frequencies alone would score on the targets of that name."""
    counts = np.bincount(training.tokens, minlength=vocab_size) + 1
    targets = np.concatenate([targets[name].ravel() for _, targets in batches.as_numpy_iterator()])
    targets = targets[targets != IGNORED]
    return {
        "unigram_accuracy": float(np.mean(targets == counts.argmax())),
        "unigram_perplexity": float(np.exp(-np.log(counts[targets] / counts.sum()).mean())),
    }


def _batches(
    rows_of: Callable[[int], Sequence[Row]], phase: Phase, tokenizer: Tokenizer, recipe: PretrainingRecipe, seed: int
) -> tf.data.Dataset:
    def grids_of(step: np.ndarray) -> list[np.ndarray]:
        grids = lay_out(rows_of(int(step)), phase.length, tokenizer)
        return [grids[name] for name in _GRIDS]

    def batch(step: tf.Tensor) -> tuple[Features, Features]:
        grids = tf.numpy_function(grids_of, [step], [tf.int32] * len(_GRIDS))
        features = {name: tf.ensure_shape(grid, [None, None]) for name, grid in zip(_GRIDS, grids, strict=True)}
        features["padding_mask"] = features["example_ids"] > 0
        return _with_targets(features, tokenizer, recipe, tf.stack([tf.constant(seed, tf.int64), step]))

    return mapped(tf.data.Dataset.range(phase.steps.start, phase.steps.stop), batch)


def _with_targets(
    features: Features, tokenizer: Tokenizer, recipe: PretrainingRecipe, seed: tf.Tensor
) -> tuple[Features, Features]:
    ids, examples = features["token_ids"], features["example_ids"]
    starts, labels = features.pop("starts"), features.pop("labels")
    if recipe.objective == "left_to_right":
        has_next = features["padding_mask"] & (ids != tokenizer.sep_id)
        return features, {"lm": tf.where(has_next, tf.roll(ids, -1, axis=1), IGNORED)}
    masks_seed, samples_seed = tf.unstack(tf.random.split(seed, 2))
    features, masked = mask_tokens(features, tokenizer, masks_seed, recipe.mask_share, recipe.mask_unit)
    if recipe.objective == "replaced":
        # The generator's samples are drawn here, so that they do not depend on how the batch is dealt out.
        draws = tf.random.stateless_uniform(tf.shape(masked), samples_seed)
        return features | {"draws": draws}, {"mlm": masked, "rtd": tf.where(examples > 0, ids, IGNORED)}
    if recipe.pair_target is None:
        return features, {"mlm": masked}
    return features | {"starts": starts}, {"mlm": masked, recipe.pair_target: labels}
