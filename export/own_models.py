"""Exports a caller's own functional Keras model, which reads text through a `TokenizerLayer`."""

from collections.abc import Mapping
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from bert_tf import storage
from bert_tf.checkpoints.encoder import BertEncoder
from bert_tf.devices import exact_float32
from bert_tf.errors import InputError, listing
from bert_tf.internals import sublayers
from bert_tf.schema import OWN_MODEL, formats
from bert_tf.schema.inputs import LIST_LENGTHS, Arrays, strings
from bert_tf.schema.task import DEFAULT_SIGNATURE, SETTINGS_SIGNATURE, TOKENIZE_SIGNATURE
from bert_tf.tasks.model import Answers, TaskModel
from bert_tf.tokenization.layer import TokenizerLayer

from .checks import verify_export
from .precision import LayerPrecision
from .saved_model import next_version, save_signatures, write_warmup
from .signatures import Signature, asserted, awkward_texts, checked, settings_signature

_RESERVED = (*LIST_LENGTHS, "token_ids")  # The server counts a request's work by these names.
_MOST_SAMPLE_ROWS = 32


def export_model(model: keras.Model, base_path: str | Path, x: Mapping[str, ArrayLike] | None = None) -> Path | str:
    """Write a checked SavedModel as the next version in `base_path`, and return its folder; a URL as a string.

    Its inputs and outputs have the names of the model's.

    Args:
        model: A functional model with a `TokenizerLayer`.
        base_path: The folder of the versions, as in `base_path/1`.
        x: Rows of the inputs, by name, to check it on. By default they are odd texts, and zeros for numbers.
    """
    if isinstance(model, TaskModel):
        return model.export(base_path)
    layers = sublayers(model)
    tokenizers = [layer for layer in layers if isinstance(layer, TokenizerLayer)]
    if not tokenizers or not getattr(model, "inputs", None):
        raise InputError("export_model needs a functional model, from keras.Input on, with a TokenizerLayer in it")
    inputs = _named(model.input, [each.name for each in model.inputs])
    if taken := inputs.keys() & _RESERVED:
        raise InputError(f"give the input {listing(sorted(taken))} another name")
    max_length = max(layer.max_length for layer in tokenizers)
    texts = strings(awkward_texts(max_length), "text")
    sample = _made_up(inputs, texts) if x is None else _sampled(inputs, x)

    def answer(**given: tf.Tensor) -> Answers:
        shaped = [
            tf.reshape(given[name], [-1, *spec.shape[1:]])
            if spec.dtype == "string"
            else _of_shape(name, given[name], spec.shape)
            for name, spec in inputs.items()
        ]
        outputs = model(keras.tree.pack_sequence_as(model.input, shaped), training=False)
        names = getattr(model, "output_names", None) or ["output"]
        return {
            name: tf.cast(values, tf.float32) if values.dtype.is_floating else values
            for name, values in _named(outputs, names).items()
        }

    entry_points = {
        DEFAULT_SIGNATURE: checked(Signature(answer, [sample, {name: rows[:1] for name, rows in sample.items()}])),
        TOKENIZE_SIGNATURE: checked(Signature(tokenizers[0].tokenizer.tokenize, [{"text": texts}])),
    }
    is_padded = any(None in each.shape[1:] for each in model.outputs)
    settings = {"task": OWN_MODEL, "max_length": max_length, "has_padded_outputs": is_padded}
    entry_points[SETTINGS_SIGNATURE] = settings_signature(settings)
    encoders = [layer for layer in layers if isinstance(layer, BertEncoder)]
    arithmetic = [LayerPrecision(each) for each in encoders if each.compute_dtype == "float32" and not each.lora_rank]
    resources = [resource for layer in tokenizers for resource in layer.tokenizer.splitter.resources]
    tracked = tf.train.TrackableView(model).descendants()
    resources += [each for each in tracked if isinstance(each, tf.saved_model.experimental.TrackableResource)]
    is_exact = all(layer.compute_dtype not in ("bfloat16", "float16") for layer in layers)
    with next_version(storage.join(base_path)) as (folder, staged), exact_float32():
        save_signatures(staged, entry_points, arithmetic, resources)
        write_warmup(staged, entry_points, [])
        for encoder in encoders[:1]:
            encoder.provenance.after({"kind": "own Keras model, whose training is not recorded"}).write(
                (staged / formats.WARMUP_FILE).parent
            )
        verify_export(staged, entry_points, is_exact)
        formats.SAVED_MODEL.write(staged, settings)
    return folder if storage.is_remote(folder) else Path(folder)


def _named(tensors: object, names: list[str]) -> dict[str, keras.KerasTensor]:
    """By a dict's own keys, or else by these names. They are in the order in which Keras flattens them."""
    flat = keras.tree.flatten(tensors)
    names = sorted(tensors) if isinstance(tensors, dict) and len(tensors) == len(flat) else names
    if len(set(names)) != len(flat):
        raise InputError("each input and output needs a name of its own; give them to keras.Model as flat dicts")
    return dict(zip(names, flat, strict=True))


def _of_shape(name: str, values: tf.Tensor, shape: tuple[int | None, ...]) -> tf.Tensor:
    found = tf.shape(values)
    fits = tf.reduce_all([True, *(found[axis] == size for axis, size in enumerate(shape) if axis and size)])
    with asserted(fits, f'each row of "{name}" must have the shape {list(shape[1:])}, not', found[1:]):
        return tf.ensure_shape(values, (None, *shape[1:]))


def _made_up(inputs: dict[str, keras.KerasTensor], texts: np.ndarray) -> Arrays:
    return {
        name: texts
        if spec.dtype == "string"
        else np.zeros([len(texts), *(size or 1 for size in spec.shape[1:])], spec.dtype)
        for name, spec in inputs.items()
    }


def _sampled(inputs: dict[str, keras.KerasTensor], x: Mapping[str, ArrayLike]) -> Arrays:
    if missing := [name for name in inputs if name not in x]:
        raise InputError(f"x lacks the input {listing(missing)}")
    sample = {}
    for name, spec in inputs.items():
        rows = np.asarray(x[name], object if spec.dtype == "string" else spec.dtype)[:_MOST_SAMPLE_ROWS]
        is_column = rows.ndim == 1 and spec.shape[1:] == (1,)
        sample[name] = strings(rows.ravel(), name) if spec.dtype == "string" else rows[:, None] if is_column else rows
    return sample
