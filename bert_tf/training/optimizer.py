"""BERT's optimizer: AdamW with global clipping, under a linear warm-up and decay."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from bert_tf.training.recipe import Recipe

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-6


class WarmupLinearDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Rises to the peak over the warm-up, then falls to reach 0 just after the last step. No step is wasted at 0."""

    def __init__(self, peak: float, warmup_steps: int, total_steps: int) -> None:
        self.peak, self.warmup_steps, self.total_steps = peak, warmup_steps, total_steps

    def __call__(self, step: Any) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        rising = (step + 1) / max(self.warmup_steps, 1)
        falling = (self.total_steps - step) / max(self.total_steps - self.warmup_steps, 1)
        return self.peak * tf.clip_by_value(tf.where(step < self.warmup_steps, rising, falling), 0.0, 1.0)


class RecipeOptimizer(keras.optimizers.Optimizer):
    """Keras's AdamW, on TensorFlow's fused Adam kernel, decaying only matrices: no bias and no norm."""

    def __init__(self, recipe: Recipe, total_steps: int) -> None:
        warmup_steps = round(recipe.warmup_fraction * total_steps)
        super().__init__(WarmupLinearDecay(recipe.learning_rate, warmup_steps, total_steps), name="recipe_optimizer")
        self.recipe = recipe

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.momentums, self.velocities = self.add_optimizer_variables(variables, ["momentum", "velocity"])

    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[keras.Variable] | None = None) -> None:
        # An embedding's sparse gradient repeats rows, so its norm is only right once it is dense.
        dense = [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in grads]
        step = tf.cast(self.iterations + 1, tf.float32)
        self._powers = {"beta1_power": _BETA_1**step, "beta2_power": _BETA_2**step}
        super().apply(tf.clip_by_global_norm(dense, self.recipe.clip_norm)[0], trainable_variables)
        del self._powers

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, learning_rate: tf.Tensor) -> None:
        if len(variable.shape) > 1 and self.recipe.weight_decay:
            variable.assign(variable * (1 - learning_rate * self.recipe.weight_decay), read_value=False)
        index = self._get_variable_index(variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self.momentums[index].handle,
            v=self.velocities[index].handle,
            grad=gradient,
            lr=learning_rate,
            beta1=_BETA_1,
            beta2=_BETA_2,
            epsilon=_EPSILON,
            **self._powers,
        )
