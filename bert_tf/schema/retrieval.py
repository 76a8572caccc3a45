"""Queries, each with a passage that answers it and perhaps one that does not; and how well a model ranks passages."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np

from bert_tf.errors import InputError, RowError
from bert_tf.readers import column_names
from bert_tf.readers.column_names import key
from bert_tf.schema.inputs import Columns, Inputs, equally_long, note_ignored, objects, strings
from bert_tf.schema.labels import LabelledData
from bert_tf.schema.metrics import Mistake, Report

QUERY, POSITIVE, NEGATIVE = _TITLES = column_names.RETRIEVAL
METRICS = ("ndcg_at_10", "mrr", "recall_at_1", "recall_at_10")
RERANKED = 20  # Passages for each query. A reranker reads every pair, so it cannot be given them all.
_BLOCK_SCORES = 2**22


def retrieval_data(x: Inputs, weights: np.ndarray | None) -> LabelledData | None:
    """If `x` is a table, or a list of records, with the columns `query` and `positive`."""
    if isinstance(x, list) and x and isinstance(x[0], Mapping):
        x = {name: [row.get(name) for row in x] for name in dict.fromkeys(itertools.chain(*x))}
    if not (isinstance(x, Mapping) or hasattr(x, "columns")):
        return None
    table = cast(Mapping[str, Any], x)
    titles = {key(str(title)): title for title in table}
    found = {
        name: titles[min(known)]
        for name, groups in _TITLES.items()
        for group in groups[::-1]
        if (known := group & titles.keys())
    }
    if QUERY not in found or POSITIVE not in found:
        return None
    note_ignored(table, list(found.values()))
    columns = {name: strings(table[found[name]], name) for name in (QUERY, POSITIVE)}
    if NEGATIVE in found:  # A row may have none, which pandas holds as NaN or NA.
        cells = table[found[NEGATIVE]]
        texts = ["" if not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>") else cell for cell in cells]
        columns[NEGATIVE] = strings(texts, NEGATIVE)
    for name in (QUERY, POSITIVE):
        if blank := [row for row, text in enumerate(columns[name]) if not text.strip()]:
            raise RowError(blank[0], f"the {name} is empty")
    return LabelledData(equally_long(columns), np.zeros(len(columns[QUERY]), np.float32), weights)


class Collection:
    """The distinct queries and passages of the rows. A query's positives, from all its rows, are the relevant ones."""

    def __init__(self, columns: Columns) -> None:
        queries, passages = dict[bytes, int](), dict[bytes, int]()
        self.first_rows: list[int] = []
        self.relevant: list[set[int]] = []
        self.named: list[set[int]] = []  # With its negatives.
        for row, query in enumerate(columns[QUERY]):
            if (number := queries.setdefault(query, len(queries))) == len(self.relevant):
                self.first_rows.append(row)
                self.relevant.append(set())
                self.named.append(set())
            texts = [columns[name][row] for name in (POSITIVE, NEGATIVE) if name in columns]
            found = [passages.setdefault(text, len(passages)) for text in texts if text]
            self.relevant[number].add(found[0])
            self.named[number].update(found)
        if len(passages) < 2:
            raise InputError("ranking needs two or more different passages")
        self.queries, self.passages = objects(list(queries)), objects(list(passages))

    def searched(self, scores_for: Callable[[slice], np.ndarray]) -> Report:
        """Each query ranks all the passages. `scores_for` gives `[queries, passages]` for some queries."""
        size, everything = max(_BLOCK_SCORES // len(self.passages), 1), np.arange(len(self.passages))
        blocks = (scores_for(slice(start, start + size)) for start in range(0, len(self.queries), size))
        return self._report((everything, scores) for block in blocks for scores in block)

    def reranked(self, scores_for: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Report:
        """Each query ranks its own passages among others, which are drawn alike every time."""
        draw, count, candidates = np.random.default_rng(0), len(self.passages), []
        for own in self.named:
            others = [each for each in draw.choice(count, min(RERANKED, count), replace=False) if each not in own]
            candidates.append(np.array([*sorted(own), *others[: max(RERANKED - len(own), 0)]]))
        sizes = list(map(len, candidates))
        scores = scores_for(self.queries.repeat(sizes), self.passages[np.concatenate(candidates)])
        return self._report(zip(candidates, np.split(scores, np.cumsum(sizes)[:-1]), strict=True))

    def _report(self, rankings: Iterator[tuple[np.ndarray, np.ndarray]]) -> Report:
        values, mistakes = [], []
        for row, relevant, (passages, scores) in zip(self.first_rows, self.relevant, rankings, strict=True):
            is_relevant = np.isin(passages, list(relevant))
            # From 1. A tie counts against the model, or one that scores everything alike would be perfect.
            own = np.sort(scores[is_relevant])[::-1]
            ranks = np.arange(1, len(own) + 1) + (scores[~is_relevant] >= own[:, None]).sum(1)
            ideal = np.sum(1 / np.log2(np.arange(min(len(ranks), 10)) + 2))
            gain = np.sum(1 / np.log2(ranks[ranks <= 10] + 1))
            values.append([gain / ideal, 1 / ranks[0], np.mean(ranks <= 1), np.mean(ranks <= 10)])
            if ranks[0] > 1:
                first = self.passages[passages[np.where(is_relevant, -np.inf, scores).argmax()]]
                mistakes.append(
                    Mistake(row, "rank 1", f"rank {ranks[0]}, after: {first.decode(errors='replace')}", ranks[0])
                )
        metrics = dict(zip(METRICS, np.mean(values, 0).tolist(), strict=True))
        return Report(metrics | {"examples": len(values), "passages": len(self.passages)}, mistakes)
