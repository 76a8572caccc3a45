"""What pretraining and fine-tuning share: a Keras model that trains through our step, and can resume."""

import contextlib
import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from bert_tf import storage
from bert_tf.checkpoints.architectures import ENCODER_STACK
from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.checkpoints.provenance import Curves, Provenance, smoothed
from bert_tf.devices import check_gpu_is_usable
from bert_tf.errors import InputError, log
from bert_tf.internals import WholeBatchModel
from bert_tf.modeling.config import BertConfig
from bert_tf.modeling.heads import Weights
from bert_tf.modeling.layers import Dropout
from bert_tf.schema.metrics import Scores
from bert_tf.settings import Settings
from bert_tf.tokenization.tokenizer import Features
from bert_tf.training.batching import Batch
from bert_tf.training.feeding import BatchesFrom
from bert_tf.training.optimizer import RecipeOptimizer
from bert_tf.training.recipe import StepRecipe
from bert_tf.training.resume import Checkpoints, EpochScores, Run, weights_checksum
from bert_tf.training.step import Logs, StepFunction, StepLoss, whole_step
from bert_tf.training.strategies import computing_in, describe_devices, is_chief, is_tpu, training_policy

_TPU_STEPS_PER_EXECUTION = 25
_RATE_SETTERS = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)
_OPTIMIZER_SETTINGS = {"optimizer", "learning_rate", "warmup_fraction", "weight_decay", "clip_norm"}


class StepSettings(NamedTuple):
    seed: int = 0  # Of dropout.
    policy: str = "float32"
    accumulation_steps: int = 1
    splits_long: bool = False  # Each batch then gets the `accumulation_steps` that it needs.


class Plan(NamedTuple):
    total_steps: int
    epoch_steps: int
    first_step: int = 0


class Trainer(WholeBatchModel):
    """A Keras model around an encoder. Its `fit` calls `start_run`, prepares batches, and calls `run_steps`."""

    # Set by Keras.
    optimizer: keras.Optimizer
    train_function: Run | StepFunction | None
    test_function: StepFunction | None

    step_settings = StepSettings()  # Those of the last `fit`.
    resumed_from_step = 0
    encoder: BertEncoder
    _loss_of_run: StepLoss | None = None
    _loss_curve: Sequence[tuple[int, float]] = ()  # Of the last run, by step.
    # A run is resumed only if these are the same. They are taken before training can change them.
    _loaded_checksum: str | None = None
    _compiled_with = "{}"  # As JSON, since Keras would track a dict.

    @property
    def provenance(self) -> Provenance:
        """What made the model."""
        return self.encoder.provenance

    # What a model defines.

    def step_loss(self) -> StepLoss:
        """What `evaluate` reports, and what `fit` minimizes unless it is given another."""
        raise NotImplementedError

    def named_weights(self) -> Weights:
        """All that training changes, under names that later releases keep."""
        raise NotImplementedError

    def loaded_weights(self) -> Weights:
        """Those that came from the encoder's `origin`. New layers are random, and may differ when a run resumes."""
        weights = self.named_weights().items()
        return {name: each for name, each in weights if name.startswith(ENCODER_STACK) and ".lora." not in name}

    def take_features(self, features: Features, rows: tf.Tensor) -> Features:
        return {name: tf.gather(values, rows) for name, values in features.items()}

    def with_width(self, batch: Batch, width: int) -> Batch:
        """Padded to a shape that depends on `width` alone. Batches that come packed need none."""
        raise NotImplementedError

    # For the step.

    def in_step_precision(self, dropout: Dropout) -> contextlib.AbstractContextManager[None]:
        """Layers run in the train step's precision, or outside training in float32."""
        return computing_in(self, self.step_settings.policy if dropout.in_training else "float32")

    def parts_for(self, rows: int, width: int, tokens: int) -> int:
        """The micro-batches, a power of 2, in which a batch takes no more memory than BERT-Base does on 32 x 128."""
        config, replicas = self.encoder.config, self.strategy.num_replicas_in_sync
        kept = _kept_values(config, rows, width, tokens) / replicas / _kept_values(BertConfig(), 32, 128, 32 * 128)
        return min(2 ** math.ceil(math.log2(max(kept, 1))), -(-rows // replicas))

    @property
    def needs_static_shapes(self) -> bool:
        return self.jit_compile or is_tpu(self.strategy)

    @property
    def loops_on_device(self) -> bool:
        return self.needs_static_shapes and self.steps_per_execution > 1 and not self.run_eagerly

    # Keras's methods.

    def compile(self, *args: Any, **kwargs: Any) -> None:
        with self.strategy.scope():
            super().compile(*args, **kwargs)
        optimizer = self.optimizer if self.has_own_optimizer() else None
        parts = {"the compiled optimizer": _described(optimizer), "the compiled loss": _described(self.loss)}
        self._compiled_with = json.dumps(parts, default=lambda _: None)

    def train_step(self, data: Batch) -> Logs:
        return whole_step(self, self._loss_of_run or self.step_loss(), data, training=True)

    def test_step(self, data: Batch) -> Logs:
        return whole_step(self, self.step_loss(), data, training=False)

    def make_train_function(self, force: bool = False) -> None:
        if force or self.train_function is None:
            self.train_function = StepFunction(self, self.train_step, self.jit_compile)

    def make_test_function(self, force: bool = False) -> None:
        if force or self.test_function is None:
            # Compiling it would take longer than it saves.
            self.test_function = StepFunction(self, self.test_step, compiles=False)

    # For a model's `fit`.

    def start_run(self, recipe: StepRecipe, changes: Settings, checkpoint_folder: str | Path | None) -> int:
        """Take on the recipe's way of running a step, and return the seed of the run."""
        try:
            check_gpu_is_usable()
        except InputError as error:  # The commands have stopped before this.
            log.warning("Training runs on the CPU: %s.", error)
        if not self.compiled:
            self.compile()
        if self.encoder.origin and not self._loaded_checksum:
            self._loaded_checksum = weights_checksum(self.loaded_weights())
        policy = training_policy(recipe.precision, self.strategy)
        if self.has_own_optimizer():
            for name in changes.keys() & _OPTIMIZER_SETTINGS:
                raise InputError(f"{name} belongs to the recipe's optimizer, but compile() was given another")
            if policy == "mixed_float16" and not isinstance(self.optimizer, keras.optimizers.LossScaleOptimizer):
                raise InputError("float16 needs the recipe's optimizer, or yours inside a LossScaleOptimizer")
        if recipe.xla is not None:
            self.jit_compile = recipe.xla
        if recipe.steps_per_execution is not None:
            self.steps_per_execution = recipe.steps_per_execution
        elif is_tpu(self.strategy) and self.steps_per_execution == 1:
            self.steps_per_execution = _TPU_STEPS_PER_EXECUTION
        # A run that may be resumed needs the same seed next time.
        seed = recipe.seed if recipe.seed is not None else 0 if checkpoint_folder else random.randrange(2**31)
        self.step_settings = StepSettings(seed, policy, recipe.accumulation_steps or 1, not recipe.accumulation_steps)
        self.train_function = self.test_function = None
        return seed

    def run_steps(
        self,
        loss: StepLoss,
        batches_from: BatchesFrom,
        recipe: StepRecipe,
        plan: Plan,
        checkpoints: Checkpoints | None,
        callbacks: list[keras.callbacks.Callback],
        **kwargs: object,
    ) -> keras.callbacks.History:
        """Keras's `fit`. It counts the steps and calls the callbacks, but the run feeds itself."""
        with self.strategy.scope():
            if not self.has_own_optimizer():
                setters = [type(each).__name__ for each in callbacks if isinstance(each, _RATE_SETTERS)]
                if setters:
                    log.info("%s sets the rate, so there is no warm-up and no decay.", setters[0])
                self.optimizer = RecipeOptimizer(recipe, None if setters else plan.total_steps)
                self.optimizer.iterations.assign(plan.first_step)
            if not self.optimizer.built:
                self.optimizer.build(self.trainable_weights)
        scores = next((callback for callback in callbacks if isinstance(callback, EpochScores)), None)
        run = Run(self, plan.total_steps, plan.epoch_steps, plan.first_step, checkpoints, scores)
        with contextlib.ExitStack() as stack:
            if checkpoints:
                checkpoints.settings |= json.loads(self._compiled_with)
                checkpoints.settings["the checksum of the model's weights"] = self._loaded_checksum
                if is_chief(self.strategy):
                    stack.enter_context(storage.locked(checkpoints.folder))
                    storage.check_writable(checkpoints.folder)
            self.resumed_from_step = run.resume()
            self.train_function, self._loss_of_run = run, loss
            stack.callback(setattr, self, "_loss_of_run", None)
            stack.callback(setattr, self, "train_function", None)
            log.info("Using %s.", self._way_of_training())
            stack.callback(self.forget_backup)
            # Last, since `BackupAndRestore` decides as training begins where it does.
            callbacks = [*callbacks, keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: run.skip_to(epoch))]
            with run.guarded(), run.fed(batches_from):
                history = keras.Model.fit(
                    self,
                    tf.data.Dataset.from_tensors([0]).repeat(),
                    epochs=math.ceil(plan.total_steps / plan.epoch_steps),
                    initial_epoch=run.step // plan.epoch_steps,
                    steps_per_epoch=min(plan.epoch_steps, plan.total_steps),
                    shuffle=False,
                    callbacks=callbacks,
                    **kwargs,
                )
        object.__setattr__(self, "_loss_curve", run.losses)  # Keras would look through them for layers.
        return history

    def record_run(self, kind: str, recipe: StepRecipe, data: Settings, scores: Scores, curves: Curves) -> None:
        """Add the run that has just ended to the model's provenance. `curves` are those on held-out data."""
        steps = int(self.optimizer.iterations.numpy())
        # A size may be a path.
        settings = {name: value for name, value in recipe.deciding().items() if name != "size" and value is not None}
        settings |= json.loads(self._compiled_with) if self.has_own_optimizer() else {}
        run = {"kind": kind, "steps": steps, "settings": settings | {"seed": self.step_settings.seed}, "data": data}
        self.encoder.provenance = self.provenance.after(
            run | {"scores": scores, "curves": {"loss": smoothed(self._loss_curve)} | curves}
        )

    def _way_of_training(self) -> str:
        compiled = ", compiled by XLA" * self.needs_static_shapes
        return f"{describe_devices(self.strategy)}, in {self.step_settings.policy.removeprefix('mixed_')}{compiled}"

    def has_own_optimizer(self) -> bool:
        return self.compiled and self.optimizer is not None and not isinstance(self.optimizer, RecipeOptimizer)


def _kept_values(config: BertConfig, rows: int, width: int, tokens: int) -> int:
    """About how many the backward pass needs: of the dense layers for each real token, and of attention."""
    attention = 3 * config.num_attention_heads * rows * width**2
    return config.num_hidden_layers * (16 * config.hidden_size * tokens + attention)


def _described(part: object) -> dict[str, object] | None:
    """An optimizer or a loss. Our own losses have no description, so that a later release may rename them."""
    if part is None or getattr(part, "__module__", "").startswith("bert_tf."):
        return None
    config = {}
    if isinstance(part, keras.optimizers.Optimizer | keras.losses.Loss):
        with contextlib.suppress(NotImplementedError):  # A schedule of the caller's own need not have a config.
            config = {name: value for name, value in part.get_config().items() if name != "name"}
    return {"kind": part if isinstance(part, str) else getattr(part, "__name__", type(part).__name__), **config}
