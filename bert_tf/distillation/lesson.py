"""The loss by which a student follows a teacher: its outputs (Hinton et al. 2015) and its hidden states."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from bert_tf.data.batching import IGNORED, Features
from bert_tf.distillation.memory import with_remembered
from bert_tf.errors import InputError
from bert_tf.modeling.dropout import Dropout
from bert_tf.modeling.swapping import swapped
from bert_tf.tasks.task_model import TaskModel
from bert_tf.training.checkpoints import weights_checksum
from bert_tf.training.precision import computing_in
from bert_tf.training.strategies import is_tpu

_ALIGNING_TOKENS = 2048
_LOGITS, _STATES = "teacher_logits", "teacher_states"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Weights:
    temperature: float = 2.0
    teacher_weight: float = 0.8  # The share of the teacher's outputs in the loss. The labels have the rest.
    hidden_weight: float = 1.0

    def __post_init__(self) -> None:
        if not (self.temperature > 0 and 0 <= self.teacher_weight <= 1 and self.hidden_weight >= 0):
            raise InputError("temperature must be positive, teacher_weight from 0 to 1, and hidden_weight 0 or more")


class Lesson:
    """Each of the student's blocks follows the teacher's at the same relative depth, where the head reads it."""

    def __init__(self, teacher: TaskModel, student: TaskModel, weights: Weights) -> None:
        self._teacher, self._student, self._weights = teacher, student, weights
        depth, own_depth = len(teacher.encoder.blocks), len(student.encoder.blocks)
        self._layers = {
            id(student): list(range(1, own_depth + 1)),
            id(teacher): [-(-depth * number // own_depth) for number in range(1, own_depth + 1)],
        }
        self._alignment: list[np.ndarray] = []

    def settings(self) -> dict[str, Any]:
        """Those on which the trained weights depend."""
        checksum = {"the checksum of the teacher's weights": weights_checksum(self._teacher.named_weights())}
        return {"teacher": self._teacher.encoder.origin, **checksum, **vars(self._weights)}

    def align(self, batches: tf.data.Dataset) -> None:
        """Fix, for each block, the rotation that best maps the teacher's states onto the student's as they are now.

        It needs no training, and unlike a learnt matrix it cannot do the student's learning for it.
        """

        @tf.function(input_signature=[batches.element_spec[0]], autograph=False)
        def states(features: Features) -> list[tf.Tensor]:
            return [self._run(model, features)[1] for model in (self._teacher, self._student)]

        parts = []
        for features, *_ in batches:
            theirs, own = map(np.asarray, states(features))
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

    def remembered(self, batches: tf.data.Dataset, once: tf.data.Dataset, rows: int) -> tf.data.Dataset:
        """`batches`, with what the teacher says about the `rows` of `once`, where keeping that pays.

        For each token it would be too large, and replicas share the teacher's work among them.
        """
        student = self._student
        if student.has_token_targets or student.strategy.num_replicas_in_sync > 1 or is_tpu(student.strategy):
            return batches
        return with_remembered(batches, self._teach, once, rows, student.max_length)

    def loss_share(
        self, own_share: Callable[[], tuple[tf.Tensor, tf.Tensor]], part: tuple[Any, ...], real: Any, totals: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`own_share` runs the student, and gives what `FittedModel.loss_share` does without a teacher."""
        features, targets, *row_weights = part
        with self._recording(self._student) as recorded:
            own_loss, logits = own_share()
        taught = features if _LOGITS in features else self._teach(features)

        # Each term counts once for each of the row's targets, like the student's own loss.
        counted = tf.cast(targets != IGNORED, tf.float32) if self._student.has_token_targets else None
        distance = self._output_distance(taught[_LOGITS], logits)
        distance = distance if counted is None else tf.reduce_sum(distance * counted, 1)
        hidden = self._hidden_distance(taught[_STATES], recorded[0])
        hidden *= 1.0 if counted is None else tf.reduce_sum(counted, 1)
        rows = self._weights.teacher_weight * distance + self._weights.hidden_weight * hidden
        for weights in (*row_weights, *([] if real is None else [real])):
            rows *= tf.cast(weights, tf.float32)
        return (1 - self._weights.teacher_weight) * own_loss + tf.math.divide_no_nan(
            tf.reduce_sum(rows), totals
        ), logits

    def _teach(self, features: Features) -> Features:
        """The teacher's logits; and its states in the student's space, `[batch, n, blocks, size]`, zero on padding."""
        with computing_in(self._teacher, self._student.step_settings.policy):
            logits, states = tf.nest.map_structure(tf.stop_gradient, self._run(self._teacher, features))
        their_mean, _, rotation = self._alignment
        wanted = tf.nn.l2_normalize(tf.einsum("bnlt,lts->bnls", states - their_mean, rotation), -1, 1e-4)
        real = tf.reduce_any(states != 0, [2, 3], keepdims=True)
        return {_LOGITS: logits, _STATES: tf.cast(tf.where(real, wanted, 0.0), tf.float16)}

    def _output_distance(self, taught: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Over the last axis."""
        task, temperature = self._student.task.name, self._weights.temperature
        if task == "regress":
            return tf.square(taught - logits)[:, 0]
        if task == "multi_label":  # A choice between each label and its absence.
            taught, logits = (tf.stack([values, tf.zeros_like(values)], -1) for values in (taught, logits))
        wanted, found = (tf.nn.log_softmax(values / temperature) for values in (taught, logits))
        divergence = tf.reduce_sum(tf.exp(wanted) * (wanted - found), -1) * temperature**2
        return tf.reduce_mean(divergence, 1) if task == "multi_label" else divergence

    def _hidden_distance(self, wanted: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
        """Each row's mean cosine distance."""
        wanted = tf.cast(wanted, tf.float32)
        real = tf.cast(tf.reduce_any(wanted != 0, [2, 3]), tf.float32)
        cosines = tf.reduce_sum(wanted * tf.nn.l2_normalize(own - self._alignment[1], -1, 1e-4), -1)
        return tf.math.divide_no_nan(tf.reduce_sum(tf.reduce_mean(1 - cosines, 2) * real, 1), tf.reduce_sum(real, 1))

    def _run(self, model: TaskModel, features: Features) -> tuple[tf.Tensor, tf.Tensor]:
        with self._recording(model) as recorded:
            return model(features, dropout=Dropout()), recorded[0]

    @contextlib.contextmanager
    def _recording(self, model: TaskModel) -> Iterator[list[tf.Tensor]]:
        """The list gets the chosen blocks' states when the model is called."""
        encoder, numbers, recorded = model.encoder, self._layers[id(model)], []
        size = encoder.config.hidden_size

        def encode(inputs: Features, **options: Any) -> Any:
            outputs = type(encoder).call(encoder, inputs, **options, layers=",".join(map(str, numbers)))
            states = outputs["sequence_output"]
            recorded.append(tf.cast(tf.stack(tf.split(states, len(numbers), -1), 2), tf.float32))
            return outputs | {"sequence_output": states[..., -size:]}

        with swapped({encoder: encode}):
            yield recorded
