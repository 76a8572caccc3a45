"""What the tasks with an output for each word share: they take raw text or words, of any length."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from bert_tf.data.conll import read_tagged
from bert_tf.data.texts import Columns, string_lists, text_columns
from bert_tf.tasks.task import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class WordTask(Task):
    words_signature: ClassVar[str]
    streams = False
    read = staticmethod(read_tagged)

    def columns(self, x: Any) -> Columns:
        """Strings are raw text, and lists of strings are words. A dict or a DataFrame has `text` or `words`."""
        if isinstance(x, list) and x and all(isinstance(row, Mapping) for row in x):
            x = {name: [row.get(name) for row in x] for name in x[0]}
        if isinstance(x, Mapping) or hasattr(x, "columns"):
            name = next((name for name in ("words", "tokens") if name in x), None)
            return {"words": string_lists(x[name], "words")} if name else text_columns(x, self.inputs)
        if isinstance(x, str | bytes) or not np.iterable(x):
            return text_columns(x, self.inputs)
        rows = list(x if isinstance(x, list | tuple) else np.asarray(x))
        if rows and np.iterable(rows[0]) and not isinstance(rows[0], str | bytes):
            return {"words": string_lists(rows, "words")}
        return text_columns(rows, self.inputs)

    def signature(self, columns: Columns) -> str:
        return self.words_signature if "words" in columns else super().signature(columns)

    def samples(self, texts: list[Any]) -> list[Any]:
        return [texts, [text.split() for text in texts]]
