"""Each signature of a SavedModel, for one row, around the flatbuffer.

The flatbuffer has a task's logic from token ids on. What is here needs the text, or spans several windows.
"""

import itertools
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np

from bert_tf.data.answers import Arrays
from bert_tf.data.tags import find_entities
from bert_tf.lite.tokens import LiteTokenizer, truncated, windows
from bert_tf.tokenization.limits import EXCLUDED, MAX_OVERLAP, MAX_QUESTION_TOKENS, MAX_READ_BYTES

Graph = Callable[[list[int], list[int]], Arrays]  # From a row's token ids and segment ids. Outputs have no batch axis.


class RowAnswers:
    def __init__(self, graph: Graph, tokenizer: LiteTokenizer, settings: dict[str, Any]) -> None:
        self._graph, self._tokenizer, self._settings = graph, tokenizer, settings
        self._max_length = settings["max_length"]

    def signatures(self) -> dict[str, Callable[..., dict[str, Any]]]:
        own: dict[str, dict[str, Callable[..., dict[str, Any]]]] = {
            "tag": {"serving_default": self._entities, "tag_words": self._given_words},
            "features": {"serving_default": self._features, "word_features": self._given_words},
            "qa": {"serving_default": self._answer},
            "choice": {"serving_default": self._choose},
            "fill_mask": {"serving_default": self._fill},
        }
        shared: dict[str, Callable[..., dict[str, Any]]] = {
            "serving_default": self._whole,
            "tokenize": self._tokenize,
            "from_ids": self._from_ids,
        }
        return shared | own.get(self._settings["task"], {})

    def _tokenize(self, text: bytes) -> dict[str, Any]:
        pieces = self._tokenizer.pieces(text)
        start, end = np.array([(0, 0), *pieces.offsets, (0, 0)], np.int32).T
        token_ids = np.array(self._tokenizer.row(pieces.ids)[0], np.int32)
        return {"token_ids": token_ids, "start": start, "end": end, "length": np.int32(len(token_ids))}

    def _from_ids(self, token_ids: np.ndarray, length: int, segment_ids: np.ndarray | None = None) -> dict[str, Any]:
        segment_ids = np.zeros_like(token_ids) if segment_ids is None else segment_ids
        outputs = self._graph(token_ids[:length].tolist(), segment_ids[:length].tolist())
        return {name: values for name, values in outputs.items() if name != "span"}

    def _whole(self, text: bytes, text_pair: bytes | None = None) -> dict[str, Any]:
        texts = [text] if text_pair is None else [text, text_pair]
        return self._cut_to_fit(texts, [self._tokenizer.pieces(each[:MAX_READ_BYTES]).ids for each in texts])

    def _cut_to_fit(self, texts: list[bytes], segments: list[list[int]]) -> dict[str, Any]:
        kept = truncated(segments, self._max_length)
        is_cut = kept != segments or max(map(len, texts)) > MAX_READ_BYTES
        return self._graph(*self._tokenizer.row(*kept)) | {"truncated": is_cut}

    def _fill(self, text: bytes) -> dict[str, Any]:
        parts = text[:MAX_READ_BYTES].split(self._tokenizer.mask_token.encode())
        ids = [token for part in parts for token in (self._settings["mask_id"], *self._tokenizer.pieces(part).ids)]
        return self._cut_to_fit([text], [ids[1:]])

    def _choose(self, context: bytes, choices: np.ndarray, choice_count: int) -> dict[str, Any]:
        pairs = [self._whole(context, choice) for choice in choices[:choice_count]]
        scores = np.array([pair["score"] for pair in pairs])
        weights = np.exp(scores - scores.max())
        return {
            "choice": np.int32(scores.argmax()),
            "probabilities": weights / weights.sum(),
            "count": np.int32(len(pairs)),
            "truncated": any(pair["truncated"] for pair in pairs),
        }

    def _answer(self, question: bytes, context: bytes) -> dict[str, Any]:
        asked, pieces = self._tokenizer.pieces(question[:MAX_READ_BYTES]).ids, self._tokenizer.pieces(context)
        kept, ids = asked[: min(MAX_QUESTION_TOKENS, (self._max_length - 3) // 2)], pieces.ids
        room = self._max_length - 3 - len(kept)
        cut = [window.pieces for window in windows(len(ids), room, min(room // 2, MAX_OVERLAP))]
        spans = np.array([self._graph(*self._tokenizer.row(kept, ids[each.start : each.stop]))["span"] for each in cut])
        first, last, score, null_score, normalizer = spans[best := spans[:, 2].argmax()]
        margin, threshold = spans[:, 3].min() - score, self._settings["no_answer_threshold"]
        is_answered = score > EXCLUDED / 2 and (threshold is None or margin <= np.float32(threshold))
        start = end = 0
        if is_answered:
            shift, offsets = cut[best].start - len(kept) - 2, pieces.offsets
            start, end = offsets[shift + int(first)][0], offsets[shift + int(last)][1]
        found = _cut(context, [(start, end)])
        return {
            **{name: values[0] for name, values in zip(("answer", "start", "end"), found, strict=True)},
            "score": np.exp((score if is_answered else null_score) - normalizer),
            "no_answer_margin": min(margin, np.float32(-EXCLUDED / 4)),
            "truncated": kept != asked or len(question) > MAX_READ_BYTES,
        }

    def _given_words(self, words: np.ndarray, length: int) -> dict[str, Any]:
        parts = [self._tokenizer.pieces(word).ids or [self._tokenizer.unk_id] for word in words[:length]]
        firsts = np.cumsum([0, *map(len, parts)])[:-1]
        return _counted(self._per_piece([token for part in parts for token in part], firsts))

    def _features(self, text: bytes) -> dict[str, Any]:
        outputs, spans = self._found_words(text, self._settings["unit"] == "token")
        return _counted(outputs | dict(zip(("words", "start", "end"), _cut(text, spans), strict=True)))

    def _entities(self, text: bytes) -> dict[str, Any]:
        words, spans = self._found_words(text, per_piece=False)
        entities = find_entities(words["tags"].tolist())
        found = _cut(text, [(spans[first][0], spans[last][1]) for _, first, last in entities])
        scores = [words["scores"][first : last + 1].mean() for _, first, last in entities]
        described = {"type": np.array([each.type for each in entities], object), "score": np.array(scores, np.float32)}
        return _counted(described | dict(zip(("entity", "start", "end"), found, strict=True)))

    def _found_words(self, text: bytes, per_piece: bool) -> tuple[Arrays, list[tuple[int, int]]]:
        pieces = self._tokenizer.pieces(text)
        offsets, words = pieces.offsets, range(len(pieces)) if per_piece else pieces.word_ids
        bounds = [*np.flatnonzero(np.diff(np.array(words, int), prepend=-1)), len(pieces)]
        spans = [(offsets[first][0], offsets[end - 1][1]) for first, end in itertools.pairwise(bounds)]
        return self._per_piece(pieces.ids, np.array(bounds[:-1], int)), spans

    def _per_piece(self, ids: list[int], wanted: np.ndarray) -> Arrays:
        """The graph's outputs at the wanted pieces, each from the window that owns it."""
        room, parts = self._max_length - 2, []
        for pieces, owned in windows(len(ids), room, min(room // 4, MAX_OVERLAP)):
            outputs = self._graph(*self._tokenizer.row(ids[pieces.start : pieces.stop]))
            columns = wanted[slice(*np.searchsorted(wanted, [owned.start, owned.stop]))] - pieces.start + 1
            parts.append({name: values[columns] for name, values in outputs.items() if values.ndim})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _cut(text: bytes, spans: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The spans' texts, starts and ends. An uncased vocabulary leaves trailing combining marks out of its offsets."""
    characters, whole = text.decode(errors="replace"), []
    for start, end in spans:
        while start < end < len(characters) and unicodedata.category(characters[end])[0] == "M":
            end += 1
        whole.append((start, end))
    starts, ends = np.array(whole, np.int32).reshape(-1, 2).T
    return np.array([characters[start:end] for start, end in whole], object), starts, ends


def _counted(lists: Arrays) -> dict[str, Any]:
    """As in a SavedModel, an empty list is one filler wide."""
    count = len(next(iter(lists.values())))
    fillers = {
        name: np.full((1, *values.shape[1:]), "" if values.dtype == object else 0, values.dtype)
        for name, values in lists.items()
    }
    return (lists if count else fillers) | {"count": np.int32(count)}
