"""A tag for each word, from the word's first piece: named entities, parts of speech."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.data.batching import IGNORED, Features, in_length_groups, mapped, window_batches
from bert_tf.data.labels import label_id_lists
from bert_tf.data.texts import Columns, objects
from bert_tf.errors import InputError, RowError
from bert_tf.modeling.dropout import Dropout
from bert_tf.readers.cells import label_name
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tagging(WordTask):
    name = "tag"
    metrics = ("f1", "precision", "recall", "accuracy")
    listed = ("type", "entity", "start", "end", "score", "tags", "scores")
    has_classes = True
    words_signature = "tag_words"

    labels: list[str]
    document_context: bool = False  # The command line gives it a CoNLL file's documents whole.

    def labelled_columns(self, x: Any) -> Columns:
        if "words" not in (columns := self.columns(x)) and len(columns["text"]):
            raise InputError("tags belong to words, so give each text as a list of words")
        return {"words": next(iter(columns.values()))}

    def truths(self, columns: Columns, y: Sequence[Any]) -> np.ndarray:
        """Tags of any scheme, or their indices, become indices of the model's own."""
        rows = []
        for row, (words, tags) in enumerate(zip(columns["words"], y, strict=True)):
            if isinstance(tags, str | bytes) or not hasattr(tags, "__len__"):
                raise RowError(row, f"the tags must be a list with one for each word, not {tags!r:.40}")
            if len(tags) != len(words):
                raise RowError(row, f"there are {len(words)} words, but {len(tags)} tags")
            rows.append(retag(list(map(label_name, tags)), self.labels))
        return objects(label_id_lists(rows, self.labels))

    def report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        predicted = [
            tags[:count].tolist()
            for answers in model.answers_to(columns)
            for tags, count in zip(answers["tags"], answers["count"], strict=True)
        ]
        true = [[self.labels[index] for index in row] for row in truths]
        report = _entity_report(columns["words"], list(map(find_entities, true)), list(map(find_entities, predicted)))
        # In one scheme, so that two ways of writing the same entity agree.
        flat = [[tag for row in rows for tag in retag(row)] for rows in (true, predicted)]
        report.metrics["accuracy"] = float(np.mean(np.equal(flat[0], flat[1]))) if flat[0] else 0.0
        kinds = {label: parse_tag(label).type or label for label in {*self.labels, *flat[0], *flat[1]}}
        names = sorted(set(kinds.values()), key=lambda name: (name != OUTSIDE, name))
        ids = [np.array([names.index(kinds[tag]) for tag in tags], int) for tags in flat]
        return dataclasses.replace(report, confusion=count_confusion(ids[0], ids[1], names))

    def raw_text_report(self, model: Answerer, columns: Columns, truths: np.ndarray) -> Report:
        """Join the words with spaces, and have the model find them again, as it must in `serving_default`."""
        true, predicted = [], []
        for words, row in zip(columns["words"], truths, strict=True):
            starts = list(itertools.accumulate((len(word.decode(errors="replace")) + 1 for word in words), initial=0))
            entities = find_entities([self.labels[index] for index in row])
            true.append([Entity(kind, starts[first], starts[last + 1] - 2) for kind, first, last in entities])
        texts = objects([b" ".join(words) for words in columns["words"]])
        for answers in model.answers_to({"text": texts}):
            for count, *found in zip(*(answers[name] for name in ("count", "type", "start", "end")), strict=True):
                predicted.append(
                    [Entity(kind, start, end - 1) for kind, start, end in zip(*found, strict=True)][:count]
                )
        return _entity_report([text.decode(errors="replace") for text in texts], true, predicted)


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

        return window_batches(mapped(data.batches(_CHUNK_ROWS), windows), batch_size, shuffle_seed)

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
