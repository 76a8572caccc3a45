"""Cuts tokenized text into examples, pairs as in the paper's section 3.1 or single passages, and packs them."""

import bisect
import collections
import itertools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bert_tf.pretraining.prepared import Text
from bert_tf.tokenization.template import Template
from bert_tf.training.batching import IGNORED

# The paper's code makes this share of pairs short, as the texts of fine-tuning are.
SHORT_SHARE = 0.1
_DRAWS_FOR_ANOTHER_DOCUMENT = 10

Span = tuple[int, int]  # Of tokens.
_Cut = tuple[tuple[Span, ...], int]  # An example's spans and its label.

_TOKENS_FOR_AN_EXAMPLE = 12  # A row has a fixed number of places for examples, one for this many tokens.


class Example(NamedTuple):
    spans: tuple[Span, ...]
    label: int  # 0 if the second span follows the first in the text.
    length: int  # With the special tokens.


PackedRow = tuple[np.ndarray, Sequence[Example]]  # The tokens that the examples point into, and the examples.


def make_examples(
    text: Text, template: Template, length: int, sentence_task: str, draws: random.Random
) -> list[Example]:
    texts = 1 if sentence_task == "none" else 2
    room, overhead = template.room(length, texts), template.overhead(texts)
    cut = _passages(text, room, draws) if texts == 1 else _Pairs(text, room, draws).cut(sentence_task == "order")
    return [Example(spans, label, overhead + sum(end - start for start, end in spans)) for spans, label in cut]


def _passages(text: Text, room: int, draws: random.Random) -> Iterator[_Cut]:
    """Every token once. A long document's first passage has a random length, so that the cuts move with each pass."""
    for start, end in itertools.pairwise(text.sentence_splits()[text.document_splits()].tolist()):
        cuts = range(start + draws.randint(1, room), end, room) if end - start > room else ()
        yield from (((span,), IGNORED) for span in itertools.pairwise([start, *cuts, end]))


class _Pairs:
    def __init__(self, text: Text, room: int, draws: random.Random) -> None:
        self._room, self._draws = room, draws
        # A sentence that no row could hold becomes several, or most of it would never be seen.
        pieces = -(-text.lengths // room)
        places = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        lengths = np.minimum(np.repeat(text.lengths, pieces) - places * room, room)
        text = Text(text.tokens, lengths, np.repeat(text.documents, pieces))
        self._splits, self._documents = text.sentence_splits().tolist(), text.documents
        self._document_splits = text.document_splits().tolist()

    def cut(self, swaps: bool) -> Iterator[_Cut]:
        """Half of the pairs are false: with `swaps` in the wrong order, and otherwise from two documents."""
        splits, draws = self._splits, self._draws
        for first, last in itertools.pairwise(self._document_splits):
            at = first
            while at < last:
                target = draws.randint(2, self._room) if draws.random() < SHORT_SHARE else self._room
                end = self._reach(at, target, last)
                start, stop = splits[at], splits[end]
                if stop - start > 1:
                    # A lone sentence is cut in two. The paper's code makes it false, and so over half of all pairs.
                    cut = draws.randrange(at + 1, end) if end - at > 1 else None
                    middle = splits[cut] if cut else draws.randrange(start + 1, stop)
                    is_false, second = draws.random() < 0.5, (middle, stop)
                    if is_false and not swaps:
                        second, end = self._elsewhere(first, last, target - (middle - start), not cut), cut or end
                    spans = self._fitted((start, middle), second)
                    yield spans[::-1] if is_false and swaps else spans, int(is_false)
                at = end

    def _reach(self, at: int, tokens: int, last: int) -> int:
        """The end of as many sentences as have that many tokens: at least one, and none past `last`."""
        return bisect.bisect_left(self._splits, self._splits[at] + tokens, at + 1, last)

    def _elsewhere(self, first: int, last: int, tokens: int, starts_inside: bool) -> Span:
        """From another document than that of sentences `first` to `last`; or, if there is none, from anywhere in it."""
        count, own = len(self._documents), last - first
        for _ in range(_DRAWS_FOR_ANOTHER_DOCUMENT):  # One that is longer than a shard comes in several runs.
            at = (last + self._draws.randrange(count - own or count)) % count
            if self._documents[at] != self._documents[first]:
                break
        document_end = self._document_splits[bisect.bisect_right(self._document_splits, at)]
        # Where the true second half would start inside a sentence, so does the false one, or that would give it away.
        start = self._draws.randrange(self._splits[at], self._splits[at + 1]) if starts_inside else self._splits[at]
        return start, self._splits[at + 1 if starts_inside else self._reach(at, tokens, document_end)]

    def _fitted(self, first: Span, second: Span) -> tuple[Span, Span]:
        """Shorten the longer one first, and at its outer end, so that a true pair still meets."""
        kept = min(first[1] - first[0], max(self._room // 2, self._room - (second[1] - second[0])))
        return (first[1] - kept, first[1]), (second[0], min(second[1], second[0] + self._room - kept))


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


def lay_out(rows: Sequence[PackedRow], length: int, template: Template) -> dict[str, np.ndarray]:
    """The grids of the encoder, `[rows, length]`; and each example's `starts` and `labels`, `[rows, most examples]`."""
    token_ids = np.full((len(rows), length), template.pad, np.int32)
    segment_ids, example_ids = np.zeros((2, *token_ids.shape), np.int32)
    starts = np.zeros((len(rows), most_examples(length)), np.int32)
    labels = np.full_like(starts, IGNORED)
    start, middle, stop = (np.array(ids, np.int32) for ids in (template.start, template.middle, template.end))
    for row, (tokens, examples) in enumerate(rows):
        at = 0
        for number, example in enumerate(examples):
            pieces, end = [tokens[first:last] for first, last in example.spans], at + example.length
            starts[row, number], labels[row, number], example_ids[row, at:end] = at, example.label, number + 1
            parts = [start, pieces[0], stop] if len(pieces) == 1 else [start, pieces[0], middle, pieces[1], stop]
            np.concatenate(parts, out=token_ids[row, at:end])
            segment_ids[row, at + template.second_column(len(pieces[0])) : end] = template.second_segment
            if template.last_segment:
                segment_ids[row, end - 1] = template.last_segment
            at = end
    grids = {"token_ids": token_ids, "segment_ids": segment_ids, "example_ids": example_ids}
    return grids | {"starts": starts, "labels": labels}
