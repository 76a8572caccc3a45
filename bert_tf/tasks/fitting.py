"""Keras's `fit` and `evaluate` on text, under BERT's recipe."""

import dataclasses
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import keras
import tensorflow as tf
from absl import logging

from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.data.batching import Features, with_static_width
from bert_tf.data.labelled import Labelled, Streamed, survey
from bert_tf.errors import InputError
from bert_tf.tasks.answering import Answerer
from bert_tf.training import step
from bert_tf.training.epochs import EpochScores, check_metric
from bert_tf.training.freezing import frozen
from bert_tf.training.optimizer import RecipeOptimizer
from bert_tf.training.precision import training_policy
from bert_tf.training.recipe import Recipe

Data = Labelled | Streamed


class FittedModel(Answerer, keras.Model):
    """`call` maps tokens to logits and never sees a string."""

    # Whether `evaluate` and validation add the metrics of `score`, where Keras's, on logits, cannot tell enough.
    evaluates_answers: ClassVar[bool] = True
    encoder: BertEncoder
    max_length: Any
    # Set by Keras.
    optimizer: Any
    train_function: Any
    test_function: Any

    _train_settings: tuple[int, str] = (0, "float32")  # The dropout seed and dtype policy of the last `fit`.

    # What a task defines, beside its defaults in `compile`.

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        """Batches of `(features, targets)` or `(features, targets, weights)`."""
        raise NotImplementedError

    def _prepare_for(self, data: Data) -> None:
        """Settle what the training data decides."""

    def _weights_by_target(self, class_weight: Mapping[Any, float]) -> dict[int, float]:
        raise InputError(f'the task "{self.task.name}" has no class_weight; give sample_weight')

    def _review_training(self, batches: tf.data.Dataset) -> None:
        """Warn about a run that went wrong."""

    def _forget_traces(self) -> None:
        self.train_function = self.test_function = None

    def validate(self, data: Labelled) -> dict[str, float]:
        """`score` on dev data during training, when a task may also tune itself on it."""
        return self._report(data).metrics

    # Keras's methods.

    def fit(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        *,
        validation_batch_size: int | None = None,
        recipe: Recipe | str | Path | None = None,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """Keras's `fit`, on texts. Any field of `Recipe` may be given by name, such as `learning_rate=3e-5`.

        Unless `compile` was given an optimizer, each call is a whole run of the recipe, from warm-up to a rate of 0.
        """
        recipe = self._resolve_recipe(recipe, {"batch_size": batch_size, "epochs": epochs}, kwargs)
        check_metric(
            recipe.keep_best, ("loss", *self.task.metrics), validation_data is not None or validation_split > 0
        )
        seed = random.randrange(2**31) if recipe.seed is None else recipe.seed
        self.max_length = recipe.max_length or self.max_length
        if not self.compiled:
            self.compile()

        training, validation = self.labelled(x, y, sample_weight), None
        if validation_data is not None:
            validation = self.labelled(
                *[validation_data] if isinstance(validation_data, tf.data.Dataset) else validation_data
            )
        elif validation_split:
            training, validation = training.split(validation_split, seed)
        self._prepare_for(training)
        callbacks = keras.tree.flatten(callbacks or [])
        if validation is not None:
            validation_data = self._fed(
                self.token_batches(validation, validation_batch_size or recipe.batch_size, None)
            )
            if recipe.keep_best or (self.evaluates_answers and "validation_steps" not in kwargs):
                held = validation.held()
                # First, so that the caller's callbacks can monitor its metrics.
                callbacks.insert(0, EpochScores(lambda: self.validate(held), recipe.keep_best))

        batches = self.token_batches(training, recipe.batch_size, seed if shuffle else None)
        if steps_per_epoch is None:
            epoch_steps, rows, truncated = survey(batches)
            batches = batches.apply(tf.data.experimental.assert_cardinality(epoch_steps))
            if truncated:
                logging.warning("%d of %d texts are cut to max_length=%d tokens.", truncated, rows, self.max_length)
        else:
            epoch_steps, batches = steps_per_epoch, batches.repeat()
        total_steps = recipe.max_steps or recipe.epochs * epoch_steps
        if total_steps % epoch_steps:
            callbacks.append(step.StopAfter(total_steps - initial_epoch * epoch_steps))

        if recipe.lora_rank:
            self.encoder.add_adapters(recipe.lora_rank, seed)
            self._forget_traces()
        self._train_settings, self.train_function = (seed, training_policy(recipe.precision)), None
        batches = self._fed(batches)
        with frozen(self.encoder, recipe.freeze_layers):
            self._prepare_optimizer(recipe, total_steps, first_step=initial_epoch * epoch_steps)
            history = keras.Model.fit(
                self,
                batches,
                epochs=math.ceil(total_steps / epoch_steps),
                verbose=verbose,
                callbacks=callbacks,
                validation_data=validation_data,
                shuffle=False,
                class_weight=None if class_weight is None else self._weights_by_target(class_weight),
                initial_epoch=initial_epoch,
                steps_per_epoch=steps_per_epoch,
                **kwargs,
            )
        self._review_training(batches)
        return history

    def evaluate(
        self,
        x: Any,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Keras's `evaluate`, on texts and in float32: the loss, the compiled metrics, and then the task's own."""
        if not self.compiled:
            self.compile()
        if kwargs.get("_use_cached_eval_dataset"):  # How `fit` asks for the batches that it already holds.
            return keras.Model.evaluate(self, x, verbose=verbose, return_dict=return_dict, **kwargs)
        data = self.labelled(x, y, sample_weight)
        batches = self._fed(self.token_batches(data, batch_size or Recipe.batch_size, None))
        results = keras.Model.evaluate(self, batches, verbose=verbose, return_dict=return_dict, **kwargs)
        if not self.evaluates_answers or kwargs.get("steps"):
            return results
        scores = self._report(data.held()).metrics
        scores = {name: scores[name] for name in self.task.metrics}
        return results | scores if return_dict else [*keras.tree.flatten(results), *scores.values()]

    def predict_on_batch(self, x: Any) -> Any:
        return self._answer(self.task.columns(x))

    def train_step(self, data: Any) -> step.Logs:
        return step.train_step(self, data, *self._train_settings)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            self.train_function = step.step_function(self, self.train_step)

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            self.test_function = step.step_function(self, self.test_step)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_weights)

    def _fed(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        def for_call(features: Features, *rest: tf.Tensor) -> tuple[Any, ...]:
            features = {name: values for name, values in features.items() if name != "truncated"}
            return (with_static_width(features) if self.jit_compile else features, *rest)

        return batches.map(for_call).prefetch(2)

    def _has_own_optimizer(self) -> bool:
        return self.compiled and self.optimizer is not None and not isinstance(self.optimizer, RecipeOptimizer)

    def _resolve_recipe(
        self, recipe: Recipe | str | Path | None, named: dict[str, Any], kwargs: dict[str, Any]
    ) -> Recipe:
        """Apply the recipe's fields that were given by name, taking them out of `kwargs`."""
        named |= {field.name: kwargs.pop(field.name) for field in dataclasses.fields(Recipe) if field.name in kwargs}
        changes = {name: value for name, value in named.items() if value is not None}
        if self._has_own_optimizer():
            for name in changes.keys() & {"learning_rate", "warmup_fraction", "weight_decay", "clip_norm"}:
                raise InputError(f"{name} belongs to the recipe's optimizer, but compile() was given another")
        base = Recipe.from_file(recipe) if isinstance(recipe, str | Path) else recipe or Recipe()
        return dataclasses.replace(base, **changes)

    def _prepare_optimizer(self, recipe: Recipe, total_steps: int, first_step: int) -> None:
        if not self._has_own_optimizer():
            self.optimizer = RecipeOptimizer(recipe, total_steps)
            self.optimizer.iterations.assign(first_step)
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_weights)
