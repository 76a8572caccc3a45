"""The likeliest tokens for each `[MASK]` in a text."""

import dataclasses
import re
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from bert_tf.errors import InputError
from bert_tf.schema.inputs import PREDICT_BATCH_SIZE, Arrays, Columns, Inputs, Labels, Row, in_batches
from bert_tf.schema.limits import MAX_READ_BYTES
from bert_tf.schema.metrics import Mistake, Report, warn_of_truncation
from bert_tf.schema.task import IDS_SIGNATURE, TOKENIZE_SIGNATURE, RowAnswer, Task
from bert_tf.settings import setting

if TYPE_CHECKING:
    from bert_tf.checkpoints.folder import Checkpoint
    from bert_tf.runtime.predictor import Predictor
    from bert_tf.tokenization.python_tokenizer import PythonTokenizer


MASKED_SHARE = 0.15
MASK = "[MASK]"  # Every model takes it, beside its own.


@dataclasses.dataclass(frozen=True, kw_only=True)
class MaskFilling(Task):
    name = "fill_mask"
    metrics = ("accuracy",)
    listed = ("tokens", "token_ids", "scores")
    needs_labels = False
    transformers_head = "ForMaskedLM"
    layout = "fill_mask"
    scores_vocabulary = True

    mask_id: int = -1  # The model sets it to its tokenizer's. It is recorded so that an export can be scored.
    top_k: int = setting(5, "The guesses for each mask.")

    @classmethod
    def has_head(cls, checkpoint: "Checkpoint") -> bool:
        return checkpoint.predicts_masked_tokens

    def targets(self, columns: Columns, y: Labels) -> np.ndarray:
        """A text is its own label."""
        if columns and y is not columns["text"]:
            raise InputError("fill-mask learns from the texts alone, so give no labels")
        return np.zeros(len(y), np.int32)

    def report(self, model: "Predictor", columns: Columns, targets: np.ndarray) -> Report:
        """Hide 15% of the tokens, the same ones each time, and count how many come back as the first guess."""
        mistakes, masks, rows, truncated = [], 0, 0, 0
        for batch in in_batches(columns, PREDICT_BATCH_SIZE):
            tokens = model.run(TOKENIZE_SIGNATURE, batch)
            true, hidden = tokens["token_ids"], self._hidden(tokens, seed=rows)
            request = {"token_ids": np.where(hidden, np.int32(self.mask_id), true), "length": tokens["length"]}
            answers = model.run(IDS_SIGNATURE, request)
            for row, column, place in zip(*np.nonzero(hidden), hidden.cumsum(axis=1)[hidden] - 1, strict=True):
                if answers["token_ids"][row, place, 0] != true[row, column]:
                    source = slice(tokens["start"][row, column], tokens["end"][row, column])
                    guess, score = answers["tokens"][row, place, 0], float(answers["scores"][row, place, 0])
                    mistakes.append(
                        Mistake(rows + int(row), batch["text"][row].decode(errors="replace")[source], guess, score)
                    )
            masks, rows, truncated = masks + int(hidden.sum()), rows + len(true), truncated + answers["truncated"].sum()
        warn_of_truncation(truncated, rows)
        return Report({"accuracy": (masks - len(mistakes)) / max(masks, 1), "masks": masks, "examples": rows}, mistakes)

    def _hidden(self, tokens: Arrays, seed: int) -> np.ndarray:
        """At least one in each row. Special tokens and padding cover no text, and are never hidden."""
        is_text = tokens["end"] > 0
        room = self.max_length - (tokens["length"] - is_text.sum(axis=1))
        maskable = is_text & (is_text.cumsum(axis=1) <= room[:, None])
        draws = np.where(maskable, np.random.default_rng(seed).random(maskable.shape), 2)
        counts = np.maximum(np.rint(maskable.sum(axis=1, keepdims=True) * MASKED_SHARE), 1)
        return maskable & (draws.argsort(axis=1).argsort(axis=1) < counts)

    def samples(self, texts: list[str | bytes]) -> list[Inputs]:
        return [["The capital of [MASK] is [MASK].", *texts[1:]]]

    def claims(self, answer: Row) -> Iterable[Hashable]:
        return enumerate(guesses[0] for guesses in answer["tokens"])

    def answer_row(self, tokenizer: "PythonTokenizer", signature: str, row: Row) -> RowAnswer:
        masks = f"{re.escape(MASK)}|{re.escape(tokenizer.mask_token)}"
        *before, last = re.split(masks, row["text"][:MAX_READ_BYTES].decode(errors="replace"))
        parts = [*map(str.rstrip, before), last]  # A mask stands for a word with its space.
        ids = [token for part in parts for token in (self.mask_id, *tokenizer.split(part).ids)]
        tokens, is_cut = tokenizer.fit([row["text"]], self.max_length, [ids[1:]])
        [outputs] = yield [tokens]
        return outputs | {"truncated": is_cut}
