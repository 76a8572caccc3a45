"""One vector for a whole text."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from bert_tf.errors import InputError, listing
from bert_tf.readers.cells import parse_numbers
from bert_tf.schema import retrieval
from bert_tf.schema.features import LAYERS_HELP
from bert_tf.schema.inputs import COLUMNS, Columns, Inputs, Labels, Row, text_columns
from bert_tf.schema.metrics import Report, correlations, cosines, numeric_mistakes, ranks
from bert_tf.schema.task import RowAnswer, Task
from bert_tf.settings import Settings, setting

if TYPE_CHECKING:
    from bert_tf.checkpoints.folder import Checkpoint
    from bert_tf.runtime.predictor import Predictor
    from bert_tf.tokenization.python_tokenizer import PythonTokenizer


POOLINGS = ("mean", "cls", "max", "mean_sqrt_len_tokens")
NEEDS_PAIRS = (
    "an embedder is trained and scored on pairs of texts, each with a number for how alike they are;"
    ' or on the columns "query" and "positive"'
)


# Named as in sentence-transformers. Each compares the rows of two `[pairs, size]` arrays.
_SIMILARITIES = {
    "cosine": cosines,
    "dot": lambda first, second: (first * second).sum(axis=1),
    "euclidean": lambda first, second: -np.linalg.norm(first - second, axis=1),
    "manhattan": lambda first, second: -np.abs(first - second).sum(axis=1),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Embedding(Task):
    name = "embed"
    metrics = ("pearson", "spearman", *retrieval.METRICS)
    device_output = "embedding"
    suits_mediapipe = True
    inputs = COLUMNS
    transformers_head = "Model"
    layout = "regress"
    takes_over = ("regress",)
    has_logits = False
    retrieves = True

    pooling: str = setting("mean", f"One of {', '.join(POOLINGS)}.")
    normalize: bool = setting(False, "Scale each vector to length 1.")
    layers: str = setting("last", LAYERS_HELP)
    prompt: str = setting("", "Text to put in front of every text.")
    prompts: dict[str, str] = dataclasses.field(default_factory=dict)  # All that the model knows, by name.
    include_prompt: bool = True  # Whether the pooling covers `[CLS]` and the prompt's tokens.
    truncate_dim: int | None = setting(None, "Keep this many numbers of the embedding, after it was normalized.")
    similarity: str = "cosine"  # Of two embeddings, in `score`.

    def __post_init__(self) -> None:
        for name, supported in (("pooling", POOLINGS), ("similarity", _SIMILARITIES)):
            if getattr(self, name) not in supported:
                raise InputError(f'{name} "{getattr(self, name)}" is not one of: {listing(supported)}')
        if self.truncate_dim is not None and self.truncate_dim < 1:
            raise InputError(f"truncate_dim must be at least 1, not {self.truncate_dim}")
        if self.prompt and self.prompt not in self.prompts.values():
            object.__setattr__(self, "prompts", {**self.prompts, "default": self.prompt})

    @classmethod
    def has_head(cls, checkpoint: "Checkpoint") -> bool:
        """Any encoder will do."""
        return True

    @classmethod
    def published_settings(cls, checkpoint: "Checkpoint") -> Settings:
        return checkpoint.embedder | super().published_settings(checkpoint)

    def columns(self, x: Inputs) -> Columns:
        if "text_pair" in (columns := super().columns(x)):
            raise InputError(
                "an embedder reads single texts, but was given pairs; on the command line give --text_column"
            )
        return columns

    def labelled_columns(self, x: Inputs) -> Columns:
        if "text_pair" not in (columns := text_columns(x)):
            raise InputError(NEEDS_PAIRS)
        return columns

    def read_columns(self, labelled: Columns) -> Columns:
        return {"text": labelled[retrieval.POSITIVE if retrieval.QUERY in labelled else "text"]}

    def targets(self, columns: Columns, y: Labels) -> np.ndarray:
        return parse_numbers(y)

    def report(self, model: "Predictor", columns: Columns, targets: np.ndarray) -> Report:
        if retrieval.QUERY in columns:
            return self._search(model, retrieval.Collection(columns))
        first, second = (model.all_answers_to({"text": columns[name]})["embedding"] for name in COLUMNS)
        found = _SIMILARITIES[self.similarity](first, second)
        errors = np.abs(ranks(targets) - ranks(found)) / len(targets)
        return Report(
            correlations(targets, found) | {"examples": len(targets)}, numeric_mistakes(targets, found, errors)
        )

    def _search(self, model: "Predictor", found: retrieval.Collection) -> Report:
        queries, passages = (
            model.all_answers_to({"text": each})["embedding"] for each in (found.queries, found.passages)
        )
        if self.similarity == "cosine":
            passages = passages / np.maximum(np.linalg.norm(passages, axis=1, keepdims=True), 1e-20)
        if self.similarity in ("cosine", "dot"):  # A query's own length changes no ranking.
            return found.searched(lambda some: queries[some] @ passages.T)
        compare = _SIMILARITIES[self.similarity]
        return found.searched(lambda some: np.stack([compare(query[None], passages) for query in queries[some]]))

    @property
    def prompt_gap(self) -> str:
        """The space at the prompt's end. BPE makes it part of the text's first token."""
        return self.prompt[len(self.prompt.rstrip()) :]

    def agreement(self, expected: list[Row], found: list[Row]) -> float:
        return float(cosines(*(np.array([row["embedding"] for row in rows]) for rows in (expected, found))).mean())

    def answer_row(self, tokenizer: "PythonTokenizer", signature: str, row: Row) -> RowAnswer:
        """The flatbuffer puts the prompt in front, which leaves less room for the text."""
        prompt = tokenizer.read_start(self.prompt.rstrip().encode()) if self.prompt else []
        tokens, is_cut = tokenizer.fit([self.prompt_gap.encode() + row["text"]], self.max_length - len(prompt))
        [outputs] = yield [tokens]
        return outputs | {"truncated": is_cut}
