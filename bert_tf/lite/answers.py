"""Each signature of a SavedModel, for one row, around the flatbuffer.

The flatbuffer has a task's logic from token ids on. What is here needs the text, or spans several windows.
Each function yields, once, the rows of tokens that it needs answered, so that they can run beside those of others.
"""

from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from bert_tf.data.answers import Arrays
from bert_tf.errors import InputError
from bert_tf.lite.long_texts import all_pieces, cut_spans
from bert_tf.lite.tokens import LiteTokenizer, Tokens, truncated, windows
from bert_tf.readers.tags import find_entities
from bert_tf.tokenization.limits import EXCLUDED, MAX_OVERLAP, MAX_QUESTION_TOKENS, MAX_READ_BYTES

_WORD_BYTES = 2**16  # A given word that is longer is read as a text would be.

Asking = Generator[list[Tokens], list[Arrays], Any]  # The outputs that it is sent have no batch axis.


class RowAnswers:
    def __init__(self, tokenizer: LiteTokenizer, settings: dict[str, Any]) -> None:
        self._tokenizer, self._settings = tokenizer, settings
        self._max_length = settings["max_length"]

    def signatures(self) -> dict[str, Callable[..., Asking]]:
        own: dict[str, dict[str, Callable[..., Asking]]] = {
            "tag": {"serving_default": self._entities, "tag_words": self._given_words},
            "features": {"serving_default": self._features, "word_features": self._given_words},
            "qa": {"serving_default": self._answer},
            "choice": {"serving_default": self._choose},
            "fill_mask": {"serving_default": self._fill},
        }
        shared: dict[str, Callable[..., Asking]] = {
            "serving_default": self._whole,
            "tokenize": self._tokenize,
            "from_ids": self._from_ids,
        }
        return shared | own.get(self._settings["task"], {})

    def _tokenize(self, text: bytes) -> Asking:
        yield []
        pieces = all_pieces(self._tokenizer, text)
        start, end = (np.concatenate([[0], each, [0]], dtype=np.int32) for each in (pieces.start, pieces.end))
        token_ids = np.array(self._tokenizer.row(pieces.ids.tolist())[0], np.int32)
        return {"token_ids": token_ids, "start": start, "end": end, "length": np.int32(len(token_ids))}

    def _from_ids(self, token_ids: np.ndarray, length: int, segment_ids: np.ndarray | None = None) -> Asking:
        segment_ids = np.zeros_like(token_ids) if segment_ids is None else segment_ids
        if not 1 <= length <= len(token_ids) == len(segment_ids):
            raise InputError("each row needs a length from 1 to its width, and a segment id for each token id")
        tokens, segments = token_ids[:length].tolist(), segment_ids[:length].tolist()
        if min(tokens) < 0 or max(tokens) >= self._tokenizer.size or not set(segments) <= {0, 1}:
            raise InputError(f"token ids must be from 0 to {self._tokenizer.size - 1}, and segment ids 0 or 1")
        [outputs] = yield [(tokens, segments)]
        return {name: values for name, values in outputs.items() if name != "span"}

    def _whole(self, text: bytes, text_pair: bytes | None = None) -> Asking:
        row, is_cut = self._cut_to_fit([text] if text_pair is None else [text, text_pair])
        [outputs] = yield [row]
        return outputs | {"truncated": is_cut}

    def _cut_to_fit(self, texts: list[bytes], segments: list[list[int]] | None = None) -> tuple[Tokens, bool]:
        segments = segments or list(map(self._start, texts))
        kept = truncated(segments, self._max_length)
        return self._tokenizer.row(*kept), kept != segments or max(map(len, texts)) > MAX_READ_BYTES

    def _start(self, text: bytes) -> list[int]:
        return self._tokenizer.pieces(text[:MAX_READ_BYTES]).ids

    def _fill(self, text: bytes) -> Asking:
        parts = text[:MAX_READ_BYTES].split(self._tokenizer.mask_token.encode())
        ids = [token for part in parts for token in (self._settings["mask_id"], *self._tokenizer.pieces(part).ids)]
        row, is_cut = self._cut_to_fit([text], [ids[1:]])
        [outputs] = yield [row]
        return outputs | {"truncated": is_cut}

    def _choose(self, context: bytes, choices: np.ndarray, choice_count: int) -> Asking:
        first = self._start(context)
        pairs = [
            self._cut_to_fit([context, choice], [first, self._start(choice)])
            for choice in choices[: max(choice_count, 0)]
        ]
        outputs = yield [row for row, _ in pairs]
        scores = np.array([each["score"] for each in outputs], np.float32)
        weights = np.exp(scores - scores.max(initial=-np.inf))
        return _counted({"probabilities": weights / weights.sum()}) | {
            "choice": np.int32(scores.argmax() if pairs else -1),
            "truncated": any(is_cut for _, is_cut in pairs),
        }

    def _answer(self, question: bytes, context: bytes) -> Asking:
        asked, pieces = self._start(question), all_pieces(self._tokenizer, context)
        kept, ids = asked[: min(MAX_QUESTION_TOKENS, (self._max_length - 3) // 2)], pieces.ids
        room = self._max_length - 3 - len(kept)
        cut = [window.pieces for window in windows(len(ids), room, min(room // 2, MAX_OVERLAP))]
        outputs = yield [self._tokenizer.row(kept, ids[each.start : each.stop].tolist()) for each in cut]
        spans = np.array([each["span"] for each in outputs])
        first, last, score, null_score, normalizer = spans[best := spans[:, 2].argmax()]
        margin, threshold = spans[:, 3].min() - score, self._settings["no_answer_threshold"]
        is_answered = score > EXCLUDED / 2 and (threshold is None or margin <= np.float32(threshold))
        start = end = 0
        if is_answered:
            shift = cut[best].start - len(kept) - 2
            start, end = pieces.start[shift + int(first)], pieces.end[shift + int(last)]
        found = cut_spans(context, np.array([start]), np.array([end]))
        return {
            **{name: values[0] for name, values in zip(("answer", "start", "end"), found, strict=True)},
            "score": np.exp((score if is_answered else null_score) - normalizer),
            "no_answer_margin": min(margin, np.float32(-EXCLUDED / 4)),
            "truncated": kept != asked or len(question) > MAX_READ_BYTES,
        }

    def _given_words(self, words: np.ndarray, length: int) -> Asking:
        ids, firsts = list[int](), []
        for word in words[: max(length, 0)]:
            firsts.append(len(ids))
            pieces = self._start(word) if len(word) <= _WORD_BYTES else all_pieces(self._tokenizer, word).ids.tolist()
            ids += pieces or [self._tokenizer.unk_id]
        return _counted((yield from self._per_piece(np.array(ids, np.int32), np.array(firsts, int))))

    def _features(self, text: bytes) -> Asking:
        outputs, start, end = yield from self._found_words(text, self._settings["unit"] == "token")
        return _counted(outputs | dict(zip(("words", "start", "end"), cut_spans(text, start, end), strict=True)))

    def _entities(self, text: bytes) -> Asking:
        words, start, end = yield from self._found_words(text, per_piece=False)
        entities = find_entities(words["tags"].tolist())
        found = cut_spans(text, start[[each.first for each in entities]], end[[each.last for each in entities]])
        scores = [words["scores"][first : last + 1].mean() for _, first, last in entities]
        described = {"type": np.array([each.type for each in entities], object), "score": np.array(scores, np.float32)}
        return _counted(described | dict(zip(("entity", "start", "end"), found, strict=True)))

    def _found_words(self, text: bytes, per_piece: bool) -> Asking:
        pieces = all_pieces(self._tokenizer, text)
        firsts = np.flatnonzero(pieces.starts_word | per_piece)
        lasts = np.append(firsts, len(pieces.ids))[1:] - 1
        return (yield from self._per_piece(pieces.ids, firsts)), pieces.start[firsts], pieces.end[lasts]

    def _per_piece(self, ids: np.ndarray, wanted: np.ndarray) -> Asking:
        """The graph's outputs at the wanted pieces, each from the window that owns it."""
        room, parts = self._max_length - 2, []
        cut = list(windows(len(ids), room, min(room // 4, MAX_OVERLAP)))
        answered = yield [self._tokenizer.row(ids[pieces.start : pieces.stop].tolist()) for pieces, _ in cut]
        for (pieces, owned), outputs in zip(cut, answered, strict=True):
            columns = wanted[slice(*np.searchsorted(wanted, [owned.start, owned.stop]))] - pieces.start + 1
            parts.append({name: values[columns] for name, values in outputs.items() if values.ndim})
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _counted(lists: Arrays) -> dict[str, Any]:
    """As in a SavedModel, an empty list is one filler wide."""
    count = len(next(iter(lists.values())))
    fillers = {
        name: np.full((1, *values.shape[1:]), "" if values.dtype == object else 0, values.dtype)
        for name, values in lists.items()
    }
    return (lists if count else fillers) | {"count": np.int32(count)}
