"""The model that tags each word, from the word's first piece, and groups the tags into entities."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import keras
import numpy as np
import tensorflow as tf

from bert_tf.errors import InputError, listing, log, quoted
from bert_tf.modeling.heads import DenseHead, Head
from bert_tf.readers.entities import OUTSIDE, is_prefixed, parse_tag, tags_of_words
from bert_tf.schema.inputs import PREDICT_BATCH_SIZE, in_batches, objects
from bert_tf.schema.labels import LabelledData
from bert_tf.schema.tag import Tagging
from bert_tf.schema.task import CONFIDENCE
from bert_tf.settings import given
from bert_tf.tasks.fitting import KerasLoss, token_crossentropy
from bert_tf.tasks.model import Answers, TaskModel
from bert_tf.tokenization import ragged
from bert_tf.tokenization.tokenizer import Features
from bert_tf.tokenization.windows import Words, WordWindows, cut_spans, find_words, given_words, wanting_all
from bert_tf.training.batching import IGNORED, Batch, Data, example_batches, mapped, window_batches

_CHUNK_ROWS = 32


@keras.saving.register_keras_serializable(package="bert_tf")
class TokenTagger(TaskModel[Tagging]):
    """Finds entities in raw text, or gives each of the caller's words a tag. Either may be of any length.

    >>> model = bert_tf.TokenTagger.from_pretrained("dslim/bert-base-NER")
    >>> [found] = model.predict_rows(["Ada Lovelace was born in London."])
    >>> found["entity"], found["type"]
    (['Ada Lovelace', 'London'], ['PER', 'LOC'])
    >>> model.predict([["Born", "in", "London"]])["tags"].tolist()
    [['O', 'O', 'B-LOC']]

    `fit` and `score` take lists of words with their tags, or raw texts with their spans.

    >>> model.score(["Born in London"], [[(8, 14, "LOC")]])["f1"]
    1.0
    """

    task_type = Tagging
    has_token_targets = has_token_head = has_padded_targets = adapts_defaults = True
    reduced_size = 2

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | Path,
        labels: Sequence[str | int] | None = None,
        *,
        max_length: int | None = None,
        document_context: bool | None = None,
        added_tokens: Sequence[str] | None = None,
    ) -> Self:
        """Load a tagger, or a pretrained encoder to fine-tune as one.

        Args:
            name_or_folder: A Hub name, a model folder, or a folder with Google's TF1 checkpoint.
            labels: The tags, such as `["O", "B-LOC", "I-LOC"]`. A stored head is kept if they are left out or are its
                own. Other tags get a new head.
            max_length: The tokens in a window. By default the stored head's, or 128.
            document_context: Whether the commands give it a CoNLL file's documents whole.
            added_tokens: Words or markers to add to the vocabulary before training, each as one token.
        """
        settings = given(labels=labels, max_length=max_length, document_context=document_context)
        return cls.from_settings(name_or_folder, settings | given(added_tokens=added_tokens))

    def new_head(self) -> Head:
        return DenseHead(self.encoder.config, len(self.labels), self.encoder.for_token_head)

    def reduce(self, logits: tf.Tensor, features: Features) -> tf.Tensor:
        """For each wanted token, the likeliest tag and its probability."""
        probabilities = tf.nn.softmax(logits)
        return tf.stack([tf.cast(tf.argmax(probabilities, 1), tf.float32), tf.reduce_max(probabilities, 1)], axis=1)

    def decode(self, values: tf.Tensor, features: Features) -> Answers:
        tag, score = tf.unstack(values, axis=1)
        return {
            "tags": ragged.padded_names(self.labels, tf.cast(tag, tf.int32), features["count"]),
            "scores": ragged.padded(score, features["count"]),
            "count": features["count"],
        }

    def tokens_from_ids(self, **ids: tf.Tensor) -> Features:
        return wanting_all(super().tokens_from_ids(**ids))

    def answer(self, text: tf.Tensor) -> Answers:  # type: ignore[override]
        words, start, end = find_words(self.tokenizer, text)
        tag, score = tf.unstack(
            self.reduced_logits(WordWindows(self.tokenizer, words, self.max_length).features), axis=1
        )
        found = {"tag": tf.cast(tag, tf.int32), "score": score, "start": start, "end": end}
        return group_entities(self.labels, text, words.counts, found) | self._rated(score, words.counts)

    def tag_words(self, words: tf.Tensor, length: tf.Tensor) -> Answers:
        split = given_words(self.tokenizer, words, length)
        features = WordWindows(self.tokenizer, split, self.max_length).features | {"count": split.counts}
        values = self.reduced_logits(features)
        return self.decode(values, features) | self._rated(values[:, 1], split.counts)

    def _rated(self, scores: tf.Tensor, counts: tf.Tensor) -> Answers:
        """For a fallback, a text is as sure as its least sure word."""
        if self.task.fallback_threshold is None:
            return {}
        return {
            CONFIDENCE: tf.minimum(tf.math.unsorted_segment_min(scores, ragged.spread(counts)[0], tf.size(counts)), 1)
        }

    def signatures(self) -> dict[str, Callable[..., Answers]]:
        return super().signatures() | {Tagging.words_signature: self.tag_words}

    def compile(
        self, optimizer: keras.Optimizer | str | None = None, loss: KerasLoss | None = None, **kwargs: object
    ) -> None:
        """Losses and metrics get `[batch, length]` tag indices, which are -1 where a token has no tag, and logits."""
        super().compile(optimizer=optimizer, loss=loss or token_crossentropy, **kwargs)

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        def windows(inputs: dict[str, tf.Tensor], tags: tf.Tensor, *weights: tf.Tensor) -> Batch:
            # Raw text is read as `answer` will read it. Word by word, BPE and Unigram would give other pieces.
            words = (
                find_words(self.tokenizer, **inputs)[0] if "text" in inputs else given_words(self.tokenizer, **inputs)
            )
            cut = WordWindows(self.tokenizer, words, self.max_length)
            targets = cut.place(self._piece_targets(words, ragged.real_cells(tags, words.counts)[0]) - IGNORED)
            return (cut.features, targets + IGNORED, *(tf.gather(values, cut.row) for values in weights))

        if "text" in data.columns:
            data, _ = self._tagged_by_word(data.in_memory())
        return window_batches(mapped(example_batches(data, _CHUNK_ROWS), windows), batch_size, shuffle_seed)

    def prepare_for(self, data: Data) -> None:
        if "text" not in data.columns:
            return
        _, (total, widened, crowded) = self._tagged_by_word(data.in_memory())
        report = log.warning if widened else log.info
        examples = f", such as {listing(widened, 3)}" if widened else ""
        report("%d of %d spans had to be widened to the edges of words%s.", len(widened), total, examples)
        if crowded:
            log.warning(
                "%d spans share a word with the span before, which keeps it: %s.", len(crowded), listing(crowded, 3)
            )

    def _tagged_by_word(self, data: LabelledData) -> tuple[LabelledData, tuple[int, list[str], list[str]]]:
        """Raw texts and their spans, as the texts and a tag for each word that `answer` would find.

        Also returns the number of spans, those that start or end inside a word, and those that lose a word to another.
        """
        if not any(map(is_prefixed, self.labels)) or OUTSIDE not in map(str.upper, self.labels):
            tags = [OUTSIDE, *(f"{prefix}-{kind}" for kind in self.task.types for prefix in "BI")]
            raise InputError(f"to learn from spans, a tagger needs its labels as tags: labels={tags}")
        all_words, all_tags, total, widened, crowded = [], [], 0, [], []
        targets = iter(data.targets)
        for batch in in_batches(data.columns, PREDICT_BATCH_SIZE):
            found, *edges = find_words(self.tokenizer, tf.constant(batch["text"], tf.string))
            rows = (np.split(each.numpy(), np.cumsum(found.counts)[:-1]) for each in edges)
            for encoded, starts, ends in zip(batch["text"], *rows, strict=True):
                text, spans = encoded.decode(errors="replace"), self.task.spans(next(targets))
                tagged = tags_of_words(spans, starts, ends)
                all_words.append(objects([text[start:end].encode() for start, end in zip(starts, ends, strict=True)]))
                all_tags.append(tagged.tags)
                total += len(spans)
                widened += [
                    f"{quoted(text[old.start : old.end])} to {quoted(text[new.start : new.end])}"
                    for old, new in tagged.widened
                ]
                crowded += [quoted(text[span.start : span.end]) for span in tagged.crowded]
        by_word = self.task.targets({"words": objects(all_words)}, all_tags)
        return dataclasses.replace(data, targets=by_word), (total, widened, crowded)

    def _piece_targets(self, words: Words, tags: tf.Tensor) -> tf.Tensor:
        """A word's tag goes to its first piece.

        In raw text BERT finds several words in "U.S." or "well-known". So that the model can tag those too, their
        first pieces get the tag that continues the word's.
        """
        by_meaning = {parse_tag(label): index for index, label in enumerate(self.labels)}
        continuing = [
            (by_meaning.get(tag._replace(prefix="I"), IGNORED) if tag.prefix in "BI" else IGNORED)
            if is_prefixed(label)
            else index
            for index, (label, tag) in enumerate(zip(self.labels, map(parse_tag, self.labels), strict=True))
        ]
        is_first = words.mark(tf.ones_like(tags))
        piece_tags = tf.gather(tf.pad(tags, [[1, 0]]), tf.cumsum(is_first))
        is_part = tf.scatter_nd(words.parts[:, None], tf.ones_like(words.parts), tf.shape(words.ids)) > 0
        return tf.where(is_first > 0, piece_tags, tf.where(is_part, tf.gather(continuing, piece_tags), IGNORED))


def group_entities(labels: Sequence[str], text: tf.Tensor, counts: tf.Tensor, words: dict[str, tf.Tensor]) -> Answers:
    """The twin of `find_entities` in the graph; a test holds the two equal.

    `counts` has the words of each text. `words` has their `tag`, `score`, `start` and `end`, end to end.
    """
    tags = list(map(parse_tag, labels))
    types = [tag.type.casefold() for tag in tags]
    tables = ([tag.prefix != "O" for tag in tags], [tag.opens for tag in tags], [tag.closes for tag in tags])
    inside, opens, closes = (tf.gather(table, words["tag"]) for table in tables)
    kind = tf.gather(list(map(types.index, types)), words["tag"])
    row, place = ragged.spread(counts)
    begins = inside & (opens | tf.roll(closes, 1, 0) | (kind != tf.roll(kind, 1, 0)) | (place == 0))

    first, members = ragged.indices(begins), ragged.indices(inside)
    entity = tf.gather(tf.cumsum(tf.cast(begins, tf.int32)) - 1, members)
    last = tf.math.unsorted_segment_max(members, entity, tf.size(first))
    row, start = tf.gather(row, first), tf.gather(words["start"], first)
    spans, end = cut_spans(text, row, start, tf.gather(words["end"], last))
    found = {
        "type": tf.gather([tag.type for tag in tags], tf.gather(words["tag"], first)),
        "entity": spans,
        "start": start,
        "end": end,
        "score": tf.math.unsorted_segment_mean(tf.gather(words["score"], members), entity, tf.size(first)),
    }
    count = tf.math.unsorted_segment_sum(tf.ones_like(row), row, tf.size(counts))
    return {"count": count, **{name: ragged.padded(values, count) for name, values in found.items()}}
