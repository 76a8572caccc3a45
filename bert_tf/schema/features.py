"""The feature-based approach (the paper's section 5.3): fixed hidden states for each word or token."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from bert_tf.errors import InputError
from bert_tf.schema.inputs import Columns, Inputs, Row, with_count
from bert_tf.schema.metrics import cosines
from bert_tf.schema.task import DEFAULT_SIGNATURE, IDS_SIGNATURE, RowAnswer, WordTask
from bert_tf.settings import Settings, setting

if TYPE_CHECKING:
    from bert_tf.checkpoints.folder import Checkpoint
    from bert_tf.tokenization.python_tokenizer import PythonTokenizer


LAYERS_HELP = "last, sum_last_four, concat_last_four, or numbers as in 0,6,-1."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Extraction(WordTask):
    name = "features"
    has_logits = False
    metrics = ()
    device_output = "features"
    listed = ("features", "words", "start", "end")
    needs_labels = False
    words_signature = "word_features"
    per_token_signatures = (DEFAULT_SIGNATURE, words_signature, IDS_SIGNATURE)
    transformers_head = "Model"
    described_as = "embed"

    layers: str = setting("last", LAYERS_HELP)
    # Words that the caller split always get one vector each.
    unit: str = setting("word", "A vector for each word of a raw text, or for each token.")

    def __post_init__(self) -> None:
        if self.unit not in ("word", "token"):
            raise InputError(f'unit must be "word" or "token", not "{self.unit}"')

    @classmethod
    def has_head(cls, checkpoint: "Checkpoint") -> bool:
        """Any encoder will do."""
        return True

    @classmethod
    def published_settings(cls, checkpoint: "Checkpoint") -> Settings:
        """A stated length is where other tasks cut a text. Here it would only narrow the windows."""
        return {"max_length": checkpoint.config.usable_positions}

    def labelled_columns(self, x: Inputs) -> Columns:
        raise InputError("features are fixed, so there is nothing to train or score; train your own layers on them")

    def agreement(self, expected: list[Row], found: list[Row]) -> float:
        return float(cosines(*(np.concatenate([row["features"] for row in rows]) for rows in (expected, found))).mean())

    def answer_row(self, tokenizer: "PythonTokenizer", signature: str, row: Row) -> RowAnswer:
        if signature == self.words_signature:
            return (yield from super().answer_row(tokenizer, signature, row))
        ids, firsts, start, end = tokenizer.find_words(row["text"], per_piece=self.unit == "token")
        places = dict(zip(("words", "start", "end"), tokenizer.cut_spans(row["text"], start, end), strict=True))
        return with_count((yield from tokenizer.at_pieces(ids, firsts, self.max_length)) | places)
