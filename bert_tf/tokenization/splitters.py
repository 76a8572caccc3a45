"""Builds the graph's splitter from a tokenizer's parts."""

from collections.abc import Callable, Collection, Sequence

import tensorflow as tf
import tokenizers

from bert_tf.tokenization import ragged
from bert_tf.tokenization.added_tokens import AddedTokens
from bert_tf.tokenization.normalizers import normalizing
from bert_tf.tokenization.pipeline import Pipeline, bare_tokenizer
from bert_tf.tokenization.sentencepiece_model import bpe_model, unigram_model
from bert_tf.tokenization.subwords import ByteLevel, Metaspace, Subwords
from bert_tf.tokenization.text import AS_NUMPY, Pieces, Splitter, Text
from bert_tf.tokenization.vocabulary import TokenizerConfig
from bert_tf.tokenization.wordpiece import WordPiece, character_table
from bert_tf.tokenization.words import TEXT_END, word_edges


class BertSplitter:
    """Each method takes `[batch]` strings."""

    resources: Sequence[Subwords] = ()  # What a SavedModel must track.

    def __init__(self, vocabulary: Sequence[str], config: TokenizerConfig) -> None:
        table = character_table(config.do_lower_case, config.strips_accents, config.tokenize_chinese_chars)
        self._word_piece = WordPiece(vocabulary, config.unk_token, table)
        self.split: Splitter = self._word_piece

    def __call__(self, text: tf.Tensor) -> Pieces:
        return self._word_piece.split_ended(Text.decode(text + " "))

    def with_offsets(self, text: tf.Tensor) -> Pieces:
        """They are those of `tokenizers`."""
        return self(text)

    def with_words(self, text: tf.Tensor) -> Pieces:
        """With `word_firsts`, and with offsets that leave out whitespace."""
        return self(text)


def _word_piece(pipeline: Pipeline, special: Collection[str]) -> Splitter:
    return WordPiece(pipeline.model_tokens, pipeline.model["unk_token"], character_table(False, False, False))


def _bpe(pipeline: Pipeline, special: Collection[str]) -> Splitter:
    model = tokenizers.models.BPE(pipeline.model["vocab"], list(map(tuple, pipeline.model["merges"])))
    return Subwords(
        ByteLevel(pipeline.steps("pre_tokenizer")[0]["add_prefix_space"]), *bpe_model(pipeline.model, model)
    )


def _unigram(pipeline: Pipeline, special: Collection[str]) -> Splitter:
    *before, last = pipeline.steps("pre_tokenizer")
    find_words = Metaspace(last["replacement"], last["prepend_scheme"] == "always", drops_whitespace=bool(before))
    return Subwords(find_words, *unigram_model(pipeline.model, special))


_MODELS: dict[str, Callable[[Pipeline, Collection[str]], Splitter]] = {
    "WordPiece": _word_piece,
    "BPE": _bpe,
    "Unigram": _unigram,
}


class PipelineSplitter:
    """Like `BertSplitter`, for any `tokenizer.json`. The stages run in the order of `tokenizers`."""

    def __init__(self, pipeline: Pipeline, special: Collection[str]) -> None:
        self._trimming = pipeline.trimming()
        split = _MODELS[pipeline.model["type"]](pipeline, special)
        self.resources = [split] if isinstance(split, Subwords) else []
        added, covers_spaces = [token for token in pipeline.added_tokens if not token.special], not self._trimming
        late = [token for token in added if token.normalized]
        if normalizer := late and bare_tokenizer(normalizer=pipeline.parts["normalizer"]).normalizer:
            late = [each._replace(content=found) for each in late if (found := normalizer.normalize_str(each.content))]
        if late:
            split = AddedTokens(late, split, covers_spaces)
        split = normalizing(pipeline.steps("normalizer"), split)
        if early := [token for token in added if not token.normalized]:
            split = AddedTokens(early, split, covers_spaces)
        self.split = split
        # Each signature of an export calls it, and tracing it once saves seconds.
        self._traced = tf.function(
            lambda text: split(Text.decode(text))[:4], [tf.TensorSpec([None], tf.string)], autograph=False
        )

    def __call__(self, text: tf.Tensor) -> Pieces:
        return Pieces(*self._traced(text))

    def with_offsets(self, text: tf.Tensor) -> Pieces:
        pieces = self(text)
        if not self._trimming:
            return pieces
        return Pieces(pieces.ids, *self._trimming(*pieces[:3], AS_NUMPY), pieces.row_splits)

    def with_words(self, text: tf.Tensor) -> Pieces:
        pieces, ended = self(text), Text.decode(text + TEXT_END)
        offset = tf.gather(ended.splits, pieces.rows())
        start, end, starts_word = word_edges(ended.points, pieces.start + offset, pieces.end + offset, AS_NUMPY)
        return Pieces(pieces.ids, start - offset, end - offset, pieces.row_splits, ragged.indices(starts_word))
