"""The tokenizer as a Keras layer, for models of the caller's own."""

from pathlib import Path
from typing import Self

import keras
import tensorflow as tf

from bert_tf.errors import InputError
from bert_tf.settings import Settings
from bert_tf.tokenization.tokenizer import Features, Tokenizer


@keras.saving.register_keras_serializable(package="bert_tf")
class TokenizerLayer(keras.Layer):
    """From strings, `[batch]` or `[batch, 1]`, to the inputs of `BertEncoder`. Call it with one text, or with two.

    Args:
        tokenizer: That of the encoder.
        max_length: The most tokens in a row, with the special ones.
        name: As for any Keras layer.

    >>> layer = bert_tf.TokenizerLayer.from_pretrained("google/bert_uncased_L-2_H-128_A-2")
    >>> layer(["Hello, world"])["token_ids"].numpy().tolist()
    [[101, 7592, 1010, 2088, 102]]
    """

    def __init__(self, tokenizer: Tokenizer, max_length: int = 512, name: str | None = None) -> None:
        super().__init__(name=name, autocast=False)
        if max_length < 5:
            raise InputError(f"max_length must be 5 or more, not {max_length}")
        self.tokenizer, self.max_length = tokenizer, max_length
        self.supports_jit, self.built = False, True  # XLA has no strings.

    @classmethod
    def from_pretrained(cls, name_or_folder: str | Path, max_length: int = 512, name: str | None = None) -> Self:
        """With the tokenizer of a Hub model or a folder. The other arguments are those of the class."""
        return cls(Tokenizer.from_pretrained(name_or_folder), max_length, name)

    def __call__(self, text: object, text_pair: object = None, **options: object) -> Features:
        """Keras takes only tensors, and would take a list of texts for as many inputs."""
        texts = [
            each if keras.ops.is_tensor(each) or isinstance(each, keras.KerasTensor) else tf.constant(each, tf.string)
            for each in (text, text_pair)
            if each is not None
        ]
        return super().__call__(*texts, **options)

    def call(self, text: tf.Tensor, text_pair: tf.Tensor | None = None) -> Features:
        return self.tokenizer(text, text_pair, self.max_length)

    def compute_output_spec(self, text: keras.KerasTensor, text_pair: keras.KerasTensor | None = None) -> Features:
        if text.dtype != "string" or text.shape[1:] not in ((), (1,)):
            raise InputError('the tokenizer takes a text in each row, as from keras.Input((), dtype="string")')
        grids = {"token_ids": "int32", "segment_ids": "int32", "padding_mask": "bool"}
        specs = {name: keras.KerasTensor((text.shape[0], None), dtype) for name, dtype in grids.items()}
        return specs | {"truncated": keras.KerasTensor(text.shape[:1], "bool")}

    def get_config(self) -> Settings:
        return {"name": self.name, "tokenizer": self.tokenizer.get_config(), "max_length": self.max_length}

    @classmethod
    def from_config(cls, config: Settings) -> Self:
        return cls(Tokenizer.from_config(config["tokenizer"]), config["max_length"], config["name"])
