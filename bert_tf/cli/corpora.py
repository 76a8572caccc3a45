"""What `vocab`, `prepare` and `pretrain` share: the text and the vocabulary that their flags name."""

from absl import flags

from bert_tf.cli.commands import typed_flags
from bert_tf.errors import InputError
from bert_tf.pretraining.preparation import found, learn_vocabulary
from bert_tf.readers.corpus import RawCorpus
from bert_tf.tokenization.tokenizer import Tokenizer

VOCABULARY_FLAGS = ["vocab_size", "cased", "strip_accents"]


def raw_corpus(values: flags.FlagValues) -> RawCorpus:
    return found(values.corpus, values.encoding, values.text_column)


def new_tokenizer(corpus: RawCorpus, vocab_size: int, values: flags.FlagValues) -> Tokenizer:
    return learn_vocabulary(corpus, vocab_size, **typed_flags(values, ["cased", "strip_accents"]))


def given_tokenizer(values: flags.FlagValues) -> Tokenizer | None:
    if not values.vocab:
        return None
    check_vocabulary_flags(tokenizer := Tokenizer.from_pretrained(values.vocab), values.vocab, values)
    return tokenizer


def check_vocabulary_flags(tokenizer: Tokenizer, source: object, values: flags.FlagValues) -> None:
    """They cannot change a vocabulary that exists, so they must agree with it."""
    actual = [len(tokenizer.vocabulary), not tokenizer.config.do_lower_case, tokenizer.config.strips_accents]
    for name, value in zip(VOCABULARY_FLAGS, actual, strict=True):
        if typed_flags(values, [name]).get(name, value) != value:
            raise InputError(
                f"--{name} is for a vocabulary that is yet to be learnt, and that of {source} has {name}={value}."
                " Leave the flag out, or give it with the files of text and no --vocab"
            )
