"""Packs examples into rows of one length. The encoder keeps them apart, so a model cannot tell."""

import bisect
import collections
from collections.abc import Sequence

import numpy as np

from bert_tf.data.batching import IGNORED
from bert_tf.pretraining.examples import Example
from bert_tf.tokenization.tokenizer import Tokenizer

_TOKENS_FOR_AN_EXAMPLE = 12  # A row has a fixed number of places for examples, one for this many tokens.

Row = tuple[np.ndarray, Sequence[Example]]  # The tokens that the examples point into, and the examples.


def most_examples(length: int) -> int:
    return max(length // _TOKENS_FOR_AN_EXAMPLE, 2)


def pack(examples: Sequence[Example], length: int) -> list[list[Example]]:
    """Each row takes the longest example that still fits, until none does."""
    stacks = collections.defaultdict(list)
    for example in examples:
        stacks[example.length].append(example)
    lengths, rows, most = sorted(stacks), [], most_examples(length)
    while lengths:
        row, room = list[Example](), length
        while len(row) < most and (fitting := bisect.bisect_right(lengths, room)):
            stack = stacks[lengths[fitting - 1]]
            row.append(stack.pop())
            room -= lengths[fitting - 1] if stack else lengths.pop(fitting - 1)
        rows.append(row)
    return rows


def lay_out(rows: Sequence[Row], length: int, tokenizer: Tokenizer) -> dict[str, np.ndarray]:
    """The grids of the encoder, `[rows, length]`; and each example's `starts` and `labels`, `[rows, most examples]`."""
    token_ids = np.full((len(rows), length), tokenizer.pad_id, np.int32)
    segment_ids, example_ids = np.zeros((2, *token_ids.shape), np.int32)
    starts = np.zeros((len(rows), most_examples(length)), np.int32)
    labels = np.full_like(starts, IGNORED)
    for row, (tokens, examples) in enumerate(rows):
        at = 0
        for number, example in enumerate(examples):
            starts[row, number], labels[row, number], token_ids[row, at] = at, example.label, tokenizer.cls_id
            example_ids[row, at : at + example.length] = number + 1
            at += 1
            for segment, (start, end) in enumerate(example.spans):
                stop = at + end - start
                token_ids[row, at:stop], token_ids[row, stop] = tokens[start:end], tokenizer.sep_id
                segment_ids[row, at : stop + 1] = segment
                at = stop + 1
    grids = {"token_ids": token_ids, "segment_ids": segment_ids, "example_ids": example_ids}
    return grids | {"starts": starts, "labels": labels}
