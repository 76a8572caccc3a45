"""A tag for each word: named entities, parts of speech."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bert_tf.errors import InputError, RowError, listing, log, quoted
from bert_tf.readers.cells import label_name
from bert_tf.readers.entities import (
    OUTSIDE,
    Entity,
    Span,
    find_entities,
    is_prefixed,
    parse_spans,
    parse_tag,
    retag,
    tags_of_words,
)
from bert_tf.schema.inputs import Columns, Labels, Row, encode, objects, with_count
from bert_tf.schema.labels import discover_labels, label_id_lists, label_ids
from bert_tf.schema.metrics import Mistake, Report, class_score, count_confusion
from bert_tf.schema.task import CONFIDENCE, IDS_SIGNATURE, LabelTask, RowAnswer, WordTask

if TYPE_CHECKING:
    from bert_tf.readers.sources import Example
    from bert_tf.runtime.predictor import Predictor
    from bert_tf.tokenization.python_tokenizer import PythonTokenizer


_WORD = re.compile(r"[^\W_\u3400-\u9fff]+|\S")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tagging(LabelTask, WordTask):
    name = "tag"
    metrics = ("f1", "precision", "recall", "accuracy")
    device_output = "probabilities"
    activation = "softmax"
    confidence = CONFIDENCE
    listed = ("type", "entity", "start", "end", "score", "tags", "scores")
    has_classes = True
    description = "tagging"
    transformers_head = "ForTokenClassification"
    words_signature = "tag_words"
    per_token_signatures = (words_signature, IDS_SIGNATURE)
    distribution = "classes"

    document_context: bool = False  # The command line gives it a CoNLL file's documents whole.

    @classmethod
    def names_in(cls, label: list[str] | list[Span]) -> list[str]:
        return [each.type if isinstance(each, Span) else each for each in label]

    @classmethod
    def labels_for(
        cls, examples: "Sequence[Example]", given: Sequence[str], named: Sequence[str], stored: list[str]
    ) -> list[str]:
        found = discover_labels(name for example in examples for name in cls.names_in(example.label))
        if not isinstance(examples[0].texts, str) or any(map(is_prefixed, given)):
            return list(given) or _head_tags(found, stored)
        if not found:
            raise InputError("no row has a span, so there is nothing to learn")
        # These are the types of spans, which the head has as B- and I- tags.
        return _head_tags([f"B-{kind}" for kind in given or found if kind != OUTSIDE], [] if given else stored)

    def targets(self, columns: Columns, y: Labels) -> np.ndarray:
        """A list of words has a tag for each, in any scheme or as an index. A raw text has spans.

        Tags become indices of the model's own. Spans become `[start, end, index of the type]`, end to end.
        """
        if "text" in columns:
            return objects(
                [self._span_array(row, *pair) for row, pair in enumerate(zip(columns["text"], y, strict=True))]
            )
        rows = []
        for row, (words, tags) in enumerate(zip(columns["words"], y, strict=True)):
            if isinstance(tags, str | bytes) or not isinstance(tags, Collection):
                raise RowError(row, f"the tags must be a list with one for each word, not {tags!r:.40}")
            if len(tags) != len(words):
                raise RowError(row, f"there are {len(words)} words, but {len(tags)} tags")
            rows.append(retag(list(map(label_name, tags)), self.labels))
        return objects(label_id_lists(rows, self.labels))

    @functools.cached_property
    def types(self) -> list[str]:
        return list(dict.fromkeys(tag.type for tag in map(parse_tag, self.labels) if tag.prefix != "O"))

    def spans(self, target: np.ndarray) -> list[Span]:
        return [Span(start, end, self.types[kind]) for start, end, kind in target.reshape(-1, 3).tolist()]

    def repeated_input(self, texts: Any) -> Row:
        """With it, a corrected answer is a row to train on."""
        if isinstance(texts, str):
            return {"text": encode(texts).decode()}
        return {"words": [encode(word).decode() for word in texts]}

    def for_labels(self, columns: Columns, like: Columns | None) -> Columns:
        if like and "words" in like and "text" in columns:
            return self.columns([text.decode(errors="replace").split() for text in columns["text"]])
        if like and "text" in like and "words" in columns:
            return self.columns([b" ".join(words) for words in columns["words"]])
        return columns

    def label_of(self, answer: Row) -> list[str] | Row:
        return answer.get("tags", answer)  # On raw text, the answer is itself a list of spans.

    def claims(self, answer: Row) -> Iterable[Hashable]:
        if "tags" in answer:
            return enumerate(answer["tags"])
        return zip(answer["type"], answer["start"], answer["end"], strict=True)

    def items_in(self, answer: Row) -> set[Hashable]:
        return set(find_entities(answer["tags"]) if "tags" in answer else self.claims(answer))

    def gold_items(self, columns: Columns, targets: np.ndarray) -> list[set[Hashable]]:
        if "text" in columns:
            return [{(kind, start, end) for start, end, kind in self.spans(row)} for row in targets]
        return [set(find_entities([self.labels[index] for index in row])) for row in targets]

    def answer_row(self, tokenizer: "PythonTokenizer", signature: str, row: Row) -> RowAnswer:
        if signature == self.words_signature:
            words = yield from super().answer_row(tokenizer, signature, row)
            return words | self._rated(words["scores"][: words["count"]])
        ids, firsts, start, end = tokenizer.find_words(row["text"])
        words = yield from tokenizer.at_pieces(ids, firsts, self.max_length)
        entities = find_entities(words["tags"].tolist())
        edges = start[[each.first for each in entities]], end[[each.last for each in entities]]
        found = dict(zip(("entity", "start", "end"), tokenizer.cut_spans(row["text"], *edges), strict=True))
        scores = np.array([words["scores"][first : last + 1].mean() for _, first, last in entities], np.float32)
        types = np.array([each.type for each in entities], object)
        return with_count({"type": types, "score": scores, **found}) | self._rated(words["scores"])

    def _rated(self, scores: np.ndarray) -> Row:
        return {} if self.fallback_threshold is None else {CONFIDENCE: scores.min(initial=1)}

    def report(self, model: "Predictor", columns: Columns, targets: np.ndarray) -> Report:
        if "text" in columns:
            return self._span_report(model, columns["text"], list(map(self.spans, targets)))
        predicted = [
            tags[:count].tolist()
            for answers in model.answers_to(columns)
            for tags, count in zip(answers["tags"], answers["count"], strict=True)
        ]
        true = [[self.labels[index] for index in row] for row in targets]
        report = _entity_report(columns["words"], list(map(find_entities, true)), list(map(find_entities, predicted)))
        return self._with_words(report, true, predicted)

    def raw_text_report(self, model: "Predictor", columns: Columns, targets: np.ndarray) -> Report:
        """Join the words with spaces, and have the model find them again, as it must in `serving_default`."""
        if "text" in columns:
            return self.report(model, columns, targets)
        true = []
        for words, row in zip(columns["words"], targets, strict=True):
            starts = list(itertools.accumulate((len(word.decode(errors="replace")) + 1 for word in words), initial=0))
            entities = find_entities([self.labels[index] for index in row])
            true.append([Span(starts[first], starts[last + 1] - 1, kind) for kind, first, last in entities])
        return self._span_report(model, objects([b" ".join(words) for words in columns["words"]]), true)

    def _span_report(self, model: "Predictor", encoded: np.ndarray, true: list[list[Span]]) -> Report:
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


def _entity_report(rows: Sequence[str] | np.ndarray, true: list[list[Entity]], predicted: list[list[Entity]]) -> Report:
    """An entity counts if its type and both of its ends are right. A row is a list of words, or a text."""

    def spelt(row: str | np.ndarray, entities: set[Entity]) -> list[str]:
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


def _head_tags(found: list[str], stored: list[str]) -> list[str]:
    with contextlib.suppress(InputError):
        label_ids(retag(found, stored), stored)
        return stored
    if all(map(str.isdecimal, found)):
        raise InputError("the tags are numbers; name them in order, as in --labels O,B-PER,I-PER")
    plain = [tag for tag in found if not is_prefixed(tag) and tag.upper() != OUTSIDE]
    kinds = discover_labels(parse_tag(tag).type for tag in found if is_prefixed(tag))
    if kinds and plain:
        log.warning("These tags lack B- or I-, so each of their words stands alone: %s", listing(plain))
    outside = [OUTSIDE] if kinds or len(plain) < len(found) else []
    return [*outside, *plain, *(prefix + (kind and f"-{kind}") for kind in kinds for prefix in "BI")]
