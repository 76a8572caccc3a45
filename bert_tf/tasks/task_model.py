"""What the models of all tasks share: how they are made, traced, saved and exported."""

import dataclasses
import importlib
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import keras
import numpy as np
import tensorflow as tf

from bert_tf import storage
from bert_tf.checkpoints import adapters, names
from bert_tf.checkpoints.config_file import format_config
from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.checkpoints.folder import Checkpoint, Weights
from bert_tf.checkpoints.graph_model import DEFAULT_SIGNATURE
from bert_tf.checkpoints.heads import stored_task
from bert_tf.checkpoints.saving import stored_tensors, write_folder
from bert_tf.data.answers import Arrays, to_numpy
from bert_tf.data.batching import Features, mapped
from bert_tf.errors import InputError, listing
from bert_tf.modeling.dropout import Dropout
from bert_tf.modeling.layers import Dense, set_policy
from bert_tf.tasks.fitting import Data, FittedModel
from bert_tf.tasks.task import Answers, Task
from bert_tf.tokenization.tokenizer import Tokenizer

_KERAS_ARGUMENTS = ("name", "trainable", "dtype")


class TaskModel(FittedModel):
    """An encoder, its tokenizer and a head."""

    task_type: ClassVar[type[Task]]
    transformers_head: ClassVar[str]
    uses_pooler: ClassVar[bool | None] = False  # None keeps a stored one.
    _has_stored_head = False

    def __init__(self, encoder: BertEncoder, tokenizer: Tokenizer, **settings: Any) -> None:
        """`settings` are the fields of the task, such as `max_length`."""
        super().__init__(
            **{name: settings.pop(name) for name in _KERAS_ARGUMENTS if name in settings} | {"dtype": "float32"}
        )
        if len(tokenizer.vocabulary) > encoder.config.vocab_size:
            raise InputError(
                f"the vocabulary has {len(tokenizer.vocabulary)} tokens, but vocab_size is {encoder.config.vocab_size}"
            )
        if self.uses_pooler and encoder.pooler is None:
            raise InputError(f'the task "{self.task_type.name}" needs an encoder with a pooler')
        if unknown := settings.keys() - self.task_type.own_settings(settings):
            raise InputError(f'the task "{self.task_type.name}" has no setting {listing(sorted(unknown))}')
        if encoder.pooler is not None and not self.uses_pooler:
            encoder.pooler.trainable = False
        set_policy(encoder, "float32")
        self.encoder, self.tokenizer = encoder, tokenizer
        self.task = self.task_type(**{name: value for name, value in settings.items() if value is not None})
        default = min(self.task.max_length, encoder.config.usable_positions)
        self._set_max_length(default if settings.get("max_length") is None else self.task.max_length)
        self._build_head()
        self.built = True

    # What a task defines, beside `call`.

    def _build_head(self) -> None:
        """Make the layers after the encoder."""

    def _head_weights(self) -> Weights:
        """By their names in transformers."""
        return {}

    def _head_description(self) -> dict[str, Any]:
        """The head's part of `config.json`."""
        return {}

    def tokenize(self, **inputs: tf.Tensor) -> Features:
        return self.tokenizer(**inputs, max_length=self.max_length)

    def tokens_from_ids(self, **ids: tf.Tensor) -> Features:
        return self.tokenizer.from_ids(**ids, max_length=self.max_length)

    def answer_from_tokens(self, features: Features) -> Answers:
        """From a row of tokens each to the task's answer, as TensorFlow ops."""
        raise NotImplementedError

    def answer(self, **inputs: tf.Tensor) -> Answers:
        """From strings to the answer. `predict` and the export both run this."""
        return self.answer_from_tokens(self.tokenize(**inputs))

    def signatures(self) -> dict[str, Callable[..., Answers]]:
        def from_ids(**ids: tf.Tensor) -> Answers:
            return self.answer_from_tokens(self.tokens_from_ids(**ids))

        return {DEFAULT_SIGNATURE: self.answer, "tokenize": self.tokenizer.tokenize, "from_ids": from_ids}

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        return mapped(data.batches(batch_size, shuffle_seed), lambda inputs, *rest: (self.tokenize(**inputs), *rest))

    # For a task's layers.

    def _new_dense(self, outputs: int, name: str) -> Dense:
        return Dense(self.encoder.config.hidden_size, outputs, self.encoder.config, dtype="float32", name=name)

    def _classifier_dropout(self, values: tf.Tensor, dropout: Dropout) -> tf.Tensor:
        config = self.encoder.config
        return dropout(
            values, config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout
        )

    # Loading.

    @classmethod
    def from_pretrained(cls, name_or_folder: str | Path, **settings: Any) -> Self:
        """Load from the Hub, a model folder or Google's TF1 files. A stored head is kept if it is for this task."""
        return cls.from_checkpoint(Checkpoint(name_or_folder), **settings)

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, **settings: Any) -> Self:
        return cls._assemble(checkpoint, cls.has_head(checkpoint), settings)

    @classmethod
    def has_head(cls, checkpoint: Checkpoint) -> bool:
        return stored_task(checkpoint) == cls.task_type.name

    @classmethod
    def _published_settings(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """For a stored head whose folder does not state them."""
        return {"max_length": checkpoint.config.usable_positions}

    @classmethod
    def _assemble(cls, checkpoint: Checkpoint, keeps_head: bool, settings: dict[str, Any]) -> Self:
        if keeps_head:
            own = checkpoint.settings if checkpoint.settings.get("task") == cls.task_type.name else {}
            settings = cls._published_settings(checkpoint) | cls.task_type.own_settings(own) | settings
        pooler = cls.uses_pooler if checkpoint.config.model_type == "bert" else bool(cls.uses_pooler)
        model = cls(
            BertEncoder.from_checkpoint(checkpoint, pooler), Tokenizer.from_pretrained(checkpoint.folder), **settings
        )
        if keeps_head:
            checkpoint.restore(model._trained_head())
            model._has_stored_head = True
        return model

    def loaded_weights(self) -> dict[str, keras.Variable]:
        return {**super().loaded_weights(), **(self._trained_head() if self._has_stored_head else {})}

    def _trained_head(self) -> Weights:
        pooler = self.encoder.pooler if self.uses_pooler else None
        return {**self._head_weights(), **names.layer_weights(names.POOLER, pooler)}

    def named_weights(self) -> dict[str, keras.Variable]:
        named = {**names.encoder_weights(self.encoder), **self._head_weights()}
        for name, layer in names.block_layers(self.encoder).items():
            if adapter := getattr(layer, "adapter", None):
                named |= {f"{name}.lora.{weight.name}": weight for weight in adapter.weights}
        known = set(map(id, named.values()))
        return named | {weight.name: weight for weight in self.weights if id(weight) not in known}

    # Running.

    @property
    def max_length(self) -> int:
        """The encoder reads this many tokens at once, `[CLS]` and `[SEP]` included."""
        return self.task.max_length

    @max_length.setter
    def max_length(self, tokens: int) -> None:
        self._set_max_length(tokens)

    def _set_max_length(self, tokens: int) -> None:
        if not 5 <= tokens <= (limit := self.encoder.config.max_position_embeddings):
            raise InputError(f"max_length must be from 5 to this model's {limit} positions, not {tokens}")
        self.task = dataclasses.replace(self.task, max_length=tokens)
        self._forget_traces()

    def run(self, signature: str, request: Mapping[str, np.ndarray]) -> Arrays:
        return to_numpy(self._traced(signature, tuple(sorted(input_specs(request).items())))(**request))

    def _forget_traces(self) -> None:
        super()._forget_traces()
        traces: dict[Any, Any] = {}

        def traced(signature: str, specs: tuple[tuple[str, tf.TensorSpec], ...]) -> Any:
            if (signature, specs) not in traces:
                traces[signature, specs] = trace(self.signatures()[signature], dict(specs))
            return traces[signature, specs]

        self._traced = traced  # A dict as an attribute would be tracked by Keras.

    # Saving.

    def settings(self) -> dict[str, Any]:
        """What a model folder or an export records in `bert_tf.json`."""
        return self.task.settings()

    def merged_copy(self) -> Self:
        """A model with the same answers and weights of its own, into which any adapters are merged."""
        source, state = self.encoder, random.getstate()
        encoder = type(source)(source.config, pooler=source.pooler is not None, randomize=False)
        copy = type(self)(encoder, self.tokenizer, **self.task_type.own_settings(self.settings()))
        random.setstate(state)  # New layers draw seeds from it, and so does the next `fit`.
        own = self.named_weights()
        for name, weight in copy.named_weights().items():
            weight.assign(own[name])
        for layer, adapted in zip(encoder.dense_layers(), source.dense_layers(), strict=True):
            if adapted.adapter is not None:
                layer.kernel.assign_add(adapted.adapter.update())
        return copy

    def save_pretrained(self, folder: str | Path) -> None:
        """Write a model folder, which `bert_tf.load` and Hugging Face transformers both read. Adapters are merged."""
        encoder = self.merged_copy().encoder if self.encoder.lora_rank else self.encoder
        tensors = stored_tensors(names.encoder_weights(encoder), encoder.config.model_type)
        write_folder(folder, tensors | self._stored_head(), self.tokenizer, self._descriptions(), self.settings())

    def save(self, filepath: str | Path, overwrite: bool = True, **options: Any) -> None:
        """Keras's `save`. A `.keras` file is written aside, so a save that fails leaves the old one whole."""
        if overwrite and str(filepath).endswith(".keras") and options.get("zipped") is not False:
            with storage.writing(filepath) as aside:
                return super().save(aside, **options)
        return super().save(filepath, overwrite, **options)

    def save_adapter(self, folder: str | Path) -> None:
        """Write only what LoRA trained. `bert_tf.load` and PEFT read it together with the model that it came from."""
        tensors, config, fingerprint = adapters.describe_adapter(self.encoder, self.encoder.origin, self._stored_head())
        descriptions = self._descriptions() | {adapters.CONFIG_FILE: config}
        write_folder(folder, tensors, self.tokenizer, descriptions, self.settings() | {"base_fingerprint": fingerprint})

    def export(
        self,
        base_path: str | Path,
        precision: str = "float32",
        x: Any = None,
        y: Any = None,
        max_loss: float = 0.01,
        format: str = "saved_model",
    ) -> Path | str:
        """Write a checked SavedModel as the next version under `base_path`, and return its folder; a URL as a string.

        With `format="tflite"`, `base_path` is itself the new folder.
        In another precision it is scored on `x` and any labels `y`, and refused if it loses over `max_loss`.
        """
        exporting = importlib.import_module("bert_tf.export.formats")
        folder = exporting.export(self.merged_copy(), storage.join(base_path), precision, x, y, max_loss, format)
        return folder if storage.is_remote(folder) else Path(folder)

    def _stored_head(self) -> dict[str, np.ndarray]:
        return stored_tensors(self._trained_head(), self.encoder.config.model_type)

    def _descriptions(self) -> dict[str, Any]:
        return {"config.json": format_config(self.encoder.config, self.transformers_head) | self._head_description()}

    def get_config(self) -> dict[str, Any]:
        parts = {"encoder": keras.saving.serialize_keras_object(self.encoder), "tokenizer": self.tokenizer.get_config()}
        return {"name": self.name, **parts, **self.task_type.own_settings(self.settings())}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        encoder = keras.saving.deserialize_keras_object(config["encoder"])
        return cls(**{**config, "encoder": encoder, "tokenizer": Tokenizer(**config["tokenizer"])})


def input_specs(request: Mapping[str, np.ndarray]) -> dict[str, tf.TensorSpec]:
    """No axis has a fixed size, so one trace serves all requests."""
    return {
        name: tf.TensorSpec([None] * values.ndim, tf.as_dtype(values.dtype), name) for name, values in request.items()
    }


def trace(function: Callable[..., Answers], specs: dict[str, tf.TensorSpec]) -> Any:
    return tf.function(lambda **inputs: function(**inputs), autograph=False).get_concrete_function(**specs)
