"""What the Keras models of all tasks share. Their public methods are here; `fitting.py` has the work of `fit`."""

import dataclasses
import functools
import importlib
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bert_tf import storage
from bert_tf.checkpoints.encoder import (
    BertEncoder,
    as_arrays,
    block_layers,
    describe_adapter,
    encoder_weights,
    pooler_weights,
    restore,
    stored_tensors,
    write_folder,
)
from bert_tf.checkpoints.families import family_of, format_config
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.checkpoints.sentence_transformers import describe_head
from bert_tf.checkpoints.tensors import ADAPTER_CONFIG
from bert_tf.devices import exact_float32
from bert_tf.errors import InputError
from bert_tf.internals import forget, sublayers, unlocked
from bert_tf.modeling.config import Parts
from bert_tf.modeling.heads import DenseHead, Head, PooledHead, Weights
from bert_tf.modeling.layers import Dropout, set_policy
from bert_tf.runtime.predictor import Predictor, Verbosity
from bert_tf.schema.exporting import ExportOptions
from bert_tf.schema.inputs import Arrays, Inputs, Labels, Row, to_numpy
from bert_tf.schema.labels import LabelledData, known_labels
from bert_tf.schema.metrics import Report, Scores
from bert_tf.schema.task import DEFAULT_SIGNATURE, IDS_SIGNATURE, PAIRS_SIGNATURE, TOKENIZE_SIGNATURE, Task
from bert_tf.settings import Settings, given
from bert_tf.tasks.fitting import CompiledLoss, FineTuning, for_scoring
from bert_tf.tokenization import ragged
from bert_tf.tokenization.tokenizer import TOKEN_GRIDS, Features, Tokenizer
from bert_tf.training.batching import IGNORED, Batch, Data, example_batches, in_length_groups, mapped, padded_to
from bert_tf.training.linear import Sample, fit_linear
from bert_tf.training.masking import mask_count
from bert_tf.training.recipe import Recipe, take_changes
from bert_tf.training.strategies import on_this_host
from bert_tf.training.trainer import Trainer

Answers = dict[str, tf.Tensor]  # A task's outputs by name, each with a row per example.
_NEW_LABEL_HANDICAP = 0.01


@dataclasses.dataclass(frozen=True)
class _NewOutputs:
    is_new: np.ndarray  # For each of the head's outputs.
    bias: np.ndarray  # As it was made.


class TaskModel[TaskType: Task](Trainer):
    """An encoder, its tokenizer and a head. Text goes through `tokenize`, `logits` and `decode`.

    `from_pretrained` is the usual way to make one. The constructor gives the task's head random weights.

    Args:
        encoder: A `BertEncoder`.
        tokenizer: Its `Tokenizer`.
        task: The task's settings, such as `Classification(labels=["ham", "spam"])`.
        name: As for any Keras model.
    """

    task_type: ClassVar[type[Task]]
    uses_pooler: ClassVar[bool | None] = False  # None keeps a stored one.
    # Whether `evaluate` and validation add the metrics of `score`, where Keras's, on logits, cannot tell enough.
    evaluates_answers: ClassVar[bool] = True
    # Whether a row has a list of targets, some IGNORED, and the loss is the mean over the others.
    has_token_targets: ClassVar[bool] = False
    has_padded_targets: ClassVar[bool] = False  # Whether those lists vary in length.
    has_token_head: ClassVar[bool] = False  # Whether a dense layer reads each token.
    adapts_defaults: ClassVar[bool] = False  # Whether a run without a recipe takes its settings from the data.
    _has_stored_head = False
    _new_outputs: _NewOutputs | None = None
    _others: tuple["TaskModel", ...] = ()

    def __init__(self, encoder: BertEncoder, tokenizer: Tokenizer, task: TaskType, name: str | None = None) -> None:
        super().__init__(name=name, dtype="float32")
        if (tokens := len(tokenizer.vocabulary)) > encoder.config.vocab_size:
            raise InputError(f"the vocabulary has {tokens} tokens, but vocab_size is {encoder.config.vocab_size}")
        if (reads_pooler := self.reads_pooler(task, encoder.parts)) and encoder.pooler is None:
            raise InputError(f'the task "{task.name}" needs an encoder with a pooler')
        if not reads_pooler:
            encoder.train_pooler(False)
        set_policy(encoder, "float32")
        self.encoder, self.tokenizer, self.task = encoder, tokenizer, task
        self._check_length(task.max_length)
        self.forget_traces()
        self.head = self.new_head()
        if isinstance(self.head, DenseHead):
            self.classifier = self.head.dense  # `.keras` files store its weights under this name.
        self.built = True

    # What a task must define, beside its defaults in `compile`.

    def new_head(self) -> Head:
        raise NotImplementedError

    def decode(self, values: tf.Tensor, features: Features) -> Answers:
        """From `reduce`'s values for the whole batch to the task's answer, as TensorFlow ops."""
        raise NotImplementedError

    # What it may change.

    @classmethod
    def reads_pooler(cls, task: Task, parts: Parts) -> bool | None:
        return None if task.pools_mean else (cls.has_token_head and parts.normalizes_pooler) or cls.uses_pooler

    def tokenize(self, **inputs: tf.Tensor) -> Features:
        return self.tokenizer(**inputs, max_length=self.max_length)

    def tokens_from_ids(self, **ids: tf.Tensor) -> Features:
        features = self.tokenizer.from_ids(**ids, max_length=self.max_length)
        return self.tokenizer.with_segments(features) if self._takes_either and "segment_ids" not in ids else features

    def with_prompt(self, features: Features) -> Features:
        return features

    def forward(
        self, features: Features, dropout: Dropout, hidden_layers: tuple[int, ...] = ()
    ) -> tuple[tf.Tensor, Features]:
        """The logits, and the encoder's outputs."""
        encoded = self.encode(features, dropout, hidden_layers)
        return self.head(encoded, features, dropout=dropout), encoded

    def encode(self, features: Features, dropout: Dropout, hidden_layers: tuple[int, ...] = ()) -> Features:
        tokens = {name: features[name] for name in (*TOKEN_GRIDS, "example_ids", "packing") if name in features}
        if (positions := self.head.positions(features)) is not None:
            tokens["positions"] = positions
        return self.encoder(tokens, dropout=dropout, layers=self.head.layer_choice, hidden_layers=hidden_layers)

    def logits(self, features: Features) -> tf.Tensor:
        each = [member.forward(features, Dropout())[0] for member in self.members()]
        return tf.add_n(each) / len(each) if self._others else each[0]

    def take_members(self, others: Sequence[Self]) -> None:
        """From now on it answers for an ensemble of itself and those. It must not be trained or saved any more."""
        object.__setattr__(self, "_others", tuple(others))  # Keras would take their weights for this model's.
        self.forget_traces()

    def reduce(self, logits: tf.Tensor, features: Features) -> tf.Tensor:
        """All that `decode` needs of a group of rows, as float32: `[rows or wanted tokens, reduced_size]`."""
        return logits

    @property
    def reduced_size(self) -> int:
        return self.head.dense.kernel.shape[1]

    def reduced_logits(self, features: Features) -> tf.Tensor:
        """Rows run in groups of similar length, and each group is reduced at once, which bounds the memory."""
        return in_length_groups(lambda group: self.reduce(self.logits(group), group), features, self.reduced_size)

    def answer_from_tokens(self, features: Features) -> Answers:
        return self.decode(self.reduced_logits(features), features) | {"truncated": features["truncated"]}

    def flatbuffer_outputs(self, features: Features, values: tf.Tensor) -> Answers:
        """From `reduce`'s values to the outputs of `from_ids`, and the task's `runner_outputs`."""
        return self.decode(values, features) | {"truncated": features["truncated"]}

    def answer(self, **inputs: tf.Tensor) -> Answers:
        """From strings to the answer. `predict` and the export both run this."""
        return self.answer_from_tokens(self.tokenize(**inputs))

    def signatures(self) -> dict[str, Callable[..., Answers]]:
        def from_ids(**ids: tf.Tensor) -> Answers:
            return self.answer_from_tokens(self.tokens_from_ids(**ids))

        # A signature's inputs are fixed, so a model that takes texts or pairs has one more.
        from_text = (DEFAULT_SIGNATURE, PAIRS_SIGNATURE)[: 1 + self._takes_either]
        return {
            **dict.fromkeys(from_text, self.answer),
            TOKENIZE_SIGNATURE: self.tokenizer.tokenize,
            IDS_SIGNATURE: from_ids,
        }

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        self.task.for_data(data.columns)
        batches = example_batches(data, batch_size, shuffle_seed)
        return mapped(batches, lambda inputs, *rest: (self.tokenize(**inputs), *rest))

    def prepare_for(self, data: Data) -> None:
        """Settle what the training data decides."""
        self.task = self.task.for_data(data.columns)

    def change_settings(self, settings: Settings) -> None:
        """Those of the task. From now on they count as stated."""
        left = {name: pair for name, pair in self.task.open_settings.items() if name not in settings}
        self.task = dataclasses.replace(self.task, **settings, open_settings=left)
        if "pooling" in settings and self.encoder.pooler is not None:
            self.head.pooling = settings["pooling"]
            self.encoder.train_pooler(not self.task.pools_mean)
        self.forget_traces()

    def can_fit_head(self, data: Data) -> bool:
        """Whether it has outputs that were made as it was loaded, and that nothing has trained or set since."""
        return self._new_outputs is not None and np.array_equal(self.head.dense.bias.numpy(), self._new_outputs.bias)

    def fit_head(self, inputs: Sample) -> None:
        """The new outputs become the best for these inputs. Those of a stored head stay as they are."""
        dense, is_new = self.head.dense, self._new_outputs.is_new  # type: ignore[union-attr]
        kept = [weight.numpy() * (not np.all(is_new)) for weight in dense.weights]
        changes = fit_linear(inputs, dense.bias.shape[0], inputs.through(*kept).values, is_new)
        for weight, old, change in zip(dense.weights, kept, changes, strict=True):
            weight.assign(old + change)

    def tune_on(self, logits: Sample) -> None:
        """Settle what else the calibrated logits of unseen rows decide."""

    def validate(self, data: LabelledData) -> Scores:
        """`score` on dev data during training, when a task may also tune itself on it."""
        return self.predictor.report_on(data).metrics

    def logit_scores(self, data: LabelledData) -> Scores:
        """Those that the command `evaluate` adds for a model folder, and that an export's answers cannot give."""
        return {}

    def weights_by_target(self, class_weight: Mapping[str | int, float]) -> dict[int, float]:
        raise InputError(f'the task "{self.task.name}" has no class_weight; give sample_weight')

    def review_training(self, batches: tf.data.Dataset) -> None:
        """Warn about a run that went wrong."""

    def settings(self) -> Settings:
        """What a model folder or an export records in `bert_tf.json`."""
        return self.task.settings()

    def stored_head(self) -> Arrays:
        """Under our names."""
        return as_arrays(self._trained_head())

    def descriptions(self) -> Settings:
        """The model folder's JSON files for other libraries, by name."""
        return {
            "config.json": format_config(self.encoder.config, self.task.transformers_head) | self.task.head_config()
        }

    # Loading.

    @classmethod
    def from_pretrained(
        cls, name_or_folder: str | Path, *, max_length: int | None = None, added_tokens: Sequence[str] | None = None
    ) -> Self:
        """Load a model. A stored head is kept if it is for this task, and otherwise a new one is made.

        Args:
            name_or_folder: A Hub name, a model folder, or a folder with Google's TF1 checkpoint.
            max_length: Tokens that the encoder reads at once. By default the stored head's, or the task's.
            added_tokens: Words or markers to add to the vocabulary before training, each as one token.
        """
        return cls.from_settings(name_or_folder, given(max_length=max_length, added_tokens=added_tokens))

    @classmethod
    def from_settings(cls, name_or_folder: str | Path, settings: Settings) -> Self:
        settings = dict(settings)
        checkpoint = Checkpoint(name_or_folder, added_tokens=settings.pop("added_tokens", ()))
        return cls.assemble(checkpoint, *cls.task_type.for_checkpoint(checkpoint, settings))

    @classmethod
    def assemble(cls, checkpoint: Checkpoint, task: Any, keeps_head: bool) -> Self:
        pooler = cls.reads_pooler(task, checkpoint.family.parts)
        pooler = pooler if family_of(checkpoint.config).has_pooler else bool(pooler)
        model = cls(BertEncoder.from_checkpoint(checkpoint, pooler), Tokenizer(*checkpoint.vocabulary), task)
        known: dict[str, int] = {}
        if keeps_head:
            restore(checkpoint, model._trained_head())
            model._has_stored_head = True
            if sorted(model.labels) == sorted(stored := checkpoint.labels):
                model.reorder_head(stored, model.labels)
        elif cls.task_type.has_head(checkpoint) and (known := known_labels(model.labels, checkpoint.labels)):
            model._take_known_labels(checkpoint, known)
        is_new = np.array([label not in known for label in model.labels] or [True])
        if cls.adapts_defaults and not keeps_head and is_new.any():
            model._new_outputs = _NewOutputs(is_new, model.head.dense.bias.numpy())
        return model

    def reorder_head(self, held: list[str], wanted: list[str]) -> None:
        """From an output for each of the `held` labels to the same in the `wanted` order."""
        for weight in self.head.dense.weights if wanted else ():
            weight.assign(tf.gather(weight.value, list(map(held.index, wanted)), axis=-1))

    def _take_known_labels(self, checkpoint: Checkpoint, known: dict[str, int]) -> None:
        """They keep their weights. A new label starts a little below their mean, so it never wins."""
        head = self.head.named_weights()
        restore(checkpoint, {name: weight for name, weight in self._trained_head().items() if name not in head})
        for name, weight in head.items():
            stored = checkpoint.tensors[name]().astype("float32")  # [labels, ...]
            new = stored[list(known.values())].mean(0) - _NEW_LABEL_HANDICAP * (weight.name == "bias")
            weight.assign(np.transpose([stored[known[label]] if label in known else new for label in self.labels]))

    def use_head(self, layer: keras.Layer) -> None:
        """Put a layer or a model of your own in the place of the head's dense layer.

        Args:
            layer: It maps `[rows, hidden]` to logits, `[rows, outputs]`. A row is a text's pooled state; for a tagger
                or a question answerer, a token's state.
        """
        if not isinstance(self.head, DenseHead):
            raise InputError(f'the task "{self.task.name}" has no head to replace; build a model of your own instead')
        replaced = self.head.dense
        with self.strategy.scope():
            self.head.take_layer(layer)
        forget(self, [replaced])
        with unlocked(self):
            self.classifier = self.head.dense
        self._new_outputs, self._has_stored_head = None, False
        self.forget_traces()

    def like(self, encoder: BertEncoder) -> Self:
        """A model with these settings and a new head, around another encoder."""
        encoder.provenance = self.provenance
        return type(self)(encoder, self.tokenizer, type(self.task)(**self.task.own_settings(self.settings())))

    # Answering.

    @property
    def labels(self) -> list[str]:
        """The label names, in the order of `probabilities`, if the task has any."""
        return self.predictor.labels

    @property
    def max_length(self) -> int:
        """The encoder reads this many tokens at once, the special ones included."""
        return self.task.max_length

    @max_length.setter
    def max_length(self, tokens: int) -> None:
        self._check_length(tokens)
        self.change_settings({"max_length": tokens})

    def _check_length(self, tokens: int) -> None:
        limit = self.encoder.config.position_count
        if not 5 <= tokens <= limit:
            raise InputError(f"max_length must be from 5 to this model's {limit} positions, not {tokens}")

    def members(self) -> list["TaskModel"]:
        """Those whose logits it averages: itself, and in an ensemble the others. Keras would save a property."""
        return [self, *self._others]

    @property
    def predictor(self) -> Predictor:
        return Predictor(self.task, self.run, self.logit_scores)

    def call(self, inputs: Features, training: bool = False) -> tf.Tensor:
        """From the tokenizer's output to logits."""
        return self.forward(inputs, self.encoder.new_dropout(training))[0]

    def predict(
        self,
        x: Inputs,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
    ) -> Arrays:
        """Return the task's outputs by name, each with a row per input.

        Args:
            x: The inputs: a list, an array, a DataFrame, a dict of columns or a `tf.data.Dataset`.
            batch_size: The most rows in one run of the graph; 256 by default.
            verbose: 0 shows no progress. "auto" shows a bar on a terminal, once the work turns out to be long.
            steps: Stop after this many batches.
            callbacks: Keras callbacks, whose `on_predict_*` methods are called.
        """
        hooks = callbacks and keras.callbacks.CallbackList(
            callbacks, model=self, verbose=verbose, epochs=1, steps=steps
        )
        return self.predictor.predict(x, batch_size, verbose, steps, hooks)

    def predict_rows(self, x: Inputs, batch_size: int | None = None) -> Iterator[Row]:
        """Like `predict`, but yields a dict for each input, without padding. It holds one batch at a time."""
        return self.predictor.predict_rows(x, batch_size)

    def predict_on_batch(self, x: Inputs) -> Arrays:
        return self.predictor.answer(self.task.columns(x))

    def score(self, x: Inputs, y: Labels | None = None) -> Scores:
        """The task's metrics on the inputs `x` with the labels `y`, from the answers that `predict` gives."""
        return self.predictor.score(x, y)

    def report(self, x: Inputs, y: Labels | None = None) -> Report:
        """Like `score`, with a score for each class, the confusion matrix and the mistakes."""
        return self.predictor.report(x, y)

    @on_this_host
    @exact_float32()
    def run(self, signature: str, request: Arrays) -> Arrays:
        """Call one of the signatures that an export has, with its dense inputs."""
        return to_numpy(self._traced(signature, tuple(sorted(input_specs(request).items())))(**request))

    def forget_traces(self) -> None:
        self.train_function = self.test_function = None
        self._traced = functools.cache(lambda signature, specs: trace(self.signatures()[signature], dict(specs)))

    # Training.

    @on_this_host
    def fit(
        self,
        x: Inputs,
        y: Labels | None = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        verbose: Verbosity = "auto",
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        validation_split: float = 0.0,
        validation_data: "tuple[Inputs, ...] | Inputs | None" = None,
        shuffle: bool = True,
        class_weight: Mapping[str | int, float] | None = None,
        sample_weight: ArrayLike | None = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: int | list[int] = 1,
        *,
        recipe: Recipe | str | Path | None = None,
        checkpoint_folder: str | Path | None = None,
        unlabelled: "Inputs | None" = None,
        step_loss: CompiledLoss | None = None,
        max_steps: int | None = None,
        learning_rate: float | None = None,
        optimizer: str | None = None,
        warmup_fraction: float | None = None,
        weight_decay: float | None = None,
        clip_norm: float | None = None,
        accumulation_steps: int | None = None,
        max_length: int | None = None,
        precision: str | None = None,
        xla: bool | None = None,
        steps_per_execution: int | None = None,
        seed: int | None = None,
        checkpoint_steps: int | None = None,
        keep_best: str | None = None,
        freeze_layers: int | None = None,
        lora_rank: int | None = None,
        fit_head: bool | None = None,
        calibrate: bool | None = None,
    ) -> keras.callbacks.History:
        """Fine-tune on texts. Unless `compile` was given an optimizer, each call is a whole run, from warm-up to 0.

        The arguments from `max_steps` on, and `batch_size` and `epochs`, override the fields of the recipe.
        Without a recipe, classifiers, regressors and taggers choose the rest from the data and the model.

        Args:
            x: The inputs, as for `predict`; or a `tf.data.Dataset` of `(texts, labels)`.
            y: A label for each row.
            batch_size: Rows in an update, over all devices.
            epochs: Passes over the data.
            verbose: As in Keras.
            callbacks: As in Keras. They can monitor the task's metrics, such as `val_f1`.
            validation_split: The share of the rows to hold out, drawn at random from each label.
            validation_data: `(x, y)`, a `tf.data.Dataset` or a table of queries, to score after each epoch.
            shuffle: Whether each epoch takes the rows in a new order.
            class_weight: For a classifier, a weight for each label name or index.
            sample_weight: A weight for each row.
            initial_epoch: As in Keras.
            steps_per_epoch: Skips the pass that counts the steps. Endless data needs it.
            validation_steps: As in Keras.
            validation_batch_size: As in Keras.
            validation_freq: As in Keras.
            recipe: A `Recipe`, a TOML file or a shipped name.
            checkpoint_folder: Checkpoints are saved there, and the same call resumes from the newest.
            unlabelled: For a new classifier, further texts. They are used as far as the labels show that they help.
            step_loss: What to minimize, if not the compiled loss alone. `distill` passes its loss here.
            max_steps: Take this many steps, whatever `epochs` says.
            learning_rate: The peak, at the end of the warm-up.
            optimizer: "adamw" or "lamb".
            warmup_fraction: The share of the steps in which the rate rises.
            weight_decay: Of the matrices.
            clip_norm: Of all the gradients together.
            accumulation_steps: Take each batch in this many parts, to save memory.
            max_length: Changes the model's.
            precision: Of the train step: "auto", "float32", "bfloat16" or "float16".
            xla: Whether to compile the step.
            steps_per_execution: Steps between two returns to Python, and so between two calls of the callbacks.
            seed: Fixes the order of the rows and dropout.
            checkpoint_steps: Steps between checkpoints.
            keep_best: A metric. The epoch that is best on the validation data is kept.
            freeze_layers: Freeze the embeddings and this many blocks.
            lora_rank: Train LoRA adapters of this rank, in place of the blocks' weights.
            fit_head: Whether a new head is first fitted on the frozen encoder's outputs.
            calibrate: Whether the scores are calibrated after training.
        """
        changes = take_changes(Recipe, dict(locals()))
        run = FineTuning(self, step_loss or self.step_loss(), recipe, changes, checkpoint_folder, callbacks)
        training = run.split(self.predictor.labelled(x, y, sample_weight), validation_data, validation_split)
        if unlabelled is not None:
            run.learn_from(unlabelled, training)
        run.validate_with(validation_batch_size, validation_steps, validation_freq)
        return run.train(training, shuffle, class_weight, initial_epoch, steps_per_epoch, verbose)

    @on_this_host
    def evaluate(
        self,
        x: Inputs,
        y: Labels | None = None,
        batch_size: int | None = None,
        verbose: Verbosity = "auto",
        sample_weight: ArrayLike | None = None,
        steps: int | None = None,
        callbacks: Sequence[keras.callbacks.Callback] | None = None,
        return_dict: bool = False,
        **from_fit: bool,
    ) -> float | list[float] | Scores:
        """Keras's `evaluate`, on texts and in float32: the loss, the compiled metrics, and then the task's own."""
        if not self.compiled:
            self.compile()
        options = {"verbose": verbose, "steps": steps, "callbacks": callbacks, "return_dict": return_dict}
        if from_fit:  # Keras's `fit` asks for the batches that it already holds.
            return keras.Model.evaluate(self, x, **options, **from_fit)
        data = self.predictor.labelled(x, y, sample_weight)
        batches = for_scoring(self, self.token_batches(data, batch_size or Recipe.batch_size, None))
        results = keras.Model.evaluate(self, batches, **options)
        if not self.evaluates_answers or steps:
            return results
        scores = self.predictor.report_on(data.in_memory()).metrics
        scores = {name: scores[name] for name in self.task.metrics_for(data.columns)}
        return results | scores if return_dict else [*keras.tree.flatten(results), *scores.values()]

    def take_features(self, features: Features, rows: tf.Tensor) -> Features:
        """The rows of a split batch are sorted by length, so short ones need not be padded like the longest."""
        features = super().take_features(features, rows)
        if self.needs_static_shapes or not isinstance(self.head, PooledHead):
            return features
        width = tf.reduce_max(ragged.count_true(features["padding_mask"]))
        return features | {name: features[name][:, :width] for name in TOKEN_GRIDS}

    def with_width(self, batch: Batch, width: int | tf.Tensor) -> Batch:
        (features, targets, *weights), width = batch, tf.minimum(width, self.max_length)
        features = features | {name: padded_to(features[name], width) for name in TOKEN_GRIDS}
        if "positions" in features:  # Those of masked tokens, which the targets follow.
            width = mask_count(width)
            features["positions"] = padded_to(features["positions"], width)
        return features, padded_to(targets, width, IGNORED) if self.has_padded_targets else targets, *weights

    def step_loss(self) -> CompiledLoss:
        return CompiledLoss(self)

    def named_weights(self) -> Weights:
        named = encoder_weights(self.encoder) | self.head.named_weights()
        for name, layer in block_layers(self.encoder).items():
            if adapter := getattr(layer, "adapter", None):
                named |= {f"{name}.lora.{weight.name}": weight for weight in adapter.weights}
        known = set(map(id, named.values()))
        return named | {weight.name: weight for weight in self.weights if id(weight) not in known}

    def loaded_weights(self) -> Weights:
        return super().loaded_weights() | (self._trained_head() if self._has_stored_head else {})

    # Saving.

    @on_this_host
    def save_pretrained(self, folder: str | Path) -> None:
        """Write a model folder, for `bert_tf.load` and transformers or sentence-transformers. LoRA is merged."""
        encoder = self.merged_copy().encoder if self.encoder.lora_rank else self.encoder
        weights, (head, kind, descriptions) = encoder_weights(encoder), self._head_and_descriptions()
        if not family_of(encoder.config).has_pooler:  # It is then part of the head, if that reads it.
            weights = {name: weight for name, weight in weights.items() if name not in pooler_weights(encoder)}
        tensors = stored_tensors(as_arrays(weights) | head, encoder.config, kind)
        write_folder(folder, tensors, self.tokenizer, descriptions, self.settings(), self.provenance)

    def save_adapter(self, folder: str | Path) -> None:
        """Write only what LoRA trained. `bert_tf.load` and PEFT read it together with the model that it came from."""
        head, kind, descriptions = self._head_and_descriptions()
        head = stored_tensors(head, self.encoder.config, kind)
        tensors, config, fingerprint = describe_adapter(self.encoder, self.encoder.origin, head)
        descriptions |= {ADAPTER_CONFIG: config}
        settings = self.settings() | {"base_fingerprint": fingerprint}
        write_folder(folder, tensors, self.tokenizer, descriptions, settings, self.provenance)

    def save(self, filepath: str | Path, overwrite: bool = True, zipped: bool | None = None, **options: object) -> None:
        """Keras's `save`. A `.keras` file is written aside, so a save that fails leaves the old one whole."""
        if overwrite and str(filepath).endswith(".keras") and zipped is not False:
            with storage.writing(filepath) as aside:
                return super().save(aside, **options)
        return super().save(filepath, overwrite, zipped, **options)

    @on_this_host
    def export(
        self,
        base_path: str | Path,
        precision: str = "float32",
        x: "Inputs | None" = None,
        y: Labels | None = None,
        max_loss: float = 0.01,
        format: str = "saved_model",
        fused: bool = False,
        fixed_length: int | None = None,
        fallback: "TaskModel | None" = None,
    ) -> Path | str:
        """Write a checked export of a copy of the model, and return its folder; a URL as a string.

        Args:
            base_path: A SavedModel becomes the next version in it, as in `base_path/1`. Otherwise it is the folder.
            precision: "float32", "int8", and "bfloat16" for a SavedModel or "float16" and "int4" for the others.
            x: For a lower precision, the inputs on which it is calibrated and compared with float32.
            y: Their labels. Without them, the export is compared with float32's own answers.
            max_loss: An export that scores this much below float32 is refused.
            format: "saved_model", "tflite" or "mediapipe".
            fused: Whether a SavedModel gets oneDNN's fused kernels, which are faster but run only on x86 CPUs.
            fixed_length: For a phone or a browser, a flatbuffer takes one row of this many tokens and returns numbers.
            fallback: A larger model, which answers where this one is unsure. `max_loss` is then measured against it.
        """
        exporting = importlib.import_module("bert_tf.export")
        options = ExportOptions(format, precision, max_loss, fused, fixed_length)
        if not isinstance(fallback, TaskModel | None):
            raise InputError(
                f"fallback must be a model, such as bert_tf.load gives for a model folder, not {fallback!r:.60}"
            )
        teacher = None if fallback is None else fallback.merged_copy()
        folder = exporting.export(self.merged_copy(), storage.join(base_path), options, x, y, teacher)
        return folder if storage.is_remote(folder) else Path(folder)

    def merged_copy(self) -> Self:
        """A model with the same answers and weights of its own, into which any adapters are merged."""
        source, state = self.encoder, random.getstate()
        copy = self.like(type(source)(source.config, pooler=source.pooler is not None, randomize=False))
        if self.head.own:
            copy.use_head(fresh_copy(self.head.own))
        random.setstate(state)  # New layers draw seeds from it, and so does the next `fit`.
        own = self.named_weights()
        for name, weight in copy.named_weights().items():
            weight.assign(own[name])
        for layer, adapted in zip(copy.encoder.dense_layers(), source.dense_layers(), strict=True):
            if adapted.adapter is not None:
                layer.kernel.assign_add(adapted.adapter.update())
        object.__setattr__(copy, "_others", tuple(other.merged_copy() for other in self._others))
        return copy

    def trainable_copy(self) -> Self:
        """One that `fit` treats as it would this model."""
        copy = self.merged_copy()
        copy._new_outputs = self._new_outputs
        copy.compile(loss=self.loss, run_eagerly=self.run_eagerly, jit_compile=self.jit_compile)
        return copy

    def get_config(self) -> Settings:
        parts = {"encoder": keras.saving.serialize_keras_object(self.encoder), "tokenizer": self.tokenizer.get_config()}
        parts |= {"head": keras.saving.serialize_keras_object(self.head.own)} if self.head.own else {}
        return {"name": self.name, **parts, **self.task.own_settings(self.settings())}

    @classmethod
    def from_config(cls, config: Settings) -> Self:
        encoder = keras.saving.deserialize_keras_object(config["encoder"])
        task: Any = cls.task_type(**cls.task_type.own_settings(config))
        model = cls(encoder, Tokenizer.from_config(config["tokenizer"]), task, name=config["name"])
        if "head" in config:
            model.use_head(keras.saving.deserialize_keras_object(config["head"]))
        return model

    def compile_from_config(self, config: Settings) -> None:
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_weights)

    @property
    def _takes_either(self) -> bool:
        return getattr(self.task, "pairs", False) is None

    def _head_and_descriptions(self) -> tuple[Arrays, str, Settings]:
        """A head on the mean goes where sentence-transformers finds it. transformers would apply it to `[CLS]`."""
        if self.head.own:
            raise InputError("a model folder cannot hold a head of your own; use save with a .keras file, or export")
        if not self.task.pools_mean:
            return self.stored_head(), self.task.transformers_head, self.descriptions()
        files = describe_head(self.stored_head(), self.task.activation, self.max_length)  # type: ignore[attr-defined]
        return {}, "Model", {"config.json": format_config(self.encoder.config, "Model"), **files}

    def _trained_head(self) -> Weights:
        reads_pooler = self.reads_pooler(self.task, self.encoder.parts)
        return self.head.named_weights() | (pooler_weights(self.encoder) if reads_pooler else {})


def fresh_copy(layer: keras.Layer) -> keras.Layer:
    """With new weights. The classes of its layers need not be registered."""
    with keras.saving.custom_object_scope({type(each).__name__: type(each) for each in sublayers(layer)}):
        return type(layer).from_config(layer.get_config())


def input_specs(request: Arrays) -> dict[str, tf.TensorSpec]:
    """No axis has a fixed size, so one trace serves all requests."""
    return {
        name: tf.TensorSpec([None] * values.ndim, tf.as_dtype(values.dtype), name) for name, values in request.items()
    }


def trace(function: Callable[..., Answers], specs: dict[str, tf.TensorSpec]) -> tf.types.experimental.ConcreteFunction:
    return tf.function(lambda **inputs: function(**inputs), autograph=False).get_concrete_function(**specs)
