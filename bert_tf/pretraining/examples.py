"""Cuts tokenized text into examples: the pairs of the paper's section 3.1, or single passages."""

import bisect
import itertools
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bert_tf.data.batching import IGNORED
from bert_tf.pretraining.shards import Text

# The paper's code makes this share of pairs short, as the texts of fine-tuning are.
SHORT_SHARE = 0.1
_DRAWS_FOR_ANOTHER_DOCUMENT = 10

Span = tuple[int, int]  # Of tokens.


class Example(NamedTuple):
    spans: tuple[Span, ...]
    label: int  # 0 if the second span follows the first in the text.

    @property
    def length(self) -> int:
        """With `[CLS]`, and a `[SEP]` for each span."""
        return 1 + sum(end - start + 1 for start, end in self.spans)


def make_examples(text: Text, length: int, sentence_task: str, draws: random.Random) -> list[Example]:
    if sentence_task == "none":
        return list(_passages(text, length - 2, draws))
    return list(_Pairs(text, length - 3, draws).cut(swaps=sentence_task == "order"))


def _passages(text: Text, room: int, draws: random.Random) -> Iterator[Example]:
    """Every token once. A long document's first passage has a random length, so that the cuts move with each pass."""
    for start, end in itertools.pairwise(text.sentence_splits()[text.document_splits()].tolist()):
        cuts = range(start + draws.randint(1, room), end, room) if end - start > room else ()
        yield from (Example((span,), IGNORED) for span in itertools.pairwise([start, *cuts, end]))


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

    def cut(self, swaps: bool) -> Iterator[Example]:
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
                    yield Example(spans[::-1] if is_false and swaps else spans, int(is_false))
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
