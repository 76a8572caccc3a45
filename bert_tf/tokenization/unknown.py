"""Whether a vocabulary can read the text that it is to be trained on."""

import numpy as np
from absl import logging

from bert_tf.errors import InputError

NOTABLE_SHARE, REFUSED_SHARE = 0.02, 0.5
_OTHER_MODEL = "Start from a model for its language, such as google-bert/bert-base-multilingual-cased"


def check_unknown(unknown: int | np.integer, tokens: int | np.integer, text: str, remedy: str = _OTHER_MODEL) -> None:
    """Report a notable share of `[UNK]`, and refuse text that is mostly that.

    `tokens` counts the text's own, without `[CLS]`, `[SEP]` and padding. `text` names it, as in "the training text".
    A model cannot tell one `[UNK]` from another, yet its loss falls and it guesses masked ones perfectly.
    """
    share = unknown / max(int(tokens), 1)
    found = f"{share:.0%} of the tokens of {text} are [UNK] ({unknown:,} of {tokens:,})"
    if share > REFUSED_SHARE:
        raise InputError(f"{found}: the vocabulary cannot spell it, so the model would learn nothing. {remedy}")
    if share >= NOTABLE_SHARE:
        logging.warning("%s: the vocabulary lacks some of its characters. If they matter: %s.", found, remedy)
