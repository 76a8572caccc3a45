"""Runs a large request to one of our exports a few rows at a time, which bounds its memory and lets it stop."""

from collections.abc import Callable, Iterator

import numpy as np

from bert_tf.data.answers import Arrays
from bert_tf.data.texts import objects
from bert_tf.tokenization.limits import REPLY_VALUES, VALUE_BYTES

from .costs import Cost
from .limits import MAX_RUN_WORK, check

_COUNTED_BYTES = 2**18  # Of text at a time.

Run = Callable[[Arrays], Arrays]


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
                counts[rows] += tokenize({"text": parts})["length"] - 2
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
