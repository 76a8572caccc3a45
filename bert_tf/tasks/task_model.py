"""What all tasks share: Keras's `fit`, `evaluate` and `predict` on text, the model folder and export."""

import dataclasses
import importlib
import math
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf
from absl import logging

from bert_tf.checkpoints import names
from bert_tf.checkpoints.config_file import format_config
from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.checkpoints.folder import Weights, write_folder
from bert_tf.data.batching import Features, encoder_inputs, with_static_width
from bert_tf.data.labelled import LabelledTexts, survey
from bert_tf.data.texts import PREDICT_BATCH_SIZE, check_pairs, text_batches, text_columns
from bert_tf.errors import InputError
from bert_tf.modeling.layers import set_policy
from bert_tf.tasks.answers import Answers, to_numpy
from bert_tf.tokenization.tokenizer import Tokenizer
from bert_tf.training import step
from bert_tf.training.optimizer import RecipeOptimizer
from bert_tf.training.precision import training_policy
from bert_tf.training.recipe import Recipe

DEFAULT_MAX_LENGTH = 128


class TaskModel(keras.Model):
    """An encoder, its tokenizer and a head. `call` maps tokens to logits and never sees a string."""

    task: ClassVar[str]
    transformers_head: ClassVar[str]
    # Set by Keras.
    optimizer: Any
    train_function: Any
    test_function: Any

    def __init__(
        self,
        encoder: BertEncoder,
        tokenizer: Tokenizer,
        max_length: int | None = None,
        pairs: bool | None = None,
        **kwargs: Any,
    ) -> None:
        """`pairs` says whether the model reads two texts. While it is None either is accepted, and `fit` settles it."""
        super().__init__(**{**kwargs, "dtype": "float32"})
        if len(tokenizer.vocabulary) > encoder.config.vocab_size:
            raise InputError(
                f"the vocabulary has {len(tokenizer.vocabulary)} tokens, but vocab_size is {encoder.config.vocab_size}"
            )
        set_policy(encoder, "float32")
        self.encoder, self.tokenizer, self.pairs = encoder, tokenizer, pairs
        self._answer_function: Any = None
        self.max_length = (
            min(DEFAULT_MAX_LENGTH, encoder.config.max_position_embeddings) if max_length is None else max_length
        )
        self._train_settings: tuple[int, str] = (0, "float32")  # The dropout seed and dtype policy of the last `fit`.

    # What a task defines, beside `call` and its defaults in `compile`.

    def answer_from_tokens(self, features: Features) -> Answers:
        """From the tokenizer's output to the task's answer for each row, as TensorFlow ops."""
        raise NotImplementedError

    def _targets(self, labels: np.ndarray) -> np.ndarray:
        """Turn the caller's labels into what the loss reads."""
        raise NotImplementedError

    def _weights_by_target(self, class_weight: Mapping[Any, float]) -> dict[int, float]:
        raise NotImplementedError

    def _head_weights(self) -> Weights:
        raise NotImplementedError

    def _head_description(self) -> dict[str, Any]:
        """The head's part of `config.json`."""
        raise NotImplementedError

    def _review_training(self, batches: tf.data.Dataset) -> None:
        """Warn about a run that went wrong."""

    # From text to answer.

    @property
    def max_length(self) -> int:
        """Texts are cut to this many tokens, `[CLS]` and `[SEP]` included."""
        return self._max_length

    @max_length.setter
    def max_length(self, tokens: int) -> None:
        if not 5 <= tokens <= (limit := self.encoder.config.max_position_embeddings):
            raise InputError(f"max_length must be from 5 to this model's {limit} positions, not {tokens}")
        self._max_length, self._answer_function = tokens, None

    def answer(self, columns: dict[str, tf.Tensor]) -> Answers:
        """From `text`, and `text_pair` for pairs, to the answer. `predict` and the export both run this."""
        return self.answer_from_tokens(self._tokenize(columns))

    def _tokenize(self, columns: dict[str, tf.Tensor]) -> Features:
        return self.tokenizer(**columns, max_length=self.max_length)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> dict[str, np.ndarray]:
        """Return the task's outputs by name, each with a row per text. One batch shows no progress bar."""
        batch_size = batch_size or PREDICT_BATCH_SIZE
        if not isinstance(x, tf.data.Dataset):
            columns = text_columns(x)
            rows = len(columns["text"])
            # Setting up Keras's loop takes longer than a small model needs for a sentence.
            if rows == 0 or (rows <= batch_size and not callbacks and verbose in ("auto", 0)):
                return to_numpy(self.predict_step(columns))
            x = tf.data.Dataset.from_tensor_slices(columns)
        batches = text_batches(x, batch_size).map(lambda columns, *_: columns)
        return to_numpy(super().predict(batches, verbose=verbose, steps=steps, callbacks=callbacks))

    def predict_on_batch(self, x: Any) -> dict[str, np.ndarray]:
        return to_numpy(self.predict_step(text_columns(x)))

    def predict_step(self, data: dict[str, tf.Tensor]) -> Answers:
        check_pairs(self.pairs, data)
        if self._answer_function is None:
            self._answer_function = tf.function(self.answer, autograph=False)
        # A spec in place of the tensors gives one trace for all batch sizes.
        specs = {name: tf.TensorSpec([None], tf.string) for name in data}
        return self._answer_function.get_concrete_function(specs)(data)

    def make_predict_function(self, force: bool = False) -> None:
        def predict_batches(batches: list[dict[str, tf.Tensor]]) -> Answers:
            return tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *map(self.predict_step, batches))

        self.predict_function = predict_batches

    # Training.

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

        Labels, and the keys of `class_weight`, are names or indices.
        Unless `compile` was given an optimizer, each call is a whole run of the recipe, from warm-up to a rate of 0.
        """
        recipe = self._resolve_recipe(recipe, {"batch_size": batch_size, "epochs": epochs}, kwargs)
        seed = random.randrange(2**31) if recipe.seed is None else recipe.seed
        self.max_length = recipe.max_length or self.max_length
        if not self.compiled:
            self.compile()

        training = LabelledTexts(x, y, sample_weight)
        validation = None if validation_data is None else LabelledTexts.of(validation_data)
        if validation_split and validation is None:
            training, validation = training.split(self._targets, validation_split, seed)
        texts = self._text_batches(training, recipe.batch_size, seed if shuffle else None)
        self.pairs = "text_pair" in texts.element_spec[0]
        if validation is not None:
            size = validation_batch_size or recipe.batch_size
            validation_data = self._token_batches(self._text_batches(validation, size))

        if steps_per_epoch is None:
            epoch_steps, rows, truncated = survey(texts, self._tokenize)
            texts = texts.apply(tf.data.experimental.assert_cardinality(epoch_steps))
            if truncated:
                logging.warning("%d of %d texts are cut to max_length=%d tokens.", truncated, rows, self.max_length)
        else:
            epoch_steps, texts = steps_per_epoch, texts.repeat()
        total_steps = recipe.max_steps or recipe.epochs * epoch_steps
        self._train_settings, self.train_function = (seed, training_policy(recipe.precision)), None
        self._prepare_optimizer(recipe, total_steps, first_step=initial_epoch * epoch_steps)
        if recipe.max_steps and total_steps % epoch_steps:
            callbacks = [
                *keras.tree.flatten(callbacks or []),
                step.StopAfter(total_steps - initial_epoch * epoch_steps),
            ]

        batches = self._token_batches(texts)
        history = super().fit(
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
        **kwargs: Any,
    ) -> Any:
        """Keras's `evaluate`, on texts: the loss and the compiled metrics, in float32."""
        if not self.compiled:
            self.compile()
        if not kwargs.get("_use_cached_eval_dataset"):  # How `fit` asks for the batches that it already holds.
            x = self._token_batches(
                self._text_batches(LabelledTexts(x, y, sample_weight), batch_size or Recipe.batch_size)
            )
        return super().evaluate(x, verbose=verbose, **kwargs)

    def train_step(self, data: Any) -> step.Logs:
        return step.train_step(self, data, *self._train_settings)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            self.train_function = step.step_function(self, self.train_step)

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            self.test_function = step.step_function(self, self.test_step)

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

    def _text_batches(self, data: LabelledTexts, batch_size: int, shuffle_seed: int | None = None) -> tf.data.Dataset:
        batches = data.batches(self._targets, batch_size, shuffle_seed)
        check_pairs(self.pairs, batches.element_spec[0])
        return batches

    def _token_batches(self, texts: tf.data.Dataset) -> tf.data.Dataset:
        def tokenize(columns: dict[str, tf.Tensor], targets: tf.Tensor, *weights: tf.Tensor) -> tuple[Any, ...]:
            features = encoder_inputs(self._tokenize(columns))
            return (with_static_width(features) if self.jit_compile else features, targets, *weights)

        return texts.map(tokenize).prefetch(2)

    # Saving.

    def settings(self) -> dict[str, Any]:
        """What a model folder or an export records in `bert_tf.json`."""
        return {"task": self.task, "max_length": self.max_length, "pairs": self.pairs}

    def save_pretrained(self, folder: str | Path) -> None:
        """Write a model folder, which `bert_tf.load` and Hugging Face transformers both read."""
        weights = {**names.encoder_weights(self.encoder), **self._head_weights()}
        description = format_config(self.encoder.config, self.transformers_head) | self._head_description()
        write_folder(Path(folder), weights, self.tokenizer, description, self.settings())

    def export(self, base_path: str | Path) -> Path:
        """Write a checked SavedModel as the next version under `base_path`, and return its folder."""
        return importlib.import_module("bert_tf.export.saved_model").export_saved_model(self, Path(base_path))

    def get_config(self) -> dict[str, Any]:
        parts = {"encoder": keras.saving.serialize_keras_object(self.encoder), "tokenizer": self.tokenizer.get_config()}
        return {"name": self.name, **parts, "max_length": self.max_length, "pairs": self.pairs}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        encoder = keras.saving.deserialize_keras_object(config["encoder"])
        return cls(**{**config, "encoder": encoder, "tokenizer": Tokenizer(**config["tokenizer"])})

    def compile_from_config(self, config: dict[str, Any]) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_weights)
