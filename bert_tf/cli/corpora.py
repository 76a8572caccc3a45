"""The vocabulary, the prepared corpus and the model that the flags of the pretraining commands name."""

import dataclasses
from collections.abc import Sequence

import keras
import tensorflow as tf
from absl import flags

from bert_tf import storage
from bert_tf.cli.files import added_tokens
from bert_tf.cli.flags import VOCABULARY_FLAGS, pretraining_recipe, typed_flags
from bert_tf.cli.outputs import CHECKPOINTS, LOGS
from bert_tf.errors import InputError
from bert_tf.pretraining.preparation import (
    WRITTEN_FILES,
    Corpus,
    OtherCorpusError,
    learn_vocabulary,
    located,
    prepare,
    without_dev,
)
from bert_tf.pretraining.prepared import PreparedCorpus, Stamp, digest, part_file, stored_vocabulary
from bert_tf.pretraining.pretrainer import CHECKPOINT_FILES, Pretrainer, new_config
from bert_tf.pretraining.recipe import resolved
from bert_tf.readers.corpus import RawCorpus
from bert_tf.tokenization.tokenizer import Tokenizer
from bert_tf.training.strategies import chief_first, is_chief

_OUT_FILES = [
    *("config.json", "vocab.txt", "model.safetensors", f"{LOGS}/events.out.tfevents"),
    *(f"{CHECKPOINTS}/{name}" for name in CHECKPOINT_FILES),
    *(f"{CHECKPOINTS}/corpus-0/{name}" for name in WRITTEN_FILES),
]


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


def corpora(
    texts: Sequence[Corpus], dev_text: Corpus | None, values: flags.FlagValues
) -> tuple[list[RawCorpus | PreparedCorpus], RawCorpus | PreparedCorpus | None]:
    """Those to train on, and any dev."""
    sources = [located(text, values.encoding, values.text_column) for text in texts]
    dev = located(dev_text, values.encoding, values.text_column) if dev_text else None
    raw = [source for source in (*sources, dev) if isinstance(source, RawCorpus)]
    for source in raw:
        source.check_output(values.out, _OUT_FILES)
    for corpus in (source for source in sources if isinstance(source, PreparedCorpus)):
        check_vocabulary_flags(corpus.tokenizer, corpus.folder, values)
        for name, value in typed_flags(values, [] if raw else ["text_column", "encoding"]).items():
            if (corpus.stamp.reading or {}).get(name) != value:
                raise InputError(f"--{name} is for files of text, and {corpus.folder} is prepared; leave the flag out")
    return [without_dev(source, dev) for source in sources], dev


def model_and_corpora(
    sources: Sequence[RawCorpus | PreparedCorpus], values: flags.FlagValues, strategy: tf.distribute.Strategy
) -> tuple[Pretrainer, list[PreparedCorpus]]:
    config, changes = pretraining_recipe(values)
    recipe = resolved(config, changes)
    changes = {name: value for name, value in changes.items() if name != "vocab_size"} | {"seed": recipe.seed or 0}
    keras.utils.set_random_seed(changes["seed"])

    def prepared_with(tokenizer: Tokenizer | None) -> list[PreparedCorpus]:
        return [_prepared(source, tokenizer, recipe.vocab_size, values, strategy) for source in sources]

    if values.model:
        with strategy.scope():
            model = Pretrainer.from_pretrained(values.model, config, added_tokens=added_tokens(values), **changes)
        return model, prepared_with(model.tokenizer)
    new_config(recipe, changes, recipe.vocab_size)  # Refuses wrong settings before the text is read.
    tokenizer = given_tokenizer(values) or _shared_tokenizer(sources, recipe.vocab_size, values)
    prepared = prepared_with(tokenizer)
    with strategy.scope():
        return Pretrainer.from_scratch(tokenizer or prepared[0].tokenizer, config, **changes), prepared


def _shared_tokenizer(
    sources: Sequence[RawCorpus | PreparedCorpus], vocab_size: int, values: flags.FlagValues
) -> Tokenizer | None:
    """Of several corpora: that of one that is prepared, or one learnt from them all."""
    if len(sources) == 1:
        return None
    raw = [source for source in sources if isinstance(source, RawCorpus)]
    for source in sources:
        if isinstance(source, PreparedCorpus):
            return source.tokenizer
    files = [file for source in raw for file in source.files]
    return new_tokenizer(dataclasses.replace(raw[0], paths=values.corpus, files=files), vocab_size, values)


def _prepared(
    corpus: RawCorpus | PreparedCorpus,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    values: flags.FlagValues,
    strategy: tf.distribute.Strategy,
) -> PreparedCorpus:
    """It is kept beside the checkpoints, so that a resumed run need not tokenize, or learn its vocabulary, again."""
    if isinstance(corpus, PreparedCorpus):
        return corpus
    source = [corpus.sizes(), values.model, values.vocab, vocab_size, values.cased]
    source += added_tokens(values)
    source += corpus.paths if values.weights else []
    source += typed_flags(values, ["strip_accents"]).values()
    checkpoints = storage.join(values.out, CHECKPOINTS)
    folder = storage.join(checkpoints, f"corpus-{digest(source)}")
    with chief_first(strategy):
        if is_chief(strategy):
            stamp, has_steps = Stamp.read(folder), any(n.startswith("step-") for n in storage.names_in(checkpoints))
            # A run of release 0.5.0 goes on with the text as that release read it.
            if not (has_steps and stamp and not stamp.reading and part_file(0) in storage.names_in(folder)):
                try:
                    stored = tokenizer or (stored_vocabulary(folder) if stamp else None)
                    prepare(corpus, folder, stored or new_tokenizer(corpus, vocab_size, values))
                except OtherCorpusError as error:
                    if has_steps:
                        raise InputError(
                            f"{values.out} holds a run with other {error.differing}. Give the same corpus and flags"
                            " to resume it, or another folder to start again"
                        ) from error
                    storage.remove(folder)
                    prepare(corpus, folder, tokenizer or new_tokenizer(corpus, vocab_size, values))
    return PreparedCorpus(folder)
