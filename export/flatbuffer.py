"""Converts a model to flatbuffers. A form says what goes into them and what comes out."""

import contextlib
import functools
import io
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from bert_tf.internals import sublayers, swapped
from bert_tf.modeling.encoder import Encoder
from bert_tf.modeling.layers import ACTIVATIONS, Activation, Dense
from bert_tf.runtime.lite import INPUTS_SIGNATURE
from bert_tf.schema.formats import ANSWERS_FILE
from bert_tf.schema.inputs import Arrays
from bert_tf.schema.task import DEFAULT_SIGNATURE, IDS_SIGNATURE
from bert_tf.settings import Settings
from bert_tf.tasks.model import Answers, TaskModel, input_specs, trace
from bert_tf.tokenization.tokenizer import TOKEN_GRIDS, Features
from bert_tf.training.batching import padded_to, without_length_groups

_QUERY_BLOCK = 512
_LEAST_PROBABILITY = 1e-30
# From logits to probabilities, and back to logits that give the same.
_SQUASHES = {
    "softmax": (tf.nn.softmax, lambda values: _log(values)),
    "sigmoid": (tf.nn.sigmoid, lambda values: _log(values) - _log(1 - values)),
}

type Function = tf.types.experimental.ConcreteFunction


class DynamicForm:
    """From rows of token ids, in any number and of any length, to the task's answer."""

    signature = IDS_SIGNATURE

    def __init__(self, model: TaskModel, sample: Arrays, length: int | None = None) -> None:
        """`sample` is a request for `from_ids`."""
        self.model, self.length, self._ids = model, length, input_specs(sample)

    def settings(self) -> Settings:
        return {}

    def converted(self, precision: str) -> bytes:
        return _convert({self.signature: self._function}, precision)

    def write_beside(self, folder: Path) -> None:
        """The files that `LiteModel` needs for this form."""

    def finished(self, content: bytes) -> bytes:
        """The last change to the flatbuffer, after those of its precision."""
        return content

    @functools.cached_property
    def _function(self) -> Function:
        with _for_litert(self.model):
            return self._traced()

    def _traced(self) -> Function:
        def from_ids(**ids: tf.Tensor) -> Answers:
            features = self.model.tokens_from_ids(**ids)
            return self.model.flatbuffer_outputs(features, self.model.reduced_logits(features))

        return trace(from_ids, self._ids)


class NumericForm(DynamicForm):
    """From one row's three grids to one tensor of floats, which is what delegates and LiteRT.js take.

    So that `LiteModel` needs no second copy of each task's decoding, that goes into a flatbuffer of its own.
    """

    signature = DEFAULT_SIGNATURE

    def settings(self) -> Settings:
        return {"fixed_length": self.length} if self.length else {}

    def write_beside(self, folder: Path) -> None:
        model, name = self.model, self.model.task.device_output
        spec = tf.TensorSpec([None, *self._function.output_shapes[name][1:]], tf.float32, name)

        def inputs(**ids: tf.Tensor) -> Answers:
            grids = self._widened(TaskModel.tokens_from_ids(model, **ids))
            return {name: tf.cast(grids[name], tf.int32) for name in TOKEN_GRIDS}

        def answers(**given: tf.Tensor) -> Answers:
            logits = self._squash[1](given.pop(name))
            features = self._widened(model.tokens_from_ids(**given))
            logits = tf.gather_nd(logits, tf.where(features["wanted"])) if "wanted" in features else logits
            return model.flatbuffer_outputs(features, model.reduce(logits, features))

        functions = {
            INPUTS_SIGNATURE: trace(inputs, self._ids),
            IDS_SIGNATURE: trace(answers, self._ids | {name: spec}),
        }
        (folder / ANSWERS_FILE).write_bytes(_convert(functions, "float32"))

    def _traced(self) -> Function:
        model = self.model

        def numbers(token_ids: tf.Tensor, padding_mask: tf.Tensor, segment_ids: tf.Tensor) -> Answers:
            # An app's tokenizer may number the segments of a model that was trained without them.
            segment_ids = segment_ids if model.tokenizer.template.second_segment else tf.zeros_like(token_ids)
            features = {"token_ids": token_ids, "padding_mask": padding_mask, "segment_ids": segment_ids}
            if not self.length:
                length = tf.reduce_sum(padding_mask, axis=1)
                features = model.tokenizer.from_ids(token_ids, length, segment_ids, model.max_length)
            return {model.task.device_output: self._squash[0](model.logits(model.with_prompt(features)))}

        return trace(numbers, {name: tf.TensorSpec([1, self.length], tf.int32, name) for name in TOKEN_GRIDS})

    @property
    def _squash(self) -> tuple[Callable[[tf.Tensor], tf.Tensor], Callable[[tf.Tensor], tf.Tensor]]:
        task: Any = self.model.task
        return _SQUASHES[task.activation] if task.device_output == "probabilities" else (tf.identity, tf.identity)

    def _widened(self, features: Features) -> Features:
        grids = [name for name in (*TOKEN_GRIDS, "wanted") if name in features and self.length]
        wide = {name: padded_to(tf.cast(features[name], tf.int32), self.length) for name in grids}
        return features | {name: tf.cast(wide[name], features[name].dtype) for name in grids}


def _log(probabilities: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.maximum(probabilities, _LEAST_PROBABILITY))


def _convert(functions: Mapping[str, Function], precision: str) -> bytes:
    root = tf.Module()
    root.weights = [variable for function in functions.values() for variable in function.variables]
    with tempfile.TemporaryDirectory() as saved, contextlib.redirect_stdout(io.StringIO()):
        tf.saved_model.save(root, saved, functions)
        converter = tf.lite.TFLiteConverter.from_saved_model(saved, signature_keys=list(functions))
        if precision != "float32":
            # In int8, LiteRT gives each token a scale of its own as it runs, so no calibration is needed.
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.target_spec.supported_types = [tf.float16] if precision == "float16" else []
        return converter.convert()


@contextlib.contextmanager
def _for_litert(model: TaskModel) -> Iterator[None]:
    """A static layout, no loop, and dense layers in the form that the converter makes builtin ops of."""

    def encode(encoder: Encoder, inputs: Features, **options: Any) -> Features:
        options["query_blocks"] = -(-model.max_length // _QUERY_BLOCK)
        mask = inputs["padding_mask"]
        layout = {"row_mask": tf.cast(mask, tf.float32)} if mask.shape[0] == 1 else {"example_ids": mask}
        return type(encoder).call(encoder, inputs | layout, **options)

    def plain(layer: Dense | Activation) -> Callable[[tf.Tensor], tf.Tensor]:
        activation = tf.nn.gelu if layer.activation == "gelu" else ACTIVATIONS[layer.activation]
        if isinstance(layer, Activation):
            return activation
        if not layer.has_bias:
            return lambda values: activation(tf.matmul(values, layer.kernel))
        return lambda values: activation(tf.nn.bias_add(tf.matmul(values, layer.kernel), layer.bias))

    dense = {
        layer: plain(layer)
        for each in model.members()
        for layer in sublayers(each)
        if isinstance(layer, Dense | Activation)
    }
    encoders = {each.encoder: functools.partial(encode, each.encoder) for each in model.members()}
    with without_length_groups(), swapped({**encoders, **dense}):
        yield
