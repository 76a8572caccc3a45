"""Learns a WordPiece vocabulary, with the learner of Hugging Face `tokenizers`."""

import collections
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import tokenizers

from bert_tf.errors import InputError
from bert_tf.schema.limits import MAX_WORD_CHARACTERS
from bert_tf.tokenization.tokenizer import Tokenizer
from bert_tf.tokenization.vocabulary import CONTINUATION, TokenizerConfig

_SIZES = range(100, 2**20 + 1)
_PIECE_CHARACTERS = 2**16
_MOST_TOKEN_BYTES = 256  # TensorFlow Text's matcher takes no longer one.
_ALPHABET_SHARE = 0.25  # Of the vocabulary, and as much again for the characters' `##` forms.


def learn_tokenizer(
    texts: Callable[[], Iterable[str]], size: int, cased: bool = False, strip_accents: bool = False
) -> Tokenizer:
    """`texts` is called twice. The same texts give the same vocabulary."""
    if size not in _SIZES:
        raise InputError(f"vocab_size must be from {_SIZES[0]} to {_SIZES[-1]}, not {size}")
    characters, places = _character_counts(texts()), int(size * _ALPHABET_SHARE)
    learner = _learner(cased, strip_accents)
    alphabet = _alphabet(learner, characters, places)
    stripper = _learner(cased, strip_accents=True)
    if not cased and all(_words(stripper, character) == [character] for character in alphabet):
        # With no marked letter to keep apart, "café" is better read as "cafe" than as [UNK].
        learner, alphabet, strip_accents = stripper, _alphabet(stripper, characters, places), True
    # The learner numbers the `##` forms in the order of a hash table, and breaks ties by number. Listing them first
    # is what makes it repeatable.
    continuations = [CONTINUATION + character for character in alphabet if len(_words(learner, f"a{character}")) == 1]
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
    tokens = [token for token in sorted(ids, key=ids.__getitem__) if len(token.encode()) <= _MOST_TOKEN_BYTES]
    # None follows do_lower_case.
    return Tokenizer(tokens, TokenizerConfig(not cased, strip_accents if strip_accents == cased else None))


def _learner(cased: bool, strip_accents: bool) -> tokenizers.Tokenizer:
    """It leaves out the words that are [UNK] for their length alone."""
    learner, splitters = tokenizers.Tokenizer(tokenizers.models.WordPiece()), tokenizers.pre_tokenizers
    learner.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=not cased, strip_accents=strip_accents)
    too_long = splitters.Split(tokenizers.Regex(rf"\A.{{{MAX_WORD_CHARACTERS + 1},}}"), "removed")
    learner.pre_tokenizer = splitters.Sequence([splitters.BertPreTokenizer(), too_long])
    return learner


def _words(learner: tokenizers.Tokenizer, text: str) -> list[str]:
    return [word for word, _ in learner.pre_tokenizer.pre_tokenize_str(learner.normalizer.normalize_str(text))]


def _alphabet(learner: tokenizers.Tokenizer, characters: dict[str, int], places: int) -> list[str]:
    """The commonest characters, once normalized."""
    counts = collections.Counter[str]()
    for character, count in characters.items():
        counts.update(dict.fromkeys("".join(_words(learner, character)), count))
    return sorted(character for character, _ in counts.most_common(places))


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
