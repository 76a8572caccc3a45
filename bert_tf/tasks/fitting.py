"""Keras's `fit` and `evaluate` on text, under BERT's recipe."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import keras
import tensorflow as tf
from absl import logging

from bert_tf.data.batching import IGNORED, TOKEN_GRIDS, Features, with_static_width
from bert_tf.data.labelled import Labelled, Streamed, Survey, survey
from bert_tf.errors import InputError
from bert_tf.modeling.dropout import Dropout
from bert_tf.tasks.answering import Answerer
from bert_tf.tokenization.tokenizer import Tokenizer
from bert_tf.tokenization.unknown import check_unknown
from bert_tf.training.checkpoints import Checkpoints
from bert_tf.training.epochs import EpochScores, check_metric
from bert_tf.training.freezing import frozen
from bert_tf.training.model import Plan, SteppedModel
from bert_tf.training.recipe import Recipe, take_changes

Data = Labelled | Streamed


class FittedModel(Answerer, SteppedModel):
    """`call` maps tokens to logits and never sees a string."""

    # Whether `evaluate` and validation add the metrics of `score`, where Keras's, on logits, cannot tell enough.
    evaluates_answers: ClassVar[bool] = True
    # Whether a row has a list of targets, some IGNORED, and the loss is the mean over the others.
    has_token_targets: ClassVar[bool] = False
    has_padded_targets: ClassVar[bool] = False  # Whether those lists vary in length.
    tokenizer: Tokenizer
    max_length: Any
    lesson: Any = None  # While `distill` trains the model, the `Lesson` that adds to its loss.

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

    def with_static_widths(self, features: Features, targets: tf.Tensor) -> tuple[Features, tf.Tensor]:
        """Pad a batch for XLA."""
        grids = {name: with_static_width(features[name]) for name in features if name in (*TOKEN_GRIDS, "positions")}
        return features | grids, with_static_width(targets, IGNORED) if self.has_padded_targets else targets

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
        checkpoint_folder: str | Path | None = None,
        **kwargs: Any,
    ) -> keras.callbacks.History:
        """Keras's `fit`, on texts. Any field of `Recipe` may be given by name, such as `learning_rate=3e-5`.

        Unless `compile` was given an optimizer, each call is a whole run of the recipe, from warm-up to a rate of 0.
        With `checkpoint_folder` it saves checkpoints there, and the same call resumes from the newest.
        """
        kwargs |= {"batch_size": batch_size, "epochs": epochs}
        changes = take_changes(Recipe, kwargs)
        base = Recipe.from_file(recipe) if isinstance(recipe, str | Path) else recipe or Recipe()
        recipe = dataclasses.replace(base, **changes)
        check_metric(
            recipe.keep_best, ("loss", *self.task.metrics), validation_data is not None or validation_split > 0
        )
        seed = self._start(recipe, changes, checkpoint_folder)
        self.max_length = recipe.max_length or self.max_length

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
                callbacks.insert(0, EpochScores(lambda: self.validate(held), recipe.keep_best, held))

        batches = self.token_batches(training, recipe.batch_size, seed if shuffle else None)
        data: dict[str, object] = {"the data's checksum": None}
        if steps_per_epoch is None:
            found = self._checked(batches)
            steps_per_epoch, data = found.steps, {"the data's checksum": found.checksum, **_checksums(found)}
        elif isinstance(training, Labelled):  # A pass over `batches` themselves would change the order of the next.
            data |= _checksums(self._checked(self.token_batches(training, recipe.batch_size, None)))
        plan = Plan(
            recipe.max_steps or recipe.epochs * steps_per_epoch, steps_per_epoch, initial_epoch * steps_per_epoch
        )

        if self.lesson:
            self.lesson.align(self._fed(self.token_batches(training, recipe.batch_size, seed)))
            if isinstance(training, Labelled) and plan.total_steps * recipe.batch_size > 1.5 * len(training.truths):
                once = self.token_batches(training, recipe.batch_size, None)
                batches = self.lesson.remembered(batches, once, len(training.truths))
        if recipe.lora_rank:
            with self.strategy.scope():
                self.encoder.add_adapters(recipe.lora_rank, seed)
            self._forget_traces()
        checkpoints, by_target = None, None if class_weight is None else self._weights_by_target(class_weight)
        if checkpoint_folder:
            own = {"seed": seed, "steps": plan.total_steps, "epoch_steps": plan.epoch_steps, "shuffle": bool(shuffle)}
            weights = by_target and [[int(target), float(by_target[target])] for target in sorted(by_target)]
            settings = recipe.deciding() | self._deciding(callbacks) | data | own | {"class_weight": weights}
            checkpoints = Checkpoints(checkpoint_folder, recipe.checkpoint_steps, settings)
        with frozen(self.encoder, recipe.freeze_layers):
            history = self._run(
                lambda step: self._fed(batches.repeat().skip(step - plan.first_step)),
                recipe,
                plan,
                checkpoints,
                callbacks,
                verbose=verbose,
                validation_data=validation_data,
                class_weight=by_target,
                **kwargs,
            )
        self._review_training(self._fed(batches))
        return history

    def _checked(self, batches: tf.data.Dataset) -> Survey:
        tokenizer = self.tokenizer
        found = survey(batches, tokenizer.unk_id, (tokenizer.cls_id, tokenizer.sep_id))
        check_unknown(found.unknown, found.tokens, "the training text")
        if found.truncated:
            logging.warning(
                "%d of %d texts are cut to max_length=%d tokens.", found.truncated, found.rows, self.max_length
            )
        return found

    def _deciding(self, callbacks: list[keras.callbacks.Callback]) -> dict[str, object]:
        """What the trained weights depend on in the model, its teacher and the choice of the best epoch."""
        scores = next((each for each in callbacks if isinstance(each, EpochScores)), None)
        own = {"model": self.encoder.origin, "sizes": vars(self.encoder.config), "teacher": None}
        settings = self.task.settings() | own | {"keep_best": scores and scores.keep_best}
        if scores and scores.keep_best and scores.data:
            dev = self.token_batches(scores.data, Recipe.batch_size, None)
            settings["the dev data's checksum"] = survey(dev).checksum
        return settings | (self.lesson.settings() if self.lesson else {})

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

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_weights)

    # For the step.

    def loss_totals(self, batch: tuple[Any, ...]) -> tf.Tensor:
        if self.has_token_targets:
            return tf.reduce_sum(tf.cast(batch[1] != IGNORED, tf.float32))
        return tf.cast(tf.shape(batch[1])[0], tf.float32)

    def loss_share(
        self, part: tuple[Any, ...], real: tf.Tensor | None, totals: tf.Tensor, dropout: Dropout
    ) -> tuple[tf.Tensor, tf.Tensor]:
        own_share = functools.partial(self._own_loss_share, part, real, totals, dropout)
        return (
            self.lesson.loss_share(own_share, part, real, totals)
            if self.lesson and dropout.in_training
            else own_share()
        )

    def _own_loss_share(
        self, part: tuple[Any, ...], real: tf.Tensor | None, totals: tf.Tensor, dropout: Dropout
    ) -> tuple[tf.Tensor, tf.Tensor]:
        features, targets, weights = keras.utils.unpack_x_y_sample_weight(part)
        outputs = self.forward(lambda: self(features, training=dropout.in_training, dropout=dropout), dropout)
        if real is None:
            return self.compute_loss(features, targets, outputs, weights), outputs
        weights = real if weights is None else tf.cast(weights, tf.float32) * real
        loss = self.compute_loss(features, targets, outputs, weights)
        if (reduction := getattr(self.loss, "reduction", "mean")) == "sum":
            return loss, outputs
        if reduction not in ("mean", "sum_over_batch_size"):
            raise InputError(f'a loss with reduction="{reduction}" cannot be shared among replicas or micro-batches')
        # Keras has divided it by the number of replicas, as if their shares were equal.
        share = tf.math.divide_no_nan(self.loss_totals(part), totals) * self.strategy.num_replicas_in_sync
        return loss * share, outputs

    def record(self, part: tuple[Any, ...], outputs: tf.Tensor) -> None:
        _, targets, weights = keras.utils.unpack_x_y_sample_weight(part)
        self.update_metrics(targets, outputs, weights)

    def _fed(self, batches: tf.data.Dataset) -> tf.data.Dataset:
        def for_call(features: Features, targets: tf.Tensor, *weights: tf.Tensor) -> tuple[Any, ...]:
            features = {name: values for name, values in features.items() if name != "truncated"}
            if self.needs_static_shapes:
                features, targets = self.with_static_widths(features, targets)
            return (features, targets, *weights)

        return batches.map(for_call).prefetch(2)


def _checksums(found: Survey) -> dict[str, int]:
    """Each part apart, so that a refusal to resume can say which one changed."""
    parts = {"texts": found.texts, "labels": found.labels, "sample weights": found.weights}
    return {f"the checksum of the {name}": checksum for name, checksum in parts.items()}
