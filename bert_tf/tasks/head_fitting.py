"""The work on a model's dense head around a fine-tune: its start on the frozen encoder, and its calibration."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

from bert_tf.errors import counted, log
from bert_tf.modeling.layers import Dropout
from bert_tf.schema.inputs import Columns, row_count
from bert_tf.schema.labels import LabelledData
from bert_tf.tokenization.tokenizer import Features
from bert_tf.training.batching import IGNORED, Data, in_length_groups, sampled_targets
from bert_tf.training.linear import Sample, best_temperature, cross_validated, resting_logits
from bert_tf.training.spreading import spread_labels

if TYPE_CHECKING:
    from bert_tf.tasks.model import TaskModel

_READ_ROWS, _MOST_ROWS, _MOST_VALUES = 128, 5000, 20_000  # The last counts tagged tokens too.
_MOST_UNLABELLED = 20_000
_FEWEST_ROWS = 10  # To tell a temperature from.
_ROWS_TO_SPARE, _SPARED_SHARE, _MOST_SPARED = 2000, 0.1, 500
_TRIAL_SHARE = 1 / 3

Trial = Callable[["TaskModel", LabelledData], None]  # Trains a copy of the model on some of the rows.


class HeadFitting:
    """`spare_rows` and `start` come before the steps of a run, and `calibrate` after them."""

    def __init__(self, model: "TaskModel", seed: int, calibrates: bool, dev: Data | None) -> None:
        self._model, self._seed, self._calibrates = model, seed, calibrates
        self._held_out = None if isinstance(dev, LabelledData) and len(dev.targets) < _FEWEST_ROWS else dev
        self._source = "the dev data"
        # If cross-validation is to calibrate: its logits, and how far those of the fitted head lay apart at the start.
        self._unseen: tuple[Sample, float] | None = None
        self._trial: tuple[TaskModel, LabelledData, LabelledData] | None = None
        self._reader = _HeadReader(model, seed)

    def spare_rows(self, data: Data) -> Data:
        """Return the data to train on. Where there are plenty of rows and no dev data, a few are kept to calibrate."""
        rows = len(data.targets) if isinstance(data, LabelledData) else 0
        if self._calibrates and not self._held_out and rows >= _ROWS_TO_SPARE:
            data, spared = data.in_memory().split(min(_SPARED_SHARE, _MOST_SPARED / rows), self._seed)
            self._held_out, self._source = spared, counted(len(spared.targets), "held-out row")
            log.info("%d of the %d rows are held out, to calibrate the scores.", len(spared.targets), rows)
        return data

    def start(
        self,
        data: Data,
        rows: int | None,
        fits: bool,
        class_weights: dict[int, float] | None,
        unlabelled: Columns | None,
    ) -> None:
        """If it `fits`, the head becomes the best one for the encoder as it is."""
        model, rows = self._model, len(data.targets) if isinstance(data, LabelledData) else rows
        cross_validates = self._calibrates and not self._held_out and rows is not None and rows < _ROWS_TO_SPARE
        # A sentence embedder moves so little that its frozen features can stand in for whole runs.
        is_probe_enough = fits and model.head.is_untrained() and model.task.pools_mean and model.task.has_classes
        if cross_validates and not is_probe_enough and len((whole := data.in_memory()).targets) >= 3 * _FEWEST_ROWS:
            with model.strategy.scope():
                self._trial = (model.trainable_copy(), *whole.split(_TRIAL_SHARE, self._seed))  # type: ignore[assignment]
        if fits:
            inputs = self._reader.inputs(data)
            if class_weights:
                factors = np.array([class_weights[target] for target in sorted(class_weights)])
                inputs = dataclasses.replace(inputs, weights=inputs.weights * factors[inputs.targets])
            model.fit_head(inputs)
            unseen = None if unlabelled is None else self._spread(inputs, unlabelled)
            if cross_validates and is_probe_enough:
                before = inputs.through(*(weight.numpy() for weight in model.head.dense.weights)).spread()
                self._unseen = unseen or cross_validated(inputs, len(model.labels)), before

    def _spread(self, inputs: Sample, unlabelled: Columns) -> Sample | None:
        """Let the unlabelled texts move the head, and return the labelled rows' logits by cross-validation."""
        model, count = self._model, row_count(unlabelled)
        if np.sum(np.bincount(inputs.targets)[inputs.targets] > 1) < _FEWEST_ROWS or not count:
            log.warning("The unlabelled texts are not used, as too few rows could show whether they help.")
            return None
        if count > _MOST_UNLABELLED:
            log.info("A sample of %d of the %d unlabelled texts is used.", _MOST_UNLABELLED, count)
        texts = self._reader.inputs(LabelledData(unlabelled, np.zeros(count, np.int32)), _MOST_UNLABELLED).values
        found = spread_labels(inputs, texts, len(model.labels))
        if not found.helps:
            log.warning("The unlabelled texts are not used, as the labelled rows do not show that they help.")
            return None
        for weight, values in zip(model.head.dense.weights, found.head, strict=True):
            weight.assign(values)
        log.info(
            "The unlabelled texts are used. They take the head's cross-validated accuracy from %.3f to %.3f.",
            *(found.accuracy_without, found.accuracy),
        )
        return found.logits

    def calibrate(self, data: Data, train: Trial) -> bool:
        """Fold a temperature into the head, if there are rows to tell it from."""
        if not self._calibrates:
            return False
        model, seen = self._model, data
        if self._held_out:
            logits, source = self._reader.logits(self._held_out), self._source
        elif self._unseen:
            # Training has spread the logits of its own rows, and is taken to spread those of other rows as far.
            unseen, before = self._unseen
            factor = self._reader.logits(data).spread() / (before or np.inf)
            logits = dataclasses.replace(unseen, values=unseen.values * factor)
            source = f"{counted(len(logits.targets), 'row')} by cross-validation"
        elif self._trial:
            copy, seen, rest = self._trial
            log.info("A second run, without %d of the rows, finds how sure the model may be.", len(rest.targets))
            train(copy, seen)
            logits = _HeadReader(copy, self._seed).logits(rest)
            source = f"those {len(rest.targets)} rows"
        else:
            logits = None
        if logits is None or len(logits.targets) < _FEWEST_ROWS:
            log.warning(
                "The scores are not calibrated, as no rows can be spared for it. Give %d or more as dev data.",
                _FEWEST_ROWS,
            )
            return False
        resting, dense = resting_logits(logits.distribution, lambda: sampled_targets(seen)), model.head.dense
        temperature = best_temperature(logits, resting)
        dense.kernel.assign(dense.kernel.numpy() / temperature)
        dense.bias.assign((dense.bias.numpy() - resting) / temperature + resting)
        model.tune_on(dataclasses.replace(logits, values=(logits.values - resting) / temperature + resting))
        log.info("Calibrated the scores on %s: the temperature is %.2f.", source, temperature)
        return True


class _HeadReader:
    """Runs a model up to its head's dense layer, with one trace for all calls."""

    def __init__(self, model: "TaskModel", seed: int) -> None:
        self._model, self._seed = model, seed
        self._read: Callable[[Features], tf.Tensor] | None = None

    def logits(self, data: Data) -> Sample:
        dense = self._model.head.dense
        return self.inputs(data).through(dense.kernel.numpy(), dense.bias.numpy())

    def inputs(self, data: Data, most_rows: int = _MOST_ROWS) -> Sample:
        """What the dense layer is given for each target; of much data, for a sample."""
        model, parts, rows, count = self._model, [], 0, 0
        for features, targets, *given in model.token_batches(data, _READ_ROWS, self._seed):
            weights = np.asarray(given[0], np.float32) if given else np.ones(len(targets), np.float32)
            rows, targets = rows + len(targets), targets.numpy()
            if model.has_token_targets:
                features["wanted"] = tf.constant(wanted := targets != IGNORED)
                targets, weights = targets[wanted], np.repeat(weights, wanted.sum(1))
            parts.append((self._head_inputs(features), targets, weights))
            if rows >= most_rows or (count := count + len(targets)) >= _MOST_VALUES:
                break
        return Sample(model.task.distribution, *map(np.concatenate, zip(*parts, strict=True)))

    def _head_inputs(self, features: Features) -> np.ndarray:
        model = self._model

        def of_group(group: Features) -> tf.Tensor:
            return model.head.inputs(model.encode(group, Dropout()), group)

        def of_batch(batch: Features) -> tf.Tensor:
            return in_length_groups(of_group, batch, model.head.dense.kernel.shape[0])

        if self._read is None:
            specs = {name: tf.TensorSpec([None] * each.ndim, each.dtype) for name, each in features.items()}
            self._read = tf.function(of_batch, autograph=False).get_concrete_function(specs)
        return self._read(features).numpy()
