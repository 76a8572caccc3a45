"""What the tasks with an output for each word share: they take raw text or words, of any length."""

import dataclasses
from typing import Any, ClassVar

from bert_tf.data.texts import Columns, word_columns
from bert_tf.tasks.task import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class WordTask(Task):
    words_signature: ClassVar[str]
    streams = False

    def columns(self, x: Any) -> Columns:
        return word_columns(x)

    def signature(self, columns: Columns) -> str:
        return self.words_signature if "words" in columns else super().signature(columns)

    def samples(self, texts: list[Any]) -> list[Any]:
        return [texts, [text.split() for text in texts]]
