"""A tag for each word, from the word's first piece: named entities, parts of speech."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from absl import logging

from bert_tf.data import ragged
from bert_tf.data.batching import IGNORED, Features, in_length_groups, mapped, window_batches
from bert_tf.data.labelled import Labelled
from bert_tf.data.labels import label_id_lists
from bert_tf.data.texts import PREDICT_BATCH_SIZE, Columns, encode, in_batches, objects
from bert_tf.errors import InputError, RowError, listing, quoted
from bert_tf.modeling.dropout import Dropout
from bert_tf.readers.cells import label_name
from bert_tf.readers.spans import Span, parse_spans, tags_of_words
from bert_tf.readers.tags import OUTSIDE, Entity, find_entities, is_prefixed, parse_tag, retag
from bert_tf.tasks.answering import Answerer
from bert_tf.tasks.entities import group_entities
from bert_tf.tasks.fitting import Data
from bert_tf.tasks.label_model import LabelModel
from bert_tf.tasks.reports import Mistake, Report, class_score, count_confusion
from bert_tf.tasks.task import Answers
from bert_tf.tasks.word_task import WordTask
from bert_tf.tokenization.words import Words, WordWindows, find_words, given_words
from bert_tf.training.losses import token_crossentropy

_CHUNK_ROWS = 32
_WORD = re.compile(r"[^\W_\u3400-\u9fff]+|\S")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tagging(WordTask):
    name = "tag"
    metrics = ("f1", "precision", "recall", "accuracy")
    listed = ("type", "entity", "start", "end", "score", "tags", "scores")
    has_classes = True
    words_signature = "tag_words"

    labels: list[str]
    document_context: bool = False  # The command line gives it a CoNLL file's documents whole.

    def truths(self, columns: Columns, y: Sequence[Any]) -> np.ndarray:
        """A list of words has a tag for each, in any scheme or as an index. A raw text has spans.

        Tags become indices of the model's own. Spans become `[start, end, index of the type]`, end to end.
        """
        if "text" in columns:
            return objects(
                [self._span_array(row, *pair) for row, pair in enumerate(zip(columns["text"], y, strict=True))]
            )
        rows = []
        for row, (words, tags) in enumerate(zip(columns["words"], y, strict=True)):
            if isinstance(tags, str | bytes) or not hasattr(tags, "__len__"):
                raise RowError(row, f"the tags must be a list with one for each word, not {tags!r:.40}")
            if len(tags) != len(words):
                raise RowError(row, f"there are {len(words)} words, but {len(tags)} tags")
            rows.append(retag(list(map(label_name, tags)), self.labels))
        return objects(label_id_lists(rows, self.labels))

    @functools.cached_property
    def types(self) -> list[str]:
        return list(dict.fromkeys(tag.type for tag in map(parse_tag, self.labels) if tag.prefix != "O"))

    def spans(self, truth: np.ndarray) -> list[Span]:
        return [Span(start, end, self.types[kind]) for start, end, kind in truth.reshape(-1, 3).tolist()]

    def repeated_input(self, texts: str | list[str]) -> dict[str, Any]:
        """With it, a corrected answer is a row to train on."""
        if isinstance(texts, str):
            return {"text": encode(texts).decode()}
        return {"words": [encode(word).decode() for word in texts]}

    def report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        if "text" in columns:
            return self._span_report(model, columns["text"], list(map(self.spans, truths)))
        predicted = [
            tags[:count].tolist()
            for answers in model.answers_to(columns)
            for tags, count in zip(answers["tags"], answers["count"], strict=True)
        ]
        true = [[self.labels[index] for index in row] for row in truths]
        report = _entity_report(columns["words"], list(map(find_entities, true)), list(map(find_entities, predicted)))
        return self._with_words(report, true, predicted)

    def raw_text_report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        """Join the words with spaces, and have the model find them again, as it must in `serving_default`."""
        if "text" in columns:
            return self.report(model, columns, truths)
        true = []
        for words, row in zip(columns["words"], truths, strict=True):
            starts = list(itertools.accumulate((len(word.decode(errors="replace")) + 1 for word in words), initial=0))
            entities = find_entities([self.labels[index] for index in row])
            true.append([Span(starts[first], starts[last + 1] - 1, kind) for kind, first, last in entities])
        return self._span_report(model, objects([b" ".join(words) for words in columns["words"]]), true)

    def _span_report(self, model: Answerer, encoded: np.ndarray, true: list[list[Span]]) -> Report:
        predicted = [
            list(itertools.starmap(Span, zip(*found, strict=True)))[:count]
            for answers in model.answers_to({"text": encoded})
            for count, *found in zip(*(answers[name] for name in ("count", "start", "end", "type")), strict=True)
        ]
        texts = [text.decode(errors="replace") for text in encoded]
        entities = (
            [[Entity(kind, start, end - 1) for start, end, kind in row] for row in rows] for rows in (true, predicted)
        )
        # An export has no tokenizer at hand, so the words that `accuracy` counts are found here.
        words = [np.reshape([word.span() for word in _WORD.finditer(text)], (-1, 2)).T for text in texts]
        tags = (
            [tags_of_words(row, *edges).tags for row, edges in zip(rows, words, strict=True)]
            for rows in (true, predicted)
        )
        return self._with_words(_entity_report(texts, *entities), *tags)

    def _with_words(self, report: Report, true: list[list[str]], predicted: list[list[str]]) -> Report:
        """Add the accuracy and the confusions, in one scheme, so that two ways of writing the same entity agree."""
        flat = [[tag for row in rows for tag in retag(row)] for rows in (true, predicted)]
        report.metrics["accuracy"] = float(np.mean(np.equal(flat[0], flat[1]))) if flat[0] else 0.0
        kinds = {label: parse_tag(label).type or label for label in {*self.labels, *flat[0], *flat[1]}}
        names = sorted(set(kinds.values()), key=lambda name: (name != OUTSIDE, name))
        ids = [np.array([names.index(kinds[tag]) for tag in tags], int) for tags in flat]
        return dataclasses.replace(report, confusion=count_confusion(ids[0], ids[1], names))

    def _span_array(self, row: int, text: bytes, spans: object) -> np.ndarray:
        try:
            found = parse_spans(spans, text.decode(errors="replace"))
        except InputError as error:
            raise RowError(row, str(error)) from None
        index = {kind.casefold(): at for at, kind in enumerate(self.types)} | {
            kind: at for at, kind in enumerate(self.types)
        }
        for span in found:
            if span.type not in index and span.type.casefold() not in index:
                raise RowError(row, f"the type {quoted(span.type)} is not one of: {listing(self.types)}")
        return np.array(
            [(start, end, index.get(kind, index[kind.casefold()])) for start, end, kind in found], np.int32
        ).ravel()


def _entity_report(rows: Sequence[Any] | np.ndarray, true: list[list[Entity]], predicted: list[list[Entity]]) -> Report:
    """An entity counts if its type and both of its ends are right. A row is a list of words, or a text."""

    def spelt(row: Any, entities: set[Entity]) -> list[str]:
        parts = [(kind, row[first : last + 1]) for kind, first, last in sorted(entities, key=lambda found: found.first)]
        return [
            f"{kind}: {part if isinstance(part, str) else b' '.join(part).decode(errors='replace')}"
            for kind, part in parts
        ]

    hits, actual, guessed = (collections.Counter[str]() for _ in range(3))
    mistakes = []
    for index, (row, gold, found) in enumerate(zip(rows, map(set, true), map(set, predicted), strict=True)):
        for counter, entities in ((hits, gold & found), (actual, gold), (guessed, found)):
            counter.update(entity.type for entity in entities)
        if gold != found:
            mistakes.append(Mistake(index, spelt(row, gold - found), spelt(row, found - gold), len(gold ^ found)))
    overall = class_score(hits.total(), actual.total(), guessed.total())
    metrics = {"f1": overall.f1, "precision": overall.precision, "recall": overall.recall, "examples": len(rows)}
    classes = {kind: class_score(hits[kind], actual[kind], guessed[kind]) for kind in sorted(actual | guessed)}
    return Report(metrics, mistakes, classes)


@keras.saving.register_keras_serializable(package="bert_tf")
class TokenTagger(LabelModel):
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
    transformers_head = "ForTokenClassification"
    has_token_targets = has_padded_targets = True
    description = "tagging"

    def call(self, inputs: Features, training: bool = False, dropout: Dropout | None = None) -> tf.Tensor:
        """From the tokenizer's output to logits, `[batch, length, labels]`."""
        dropout = dropout or self.encoder.new_dropout(training)
        hidden = self._classifier_dropout(self.encoder(inputs, dropout=dropout)["sequence_output"], dropout)
        return tf.cast(self.classifier.on_grid(hidden), tf.float32)

    def answer(self, text: tf.Tensor) -> Answers:  # type: ignore[override]
        words, start, end = find_words(self.tokenizer, text)
        tag, score = self._best_tags(WordWindows(self.tokenizer, words, self.max_length).features)
        return group_entities(self.labels, text, words.counts, {"tag": tag, "score": score, "start": start, "end": end})

    def tag_words(self, words: tf.Tensor, length: tf.Tensor) -> Answers:
        given = given_words(self.tokenizer, words, length)
        return self._tags(WordWindows(self.tokenizer, given, self.max_length).features, given.counts)

    def answer_from_tokens(self, features: Features) -> Answers:
        """A tag for every token."""
        mask = features["padding_mask"]
        return self._tags(features | {"wanted": mask}, ragged.count_true(mask)) | {"truncated": features["truncated"]}

    def signatures(self) -> dict[str, Callable[..., Answers]]:
        return super().signatures() | {Tagging.words_signature: self.tag_words}

    def compile(self, optimizer: Any = None, loss: Any = None, **kwargs: Any) -> None:
        """Losses and metrics get `[batch, length]` tag indices, which are -1 where a token has no tag, and logits."""
        super().compile(optimizer=optimizer, loss=loss or token_crossentropy, **kwargs)

    def token_batches(self, data: Data, batch_size: int, shuffle_seed: int | None) -> tf.data.Dataset:
        def windows(inputs: dict[str, tf.Tensor], tags: tf.Tensor, *weights: tf.Tensor) -> tuple[Any, ...]:
            words = given_words(self.tokenizer, **inputs)
            cut = WordWindows(self.tokenizer, words, self.max_length)
            targets = cut.place(self._piece_targets(words, ragged.real_cells(tags, words.counts)[0]) - IGNORED)
            return (cut.features, targets + IGNORED, *(tf.gather(values, cut.windows.row) for values in weights))

        if "text" in data.columns:
            data, _ = self._as_words(data.held())
        return window_batches(mapped(data.batches(_CHUNK_ROWS), windows), batch_size, shuffle_seed)

    def _prepare_for(self, data: Data) -> None:
        if "text" not in data.columns:
            return
        _, (total, widened, crowded) = self._as_words(data.held())
        report = logging.warning if widened else logging.info
        examples = f", such as {listing(widened, 3)}" if widened else ""
        report("%d of %d spans had to be widened to the edges of words%s.", len(widened), total, examples)
        if crowded:
            logging.warning(
                "%d spans share a word with the span before, which keeps it: %s.", len(crowded), listing(crowded, 3)
            )

    def _as_words(self, data: Labelled) -> tuple[Labelled, tuple[int, list[str], list[str]]]:
        """Raw texts and their spans, as the words that `answer` would find and their tags.

        Also returns the number of spans, those that start or end inside a word, and those that lose a word to another.
        """
        if not any(map(is_prefixed, self.labels)) or OUTSIDE not in map(str.upper, self.labels):
            tags = [OUTSIDE, *(f"{prefix}-{kind}" for kind in self.task.types for prefix in "BI")]
            raise InputError(f"to learn from spans, a tagger needs its labels as tags: labels={tags}")
        all_words, all_tags, total, widened, crowded = [], [], 0, [], []
        truths = iter(data.truths)
        for batch in in_batches(data.columns, PREDICT_BATCH_SIZE):
            found, *edges = find_words(self.tokenizer, tf.constant(batch["text"], tf.string))
            rows = (np.split(each.numpy(), np.cumsum(found.counts)[:-1]) for each in edges)
            for encoded, starts, ends in zip(batch["text"], *rows, strict=True):
                text, spans = encoded.decode(errors="replace"), self.task.spans(next(truths))
                tagged = tags_of_words(spans, starts, ends)
                all_words.append(objects([text[start:end].encode() for start, end in zip(starts, ends, strict=True)]))
                all_tags.append(tagged.tags)
                total += len(spans)
                widened += [
                    f"{quoted(text[old.start : old.end])} to {quoted(text[new.start : new.end])}"
                    for old, new in tagged.widened
                ]
                crowded += [quoted(text[span.start : span.end]) for span in tagged.crowded]
        columns = {"words": objects(all_words)}
        return Labelled(columns, self.task.truths(columns, all_tags), data.weights), (total, widened, crowded)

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
        piece_tags = tf.gather(tags, tf.cumsum(is_first) - 1)
        is_suffix = tf.gather([token.startswith("##") for token in self.tokenizer.vocabulary], words.ids)
        return tf.where(is_first > 0, piece_tags, tf.where(is_suffix, IGNORED, tf.gather(continuing, piece_tags)))

    def _tags(self, features: Features, counts: tf.Tensor) -> Answers:
        tag, score = self._best_tags(features)
        return {
            "tags": ragged.padded_names(self.labels, tag, counts),
            "scores": ragged.padded(score, counts),
            "count": counts,
        }

    def _best_tags(self, features: Features) -> tuple[tf.Tensor, tf.Tensor]:
        """For each wanted token, the likeliest tag and its probability."""

        def best(group: Features) -> tf.Tensor:
            hidden = tf.gather_nd(self.encoder(group)["sequence_output"], tf.where(group["wanted"]))
            probabilities = tf.nn.softmax(self.classifier(hidden))
            return tf.stack([tf.cast(tf.argmax(probabilities, 1), tf.float32), tf.reduce_max(probabilities, 1)], axis=1)

        tag, score = tf.unstack(in_length_groups(best, features, 2), axis=1)
        return tf.cast(tag, tf.int32), score
