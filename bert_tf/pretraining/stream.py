"""The rows of a run. Which rows a step gets is a function of the corpus, the seed and the step alone.

A pass takes the shards in a random order, a block at a time. A block gives as many rows as its tokens would fill, so
the block of any row is found without reading those before it.
"""

import functools
import random
from collections.abc import Sequence

import numpy as np
from absl import logging

from bert_tf.errors import InputError
from bert_tf.pretraining.examples import make_examples
from bert_tf.pretraining.packing import Row, pack
from bert_tf.pretraining.prepared import PreparedCorpus
from bert_tf.pretraining.shards import Text

BLOCK_SHARDS = 16
_HELD_OUT_SHARE, _HELD_OUT_TOKENS = 0.02, 200_000
_FEWEST_TOKENS = 100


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
            logging.warning(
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
            logging.warning("Documents that dev has too are left out of training: %s tokens.", f"{shared:,}")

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


def shuffled_rows(text: Text, length: int, sentence_task: str, seed: object) -> list[Row]:
    draws = random.Random(str(seed))
    examples = make_examples(text, length, sentence_task, draws)
    draws.shuffle(examples)
    rows = pack(examples, length)
    draws.shuffle(rows)
    return [(text.tokens, row) for row in rows]


class RowStream:
    def __init__(self, corpus: SplitCorpus, length: int, sentence_task: str, seed: int) -> None:
        self._corpus, self._length, self._sentence_task, self._seed = corpus, length, sentence_task, seed
        self._shard_rows = -(-corpus.sizes // length)
        self._blocks = functools.lru_cache(1)(self._make_blocks)
        self._rows = functools.lru_cache(1)(self._make_rows)

    def take(self, first: int, count: int) -> list[Row]:
        taken: list[Row] = []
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

    def _make_rows(self, pass_number: int, block: int) -> list[Row]:
        text = self._corpus.training(self._blocks(pass_number)[0][block].tolist())
        if not (rows := shuffled_rows(text, self._length, self._sentence_task, (self._seed, pass_number, block))):
            raise InputError('the documents have one token each, too few for pairs; use sentence_task "none"')
        return rows
