"""What a request to one of our exports would cost, told from its inputs alone.

Work is counted in tokens through the encoder. What else takes time or memory is converted to that unit.
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Self

import numpy as np
from tensorflow.core.protobuf import meta_graph_pb2

from bert_tf.checkpoints.graph_model import SETTINGS_SIGNATURE
from bert_tf.data.answers import Arrays
from bert_tf.data.texts import LIST_LENGTHS
from bert_tf.formats import Settings
from bert_tf.tokenization.limits import (
    CHOICES,
    MAX_READ_BYTES,
    REPLY_VALUES,
    TOKENS,
    VALUE_BYTES,
    Limit,
    unequal_shapes,
    wrong_axes,
)

from .limits import LIST_BYTES, REPEATED_CONTEXT_BYTES, check
from .status import RequestError

_BYTES_PER_WORK = 16  # The tokenizer takes up to 100 bytes of memory for each byte of text.
_REPLY_VALUES_PER_WORK = 128
_WORK_PER_MASK = 64  # Each has a score for every token of the vocabulary.
_MASK_BYTES = len("[MASK]")
# The inputs that a task reads to their end, in windows.
_READ_WHOLE = {"tag": ("text", "words"), "features": ("text", "words"), "qa": ("context",)}
_LENGTHS = LIST_LENGTHS | {"token_ids": "length"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rates:
    """What is the same for every request to one signature."""

    axes: dict[str, int]  # Of each input.
    max_length: int
    whole: tuple[str, ...]  # The inputs that are never truncated.
    row_values: int  # In a row of the reply, whatever its width.
    token_values: int  # In the reply for each token or given word. It is 0 where only the model can tell the width.
    fills_masks: bool
    repeats_context: bool  # The graph tokenizes it for each choice.

    @classmethod
    def of(cls, name: str, signature: meta_graph_pb2.SignatureDef, settings: Settings, repeats_context: bool) -> Self:
        task = None if name in ("tokenize", SETTINGS_SIGNATURE) else settings["task"]
        shapes = [[axis.size for axis in output.tensor_shape.dim[1:]] for output in signature.outputs.values()]
        follows_tokens = name == "tokenize" or task == "features" or (task == "tag" and "length" in signature.inputs)
        return cls(
            axes={key: len(signature.inputs[key].tensor_shape.dim) for key in sorted(signature.inputs)},
            max_length=settings["max_length"],
            whole=("text",) if name == "tokenize" else _READ_WHOLE.get(task or "", ()),
            row_values=sum(math.prod(shape) for shape in shapes if -1 not in shape)
            + (len(json.dumps(settings)) // VALUE_BYTES if name == SETTINGS_SIGNATURE else 0),
            token_values=sum(math.prod(shape[1:]) for shape in shapes if -1 in shape) if follows_tokens else 0,
            fills_masks=task == "fill_mask",
            repeats_context=repeats_context,
        )

    def shaped(self, inputs: Arrays) -> Arrays:
        """As the graph checks them. Exports of release 0.5.0 do not."""
        shaped: Arrays = {}
        for name, axes in self.axes.items():
            if (values := np.atleast_1d(inputs[name])).ndim != axes:
                raise RequestError(f"{wrong_axes(name, axes)} {list(inputs[name].shape)}")
            for other, theirs in shaped.items():
                if values.shape[: theirs.ndim] != theirs.shape[:axes]:
                    raise RequestError(f"{unequal_shapes(other, name)} {list(theirs.shape)} and {list(values.shape)}")
            shaped[name] = values
        return shaped


class Cost:
    """A text has no more tokens than bytes, so most requests are seen to be within the limits without tokenizing."""

    def __init__(self, rates: Rates, inputs: Arrays) -> None:
        self._rates, self.inputs = rates, rates.shaped(inputs)
        self.rows = len(next(iter(self.inputs.values())))
        self._lengths = {
            name: self.inputs[length].clip(0, self.inputs[name].shape[1]).astype(int)
            for name, length in _LENGTHS.items()
            if name in inputs
        }
        # A row's text in each input, as far as it is read.
        self.texts = {name: self._read(name, values) for name, values in self.inputs.items() if values.dtype == object}
        self.text_bytes = {name: np.fromiter(map(len, texts), int, self.rows) for name, texts in self.texts.items()}
        self.work = self._work()  # [rows], an upper bound.

    @property
    def counted_inputs(self) -> list[str]:
        """Those whose tokens have a limit."""
        return [name for name in self.texts if name in self._rates.whole or "choices" in self.texts]

    def totals(self, tokens: Mapping[str, np.ndarray]) -> dict[Limit, int]:
        """What the limits count, given the tokens in each row of the counted inputs."""
        return {
            REPLY_VALUES: self.rows * int(self._reply_values(tokens).max()),
            TOKENS: int(self._tokens(tokens).sum()) if self.counted_inputs else 0,
        }

    def _read(self, name: str, values: np.ndarray) -> list[bytes]:
        if values.ndim == 1:
            return [text if name in self._rates.whole else text[:MAX_READ_BYTES] for text in values.tolist()]
        texts = [b" ".join(row[:length]) for row, length in zip(values.tolist(), self._lengths[name], strict=True)]
        check(LIST_BYTES, max(map(len, texts), default=0))
        return texts

    def _work(self) -> np.ndarray:
        read = sum(self.text_bytes.values())
        if (choices := self._lengths.get("choices")) is not None:
            check(CHOICES, choices.max(initial=0))
            if self._rates.repeats_context:
                check(REPEATED_CONTEXT_BYTES, (repeated := self.text_bytes["context"] * choices).max(initial=0))
                read = read + repeated
        tokens = self._tokens(self.text_bytes)
        work = tokens + read // _BYTES_PER_WORK + self._reply_values(self.text_bytes) // _REPLY_VALUES_PER_WORK
        if self._rates.fills_masks:
            work += _WORK_PER_MASK * (np.minimum(read // _MASK_BYTES, tokens) if self.texts else tokens)
        return work

    def _tokens(self, tokens: Mapping[str, np.ndarray]) -> np.ndarray:
        rates, lengths = self._rates, self._lengths
        if "choices" in lengths:
            pairs = lengths["choices"]
            return np.minimum((tokens["context"] + 3) * pairs + tokens["choices"], pairs * rates.max_length)
        if "token_ids" in lengths:
            return np.minimum(lengths["token_ids"], rates.max_length)
        if whole := [values for name, values in tokens.items() if name in rates.whole]:
            return np.maximum(whole[0], lengths.get("words", 0)) + 2  # An empty word is [UNK].
        return np.minimum(sum(tokens.values(), np.full(self.rows, 3)), rates.max_length)

    def _reply_values(self, tokens: Mapping[str, np.ndarray]) -> np.ndarray:
        widths = self._lengths["words"] if "words" in self._lengths else self._tokens(tokens)
        return self._rates.row_values + widths * self._rates.token_values
