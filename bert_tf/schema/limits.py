"""Bounds that the graph, the TFLite runner and the server share."""

from typing import NamedTuple

MAX_WORD_CHARACTERS = 100
# Where the output is truncated anyway, this bounds the work on a huge text. It is 512 bytes for each of 512 tokens.
MAX_READ_BYTES = 256 * 1024
MAX_QUESTION_TOKENS = 64
MAX_OVERLAP = 128  # Of two windows, in tokens.
EXCLUDED = -1e4  # The logit of a token that cannot be in an answer: far below any other, and finite in float16.

SEND_LESS = "send fewer rows or shorter texts at a time"  # By these words, our client knows to halve a request.


class Limit(NamedTuple):
    """On one request to a served export."""

    what: str
    most: int
    remedy: str = SEND_LESS

    @property
    def message(self) -> str:
        """The number that was found follows it."""
        return f"The request is past the limit of {self.most} {self.what}; {self.remedy}. It has at least"


VALUE_BYTES = 4  # A string counts as a further value for each so many of its bytes.
REPLY_VALUES = Limit("values in the reply, whose rows are padded to the longest", 2**25)
# Of the texts that are read whole, and of the pairs of a context and a choice. Other rows end at `max_length`.
TOKENS = Limit("tokens", 2**21)
CHOICES = Limit("choices for one context", 1000, "narrow them down first")


def wrong_axes(name: str, axes: int) -> str:
    """The shape that was found follows it. An assertion would print a backslash before any quote."""
    expected = "1 axis, with one value" if axes == 1 else f"{axes} axes, with a list"
    return f"The input {name} must have {expected} in each row. Its shape is"


def shared_axes(first: str, second: str) -> int:
    """On how many two inputs must agree: the rows, and for two grids of tokens the columns too."""
    return 2 if {first, second} == {"token_ids", "segment_ids"} else 1


def unequal_shapes(first: str, second: str) -> str:
    return f"The inputs {first} and {second} must have as many rows, and any lists in them one length. The shapes are"
