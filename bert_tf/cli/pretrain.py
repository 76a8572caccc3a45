"""`bert-tf pretrain`"""

import dataclasses
import json
import statistics

import keras
import tensorflow as tf
from absl import flags

from bert_tf import storage
from bert_tf.cli.commands import typed_flags
from bert_tf.cli.corpora import VOCABULARY_FLAGS, check_vocabulary_flags, given_tokenizer, new_tokenizer
from bert_tf.cli.outputs import CHECKPOINTS, LOGS, claimed, save_run
from bert_tf.errors import InputError
from bert_tf.pretraining.preparation import WRITTEN_FILES, OtherCorpusError, located, prepare, without_dev
from bert_tf.pretraining.prepared import PreparedCorpus, Stamp, digest, part_file, stored_vocabulary
from bert_tf.pretraining.pretrainer import CHECKPOINT_FILES, Pretrainer, new_config
from bert_tf.pretraining.recipe import PretrainingRecipe, resolved
from bert_tf.readers.corpus import RawCorpus
from bert_tf.tokenization.tokenizer import Tokenizer
from bert_tf.training.strategies import chief_first, create_strategy, is_chief

_OUT_FILES = [
    *("config.json", "vocab.txt", "model.safetensors", f"{LOGS}/events.out.tfevents"),
    *(f"{CHECKPOINTS}/{name}" for name in CHECKPOINT_FILES),
    *(f"{CHECKPOINTS}/corpus-0/{name}" for name in WRITTEN_FILES),
]


def run(values: flags.FlagValues) -> None:
    if values.model and (unused := typed_flags(values, ["size", "vocab", *VOCABULARY_FLAGS])):
        raise InputError(f"--{next(iter(unused))} is for a new model, but --model names one to go on from")
    strategy = create_strategy(values.strategy, values.tpu)
    with claimed(values.out, strategy):
        corpus, dev = _corpora(values)
        model, corpus = _model_and_corpus(corpus, values, strategy)
        checkpoints, logs = storage.join(values.out, CHECKPOINTS), storage.join(values.out, LOGS)
        history = model.fit(corpus, dev, checkpoint_folder=checkpoints, log_folder=logs).history
        save_run(model, values.out, strategy)
    scores = {name.removeprefix("val_"): history[name][-1] for name in history if name.startswith("val_")}
    speed = round(statistics.median(history["tokens_per_second"]))
    summary = {"train_loss": history["loss"][-1], "tokens_per_second": speed, "steps": history["step"][-1]}
    print(json.dumps(scores | summary | {"resumed_from_step": model.resumed_from_step}))


def _corpora(values: flags.FlagValues) -> tuple[RawCorpus | PreparedCorpus, RawCorpus | PreparedCorpus | None]:
    """That to train on, and any dev."""
    corpus = located(values.corpus, values.encoding, values.text_column)
    dev = located(values.dev, values.encoding, values.text_column) if values.dev else None
    raw = [source for source in (corpus, dev) if isinstance(source, RawCorpus)]
    for source in raw:
        source.check_output(values.out, _OUT_FILES)
    if isinstance(corpus, PreparedCorpus):
        check_vocabulary_flags(corpus.tokenizer, corpus.folder, values)
        for name, value in typed_flags(values, [] if raw else ["text_column", "encoding"]).items():
            if (corpus.stamp.reading or {}).get(name) != value:
                raise InputError(f"--{name} is for files of text, and {corpus.folder} is prepared; leave the flag out")
    return without_dev(corpus, dev), dev


def _model_and_corpus(
    corpus: RawCorpus | PreparedCorpus, values: flags.FlagValues, strategy: tf.distribute.Strategy
) -> tuple[Pretrainer, PreparedCorpus]:
    changes = typed_flags(values, [field.name for field in dataclasses.fields(PretrainingRecipe)])
    config = values.config or ("domain" if values.model else "laptop")
    recipe = resolved(config, changes)
    changes = {name: value for name, value in changes.items() if name != "vocab_size"} | {"seed": recipe.seed or 0}
    keras.utils.set_random_seed(changes["seed"])
    if values.model:
        with strategy.scope():
            model = Pretrainer.from_pretrained(values.model, config, **changes)
        return model, _prepared(corpus, model.tokenizer, recipe.vocab_size, values, strategy)
    new_config(recipe, changes, recipe.vocab_size)  # Refuses wrong settings before the text is read.
    tokenizer = given_tokenizer(values)
    corpus = _prepared(corpus, tokenizer, recipe.vocab_size, values, strategy)
    with strategy.scope():
        return Pretrainer.from_scratch(tokenizer or corpus.tokenizer, config, **changes), corpus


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
