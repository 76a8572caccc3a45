"""The loss by which a student follows a teacher: its outputs (Hinton et al. 2015) and its hidden states."""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tqdm

from bert_tf.errors import InputError, log
from bert_tf.modeling.layers import Dropout
from bert_tf.schema.labels import LabelledData
from bert_tf.settings import Settings
from bert_tf.tasks.fitting import CompiledLoss, for_step
from bert_tf.tasks.model import TaskModel
from bert_tf.tokenization.tokenizer import Features
from bert_tf.training.batching import IGNORED, Batch, Data, mapped
from bert_tf.training.resume import weights_checksum
from bert_tf.training.strategies import computing_in, is_alone

MAX_CACHE_BYTES = 2 * 2**30
_ALIGNING_TOKENS = 2048
_LOGITS, _STATES = "teacher_logits", "teacher_states"


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossWeights:
    temperature: float = 2.0
    teacher_weight: float = 0.8  # The share of the teacher's outputs in the loss. The labels have the rest.
    hidden_weight: float = 1.0

    def __post_init__(self) -> None:
        if not (self.temperature > 0 and 0 <= self.teacher_weight <= 1 and self.hidden_weight >= 0):
            raise InputError("temperature must be positive, teacher_weight from 0 to 1, and hidden_weight 0 or more")


def _divergence(taught: tf.Tensor, logits: tf.Tensor, temperature: float) -> tf.Tensor:
    """Kullback-Leibler's, over the last axis."""
    wanted, found = (tf.nn.log_softmax(values / temperature) for values in (taught, logits))
    return tf.reduce_sum(tf.exp(wanted) * (wanted - found), -1) * temperature**2


def _flag_divergence(taught: tf.Tensor, logits: tf.Tensor, temperature: float) -> tf.Tensor:
    """Each label is a choice between itself and its absence."""
    taught, logits = (tf.stack([values, tf.zeros_like(values)], -1) for values in (taught, logits))
    return tf.reduce_mean(_divergence(taught, logits, temperature), 1)


# By `Task.distribution`.
_DISTANCES = {
    "classes": _divergence,
    "flags": _flag_divergence,
    "value": lambda taught, found, temperature: tf.square(taught - found)[:, 0],
}


class DistillationLoss(CompiledLoss):
    """Each of the student's blocks follows the teacher's at the same relative depth, where the head reads it."""

    kind = "distill"

    def __init__(self, teacher: TaskModel, student: TaskModel, weights: LossWeights) -> None:
        super().__init__(student)
        self._teacher, self._weights = teacher, weights
        self._alignment: list[np.ndarray] = []

    def settings(self) -> Settings:
        checksum = {"the checksum of the teacher's weights": weights_checksum(self._teacher.named_weights())}
        return {"teacher": self._teacher.encoder.origin, **checksum, **vars(self._weights)}

    def prepare(self, batches: tf.data.Dataset, data: Data, batch_size: int, seed: int, steps: int) -> tf.data.Dataset:
        """Asking the teacher takes most of a step, and every epoch asks the same, so its outputs are cached.

        For each token they would be too large, and replicas share the teacher's work among them anyway.
        A student of another vocabulary needs the cache, as the teacher cannot read its batches.
        """
        student, rows = self.model, len(data.targets) if isinstance(data, LabelledData) else 0
        is_needed = student.tokenizer.splitting != self._teacher.tokenizer.splitting
        if is_needed and not rows:
            raise InputError("a student of another vocabulary takes its data in memory, not from tf.data")

        def both(seed: int | None) -> tf.data.Dataset:
            """The same rows as the teacher and the student read them."""
            if is_needed:
                each = (model.token_batches(data, batch_size, seed) for model in (self._teacher, student))
                return mapped(tf.data.Dataset.zip(*each), lambda theirs, own: (theirs[0], own[0]))
            return mapped(for_step(student, student.token_batches(data, batch_size, seed)), lambda own, *_: (own, own))

        self._align(both(seed))
        pays = not student.has_token_targets and is_alone(student.strategy) and 0 < 1.5 * rows < steps * batch_size
        cached = _with_cached(batches, self._teach, both(None), rows, student.max_length) if is_needed or pays else None
        if is_needed and cached is None:
            raise InputError("the teacher's outputs for these rows take over 2 GB; give a student of its vocabulary")
        return batches if cached is None else cached

    def share(
        self, part: Batch, real: tf.Tensor | None, totals: tf.Tensor, dropout: Dropout
    ) -> tuple[tf.Tensor, tf.Tensor]:
        (features, targets, *row_weights), student, weights = part, self.model, self._weights
        with student.in_step_precision(dropout):
            logits, states = self._forward(student, features, dropout)
        taught = features if _LOGITS in features else self._teach(features)

        distance = _DISTANCES[student.task.distribution](taught[_LOGITS], logits, weights.temperature)
        hidden = self._hidden_distance(taught[_STATES], states)
        if student.has_token_targets:  # Each term counts once for each of the row's targets, like the labels' loss.
            counted = tf.cast(targets != IGNORED, tf.float32)
            distance, hidden = tf.reduce_sum(distance * counted, 1), hidden * tf.reduce_sum(counted, 1)
        rows = weights.teacher_weight * distance + weights.hidden_weight * hidden
        for factors in (*row_weights, *([] if real is None else [real])):
            rows *= tf.cast(factors, tf.float32)
        on_labels = (1 - weights.teacher_weight) * self.share_of(logits, part, real, totals)
        return on_labels + tf.math.divide_no_nan(tf.reduce_sum(rows), totals), logits

    def _forward(self, model: TaskModel, features: Features, dropout: Dropout) -> tuple[tf.Tensor, tf.Tensor]:
        """The logits, and the states of as many blocks as the student has."""
        depth, count = model.encoder.config.num_hidden_layers, self.model.encoder.config.num_hidden_layers
        blocks = tuple(-(-depth * number // count) for number in range(1, count + 1))
        logits, encoded = model.forward(features, dropout, blocks)
        return logits, model.head.where_read(tf.cast(encoded["hidden_states"], tf.float32), features)

    def _align(self, batches: tf.data.Dataset) -> None:
        """Fix, for each block, the rotation that best maps the teacher's states onto the student's as they are now.

        It needs no training, and unlike a learnt matrix it cannot do the student's learning for it.
        """

        @tf.function(input_signature=batches.element_spec, autograph=False)
        def states(theirs: Features, own: Features) -> list[tf.Tensor]:
            return [self._forward(*each, Dropout())[1] for each in ((self._teacher, theirs), (self.model, own))]

        parts = []
        for features in batches:
            theirs, own = map(np.asarray, states(*features))
            parts.append((theirs[real := theirs.any((2, 3))], own[real]))
            if sum(len(part) for part, _ in parts) >= _ALIGNING_TOKENS:
                break
        theirs, own = (
            np.concatenate(arrays).swapaxes(0, 1) for arrays in zip(*parts, strict=True)
        )  # [blocks, n, size]
        means = theirs.mean(1), own.mean(1)
        covariance = (theirs - means[0][:, None]).swapaxes(1, 2) @ (own - means[1][:, None])
        left, _, right = np.linalg.svd(covariance, full_matrices=False)
        self._alignment = [*means, left @ right]

    def _teach(self, features: Features) -> Features:
        """The teacher's logits; and its states in the student's space, `[batch, n, blocks, size]`, zero on padding."""
        with computing_in(self._teacher, self.model.step_settings.policy):
            logits, states = map(tf.stop_gradient, self._forward(self._teacher, features, Dropout()))
        their_mean, _, rotation = self._alignment
        wanted = tf.nn.l2_normalize(tf.einsum("bnlt,lts->bnls", states - their_mean, rotation), -1, 1e-4)
        real = tf.reduce_any(states != 0, [2, 3], keepdims=True)
        return {_LOGITS: logits, _STATES: tf.cast(tf.where(real, wanted, 0.0), tf.float16)}

    def _hidden_distance(self, wanted: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
        """Each row's mean cosine distance."""
        wanted = tf.cast(wanted, tf.float32)
        real = tf.cast(tf.reduce_any(wanted != 0, [2, 3]), tf.float32)
        cosines = tf.reduce_sum(wanted * tf.nn.l2_normalize(own - self._alignment[1], -1, 1e-4), -1)
        return tf.math.divide_no_nan(tf.reduce_sum(tf.reduce_mean(1 - cosines, 2) * real, 1), tf.reduce_sum(real, 1))


def _with_cached(
    batches: tf.data.Dataset, teach: Callable[[Features], Features], once: tf.data.Dataset, rows: int, width: int
) -> tf.data.Dataset | None:
    """Add `teach`'s outputs to the features of `batches`, if they fit in memory.

    `once` has each of the `rows` once, as the teacher's features and as the student's.
    """
    function = tf.function(teach, [once.element_spec[0]], autograph=False)
    keys, done, cache = np.empty(rows, np.int64), 0, dict[str, np.ndarray]()
    for theirs, features in tqdm.tqdm(once, unit=" batches", leave=False, disable=None, delay=2):
        outputs = {name: values.numpy() for name, values in function(theirs).items()}
        if not cache:
            if rows * sum(values[0].nbytes for values in outputs.values()) > MAX_CACHE_BYTES:
                return None
            log.info("The teacher reads the %d examples once, for all epochs.", rows)
            cache = {name: np.empty((rows, *values.shape[1:]), values.dtype) for name, values in outputs.items()}
        places = slice(done, done := done + len(features["token_ids"]))
        keys[places] = _fingerprints(features, width)
        for name, values in outputs.items():
            cache[name][places] = values
    keys, firsts = np.unique(keys, return_index=True)

    def look_up(fingerprints: np.ndarray) -> list[np.ndarray]:
        return [values[firsts[np.searchsorted(keys, fingerprints)]] for values in cache.values()]

    def add(features: Features, *rest: tf.Tensor) -> Batch:
        # In NumPy, because tf.data would copy a tensor of this size into its graph.
        found = tf.numpy_function(look_up, [_fingerprints(features, width)], [each.dtype for each in cache.values()])
        shaped = (
            tf.ensure_shape(part, [None, *cache[name].shape[1:]]) for name, part in zip(cache, found, strict=True)
        )
        return (features | dict(zip(cache, shaped, strict=True)), *rest)

    return mapped(batches, add)


def _fingerprints(features: Features, width: int) -> tf.Tensor:
    """64 bits for each row's tokens, whatever its batch pads it to."""
    cells = tf.where(features["padding_mask"], 1 + 2 * features["token_ids"] + features["segment_ids"], 0)
    return tf.bitcast(tf.fingerprint(tf.pad(cells, [[0, 0], [0, width - tf.shape(cells)[1]]])), tf.int64)
