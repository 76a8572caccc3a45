"""Learns a WordPiece vocabulary, with the learner of Hugging Face `tokenizers`."""

import collections
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tokenizers

from bert_tf.checkpoints.vocabulary import TokenizerConfig
from bert_tf.errors import InputError
from bert_tf.tokenization.tokenizer import Tokenizer

_SIZES = range(100, 2**20 + 1)
_PIECE_CHARACTERS = 2**16
_ALPHABET_SHARE = 0.25  # Of the vocabulary, and as much again for the characters' `##` forms.


def learn_tokenizer(texts: Callable[[], Iterable[str]], size: int, cased: bool = False) -> Tokenizer:
    """`texts` is called twice. The same texts give the same vocabulary."""
    if size not in _SIZES:
        raise InputError(f"vocab_size must be from {_SIZES[0]} to {_SIZES[-1]}, not {size}")
    learner = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    learner.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=not cased)
    learner.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()

    def words(text: str) -> list[str]:
        return [word for word, _ in learner.pre_tokenizer.pre_tokenize_str(learner.normalizer.normalize_str(text))]

    counts = collections.Counter[str]()
    for character, count in _character_counts(texts()).items():
        counts.update(dict.fromkeys("".join(words(character)), count))
    # The learner numbers the `##` forms in the order of a hash table, and breaks ties by number. Listing them first
    # is what makes it repeatable.
    alphabet = sorted(character for character, _ in counts.most_common(int(size * _ALPHABET_SHARE)))
    continuations = [f"##{character}" for character in alphabet if len(words(f"a{character}")) == 1]
    config = TokenizerConfig()
    specials = [config.pad_token, config.unk_token, config.cls_token, config.sep_token, config.mask_token]
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[*specials, *alphabet, *continuations],
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    learner.train_from_iterator(_joined(texts()), trainer)
    ids = learner.get_vocab(with_added_tokens=False)
    return Tokenizer(sorted(ids, key=ids.__getitem__), do_lower_case=not cased)


def _character_counts(texts: Iterable[str]) -> dict[str, int]:
    counts = np.zeros(0x110000, np.int64)
    for text in _joined(texts):
        found = np.bincount(np.frombuffer(text.encode("utf-32-le"), "<u4"))
        counts[: len(found)] += found
    return {chr(code_point): int(counts[code_point]) for code_point in np.flatnonzero(counts)}


def _joined(texts: Iterable[str]) -> Iterator[str]:
    """Fewer and larger texts are quicker to hand over."""
    held, size = [], 0
    for text in texts:
        held.append(text)
        if (size := size + len(text)) >= _PIECE_CHARACTERS:
            yield " ".join(held)
            held, size = [], 0
    yield " ".join(held)
