"""Writes a TFLite folder: a flatbuffer from token ids to the task's answer, with the vocabulary and the settings."""

import contextlib
import io
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from bert_tf import formats, storage
from bert_tf.checkpoints.vocabulary import write_vocabulary
from bert_tf.data.answers import Arrays
from bert_tf.data.batching import Features, without_length_groups
from bert_tf.errors import InputError, listing
from bert_tf.lite.flatbuffer import SIGNATURE
from bert_tf.lite.model import MODEL_FILE, LiteModel
from bert_tf.modeling.layers import ACTIVATIONS, Dense, sublayers
from bert_tf.modeling.swapping import swapped
from bert_tf.tasks.exported import ExportedModel
from bert_tf.tasks.qa import QuestionAnswerer
from bert_tf.tasks.task import Answers
from bert_tf.tasks.task_model import TaskModel, input_specs, trace

from .measurement import AccuracyCheck
from .signatures import signatures
from .verification import compare_with_keras


@contextlib.contextmanager
def new_folder(folder: str) -> Iterator[str]:
    with storage.locked(folder):
        if held := formats.kind_of(folder) or listing(formats.model_files_in(folder)):
            raise InputError(f"{folder} already exists, and holds {held}; give another folder, or delete it")
        yield folder


def write_tflite(model: TaskModel, folder: Path, precision: str, data: AccuracyCheck | None, max_loss: float) -> None:
    settings = model.settings() | {"precision": precision}
    entry_points = signatures(model)
    _convert(model, entry_points[SIGNATURE].samples[0], precision, folder)
    write_vocabulary(folder, model.tokenizer.vocabulary, model.tokenizer.config, max_length=model.max_length)
    formats.TFLITE.write(folder, settings)
    export = LiteModel(folder)
    compare_with_keras(export.run, entry_points, is_exact=data is None)
    if data:
        measured = data.measure(ExportedModel(model.task, export.run), max_loss)
        formats.TFLITE.write(folder, settings | {"measured": measured})


def _convert(model: TaskModel, sample: Arrays, precision: str, folder: Path) -> None:
    def from_ids(**ids: tf.Tensor) -> Answers:
        features = model.tokens_from_ids(**ids)
        if isinstance(model, QuestionAnswerer):  # The runner compares the spans of a long context's windows.
            spans = model.window_spans(features)
            return model.answer_from_spans(spans, features) | {"span": spans}
        return model.answer_from_tokens(features)

    with _for_litert(model):
        function = trace(from_ids, input_specs(sample))
    root, saved = tf.Module(), folder / "saved_model"
    root.weights = list(function.variables)
    tf.saved_model.save(root, str(saved), {SIGNATURE: function})
    converter = tf.lite.TFLiteConverter.from_saved_model(str(saved), signature_keys=[SIGNATURE])
    if precision != "float32":
        # In int8, LiteRT gives each token a scale of its own as it runs, so no calibration is needed.
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
        converter.target_spec.supported_types = [tf.float16] if precision == "float16" else []
    with contextlib.redirect_stdout(io.StringIO()):
        (folder / MODEL_FILE).write_bytes(converter.convert())
    shutil.rmtree(saved)


@contextlib.contextmanager
def _for_litert(model: TaskModel) -> Iterator[None]:
    """The static layout, and dense layers in the form that the converter makes builtin ops of."""
    encoder = model.encoder

    def encode(inputs: Features, **options: Any) -> Any:
        return type(encoder).call(encoder, inputs | {"example_ids": inputs["padding_mask"]}, **options)

    def plain(layer: Dense) -> Callable[[tf.Tensor], tf.Tensor]:
        activation = tf.nn.gelu if layer.activation == "gelu" else ACTIVATIONS[layer.activation]
        return lambda values: activation(tf.nn.bias_add(tf.matmul(values, layer.kernel), layer.bias))

    dense = {layer: plain(layer) for layer in sublayers(model) if isinstance(layer, Dense)}
    with without_length_groups(), swapped({encoder: encode, **dense}):
        yield
