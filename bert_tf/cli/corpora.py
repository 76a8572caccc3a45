"""What `vocab`, `prepare` and `pretrain` share: the text and the vocabulary that their flags name."""

from pathlib import Path

from absl import flags

from bert_tf import storage
from bert_tf.errors import InputError
from bert_tf.pretraining.preparation import learn_vocabulary
from bert_tf.pretraining.prepared import VOCABULARY_FILES, is_prepared
from bert_tf.readers.corpus import RawCorpus
from bert_tf.tokenization.tokenizer import Tokenizer


def raw_corpus(paths: list[str], values: flags.FlagValues) -> RawCorpus:
    if done := next(filter(is_prepared, paths), None):
        raise InputError(f"{done} is a prepared corpus, where files of text are needed")
    out = Path(values.out).expanduser().resolve()
    if around := next((path for path in paths if out.is_relative_to(Path(path).expanduser().resolve())), None):
        raise InputError(f"--out is inside {around}, and would be read as text next time; give another folder")
    return RawCorpus.find(paths, values.encoding, values.text_column)


def stored_tokenizer(name_or_path: str) -> Tokenizer:
    """Of a Hub model, a folder or a vocabulary file."""
    if not storage.is_remote(name_or_path):
        return Tokenizer.from_pretrained(name_or_path)
    with storage.fetched(name_or_path, VOCABULARY_FILES) as local:
        return Tokenizer.from_pretrained(local)


def tokenizer_for(corpus: RawCorpus, vocab_size: int, values: flags.FlagValues) -> Tokenizer:
    """That of `--vocab`, or a new one."""
    if not values.vocab:
        return learn_vocabulary(corpus, vocab_size, bool(values.cased))
    if values["vocab_size"].present or values["cased"].present:
        raise InputError("--vocab_size and --cased are for a vocabulary that is yet to be learnt, not for --vocab")
    return stored_tokenizer(values.vocab)
