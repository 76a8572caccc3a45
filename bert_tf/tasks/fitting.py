"""Fine-tuning a task model: its loss, and the way from the caller's data and settings to the trainer's steps."""

import dataclasses
import hashlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import keras
import numpy as np
import tensorflow as tf

from bert_tf.checkpoints.provenance import Curves
from bert_tf.errors import InputError, counted, log, muted
from bert_tf.modeling.encoder import frozen
from bert_tf.modeling.layers import Dropout
from bert_tf.runtime.predictor import Verbosity
from bert_tf.schema import check_unlabelled
from bert_tf.schema.inputs import Columns, Inputs, row_count
from bert_tf.schema.labels import LabelledData
from bert_tf.settings import Settings
from bert_tf.tasks.defaults import for_rows, resumed_recipe, starting_recipe
from bert_tf.tasks.head_fitting import HeadFitting
from bert_tf.tokenization.tokenizer import Features
from bert_tf.tokenization.vocabulary import check_unknown
from bert_tf.training.batching import IGNORED, Batch, Data, EpochSummary, mapped, summarize
from bert_tf.training.recipe import Recipe, check_metric
from bert_tf.training.resume import Checkpoints, EpochScores
from bert_tf.training.strategies import is_tpu
from bert_tf.training.trainer import Plan

if TYPE_CHECKING:
    from bert_tf.tasks.model import TaskModel


type KerasLoss = str | keras.losses.Loss | Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def on_logits(loss: KerasLoss | None, kind: type[keras.losses.Loss]) -> KerasLoss:
    """Keras's cross-entropy expects probabilities unless told otherwise, and would silently mistrain on logits."""
    own_name = kind().name
    if loss in (None, own_name, getattr(keras.losses, own_name)):
        return kind(from_logits=True)
    loss = keras.losses.get(loss)
    if isinstance(loss, kind):
        return type(loss).from_config({**loss.get_config(), "from_logits": True})
    name = getattr(loss, "name", None) or getattr(loss, "__name__", "")
    if "crossentropy" in name and loss.__module__.startswith("keras."):
        raise InputError(f"{name} does not fit this model's labels and logits; use {own_name}")
    return loss


@keras.saving.register_keras_serializable(package="bert_tf")
def token_crossentropy(targets: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """From `[batch, n]` targets, some IGNORED, to a loss for each row. Their mean is the mean over counted tokens."""
    counted = tf.cast(targets != IGNORED, tf.float32)
    labels = tf.maximum(tf.cast(targets, tf.int32), 0)
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits[:, : tf.shape(labels)[1]])
    return tf.math.divide_no_nan(
        tf.reduce_sum(losses * counted, axis=1), tf.reduce_mean(tf.reduce_sum(counted, axis=1))
    )


class CompiledLoss:
    """The loss that `compile` was given, as a `StepLoss`."""

    kind = "finetune"  # Of the run, in the model's provenance.

    def __init__(self, model: "TaskModel") -> None:
        self.model = model

    def settings(self) -> Settings:
        """Those on which the trained weights depend. A run is resumed only with the same."""
        return {"teacher": None}

    def prepare(self, batches: tf.data.Dataset, data: Data, batch_size: int, seed: int, steps: int) -> tf.data.Dataset:
        """Called once before a run of so many steps. It may add to the features of the training batches."""
        return batches

    def totals(self, batch: Batch) -> tf.Tensor:
        if self.model.has_token_targets:
            return tf.reduce_sum(tf.cast(batch[1] != IGNORED, tf.float32))
        return tf.cast(tf.shape(batch[1])[0], tf.float32)

    def share(
        self, part: Batch, real: tf.Tensor | None, totals: tf.Tensor, dropout: Dropout
    ) -> tuple[tf.Tensor, tf.Tensor]:
        with self.model.in_step_precision(dropout):
            logits, _ = self.model.forward(part[0], dropout)
        return self.share_of(logits, part, real, totals), logits

    def share_of(self, logits: tf.Tensor, part: Batch, real: tf.Tensor | None, totals: tf.Tensor) -> tf.Tensor:
        model, (features, targets, weights) = self.model, keras.utils.unpack_x_y_sample_weight(part)
        if real is None:
            return model.compute_loss(features, targets, logits, weights)
        weights = real if weights is None else tf.cast(weights, tf.float32) * real
        loss = model.compute_loss(features, targets, logits, weights)
        if (reduction := getattr(model.loss, "reduction", "mean")) == "sum":
            return loss
        if reduction not in ("mean", "sum_over_batch_size"):
            raise InputError(f'a loss with reduction="{reduction}" cannot be shared among replicas or micro-batches')
        # Keras has divided it by the number of replicas, as if their shares were equal.
        return loss * (tf.math.divide_no_nan(self.totals(part), totals) * model.strategy.num_replicas_in_sync)

    def record(self, part: Batch, outputs: tf.Tensor) -> None:
        _, targets, weights = keras.utils.unpack_x_y_sample_weight(part)
        self.model.update_metrics(targets, outputs, weights)


class FineTuning:
    """`fit` calls `split`, `validate_with` and `train`, in that order."""

    def __init__(
        self,
        model: "TaskModel",
        loss: CompiledLoss,
        recipe: Recipe | str | Path | None,
        changes: Settings,
        checkpoint_folder: str | Path | None,
        callbacks: Sequence[keras.callbacks.Callback] | None,
    ) -> None:
        stored = Checkpoints(checkpoint_folder, 1, {}).stored_settings() if checkpoint_folder else {}
        # What follows the data: nothing under a recipe, and only what no earlier start of this run has chosen.
        self._adapts = recipe is None and not stored and not model.has_own_optimizer()
        if recipe is not None:
            base = Recipe.from_file(recipe) if isinstance(recipe, str | Path) else recipe
        elif stored:
            base = resumed_recipe(stored | ({"max_steps": None} if "epochs" in changes else {}))
        else:
            base = starting_recipe(model) if self._adapts else Recipe()
        self._model, self._loss, self._recipe = model, loss, dataclasses.replace(base, **changes)
        self._stated, self._stored = changes, stored
        self._checkpoint_folder, self._callbacks = checkpoint_folder, keras.tree.flatten(callbacks or [])
        for name in ("fit_head", "calibrate"):
            if getattr(self._recipe, name) and not getattr(starting_recipe(model), name):
                raise InputError(f'the task "{model.task.name}" has no setting {name}')
        self._seed = model.start_run(self._recipe, changes, checkpoint_folder)
        self._validation: Data | None = None
        self._unlabelled: Columns | None = None
        self._keras_arguments: dict[str, object] = {}
        if self._recipe.max_length:
            model.max_length = self._recipe.max_length

    def split(self, data: Data, validation: "Inputs | None", fraction: float) -> Data:
        """Return the data to train on."""
        model = self._model
        check_metric(self._recipe.keep_best, ("loss", *model.task.metrics), validation is not None or fraction > 0)
        if validation is not None:
            self._validation = model.predictor.labelled(
                *validation if isinstance(validation, tuple | list) and not _are_records(validation) else [validation]
            )
        elif fraction:
            data, self._validation = data.split(fraction, self._seed)
        if self._validation is not None:
            check_metric(self._recipe.keep_best, ("loss", *model.task.metrics_for(self._validation.columns)), True)
        model.prepare_for(data)
        choices = model.task.open_settings.items()
        model.change_settings({name: self._stored.get(name, pair[not self._adapts]) for name, pair in choices})
        return data

    def learn_from(self, unlabelled: Inputs, data: Data) -> None:
        """Copies are left out, since they would be each other's nearest neighbours."""
        check_unlabelled(self._model.task)
        labelled, columns = data.in_memory().columns, self._model.task.columns(unlabelled)
        known = set(zip(*labelled.values(), strict=True))
        rows = {texts: row for row, texts in enumerate(zip(*columns.values(), strict=True)) if texts not in known}
        self._unlabelled = {name: column[list(rows.values())] for name, column in columns.items()}

    def validate_with(self, batch_size: int | None, steps: int | None, frequency: int | list[int]) -> None:
        model, recipe = self._model, self._recipe
        if self._validation is None:
            return
        batches = for_scoring(model, model.token_batches(self._validation, batch_size or recipe.batch_size, None))
        self._keras_arguments = {"validation_data": batches, "validation_steps": steps, "validation_freq": frequency}
        if recipe.keep_best or (model.evaluates_answers and steps is None):
            data = self._validation.in_memory()
            # First, so that the caller's callbacks can monitor its metrics.
            self._callbacks.insert(0, EpochScores(lambda: model.validate(data), recipe.keep_best, data))

    def train(
        self,
        data: Data,
        shuffle: bool,
        class_weight: Mapping[str | int, float] | None,
        initial_epoch: int,
        epoch_steps: int | None,
        verbose: Verbosity,
    ) -> keras.callbacks.History:
        model, recipe, seed = self._model, self._recipe, self._seed
        scores = next((each for each in self._callbacks if isinstance(each, EpochScores)), None)
        head = HeadFitting(model, seed, recipe.calibrate, scores.data if scores else self._validation)
        # On inputs of length 1, a random head would need thousands of steps to grow, whatever the recipe.
        fits_head = self._stated.get("fit_head", recipe.fit_head or model.task.pools_mean) and model.can_fit_head(data)
        if self._unlabelled is not None and not (fits_head and model.head.is_untrained()):
            raise InputError("unlabelled texts help to fit a new head, so they need a model without one, and fit_head")
        data, found = head.spare_rows(data), None
        batches = model.token_batches(data, recipe.batch_size, seed if shuffle else None)
        settings: Settings = {"the data's checksum": None}
        if epoch_steps is None:
            found = self._checked(batches)
            epoch_steps, settings = found.steps, {"the data's checksum": found.checksum, **_checksums(found)}
            recipe = self._fitted_to(found, fits_head)
        elif isinstance(data, LabelledData):  # A pass over `batches` themselves would change the order of the next.
            settings |= _checksums(self._checked(model.token_batches(data, recipe.batch_size, None)))
        plan = Plan(recipe.max_steps or recipe.epochs * epoch_steps, epoch_steps, initial_epoch * epoch_steps)

        by_target = None if class_weight is None else model.weights_by_target(class_weight)
        if recipe.lora_rank:
            with model.strategy.scope():
                model.encoder.add_adapters(recipe.lora_rank, seed)
            model.forget_traces()
        head.start(data, found and found.rows, fits_head, by_target, self._unlabelled)
        batches = self._loss.prepare(batches, data, recipe.batch_size, seed, plan.total_steps)
        settings |= {"seed": seed, "steps": plan.total_steps, "epoch_steps": epoch_steps, "shuffle": bool(shuffle)}
        settings["class_weight"] = by_target and [[int(each), float(by_target[each])] for each in sorted(by_target)]
        settings["the unlabelled texts' checksum"] = self._unlabelled and zlib.crc32(b"".join(self._unlabelled["text"]))
        checkpoints = self._checkpoints(settings, scores)
        with frozen(model.encoder, recipe.freeze_layers):
            history = model.run_steps(
                self._loss,
                lambda step: for_step(model, batches.repeat().skip(step - plan.first_step), by_target),
                recipe,
                plan,
                checkpoints,
                self._callbacks,
                verbose=verbose,
                **self._keras_arguments,
            )
        model.review_training(for_step(model, batches))

        def repeat(copy: "TaskModel", rows: LabelledData) -> None:
            steps = int(model.optimizer.iterations.numpy())
            changes = {"max_steps": steps, "seed": seed, "lora_rank": model.encoder.lora_rank, "fit_head": fits_head}
            again = dataclasses.replace(recipe, calibrate=False, keep_best=None)
            with muted():
                FineTuning(copy, copy.step_loss(), again, changes, None, None).train(
                    rows, shuffle, class_weight, 0, None, 0 if verbose == 2 else verbose
                )

        if head.calibrate(data, repeat) and scores and scores.data:
            scores.scores = model.validate(scores.data)
        curves = _validation_curves(history, plan)
        last = {name.removeprefix("val_"): points[-1][1] for name, points in curves.items()}
        more = {"unlabelled_rows": row_count(self._unlabelled)} if self._unlabelled else {}
        model.record_run(self._loss.kind, recipe, _described(data) | more, scores.scores if scores else last, curves)
        return history

    def _fitted_to(self, found: EpochSummary, fits_head: bool) -> Recipe:
        """Settle what depends on the number and the length of the rows."""
        model, rows = self._model, min(self._recipe.batch_size, found.rows)
        if model.step_settings.splits_long and model.needs_static_shapes:  # One number of parts serves all batches.
            width = -(-found.tokens // found.rows)
            parts = model.parts_for(rows, width, rows * width)
            model.step_settings = model.step_settings._replace(accumulation_steps=parts)
        if self._adapts and model.adapts_defaults:
            chosen = for_rows(model, self._recipe, found.steps, fits_head)
            recipe = self._recipe = dataclasses.replace(self._recipe, **chosen | self._stated)
            log.info(
                "Settings for this data: %s of %d rows%s, learning_rate=%g, max_length=%d%s.%s",
                counted(recipe.max_steps or recipe.epochs * found.steps, "step"),
                rows,
                "" if recipe.max_steps else f" (epochs={recipe.epochs})",
                recipe.learning_rate,
                model.max_length,
                ", pooling=mean" * model.task.pools_mean,
                " The head is first fitted on the frozen encoder." * fits_head,
            )
        return self._recipe

    def _checked(self, batches: tf.data.Dataset) -> EpochSummary:
        found, max_length = summarize(batches, self._model.tokenizer), self._model.max_length
        check_unknown(found.unknown, found.tokens, "the training text")
        if found.truncated:
            log.warning("%d of %d texts are cut to max_length=%d tokens.", found.truncated, found.rows, max_length)
        return found

    def _checkpoints(self, of_run: Settings, scores: EpochScores | None) -> Checkpoints | None:
        """They record all that the trained weights depend on."""
        if not self._checkpoint_folder:
            return None
        model, recipe = self._model, self._recipe
        own: Settings = {
            "model": model.encoder.origin,
            "sizes": model.encoder.config.stated(),
            "keep_best": scores and scores.keep_best,
        }
        if scores and scores.keep_best and scores.data:
            own["the dev data's checksum"] = summarize(
                model.token_batches(scores.data, Recipe.batch_size, None)
            ).checksum
        settings = recipe.deciding() | model.task.settings() | own | self._loss.settings() | of_run
        return Checkpoints(self._checkpoint_folder, recipe.checkpoint_steps, settings)


def for_step(
    model: "TaskModel", batches: tf.data.Dataset, class_weights: Mapping[int, float] | None = None
) -> tf.data.Dataset:
    """Without what the step does not read. `class_weights` has a weight for each target from 0 on."""

    def shaped(features: Features, targets: tf.Tensor, *weights: tf.Tensor) -> Batch:
        features = {name: values for name, values in features.items() if name != "truncated"}
        if model.needs_static_shapes:  # This gives every example as many rows of tokens.
            features = model.take_features(features, tf.range(tf.shape(targets)[0]))
        if class_weights:
            factors = tf.gather([float(class_weights[target]) for target in sorted(class_weights)], targets)
            weights = (factors * tf.cast(weights[0], tf.float32) if weights else factors,)
        return (features, targets, *weights)

    return mapped(batches, shaped).prefetch(2)


def for_scoring(model: "TaskModel", batches: tf.data.Dataset) -> tf.data.Dataset:
    """A TPU compiles the scoring too, so there the batches get one width."""
    batches = for_step(model, batches)
    return (
        mapped(batches, lambda *batch: model.with_width(batch, model.max_length)) if is_tpu(model.strategy) else batches
    )


def _are_records(rows: Sequence[object]) -> bool:
    """Unlike `(x, y)`, of which only `x` can be a dict."""
    return isinstance(rows, list) and all(isinstance(row, Mapping) for row in rows)


def _validation_curves(history: keras.callbacks.History, plan: Plan) -> Curves:
    ends = [min((epoch + 1) * plan.epoch_steps, plan.total_steps) for epoch in history.epoch]
    return {
        name: list(zip(ends, map(float, values), strict=True))
        for name, values in history.history.items()
        if name.startswith("val_") and len(values) == len(ends) and np.ndim(values) == 1
    }


def _described(data: Data) -> Settings:
    """The fingerprint does not depend on the rows' order. A `tf.data.Dataset` has none."""
    if not isinstance(data, LabelledData):
        return {}
    rows = zip(*(each.tolist() for each in (*data.columns.values(), data.targets)), strict=True)
    total = sum(int.from_bytes(hashlib.sha256(repr(row).encode()).digest()[:8]) for row in rows)
    return {"rows": len(data.targets), "fingerprint": f"{total % 2**64:016x}"}


def _checksums(found: EpochSummary) -> dict[str, int]:
    """Each part apart, so that a refusal to resume can say which one changed."""
    parts = {"texts": found.texts, "labels": found.labels, "sample weights": found.weights}
    return {f"the checksum of the {name}": checksum for name, checksum in parts.items()}
