"""Where the pieces of any tokenizer lie in the text, and which of them start a word.

Tags and answers must slice the text at words as BERT finds them: without the space that a piece such as `ĠParis`
covers, and apart from the comma that `Paris,` keeps in one word for SentencePiece. The graph and the TFLite runner
share this arithmetic, so the caller passes `ops`: NumPy, or TensorFlow's functions under NumPy's names.
"""

from collections.abc import Sequence
from types import ModuleType, SimpleNamespace

import numpy as np

from bert_tf.tokenization.characters import WHITESPACE, class_bounds
from bert_tf.tokenization.template import Count

type Ops = ModuleType | SimpleNamespace

TEXT_END = "\n."  # `word_edges` needs this after each text.
BYTE_SPACE = "Ġ"  # A space, in the alphabet of byte BPE.

_MARKS = r"\p{M}"
# As for BERT, each Chinese character is a word. A variation selector belongs to an emoji.
_LETTERS = r"\p{L}\p{N}\p{M}&&[^\p{Han}" + "\ufe00-\ufe0f]"


def is_in(members: str, points: Count, ops: Ops) -> Count:
    return ops.searchsorted(class_bounds(members), points, side="right") % 2 == 1


def word_edges(points: Count, start: Count, end: Count, ops: Ops) -> tuple[Count, Count, Count]:
    """For pieces at these places among the code points: their starts and ends without whitespace, and `starts_word`.

    A piece of whitespace alone then starts where the next word does, and ends where the last one did.
    """
    solid = ops.flatnonzero(~is_in(WHITESPACE, points, ops))
    rank = ops.searchsorted(solid, start)
    first = ops.take(solid, rank)
    last = ops.minimum(ops.take(solid, ops.maximum(ops.searchsorted(solid, end) - 1, 0)) + 1, end)
    own, before = ops.take(points, first), ops.take(points, ops.maximum(first - 1, 0))
    # A lone space before a rare character stands where a commoner word's first piece would.
    is_part = (first < end) | ((first == end) & (end - start == 1) & (before == ord(" ")))

    is_inside = is_in(_MARKS, own, ops) | (is_in(_LETTERS, own, ops) & is_in(_LETTERS, before, ops))
    spaces = first - rank
    was_part, old_spaces, old_first, old_end = (ops.roll(each, 1, 0) for each in (is_part, spaces, first, end))
    goes_on = was_part & (spaces == old_spaces) & (is_inside | (first < old_end) | (first == old_first))
    return first, last, is_part & (~goes_on | (ops.cumsum(ops.where(is_part, 1, 0)) == 1))


class Trimming:
    """`trim_offsets` of `tokenizers`: an offset leaves out the spaces at its token's edges."""

    def __init__(self, tokens: Sequence[str], keeps_prefix: bool) -> None:
        blanks = BYTE_SPACE + "".join({each for each in set("".join(tokens)) if each.isspace()})
        self._leading = np.array([len(token) - len(token.lstrip(blanks)) for token in tokens], np.int32)
        self._trailing = np.array([len(token) - len(token.rstrip(blanks)) for token in tokens], np.int32)
        self._keeps_prefix = keeps_prefix

    def __call__(self, ids: Count, start: Count, end: Count, ops: Ops) -> tuple[Count, Count]:
        leading, trailing = ops.take(self._leading, ids), ops.take(self._trailing, ids)
        if self._keeps_prefix:  # The tokenizer is taken to have added a text's first space itself.
            leading = ops.where((start == 0) & (leading == 1), 0, leading)
        start = ops.minimum(start + leading, end)
        return start, ops.where(end >= trailing, ops.maximum(end - trailing, start), end)
