"""Which hidden states make a feature, as in the paper's section 5.3."""

import re
from collections.abc import Sequence

import tensorflow as tf

from bert_tf.errors import InputError, listing

_NAMED = {"last": "-1", "sum_last_four": "-4,-3,-2,-1", "concat_last_four": "-4,-3,-2,-1"}


class LayerChoice:
    """A name, or layer numbers between commas, to be concatenated. 0 is the embeddings and -1 the last block."""

    def __init__(self, choice: str, depth: int) -> None:
        numbers = _NAMED.get(choice, str(choice)).replace(" ", "")
        if not re.fullmatch(r"-?\d+(,-?\d+)*", numbers):
            raise InputError(f'layers "{choice}" is neither numbers such as "0,6,-1" nor one of: {listing(_NAMED)}')
        self._numbers = list(map(int, numbers.split(",")))
        if not all(-depth - 1 <= number <= depth for number in self._numbers):
            raise InputError(f'layers "{choice}" needs more than this model\'s {depth} blocks')
        self._summed = choice == "sum_last_four"
        self.width = 1 if self._summed else len(self._numbers)  # In hidden sizes.

    def __call__(self, states: Sequence[tf.Tensor]) -> tf.Tensor:
        chosen = [states[number] for number in self._numbers]
        return tf.add_n(chosen) if self._summed else tf.concat(chosen, axis=-1)
