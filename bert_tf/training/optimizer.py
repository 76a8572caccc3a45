"""BERT's optimizer: AdamW or LAMB with global clipping, under a linear warm-up and decay."""

from collections.abc import Mapping, Sequence

import keras
import tensorflow as tf

from bert_tf.training.recipe import StepRecipe

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-6
_FIRST_LOSS_SCALE, _STEPS_TO_DOUBLE = 2.0**15, 2000


class WarmupLinearDecay(keras.optimizers.schedules.LearningRateSchedule):
    """Rises to the peak over the warm-up, then falls to reach 0 just after the last step. No step is wasted at 0."""

    def __init__(self, peak: float, warmup_steps: int, total_steps: int) -> None:
        self.peak, self.warmup_steps, self.total_steps = peak, warmup_steps, total_steps

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        rising = (step + 1) / max(self.warmup_steps, 1)
        falling = (self.total_steps - step) / max(self.total_steps - self.warmup_steps, 1)
        return self.peak * tf.clip_by_value(tf.where(step < self.warmup_steps, rising, falling), 0.0, 1.0)


class RecipeOptimizer(keras.optimizers.Optimizer):
    """Only matrices decay: no bias and no norm.

    It takes gradients that are summed over the replicas, and each replica updates its own copy of the variables. That
    needs no exchange between them, so XLA can compile it under any strategy.
    """

    def __init__(self, recipe: StepRecipe, total_steps: int | None) -> None:
        """Without `total_steps` there is no schedule, and callbacks can set the rate."""
        rate = recipe.learning_rate
        schedule = total_steps and WarmupLinearDecay(rate, round(recipe.warmup_fraction * total_steps), total_steps)
        super().__init__(schedule or float(rate), name="recipe_optimizer")
        self.recipe, self.has_schedule = recipe, bool(schedule)

    def build(self, variables: Sequence[keras.Variable]) -> None:
        if not self.built:
            super().build(variables)
            self.momentums, self.velocities = self.add_optimizer_variables(variables, ["momentum", "velocity"])
            self.updates = self.add_variable((), name="updates", dtype="int64")  # Steps that did not overflow.
            self.loss_scale = self.add_variable((), keras.initializers.Constant(_FIRST_LOSS_SCALE), name="loss_scale")

    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        return loss * self.loss_scale if self.recipe.precision == "float16" else loss

    def apply(self, grads: Sequence[tf.Tensor], trainable_variables: Sequence[keras.Variable]) -> None:
        self.build(trainable_variables)
        gradients, is_scaled = list(map(tf.convert_to_tensor, grads)), self.recipe.precision == "float16"
        scale = tf.convert_to_tensor(self.loss_scale) if is_scaled else 1.0
        norm = tf.linalg.global_norm(gradients) / scale
        factor = self.recipe.clip_norm / tf.maximum(norm, self.recipe.clip_norm) / scale

        def update() -> tf.Tensor:
            rate, count = self.learning_rate, tf.convert_to_tensor(self.updates) + 1
            powers = _BETA_1 ** tf.cast(count, tf.float32), _BETA_2 ** tf.cast(count, tf.float32)
            rule = self._lamb if self.recipe.optimizer == "lamb" else self._adamw
            for gradient, variable in zip(gradients, trainable_variables, strict=True):
                index = self._get_variable_index(variable)
                rule(variable, self.momentums[index], self.velocities[index], gradient * factor, rate, powers)
            _assign(self.updates, count)
            return tf.where(count % _STEPS_TO_DOUBLE == 0, 2.0, 1.0)

        if is_scaled:
            _assign(self.loss_scale, scale * tf.cond(tf.math.is_finite(norm), update, lambda: 0.5))
        else:
            update()
        _assign(self.iterations, self.iterations + 1)

    def _adamw(
        self,
        variable: keras.Variable,
        momentum: keras.Variable,
        velocity: keras.Variable,
        gradient: tf.Tensor,
        rate: tf.Tensor,
        powers: Sequence[tf.Tensor],
    ) -> None:
        if len(variable.shape) > 1 and self.recipe.weight_decay:
            _assign(variable, variable * (1 - rate * self.recipe.weight_decay))
        tf.raw_ops.ResourceApplyAdam(
            var=variable.value.handle,
            m=momentum.value.handle,
            v=velocity.value.handle,
            grad=gradient,
            lr=rate,
            beta1=_BETA_1,
            beta2=_BETA_2,
            epsilon=_EPSILON,
            beta1_power=powers[0],
            beta2_power=powers[1],
        )

    def _lamb(
        self,
        variable: keras.Variable,
        momentum: keras.Variable,
        velocity: keras.Variable,
        gradient: tf.Tensor,
        rate: tf.Tensor,
        powers: Sequence[tf.Tensor],
    ) -> None:
        """You et al. 2020: a matrix moves along Adam's direction, by the rate times its own norm."""
        mean = _BETA_1 * momentum + (1 - _BETA_1) * gradient
        square = _BETA_2 * velocity + (1 - _BETA_2) * tf.square(gradient)
        direction = mean / (1 - powers[0]) / (tf.sqrt(square / (1 - powers[1])) + _EPSILON)
        if len(variable.shape) > 1:
            direction += self.recipe.weight_decay * variable
            size, step_size = tf.norm(variable), tf.norm(direction)
            rate *= tf.where((size > 0) & (step_size > 0), size / step_size, 1.0)
        for target, value in ((momentum, mean), (velocity, square), (variable, variable - rate * direction)):
            _assign(target, value)


def named_state(optimizer: keras.Optimizer, weights: Mapping[str, keras.Variable]) -> dict[str, keras.Variable]:
    """An optimizer's variables, for a checkpoint. Those of a caller's own optimizer go by their order."""
    if not isinstance(optimizer, RecipeOptimizer):
        return {f"optimizer/{index}": variable for index, variable in enumerate(optimizer.variables)}
    state = {f"optimizer/{name}": getattr(optimizer, name) for name in ("iterations", "updates", "loss_scale")}
    state |= {} if optimizer.has_schedule else {"optimizer/learning_rate": optimizer.learning_rate}
    names = {id(weight): name for name, weight in weights.items()}
    moments = zip(optimizer._trainable_variables, optimizer.momentums, optimizer.velocities, strict=True)
    for weight, momentum, velocity in moments:
        state |= {f"momentum/{names[id(weight)]}": momentum, f"velocity/{names[id(weight)]}": velocity}
    return state


def _assign(variable: keras.Variable, value: tf.Tensor) -> None:
    """To this replica's copy alone."""
    tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=value)
