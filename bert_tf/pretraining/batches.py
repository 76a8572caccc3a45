"""The rows of a run. Which rows a step gets is a function of the corpus, the seed and the step alone.

A pass takes the shards in a random order, a block at a time. A block gives as many rows as its tokens would fill, so
the block of any row is found without reading those before it.
"""

import functools
import random
import threading
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from bert_tf.errors import InputError, log
from bert_tf.pretraining.examples import PackedRow, lay_out, make_examples, pack
from bert_tf.pretraining.prepared import PreparedCorpus, Text
from bert_tf.pretraining.recipe import Phase, PretrainingRecipe
from bert_tf.tokenization.template import Template
from bert_tf.tokenization.tokenizer import Features, Tokenizer
from bert_tf.training.batching import IGNORED, mapped
from bert_tf.training.masking import mask_tokens

BLOCK_SHARDS = 16
_HELD_OUT_SHARE, _HELD_OUT_TOKENS = 0.02, 200_000
_FEWEST_TOKENS = 100

_GRIDS = ("token_ids", "segment_ids", "example_ids", "starts", "labels")
_PREFETCHED = 16  # Enough to cover the making of a block's rows.
_QUIET_SECONDS = 0.5


class SplitCorpus:
    """A corpus, less the text that is held out.

    That is `dev`; or, without one, the last documents of some shards that are spread through the corpus.
    """

    def __init__(self, corpus: PreparedCorpus, dev: PreparedCorpus | None = None) -> None:
        if corpus.tokens < _FEWEST_TOKENS:
            raise InputError(f"the corpus has {corpus.tokens} tokens, and pretraining needs {_FEWEST_TOKENS} or more")
        self._corpus, self._spread = corpus, _spread(corpus)
        self._dev = sample(dev) if dev else None
        self._dev_documents = set(self._dev.document_tokens()) if self._dev else set()
        self._read = functools.lru_cache(BLOCK_SHARDS)(self._read_shard)
        self.sizes = np.array([shard.tokens for shard in corpus.shards])  # Of the text to train on.
        self._cuts: dict[int, int] = {}
        if dev:
            self._leave_out_dev()
        else:
            self._hold_out_ends()

    def training(self, shards: Sequence[int] | None = None) -> Text:
        """Without `shards`, a sample from all through the corpus."""
        chosen = self._spread if shards is None else shards
        return Text.join([self._read(shard).sentences(0, self._cuts.get(shard)) for shard in chosen])

    def held_out(self) -> Text:
        return self._dev or Text.join([self._read(shard).sentences(cut) for shard, cut in self._cuts.items()])

    def warn_of_one_document(self) -> None:
        if self._corpus.documents == 1:
            log.warning(
                "The corpus is one document, so a false next sentence comes from elsewhere in it."
                " In plain text, a blank line ends a document."
            )

    def _read_shard(self, shard: int) -> Text:
        text = self._corpus.shards[shard].read(self._corpus.folder)
        return text.without(self._dev_documents) if self._dev else text

    def _leave_out_dev(self) -> None:
        """By content, which also finds its text in a copy, an archive or a corpus that was prepared with it."""
        self.sizes = np.array([len(self._read(shard).tokens) for shard in range(len(self.sizes))])
        if self.sizes.sum() < _FEWEST_TOKENS:
            raise InputError(
                "the corpus's text is also in dev, so too little is left to train on."
                " Without dev, a little of the corpus is held out"
            )
        if shared := self._corpus.tokens - self.sizes.sum():
            log.warning("Documents that dev has too are left out of training: %s tokens.", f"{shared:,}")

    def _hold_out_ends(self) -> None:
        share = min(_HELD_OUT_SHARE * self._corpus.tokens, _HELD_OUT_TOKENS) / self.sizes[self._spread].sum()
        for shard in self._spread:
            self._cuts[shard] = _cut(self._read(shard), share)
            self.sizes[shard] = self._read(shard).lengths[: self._cuts[shard]].sum()


def sample(corpus: PreparedCorpus) -> Text:
    """Text to score on, from all through the corpus."""
    if corpus.tokens < _FEWEST_TOKENS:
        raise InputError(f"the text to score on has {corpus.tokens} tokens, and needs {_FEWEST_TOKENS} or more")
    return Text.join([corpus.shards[shard].read(corpus.folder) for shard in _spread(corpus)])


def _spread(corpus: PreparedCorpus) -> list[int]:
    return np.unique(np.linspace(0, len(corpus.shards) - 1, BLOCK_SHARDS).astype(int)).tolist()


def _cut(text: Text, share: float) -> int:
    """The first held-out sentence. It starts a document, unless that would hold out far too much."""
    splits, documents = text.sentence_splits(), text.document_splits()
    wanted = len(text.tokens) * (1 - share)
    first = documents[np.searchsorted(splits[documents], wanted, side="right") - 1]
    is_whole = splits[first] >= 0.75 * len(text.tokens)
    return int(first) if is_whole else max(int(np.searchsorted(splits, wanted, side="right")) - 1, 1)


def shuffled_rows(text: Text, template: Template, length: int, sentence_task: str, seed: object) -> list[PackedRow]:
    draws = random.Random(str(seed))
    examples = make_examples(text, template, length, sentence_task, draws)
    draws.shuffle(examples)
    rows = pack(examples, length)
    draws.shuffle(rows)
    return [(text.tokens, row) for row in rows]


class RowStream:
    def __init__(self, corpus: SplitCorpus, template: Template, length: int, sentence_task: str, seed: int) -> None:
        self._template = template
        self._corpus, self._length, self._sentence_task, self._seed = corpus, length, sentence_task, seed
        self._shard_rows = -(-corpus.sizes // length)
        self._blocks = functools.lru_cache(1)(self._make_blocks)
        self._rows = functools.lru_cache(1)(self._make_rows)

    def take(self, first: int, count: int) -> list[PackedRow]:
        taken: list[PackedRow] = []
        while len(taken) < count:
            pass_number, place = divmod(first + len(taken), int(self._shard_rows.sum()))
            splits = self._blocks(pass_number)[1]
            block = int(np.searchsorted(splits, place, side="right")) - 1
            rows, end = self._rows(pass_number, block), min(splits[block + 1], place + count - len(taken))
            taken += [rows[(row - splits[block]) % len(rows)] for row in range(place, end)]
        return taken

    def _make_blocks(self, pass_number: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The shards of each block, and where its rows start."""
        order = list(range(len(self._shard_rows)))
        random.Random(str((self._seed, self._length, pass_number))).shuffle(order)
        blocks = np.array_split(order, -(-len(order) // BLOCK_SHARDS))
        return blocks, np.cumsum([0, *(self._shard_rows[block].sum() for block in blocks)])

    def _make_rows(self, pass_number: int, block: int) -> list[PackedRow]:
        text = self._corpus.training(self._blocks(pass_number)[0][block].tolist())
        seed = (self._seed, pass_number, block)
        if not (rows := shuffled_rows(text, self._template, self._length, self._sentence_task, seed)):
            raise InputError('the documents have one token each, too few for pairs; use sentence_task "none"')
        return rows


class Shutoff:
    """Brings the making of batches to rest, when a run ends before its last step.

    A process that exits while tf.data's thread is in Python hangs: the iterator waits for that thread, and the thread
    for the interpreter.
    """

    def __init__(self) -> None:
        self._is_open, self._in_call, self._was_called = True, threading.Lock(), threading.Event()
        self._has_more = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        while self._has_more and self._was_called.wait(_QUIET_SECONDS):
            with self._in_call:
                self._was_called.clear()

    def rows(self, take: Callable[[], list[PackedRow]], is_last: bool) -> list[PackedRow]:
        """Once it is shut, batches without rows fill the prefetch buffer at once."""
        with self._in_call:
            self._has_more = True
            self._was_called.set()
            rows = take() if self._is_open else []
            self._has_more = not is_last
            return rows


def training_batches(
    corpus: SplitCorpus,
    tokenizer: Tokenizer,
    recipe: PretrainingRecipe,
    seed: int,
    first_step: int = 0,
    shutoff: Shutoff | None = None,
) -> tf.data.Dataset:
    shutoff = shutoff or Shutoff()

    def of_phase(phase: Phase) -> tf.data.Dataset:
        stream = RowStream(corpus, tokenizer.template, phase.length, recipe.pair_task, seed)

        def rows(step: int) -> list[PackedRow]:
            first = (step - phase.steps.start) * phase.batch_size
            return shutoff.rows(lambda: stream.take(first, phase.batch_size), is_last=step + 1 == recipe.max_steps)

        steps = range(max(phase.steps.start, first_step), phase.steps.stop)
        return _batches(rows, phase._replace(steps=steps), tokenizer, recipe, seed)

    phases = functools.reduce(tf.data.Dataset.concatenate, map(of_phase, recipe.phases()))
    # Of unknown length, or Keras would start it again after its last batch.
    return phases.filter(lambda *_: True).prefetch(_PREFETCHED)


def scoring_batches(text: Text, tokenizer: Tokenizer, recipe: PretrainingRecipe, most_tokens: int) -> tf.data.Dataset:
    """The same rows and masks every time, in the shape of the first phase's."""
    _, length, size = recipe.phases()[0]
    rows = shuffled_rows(text, tokenizer.template, length, recipe.pair_task, 0)[: max(most_tokens // length, 1)]
    if not rows:
        raise InputError("there is too little text to hold some out; give more, or a corpus of its own as dev")
    rows += [(text.tokens, [])] * (-len(rows) % size)
    phase = Phase(range(len(rows) // size), length, size)
    return _batches(lambda step: rows[step * size : (step + 1) * size], phase, tokenizer, recipe, 0)


def unigram_scores(batches: tf.data.Dataset, training: Text, vocab_size: int, name: str) -> dict[str, float]:
    """What the tokens' frequencies alone would score on the targets of that name."""
    counts = np.bincount(training.tokens, minlength=vocab_size) + 1
    targets = np.concatenate([targets[name].ravel() for _, targets in batches.as_numpy_iterator()])
    targets = targets[targets != IGNORED]
    return {
        "unigram_accuracy": float(np.mean(targets == counts.argmax())),
        "unigram_perplexity": float(np.exp(-np.log(counts[targets] / counts.sum()).mean())),
    }


def _batches(
    rows_of: Callable[[int], Sequence[PackedRow]],
    phase: Phase,
    tokenizer: Tokenizer,
    recipe: PretrainingRecipe,
    seed: int,
) -> tf.data.Dataset:
    def grids_of(step: np.ndarray) -> list[np.ndarray]:
        grids = lay_out(rows_of(int(step)), phase.length, tokenizer.template)
        return [grids[name] for name in _GRIDS]

    def batch(step: tf.Tensor) -> tuple[Features, Features]:
        grids = tf.numpy_function(grids_of, [step], [tf.int32] * len(_GRIDS))
        features = {name: tf.ensure_shape(grid, [None, None]) for name, grid in zip(_GRIDS, grids, strict=True)}
        features["padding_mask"] = features["example_ids"] > 0
        return _with_targets(features, tokenizer, recipe, tf.stack([tf.constant(seed, tf.int64), step]))

    return mapped(tf.data.Dataset.range(phase.steps.start, phase.steps.stop), batch)


def _with_targets(
    features: Features, tokenizer: Tokenizer, recipe: PretrainingRecipe, seed: tf.Tensor
) -> tuple[Features, Features]:
    ids, examples = features["token_ids"], features["example_ids"]
    starts, labels = features.pop("starts"), features.pop("labels")
    if recipe.objective == "left_to_right":
        has_next = features["padding_mask"] & (ids != tokenizer.template.end[-1])
        return features, {"lm": tf.where(has_next, tf.roll(ids, -1, axis=1), IGNORED)}
    masks_seed, samples_seed = tf.unstack(tf.random.split(seed, 2))
    features, masked = mask_tokens(features, tokenizer, masks_seed, recipe.mask_share, recipe.mask_unit)
    if recipe.objective == "replaced":
        # The generator's samples are drawn here, so that they do not depend on how the batch is dealt out.
        draws = tf.random.stateless_uniform(tf.shape(masked), samples_seed)
        return features | {"draws": draws}, {"mlm": masked, "rtd": tf.where(examples > 0, ids, IGNORED)}
    if recipe.pair_target is None:
        return features, {"mlm": masked}
    return features | {"starts": starts}, {"mlm": masked, recipe.pair_target: labels}
