"""The limits on requests, what one to our exports would cost, and how a large one runs in parts within them.

Work is counted in tokens through the encoder. The limits that a graph has too are in `bert_tf.schema.limits`.
"""

import dataclasses
import json
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import numpy as np
from tensorflow.core.protobuf import meta_graph_pb2

from bert_tf.schema import OWN_MODEL, task_row
from bert_tf.schema.inputs import LIST_LENGTHS, Arrays, objects
from bert_tf.schema.limits import (
    CHOICES,
    MAX_READ_BYTES,
    REPLY_VALUES,
    TOKENS,
    VALUE_BYTES,
    Limit,
    shared_axes,
    unequal_shapes,
    wrong_axes,
)
from bert_tf.schema.task import SETTINGS_SIGNATURE, TOKENIZE_SIGNATURE, Task
from bert_tf.settings import Settings
from bert_tf.tokenization.template import SPECIAL_TOKEN_COUNTS

from .protocol import Code, RequestError

MAX_REQUEST_BYTES = 32 * 2**20
MAX_HELD_BYTES = 256 * 2**20  # Of all the requests in the server together.
MAX_HELD_REPLY_BYTES = 512 * 2**20
MAX_ROWS = 10_000
MAX_AXES = 16
MAX_TEXT_BYTES = 8 * 2**20
MAX_PADDED_BYTES = 256 * 2**20
STALL_SECONDS = 10  # For which a caller may send none of its request, or take none of a long reply.

# The rest are for our exports.
MAX_RUN_WORK = 2**16  # Rows times the largest `Cost.work`, in one run of the graph. Only a single row may have more.
REQUEST_VALUES = Limit("values, lists and keys", 3_000_000)  # No other thread runs while they are parsed.
LIST_BYTES = Limit("bytes in the words or choices of one row", MAX_TEXT_BYTES, "send shorter rows")
REPEATED_CONTEXT_BYTES = Limit(
    "bytes for a context times its choices", MAX_TEXT_BYTES, "export the model again, and it reads a context only once"
)

_SMALL_BYTES = 2**16


@dataclasses.dataclass(frozen=True)
class Size:
    rows: int
    row_bytes: int  # Of a row that is padded to the longest string, as a graph pads its tokens.
    row_work: int = 0  # Of the largest row, for our exports.

    def __add__(self, other: "Size") -> "Size":
        """Of the two in one batch."""
        return Size(self.rows + other.rows, max(self.row_bytes, other.row_bytes), max(self.row_work, other.row_work))


class Budget:
    """Bytes that all requests share. Small ones have a quarter more, so that large ones cannot shut them out."""

    def __init__(self, what: str, most: int) -> None:
        self._what, self._most, self._lock = what, most, threading.Lock()
        self._held: dict[object, int] = {}
        self._total = 0

    def hold(self, holder: object, size: int) -> None:
        """Raise the holder's share to `size`."""
        with self._lock:
            if (extra := size - self._held.get(holder, 0)) <= 0:
                return
            if self._total + extra > self._most + (self._most // 4 if size <= _SMALL_BYTES else 0):
                message = f"The {self._what} in the server are at their limit of {self._most} bytes; try again later"
                raise RequestError(message, Code.UNAVAILABLE)
            self._held[holder], self._total = size, self._total + extra

    def release(self, holder: object) -> None:
        with self._lock:
            self._total -= self._held.pop(holder, 0)


def check(limit: Limit, found: int) -> None:
    if found > limit.most:
        raise RequestError(f"{limit.message} {found}")


def checked_size(inputs: Mapping[str, np.ndarray]) -> Size:
    rows, row_bytes = 1, 0
    for name, values in inputs.items():
        length = max(len(values), 1) if values.ndim else 1
        if length > MAX_ROWS:
            raise RequestError(f'Input "{name}" has {length} rows, and the limit is {MAX_ROWS}')
        if values.ndim > MAX_AXES:
            raise RequestError(f'Input "{name}" is nested deeper than the limit of {MAX_AXES}')
        longest = max(map(len, values.ravel().tolist()), default=0) if values.dtype == object else values.itemsize
        if longest > MAX_TEXT_BYTES:
            raise RequestError(f'Input "{name}" has a string of {longest} bytes, and the limit is {MAX_TEXT_BYTES}')
        if values.size * longest > MAX_PADDED_BYTES:
            raise RequestError(
                f'Input "{name}" has {values.size} values of up to {longest} bytes, which multiply to more than the'
                f" limit of {MAX_PADDED_BYTES}; send fewer at a time"
            )
        rows, row_bytes = max(rows, length), row_bytes + values.size * longest // length
    return Size(rows, row_bytes)


_BYTES_PER_WORK = 16  # The tokenizer takes up to 100 bytes of memory for each byte of text.
_REPLY_VALUES_PER_WORK = 128
_WORK_PER_MASK = 64  # Each has a score for every token of the vocabulary.
_MASK_BYTES = len("[MASK]")
_LENGTHS = LIST_LENGTHS | {"token_ids": "length"}

_COUNTED_BYTES = 2**18  # Of text at a time.

Run = Callable[[Arrays], Arrays]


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
        has_task = name not in (TOKENIZE_SIGNATURE, SETTINGS_SIGNATURE) and settings["task"] != OWN_MODEL
        task = task_row(settings["task"]).schema if has_task else Task
        shapes = [[axis.size for axis in output.tensor_shape.dim[1:]] for output in signature.outputs.values()]
        follows_tokens = name in (TOKENIZE_SIGNATURE, *task.per_token_signatures)
        return cls(
            axes={key: len(signature.inputs[key].tensor_shape.dim) for key in sorted(signature.inputs)},
            max_length=settings["max_length"],
            whole=("text",) if name == TOKENIZE_SIGNATURE else task.whole_inputs,
            row_values=sum(math.prod(shape) for shape in shapes if -1 not in shape)
            + (len(json.dumps(settings)) // VALUE_BYTES if name == SETTINGS_SIGNATURE else 0),
            token_values=sum(math.prod(shape[1:]) for shape in shapes if -1 in shape) if follows_tokens else 0,
            fills_masks=task.scores_vocabulary,
            repeats_context=repeats_context,
        )

    def shaped(self, inputs: Arrays) -> Arrays:
        """As the graph checks them. Exports of release 0.5.0 do not."""
        shaped: Arrays = {}
        for name, axes in self.axes.items():
            if (values := np.atleast_1d(inputs[name])).ndim != axes:
                raise RequestError(f"{wrong_axes(name, axes)} {list(inputs[name].shape)}")
            for other, theirs in shaped.items():
                if values.shape[: (shared := shared_axes(name, other))] != theirs.shape[:shared]:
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
            return np.minimum(
                (tokens["context"] + SPECIAL_TOKEN_COUNTS[2]) * pairs + tokens["choices"], pairs * rates.max_length
            )
        if "token_ids" in lengths:
            return np.minimum(lengths["token_ids"], rates.max_length)
        if whole := [values for name, values in tokens.items() if name in rates.whole]:
            return np.maximum(whole[0], lengths.get("words", 0)) + SPECIAL_TOKEN_COUNTS[1]  # An empty word is [UNK].
        return np.minimum(sum(tokens.values(), np.full(self.rows, SPECIAL_TOKEN_COUNTS[2])), rates.max_length)

    def _reply_values(self, tokens: Mapping[str, np.ndarray]) -> np.ndarray:
        widths = self._lengths["words"] if "words" in self._lengths else self._tokens(tokens)
        return self._rates.row_values + widths * self._rates.token_values


def needs_counting(cost: Cost) -> bool:
    return any(found > limit.most for limit, found in cost.totals(cost.text_bytes).items())


def check_tokens(cost: Cost, tokenize: Run) -> None:
    """Count the tokens, of the longest texts first, and stop as soon as a limit is passed.

    A long text is cut anywhere, which adds a token or two to tens of thousands.
    """
    tokens = {name: np.zeros(cost.rows, int) for name in cost.counted_inputs}

    def check_totals() -> None:
        for limit, found in cost.totals(tokens).items():
            check(limit, found)

    check_totals()
    for name, counts in tokens.items():
        for rows in _groups(cost.text_bytes[name] + 1, _COUNTED_BYTES):
            texts = [cost.texts[name][row] for row in rows]
            for start in range(0, max(map(len, texts)), _COUNTED_BYTES):
                parts = objects([text[start : start + _COUNTED_BYTES] for text in texts])
                counts[rows] += tokenize({"text": parts})["length"] - SPECIAL_TOKEN_COUNTS[1]
                check_totals()


def run_in_parts(cost: Cost, run: Run, hold_reply: Callable[[int], None]) -> Arrays:
    """The longest rows run first, so the size of the reply is known early. `hold_reply` is told it in bytes."""
    parts: list[tuple[np.ndarray, Arrays]] = []
    shapes: dict[str, tuple[int, ...]] = {}
    text_bytes = 0
    for rows in _groups(cost.work, MAX_RUN_WORK):
        outputs = run({name: values[rows] for name, values in cost.inputs.items()})
        parts.append((rows, outputs))
        for name, values in outputs.items():
            shapes[name] = max(shapes.get(name, ()), (cost.rows, *values.shape[1:]))
            text_bytes += sum(map(len, values.ravel())) if values.dtype == object else 0
        check(REPLY_VALUES, size := int(sum(map(np.prod, shapes.values()))) + text_bytes // VALUE_BYTES)
        hold_reply(size * VALUE_BYTES)
    reply = {
        name: np.full(shapes[name], b"" if values.dtype == object else 0, values.dtype)
        for name, values in outputs.items()
    }
    for rows, outputs in parts:
        for name, values in outputs.items():
            within = tuple(slice(size) for size in (cost.rows, *values.shape[1:]))
            reply[name][within][rows] = values
    return reply


def _groups(sizes: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """The rows, largest first, in groups whose count times their largest size is at most `most`; or alone."""
    order = np.argsort(-sizes, kind="stable")
    while len(order):
        group, order = np.split(order, [max(most // sizes[order[0]].clip(1), 1)])
        yield np.sort(group)
