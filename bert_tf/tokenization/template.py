"""How pieces are laid out in rows: the special tokens around them, what is cut, and windows over long texts.

The graph and the TFLite runner share this arithmetic, so it is written for ints, arrays and tensors alike. Where
operators are not enough, the caller passes `ops`: NumPy or TensorFlow.
"""

import dataclasses
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from bert_tf.errors import InputError
from bert_tf.schema.limits import MAX_OVERLAP, MAX_QUESTION_TOKENS
from bert_tf.schema.task import Tokens

Count = Any  # An int, or an array or a tensor of them.

# Around one text and around two, for those who estimate a row's length and have no template at hand.
SPECIAL_TOKEN_COUNTS = {1: 2, 2: 3}


@dataclasses.dataclass(frozen=True)
class Template:
    """A row is `start`, a text and `end`; or `start`, a text, `middle`, a second text and `end`."""

    start: tuple[int, ...]
    middle: tuple[int, ...]
    end: tuple[int, ...]
    pad: int
    second_segment: int = 1  # The segment id from the second text on. RoBERTa's is 0, like the first text's.
    last_segment: int | None = None  # That of the last token, if it has one of its own, as in XLNet.

    @property
    def special_ids(self) -> list[int]:
        return sorted({*self.start, *self.middle, *self.end})

    def overhead(self, texts: int) -> int:
        return len(self.start) + len(self.middle) * (texts - 1) + len(self.end)

    def room(self, max_length: int, texts: int) -> int:
        """For the pieces of that many texts."""
        if (room := max_length - self.overhead(texts)) < texts:
            raise InputError(f"max_length {max_length} leaves no room for text beside the special tokens")
        return room

    def second_column(self, first_count: Count) -> Count:
        """Where the second text starts."""
        return len(self.start) + first_count + len(self.middle)

    def summary_column(self, length: Count) -> Count:
        """That of `[CLS]`, which XLNet has at the end."""
        return length - (length if self.start else 1)  # TFLite's converter can fold `length * 0` into no rows at all.

    def row(self, first: Sequence[int], second: Sequence[int] | None = None) -> Tokens:
        ids = [*self.start, *first, *([] if second is None else [*self.middle, *second]), *self.end]
        boundary = len(ids) if second is None else self.second_column(len(first))
        segments = [0] * boundary + [self.second_segment] * (len(ids) - boundary)
        return ids, segments if self.last_segment is None else [*segments[:-1], self.last_segment]

    def kept(self, counts: Sequence[Count], max_length: int, ops: ModuleType) -> list[Count]:
        """Each of two texts may keep half of the room, and whatever the other leaves. The longer gets an odd place."""
        room = self.room(max_length, len(counts))
        if len(counts) == 1:
            return [ops.minimum(counts[0], room)]
        first, second = counts
        share = ops.where(first > second, (room + 1) // 2, room // 2)
        first = ops.minimum(first, ops.maximum(share, room - second))
        return [first, ops.minimum(second, room - first)]

    def word_windows(self, max_length: int) -> "Stride":
        """A quarter of each window repeats the one before, so that no word is read without context on both sides."""
        room = self.room(max_length, 1)
        return Stride(room, min(room // 4, MAX_OVERLAP))

    def question_windows(self, asked: Count, max_length: int, ops: ModuleType) -> tuple[Count, "Stride"]:
        """How many of a question's pieces are kept, and the windows over its context."""
        room = self.room(max_length, 2)
        kept = ops.minimum(asked, min(MAX_QUESTION_TOKENS, room // 2))
        return kept, Stride(room - kept, ops.minimum((room - kept) // 2, MAX_OVERLAP))


class Window(NamedTuple):
    """In pieces. Each piece is owned by one window, the one in which it is further from an edge."""

    first: Count
    size: Count
    owned_from: Count  # These two count within the window.
    owned_to: Count


class Stride(NamedTuple):
    room: Count
    overlap: Count

    def window_count(self, pieces: Count, ops: ModuleType) -> Count:
        """Even an empty text has a window."""
        step = self.room - self.overlap
        return 1 + (ops.maximum(pieces - self.room, 0) + step - 1) // step

    def window(self, number: Count, pieces: Count, ops: ModuleType) -> Window:
        step = self.room - self.overlap
        size = ops.minimum(pieces - number * step, self.room)
        is_last = number * step + self.room >= pieces
        half = self.overlap // 2
        return Window(number * step, size, ops.where(number == 0, 0, half), ops.where(is_last, size, step + half))
