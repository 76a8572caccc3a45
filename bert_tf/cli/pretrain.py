"""`bert-tf vocab`, `prepare` and `pretrain`. Each checks its flags and finds its text before TensorFlow starts."""

import contextlib
import json
import math
import os
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import flags

from bert_tf import storage
from bert_tf.cli.files import added_tokens
from bert_tf.cli.flags import VOCABULARY_FLAGS, pretraining_recipe, typed_flags
from bert_tf.cli.main import start_tensorflow
from bert_tf.cli.outputs import CHECKPOINTS, LOGS, check_folders, claimed, save_run
from bert_tf.errors import InputError, listing
from bert_tf.pretraining.recipe import resolved
from bert_tf.readers.corpus import RawCorpus
from bert_tf.schema import formats

if TYPE_CHECKING:
    from bert_tf.pretraining.preparation import Weighted


def vocab(values: flags.FlagValues) -> None:
    is_file = values.out.endswith(".txt")
    if is_file and values.cased and typed_flags(values, ["strip_accents"]).get("strip_accents"):
        raise InputError("a file of tokens cannot say that it keeps case and strips accents; give a folder as --out")
    folder, name = os.path.split(values.out) if is_file else (values.out, "vocab.txt")
    corpus = _raw(values.corpus, values)
    corpus.check_output(folder or ".", [name] if is_file else formats.VOCABULARY_FILES)
    with storage.locked(values.out):
        if storage.exists(file := storage.join(folder, name)):
            raise InputError(f"{file} already exists; give another --out, or delete it")
        # In a model's folder, a vocab.txt would be taken for the model's.
        if name == "vocab.txt" and (held := formats.kind_of(folder or ".") or listing(formats.model_files_in(folder))):
            raise InputError(f"{folder or '.'} holds {held}; give another --out")
        storage.check_writable(folder or ".")
        start_tensorflow()
        from bert_tf.cli.corpora import new_tokenizer

        tokenizer = new_tokenizer(corpus, values.vocab_size, values)
        tokenizer.save_pretrained(values.out)
    print(json.dumps({"path": file, "vocab_size": len(tokenizer.vocabulary)}))


def prepare(values: flags.FlagValues) -> None:
    if values.parts > 1 and not values.vocab:
        raise InputError("--parts needs --vocab, so that the machines share one vocabulary")
    corpus = _raw(values.corpus, values)

    start_tensorflow()
    from bert_tf.cli.corpora import given_tokenizer, new_tokenizer
    from bert_tf.pretraining import preparation

    with preparation.claimed(values.out, corpus, values.part, values.parts):  # Before the vocabulary, which is slow.
        tokenizer = given_tokenizer(values) or new_tokenizer(corpus, values.vocab_size, values)
        counts = preparation.prepare(corpus, values.out, tokenizer, values.part, values.parts)
    print(json.dumps(counts))


def pretrain(values: flags.FlagValues) -> None:
    if values.model and (unused := typed_flags(values, ["size", "vocab", *VOCABULARY_FLAGS])):
        raise InputError(f"--{next(iter(unused))} is for a new model, but --model names one to go on from")
    if added_tokens(values) and not values.model:
        raise InputError("--added_tokens is for a --model to go on from; a new vocabulary learns the corpus's words")
    resolved(*pretraining_recipe(values))
    check_folders(values)
    weights = _weights(values)
    *texts, dev_text = (
        paths if not paths or (len(paths) == 1 and formats.is_prepared(paths[0])) else _raw(paths, values)
        for paths in (*([[path] for path in values.corpus] if values.weights else [values.corpus]), values.dev)
    )

    with claimed(values) as strategy:
        from bert_tf.cli.corpora import corpora, model_and_corpora

        sources, dev = corpora(texts, dev_text, values)
        model, prepared = model_and_corpora(sources, values, strategy)
        checkpoints, logs = storage.join(values.out, CHECKPOINTS), storage.join(values.out, LOGS)
        mixture: Weighted = dict(zip(prepared, weights, strict=True))
        history = model.fit(mixture, dev, checkpoint_folder=checkpoints, log_folder=logs).history
        save_run(model, values.out)
    assert model.outcome
    speed = round(statistics.median(history["tokens_per_second"]))
    summary = {"train_loss": history["loss"][-1], "tokens_per_second": speed, "steps": history["step"][-1]}
    summary |= {"kept_step": model.outcome.step, "resumed_from_step": model.resumed_from_step}
    print(json.dumps(model.outcome.after | {"perplexity_before": model.outcome.before.get("perplexity")} | summary))


def _weights(values: flags.FlagValues) -> list[float]:
    if not values.weights:
        return [1.0]
    with contextlib.suppress(ValueError):
        weights = list(map(float, values.weights))
        if len(weights) == len(values.corpus) and all(0 < weight < math.inf for weight in weights):
            return weights
    raise InputError(f"--weights needs a number above 0 for each of the {len(values.corpus)} --corpus, such as 3,1")


def _raw(paths: Sequence[str], values: flags.FlagValues) -> RawCorpus:
    formats.refuse_prepared(paths)
    return RawCorpus.find(paths, values.encoding, values.text_column)
