"""`bert-tf pretrain`"""

import dataclasses
import json
import statistics

import keras
from absl import flags

from bert_tf import storage
from bert_tf.cli.commands import typed_flags
from bert_tf.cli.corpora import raw_corpus, stored_tokenizer, tokenizer_for
from bert_tf.cli.outputs import CHECKPOINTS, LOGS, check_out, clear_checkpoints
from bert_tf.errors import InputError
from bert_tf.pretraining.preparation import prepare
from bert_tf.pretraining.prepared import PreparedCorpus, digest, is_prepared
from bert_tf.pretraining.pretrainer import Pretrainer
from bert_tf.pretraining.recipe import PretrainingRecipe, resolved
from bert_tf.readers.corpus import RawCorpus
from bert_tf.training.strategies import chief_first, create_strategy, is_chief


def run(values: flags.FlagValues) -> None:
    if values.model and (unused := typed_flags(values, ["size", "vocab", "vocab_size", "cased"])):
        raise InputError(f"--{next(iter(unused))} is for a new model, but --model names one to go on from")
    changes = typed_flags(values, [field.name for field in dataclasses.fields(PretrainingRecipe)])
    config = values.config or ("domain" if values.model else "laptop")
    recipe = resolved(config, changes)
    changes["seed"] = recipe.seed or 0
    strategy = create_strategy(values.strategy, values.tpu)
    check_out(values.out)
    corpus, dev = _corpus(values.corpus, values), _corpus(values.dev, values) if values.dev else None

    keras.utils.set_random_seed(changes["seed"])
    if values.model:
        with strategy.scope():
            model = Pretrainer.from_pretrained(values.model, config, **changes)
    if isinstance(corpus, RawCorpus):
        # Kept beside the checkpoints, so that a resumed run need not tokenize, or learn its vocabulary, again.
        source = [corpus.sizes(), values.model, values.vocab, recipe.vocab_size, values.cased]
        folder = storage.join(values.out, CHECKPOINTS, f"corpus-{digest(source)}")
        with chief_first(strategy):
            if is_chief(strategy):
                if values.model:
                    tokenizer = model.tokenizer
                elif is_prepared(folder):
                    tokenizer = stored_tokenizer(folder)
                else:
                    tokenizer = tokenizer_for(corpus, recipe.vocab_size, values)
                prepare(corpus, folder, tokenizer)
        corpus = PreparedCorpus(folder)
    if not values.model:
        with strategy.scope():
            tokenizer = stored_tokenizer(values.vocab) if values.vocab else corpus.tokenizer
            model = Pretrainer.from_scratch(tokenizer, config, **changes)

    checkpoints, logs = storage.join(values.out, CHECKPOINTS), storage.join(values.out, LOGS)
    history = model.fit(corpus, dev, checkpoint_folder=checkpoints, log_folder=logs).history
    with chief_first(strategy):
        if is_chief(strategy):
            model.save_pretrained(values.out)
            clear_checkpoints(values.out)
    scores = {name.removeprefix("val_"): history[name][-1] for name in history if name.startswith("val_")}
    speed = round(statistics.median(history["tokens_per_second"]))
    summary = {"train_loss": history["loss"][-1], "tokens_per_second": speed, "steps": history["step"][-1]}
    print(json.dumps(scores | summary | {"resumed_from_step": model.resumed_from_step}))


def _corpus(paths: list[str], values: flags.FlagValues) -> RawCorpus | PreparedCorpus:
    return PreparedCorpus(paths[0]) if len(paths) == 1 and is_prepared(paths[0]) else raw_corpus(paths, values)
