"""The rows of a run. Which rows a step gets is a function of the corpus, the seed and the step alone.

A pass takes the shards in a random order, a block at a time. A block gives as many rows as its tokens would fill, so
the block of any row is found without reading those before it.
"""

import collections
import functools
import itertools
import random
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import tensorflow as tf

from bert_tf.errors import InputError, log
from bert_tf.pretraining.examples import PackedRow, lay_out, make_examples, pack
from bert_tf.pretraining.objectives import OBJECTIVE_TYPES, Labelled
from bert_tf.pretraining.prepared import PreparedCorpus, Text, digest
from bert_tf.pretraining.recipe import Phase, PretrainingRecipe
from bert_tf.tokenization.template import Template
from bert_tf.tokenization.tokenizer import Tokenizer
from bert_tf.training.batching import IGNORED, mapped

BLOCK_SHARDS = 16
_HELD_OUT_SHARE, _HELD_OUT_TOKENS = 0.02, 200_000
_ENOUGH_TO_SCORE = 10_000  # A small corpus gives up to a tenth of its tokens for this.
_FEWEST_TOKENS = 100

_GRIDS = ("token_ids", "segment_ids", "example_ids", "starts", "labels")
_PREFETCHED = 16  # Enough to cover the making of a block's rows.
_QUIET_SECONDS = 0.5


class SplitCorpus:
    """A corpus, less the text that is held out.

    That is `dev`; or, without one, documents that are drawn by their content, so that no copy of one is trained on.
    Where none can be drawn, and with `at_ends`, it is the last documents of some shards.
    """

    def __init__(self, corpus: PreparedCorpus, dev: PreparedCorpus | None = None, at_ends: bool = False) -> None:
        if corpus.tokens < _FEWEST_TOKENS:
            raise InputError(f"the corpus has {corpus.tokens} tokens, and pretraining needs {_FEWEST_TOKENS} or more")
        self.prepared, self._spread = corpus, _spread(corpus)
        self._held_out = sample(dev) if dev else None
        self.left_out = set(self._held_out.passages()) if self._held_out else set()
        self._longest_passage: int | None = None
        self._read = functools.lru_cache(BLOCK_SHARDS)(self._read_shard)
        self.sizes = np.array([shard.tokens for shard in corpus.shards])  # Of the text to train on.
        self._cuts: dict[int, int] = {}
        if dev:
            self._leave_out_dev()
        elif at_ends or not self._draw_passages():
            self._hold_out_ends()

    def training(self, shards: Sequence[int] | None = None) -> Text:
        """Without `shards`, a sample from all through the corpus."""
        chosen = self._spread if shards is None else shards
        return Text.join([self._read(shard).sentences(0, self._cuts.get(shard)) for shard in chosen])

    def held_out(self) -> Text:
        return self._held_out or Text.join([self._read(shard).sentences(cut) for shard, cut in self._cuts.items()])

    def leave_out(self, passages: set[bytes]) -> None:
        if not self._cuts:  # They count sentences.
            self.left_out |= passages
            self._read.cache_clear()

    def warn_of_one_document(self) -> None:
        if self.prepared.documents == 1:
            log.warning(
                "The corpus is one document, so a false next sentence comes from elsewhere in it."
                " In plain text, a blank line ends a document."
            )

    def _read_shard(self, shard: int) -> Text:
        text = self.prepared.shards[shard].read(self.prepared.folder)
        return text.without(self.left_out, self._longest_passage) if self.left_out else text

    def _leave_out_dev(self) -> None:
        """By content, which also finds its text in a copy, an archive or a corpus that was prepared with it."""
        self.sizes = np.array([len(self._read(shard).tokens) for shard in range(len(self.sizes))])
        if self.sizes.sum() < _FEWEST_TOKENS:
            raise InputError(
                "the corpus's text is also in dev, so too little is left to train on."
                " Without dev, a little of the corpus is held out"
            )
        if shared := self.prepared.tokens - self.sizes.sum():
            log.warning("Documents that dev has too are left out of training: %s tokens.", f"{shared:,}")

    def _draw_passages(self) -> bool:
        """Those with the lowest checksums, and so the same in every run. One with very many copies is passed over."""
        tokens = self.prepared.tokens
        room = wanted = min(max(_HELD_OUT_SHARE * tokens, min(tokens / 10, _ENOUGH_TO_SCORE)), _HELD_OUT_TOKENS)
        longest, texts = max(int(wanted) // 8, 1), [self._read(shard) for shard in self._spread]
        passages = [text.passages(longest) for text in texts]
        copies, drawn = collections.Counter(itertools.chain(*passages)), set[bytes]()
        for passage in sorted(copies, key=zlib.crc32):
            if (size := len(passage) // texts[0].tokens.itemsize) <= room and size * copies[passage] <= wanted:
                drawn.add(passage)
                room -= size
                if room < wanted / 20:
                    break
        lost = sum(len(passage) * copies[passage] for passage in drawn) / texts[0].tokens.itemsize
        if room > wanted / 2 or lost > tokens / 2:
            return False
        self._longest_passage, parts = longest, []
        self.leave_out(drawn)
        for shard, text, own in zip(self._spread, texts, passages, strict=True):
            is_first = [passage in drawn and copies.pop(passage, 0) > 0 for passage in own]
            parts.append(text.keeping(is_first, longest))
            self.sizes[shard] = len(self._read(shard).tokens)
        self._held_out = Text.join(parts)
        return True

    def _hold_out_ends(self) -> None:
        share = min(_HELD_OUT_SHARE * self.prepared.tokens, _HELD_OUT_TOKENS) / self.sizes[self._spread].sum()
        for shard in self._spread:
            self._cuts[shard] = _cut(self._read(shard), share)
            self.sizes[shard] = self._read(shard).lengths[: self._cuts[shard]].sum()


class Mixture:
    """Corpora, each with a share of the rows that is in proportion to its weight."""

    def __init__(self, parts: Sequence[SplitCorpus], weights: Sequence[float] = (1,)) -> None:
        self.parts, self.shares = parts, [weight / sum(weights) for weight in weights]
        for part, other in itertools.permutations(parts, 2):
            part.leave_out(other.left_out)

    @property
    def checksum(self) -> str:
        each = [part.prepared.checksum for part in self.parts]
        return digest([each, self.shares]) if each[1:] else each[0]

    def rows_of_each(self, rows: int) -> list[int]:
        """Of the first so many. Each takes its share of what the others leave, so no count ever falls."""
        counts: list[int] = []
        for number, share in enumerate(self.shares):
            counts.append(round((rows - sum(counts)) * (share / sum(self.shares[number:]))))
        return counts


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
    corpus: SplitCorpus | Mixture,
    tokenizer: Tokenizer,
    recipe: PretrainingRecipe,
    seed: int,
    first_step: int = 0,
    shutoff: Shutoff | None = None,
) -> tf.data.Dataset:
    shutoff, mixture = shutoff or Shutoff(), corpus if isinstance(corpus, Mixture) else Mixture([corpus])

    def of_phase(phase: Phase) -> tf.data.Dataset:
        streams = [RowStream(part, tokenizer.template, phase.length, recipe.pair_task, seed) for part in mixture.parts]

        def take(first: int) -> list[PackedRow]:
            each = zip(streams, *map(mixture.rows_of_each, (first, first + phase.batch_size)), strict=True)
            return [row for stream, start, end in each for row in stream.take(start, end - start)]

        def rows(step: int) -> list[PackedRow]:
            first = (step - phase.steps.start) * phase.batch_size
            return shutoff.rows(lambda: take(first), is_last=step + 1 == recipe.max_steps)

        steps = range(max(phase.steps.start, first_step), phase.steps.stop)
        return _batches(rows, phase._replace(steps=steps), tokenizer, recipe, seed)

    phases = functools.reduce(tf.data.Dataset.concatenate, map(of_phase, recipe.phases()))
    # Of unknown length, or Keras would start it again after its last batch.
    return phases.filter(lambda *_: True).prefetch(_PREFETCHED)


def scoring_batches(
    texts: Sequence[tuple[Text, float]], tokenizer: Tokenizer, recipe: PretrainingRecipe
) -> tf.data.Dataset:
    """Up to so many tokens of each text. The same rows and masks every time, in the shape of the first phase's."""
    _, length, size = recipe.phases()[0]
    rows = [
        row
        for text, most in texts
        for row in shuffled_rows(text, tokenizer.template, length, recipe.pair_task, 0)[: max(int(most) // length, 1)]
    ]
    if not rows:
        raise InputError("there is too little text to hold some out; give more, or a corpus of its own as dev")
    rows += [(rows[0][0], [])] * (-len(rows) % size)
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

    def batch(step: tf.Tensor) -> Labelled:
        grids = tf.numpy_function(grids_of, [step], [tf.int32] * len(_GRIDS))
        return _with_targets(grids, tokenizer, recipe, tf.stack([tf.constant(seed, tf.int64), step]))

    return mapped(tf.data.Dataset.range(phase.steps.start, phase.steps.stop), batch)


def one_batch(rows: Sequence[PackedRow], length: int, tokenizer: Tokenizer, recipe: PretrainingRecipe) -> Labelled:
    grids = lay_out(rows, length, tokenizer.template)
    return _with_targets([grids[name] for name in _GRIDS], tokenizer, recipe, tf.zeros(2, tf.int64))


def _with_targets(grids: list[tf.Tensor], tokenizer: Tokenizer, recipe: PretrainingRecipe, seed: tf.Tensor) -> Labelled:
    features = {name: tf.ensure_shape(grid, [None, None]) for name, grid in zip(_GRIDS, grids, strict=True)}
    features["padding_mask"] = features["example_ids"] > 0
    return OBJECTIVE_TYPES[recipe.objective].with_targets(features, tokenizer, recipe, seed)
