"""`bert-tf finetune`"""

import collections
import contextlib
import dataclasses
import json
import math
import sys
from pathlib import Path

import keras
from absl import flags, logging

from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.cli.commands import typed_flags
from bert_tf.cli.tables import ids_of, read_table, score, texts_of
from bert_tf.data.examples import Example
from bert_tf.data.labels import discover_labels, label_ids
from bert_tf.errors import InputError, listing
from bert_tf.staging import staging_folder
from bert_tf.tasks.classify import TextClassifier, stored_labels
from bert_tf.training.recipe import Recipe


def run(values: flags.FlagValues) -> None:
    recipe = _recipe(values)
    out = Path(values.out).expanduser()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} already exists; give another --out, or delete it")
    train = list(read_table(values.train, values))
    dev = list(read_table(values.dev, values)) if values.dev else []

    checkpoint = Checkpoint(values.model)
    labels = _labels(train, stored_labels(checkpoint), values.train)
    # Names, since the indices of labels such as 1 to 4 would be taken for names.
    train_labels, dev_labels = (
        [labels[index] for index in ids_of(examples, labels, path)]
        for examples, path in ((train, values.train), (dev, values.dev))
    )
    counts = collections.Counter(train_labels)
    if lone := [
        f'"{name}" (line {row.line})' for row, name in zip(train, train_labels, strict=True) if counts[name] == 1
    ]:
        logging.warning("%s: labels that occur only once may be typing mistakes: %s", values.train, listing(lone, 5))
    with staging_folder(beside=out if out.is_dir() else out.parent):
        pass  # Finds an --out that cannot be written before the training, not after it.
    logging.info("Training on %d examples with %d labels: %s", len(train), len(labels), listing(labels))

    keras.utils.set_random_seed(recipe.seed)
    model = TextClassifier.from_checkpoint(checkpoint, labels, pairs=None)
    with contextlib.redirect_stdout(sys.stderr):
        history = model.fit(
            texts_of(train),
            train_labels,
            validation_data=(texts_of(dev), dev_labels) if dev else None,
            recipe=recipe,
            callbacks=[keras.callbacks.TerminateOnNaN()],
            verbose=1 if sys.stderr.isatty() else 2,
        )
    loss = history.history["loss"][-1]
    if not math.isfinite(loss):
        raise InputError(f"the loss became {loss}, so no model was written; lower --learning_rate")
    model.save_pretrained(out)

    summary = {"train_loss": loss, "steps": int(model.optimizer.iterations.numpy()), "resumed_from_step": 0}
    print(json.dumps({**(score(model, dev, values.dev) if dev else {}), **summary}))


def _recipe(values: flags.FlagValues) -> Recipe:
    recipe = Recipe.from_file(values.config) if values.config else Recipe()
    changes = {"seed": recipe.seed or 0, **typed_flags(values, [field.name for field in dataclasses.fields(Recipe)])}
    if values.epochs is not None:
        changes.setdefault("max_steps", None)
    return dataclasses.replace(recipe, **changes)


def _labels(train: list[Example], stored: list[str], path: str) -> list[str]:
    """Keep the model's labels, and so its head, if the file uses all of them and no others."""
    found = discover_labels(example.label for example in train)
    if len(found) < 2:
        raise InputError(f'{path}: every row has the label "{found[0]}", and a classifier needs two or more')
    if len(found) > max(len(train) * 0.8, 50):
        raise InputError(
            f"{path}: {len(train)} rows have {len(found)} different labels ({listing(found, 3)}), so that column"
            " holds no classes; check --label_column"
        )
    with contextlib.suppress(InputError):
        if sorted(label_ids(found, stored)) == list(range(len(stored))):
            return stored
    return found
