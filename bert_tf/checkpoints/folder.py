"""The model folder: laid out for Hugging Face transformers, plus our own `bert_tf.json`."""

import functools
from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from bert_tf import formats
from bert_tf.checkpoints import adapters, names
from bert_tf.checkpoints.config_file import check_adapter_config, check_adapter_tensors, parse_config
from bert_tf.checkpoints.heads import current_settings
from bert_tf.checkpoints.hub import locate, locate_weights
from bert_tf.checkpoints.stated import stated_length
from bert_tf.checkpoints.tensors import Tensors, open_safetensors, open_tensors
from bert_tf.checkpoints.tokenizer_files import TokenizerFiles
from bert_tf.checkpoints.vocabulary import read_vocabulary
from bert_tf.errors import InputError, listing
from bert_tf.formats import read_json

Weights = Mapping[str, keras.Variable]

_TOKEN_TABLE, _SEGMENT_TABLE = "embeddings.word_embeddings.weight", "embeddings.token_type_embeddings.weight"
_OUTPUT_TABLES = ("cls.predictions.decoder.weight", "vocab_projector.weight")


class Checkpoint:
    """A pretrained model: from the Hub, a model folder or Google's TF1 files.

    Opening it reads and checks the small files. The weights are downloaded when `tensors` is first used.
    """

    def __init__(self, name_or_folder: str | Path, with_tokenizer: bool = True) -> None:
        self.name = str(name_or_folder)
        self.folder = locate(name_or_folder, weights=False)
        self._is_adapter = (self.folder / adapters.CONFIG_FILE).is_file()
        stored = (formats.ADAPTER if self._is_adapter else formats.MODEL_FOLDER).read(self.folder)
        if self._is_adapter:
            if "base_fingerprint" not in stored:
                raise InputError(
                    f"{self.name} has an adapter that bert-tf did not write ({adapters.CONFIG_FILE});"
                    " merge it into its base with PEFT first"
                )
            check_adapter_config(self.folder / adapters.CONFIG_FILE)
        files = [file for name in ("config.json", "bert_config.json") if (file := self.folder / name).is_file()]
        if not files:
            raise InputError(
                f"{self.name} is not a model folder, as it has neither config.json nor bert_config.json."
                " In place of an export, give the folder that it was made from"
            )
        self.description = read_json(files[0])
        self.config = parse_config(self.description, files[0])
        self.settings = current_settings(stored, self.folder, self.description)
        self._gives_segments = True
        if with_tokenizer:
            read_vocabulary(self.folder, self.config.vocab_size)
            self._gives_segments = TokenizerFiles(self.folder).gives_segments

    @functools.cached_property
    def tensors(self) -> Tensors:
        folder = locate_weights(self.name, self.folder)
        if self._is_adapter:
            if not adapters.is_adapter(folder):
                raise InputError(f"{self.name} has {adapters.CONFIG_FILE}, so its only weights must be an adapter's")
            check_adapter_tensors(folder / adapters.CONFIG_FILE, open_safetensors(folder / adapters.WEIGHTS_FILE, str))
        tensors = adapters.open_adapted(folder) if self._is_adapter else open_tensors(folder)
        if not self._gives_segments and (segments := tensors.get(_SEGMENT_TABLE)):
            # The model has only ever been given segment 0, so that is what a second text gets here too.
            tensors[_SEGMENT_TABLE] = lambda: segments()[[0] * len(segments())]
        return tensors

    @property
    def max_length(self) -> int:
        """How many tokens the model reads, unless its task or the caller says otherwise."""
        return min(stated_length(self.folder) or self.config.usable_positions, self.config.usable_positions)

    def has_layer(self, name: str) -> bool:
        return any(tensor.startswith(f"{name}.") for tensor in self.tensors)

    def restore(self, weights: Weights) -> None:
        """Fill every one of the weights, or say which tensor does not fit."""
        if missing := [name for name in weights if name not in self.tensors]:
            raise InputError(f"{self.name} lacks {listing(missing)}")
        if f"{names.MASKED_TOKEN_HEAD}.bias" in weights:
            self.check_tied()
        for name, weight in weights.items():
            tensor = self.tensors[name]()
            transposed = weight.name == "kernel"
            expected = tuple(weight.shape)[:: -1 if transposed else 1]
            if tensor.shape != expected:
                raise InputError(f"{self.name}: {name} has shape {tensor.shape}, but its config needs {expected}")
            if tensor.dtype.kind in "biu":
                raise InputError(f"{self.name}: {name} is of type {tensor.dtype}; quantized weights are not supported")
            tensor = tensor.astype(np.float32, copy=False)
            if not np.isfinite(tensor).all():
                raise InputError(
                    f"{self.name}: {name} holds NaN or infinity, so the file is damaged or the training diverged"
                )
            weight.assign(tf.transpose(tensor) if transposed else tensor)

    def check_tied(self) -> None:
        """Our masked-token head scores tokens with the token table, where transformers can have a table of its own."""
        if self.description.get("tie_word_embeddings") is False:
            raise InputError(f"{self.name}: tie_word_embeddings=False is not supported")
        for name in self.tensors.keys() & _OUTPUT_TABLES:
            if not np.array_equal(self.tensors[name](), self.tensors[_TOKEN_TABLE]()):
                raise InputError(f"{self.name}: {name} differs from the token table, which is not supported")
