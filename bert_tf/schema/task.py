"""What every task's schema has: its settings, inputs, labels and scores. An export has it too."""

import dataclasses
from collections.abc import Generator, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from bert_tf.errors import InputError, listing, log
from bert_tf.schema import retrieval
from bert_tf.schema.inputs import (
    COLUMNS,
    Arrays,
    Columns,
    Inputs,
    Labels,
    Row,
    check_pairs,
    row_count,
    text_columns,
    with_count,
    word_columns,
)
from bert_tf.schema.labels import LabelledData, class_labels, known_labels, label_names, placeholder_labels
from bert_tf.schema.metrics import Report
from bert_tf.settings import Setting, Settings, given, setting

if TYPE_CHECKING:
    from bert_tf.checkpoints.folder import Checkpoint
    from bert_tf.modeling.config import BertConfig
    from bert_tf.readers.sources import Example
    from bert_tf.runtime.predictor import Predictor
    from bert_tf.tokenization.python_tokenizer import PythonTokenizer

DEFAULT_SIGNATURE = "serving_default"
PAIRS_SIGNATURE = "pairs"  # Of a model that takes either. Its default signature takes single texts.
IDS_SIGNATURE = "from_ids"
TOKENIZE_SIGNATURE = "tokenize"
SETTINGS_SIGNATURE = "settings"

# In an export with a fallback: the output that names a row's model, its values, and a tagger's least probability.
ANSWERED_BY, STUDENT, TEACHER, CONFIDENCE = "answered_by", "student", "teacher", "confidence"

LONG_LENGTH, _PAPER_LENGTH = 512, 128  # Of a new head for whole texts: by default, and under a recipe.

Tokens = tuple[list[int], list[int]]  # A row's token ids and segment ids.
# Answers one row around a flatbuffer. It yields, once, the rows of tokens that it needs run, so that those can run
# beside other rows'. It is sent their outputs, without the batch axis, and returns its answer.
RowAnswer = Generator[list[Tokens], list[Arrays], Row]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """The fields are what a model folder and an export record in `bert_tf.json`."""

    name: ClassVar[str]
    transformers_head: ClassVar[str]  # The end of the class's name in transformers.
    described_as: ClassVar[str | None] = None  # Another task, if transformers' files cannot tell the two apart.
    layout: ClassVar[str]  # The task in `readers.layouts` whose files it reads.
    takes_over: ClassVar[tuple[str, ...]] = ()  # Given a file of these layouts, a model of this task keeps its task.

    inputs: ClassVar[tuple[str, ...]] = ("text",)
    whole_inputs: ClassVar[tuple[str, ...]] = ()  # Those that are read to their end, in windows.
    listed: ClassVar[tuple[str, ...]] = ()  # Outputs whose rows are padded beyond their `count`.
    per_token_signatures: ClassVar[tuple[str, ...]] = ()  # Their replies have an entry for each token or given word.
    runner_outputs: ClassVar[tuple[str, ...]] = ()  # Further outputs of the flatbuffer, which `answer_row` needs.
    device_output: ClassVar[str] = ""  # The one output of a flatbuffer of fixed length, if the task has that form.
    confidence: ClassVar[str] = ""  # The output by which a row is passed on to a fallback, if the task takes one.
    suits_mediapipe: ClassVar[bool] = False
    scores_vocabulary: ClassVar[bool] = False  # An answer takes a score for every token of the vocabulary.

    needs_labels: ClassVar[bool] = True
    streams: ClassVar[bool] = True  # Labels can be checked without their texts, and so may come from `tf.data`.
    metrics: ClassVar[tuple[str, ...]]
    export_metric: ClassVar[str | None] = None  # By which an export's loss is measured, if not by the first.
    serving_method: ClassVar[str] = ""  # TF Serving's call over `tf.Example` that suits it: "classify" or "regress".
    has_logits: ClassVar[bool] = True  # Unlike vectors, they mean the same in every model, and can be averaged.
    retrieves: ClassVar[bool] = False  # Whether it also trains and scores on queries and their passages.
    has_classes: ClassVar[bool] = False
    # What the logits describe, for a student to follow: "classes", "flags" or a "value". None cannot be distilled.
    distribution: ClassVar[str | None] = None
    spreads_labels: ClassVar[bool] = False  # Whether fine-tuning can use unlabelled texts.
    splits_batches: ClassVar[bool] = False  # Without a recipe, a batch of long rows is trained on in parts.

    max_length: int = 128  # Tokens that the encoder reads at once.
    fallback_threshold: float | None = None  # Only an export with a fallback has one, and only it records one.
    # Settings that the caller left out, each with the value that suits the data-driven defaults and that of the paper.
    # `fit` chooses between them, unless it resumes a run. This field is not recorded.
    open_settings: dict[str, tuple[Setting, Setting]] = dataclasses.field(
        default_factory=dict, compare=False, repr=False
    )

    # Settings.

    def __post_init__(self) -> None:
        """Refuse settings that cannot be."""

    @classmethod
    def of(cls, config: "BertConfig", settings: Settings) -> Self:
        """For an encoder of that shape. A setting that is absent or None has its default."""
        if unknown := settings.keys() - cls.own_settings(settings):
            raise InputError(f'the task "{cls.name}" has no setting {listing(sorted(unknown))}')
        fitting: Settings = {"max_length": min(cls.max_length, config.usable_positions)}
        return cls(**fitting | given(**settings))

    @classmethod
    def for_checkpoint(cls, checkpoint: "Checkpoint", settings: Settings) -> tuple[Self, bool]:
        """The task with these settings on top of the stored ones, and whether the stored head serves it."""
        if keeps_head := cls.keeps_head(checkpoint, settings):
            own = checkpoint.settings if checkpoint.settings.get("task") == cls.name else {}
            stored = cls.published_settings(checkpoint) | cls.own_settings(own)
        else:
            stored = {}
        task = cls.of(checkpoint.config, stored | settings)
        choices: dict[str, tuple[Setting, Setting]] = {"max_length": (task.max_length, task.max_length)}
        choices |= {} if keeps_head else task.choices_for(checkpoint)
        left = {name: pair for name, pair in choices.items() if settings.get(name) is None}
        return dataclasses.replace(task, open_settings=left), keeps_head

    def choices_for(self, checkpoint: "Checkpoint") -> dict[str, tuple[Setting, Setting]]:
        """The `open_settings` of a new head."""
        return {"max_length": (self.max_length, min(self.max_length, _PAPER_LENGTH))} if self.splits_batches else {}

    @classmethod
    def has_head(cls, checkpoint: "Checkpoint") -> bool:
        return checkpoint.task == cls.name

    @classmethod
    def keeps_head(cls, checkpoint: "Checkpoint", settings: Settings) -> bool:
        return cls.has_head(checkpoint)

    @classmethod
    def published_settings(cls, checkpoint: "Checkpoint") -> Settings:
        """For a stored head whose `bert_tf.json` does not state them."""
        return {"max_length": checkpoint.max_length}

    @classmethod
    def own_settings(cls, settings: Settings) -> Settings:
        return {field.name: settings[field.name] for field in dataclasses.fields(cls) if field.name in settings}

    def settings(self) -> Settings:
        values = dataclasses.asdict(self)
        unrecorded = {"open_settings", *["fallback_threshold"] * (self.fallback_threshold is None)}
        return {"task": self.name, **{name: values[name] for name in values if name not in unrecorded}}

    def head_config(self) -> Settings:
        """The head's part of `config.json`."""
        return {}

    def for_data(self, columns: Mapping[str, object]) -> Self:
        """With the settings that training data of these columns settles. Data that does not fit is refused."""
        return self

    @property
    def reads_pairs(self) -> bool:
        """Whether a row of tokens has two segments."""
        return False

    @property
    def pools_mean(self) -> bool:
        """Whether a dense head reads the tokens' mean, in place of the pooler's output."""
        return False

    # Inputs and labels.

    def columns(self, x: Inputs) -> Columns:
        """Check what a caller passed to `predict`."""
        return text_columns(x, self.inputs)

    def labelled_columns(self, x: Inputs) -> Columns:
        """The same for `fit`, `evaluate` and `score`."""
        return self.columns(x)

    def read_columns(self, labelled: Columns) -> Columns:
        """Labelled rows as `predict` takes them."""
        return labelled

    def signature(self, columns: Columns) -> str:
        return DEFAULT_SIGNATURE

    def samples(self, texts: list[str | bytes]) -> list[Inputs]:
        """Inputs for `predict`, made of these texts, that between them reach each signature."""
        return [texts]

    def targets(self, columns: Columns, y: Labels) -> np.ndarray:
        """Check the caller's labels, and bring them to one form."""
        raise NotImplementedError

    def labelled(self, x: Inputs, y: Labels | None = None, weights: ArrayLike | None = None) -> LabelledData:
        weights = None if weights is None else np.asarray(weights, np.float32)
        if self.retrieves and y is None and (data := retrieval.retrieval_data(x, weights)):
            return data
        columns = self.labelled_columns(x)
        if y is None and self.needs_labels:
            raise InputError("labels are missing: pass them as the second argument")
        if isinstance(y, str | bytes | Mapping) or (y is not None and not hasattr(y, "__len__")):
            raise InputError(f"the labels must be a list with one entry for each text, not {y!r:.60}")
        y = columns["text"] if y is None else y if isinstance(y, list | tuple) else np.asarray(y)
        if len(y) != row_count(columns):
            raise InputError(f"there are {row_count(columns)} texts, but {len(y)} labels")
        return LabelledData(columns, self.targets(columns, y), weights)

    def for_labels(self, columns: Columns, like: Columns | None) -> Columns:
        """Rows that a teacher is to label, in a form that can be joined with the labelled rows `like`."""
        return columns

    def label_of(self, answer: Row) -> object:
        """A teacher's answer as a label to train on."""
        raise NotImplementedError

    # Answers.

    def metrics_for(self, columns: Mapping[str, object]) -> tuple[str, ...]:
        """Those that labelled data of these columns has. The first is the main one."""
        return tuple(name for name in self.metrics if (name in retrieval.METRICS) == (retrieval.QUERY in columns))

    def report(self, model: "Predictor", columns: Columns, targets: np.ndarray) -> Report:
        raise NotImplementedError

    def repeated_input(self, texts: object) -> Row:
        """What the command `predict` prints of a row, beside its answer."""
        return {}

    def claims(self, answer: Row) -> Iterable[Hashable]:
        """The things that an answer asserts."""
        return [self.label_of(answer)]

    def items_in(self, answer: Row) -> set[Hashable]:
        """Those that the main metric counts, in a task that takes a fallback."""
        return set(self.claims(answer))

    def gold_items(self, columns: Columns, targets: np.ndarray) -> list[set[Hashable]]:
        raise NotImplementedError

    def agreement(self, expected: list[Row], found: list[Row]) -> float:
        """How alike two models' answers are, where there are no labels. By default it is the F1 of their claims."""
        first, second = (
            {(number, claim) for number, row in enumerate(rows) for claim in self.claims(row)}
            for rows in (expected, found)
        )
        return 2 * len(first & second) / (len(first) + len(second)) if first or second else 1.0

    def answer_row(self, tokenizer: "PythonTokenizer", signature: str, row: Row) -> RowAnswer:
        """For TFLite, which has no ops for text: what the model's `answer` does before and after `from_ids`."""
        tokens, is_cut = tokenizer.fit([row[name] for name in self.inputs if name in row], self.max_length)
        [outputs] = yield [tokens]
        return outputs | {"truncated": is_cut}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextTask(Task):
    """One answer for a text, or for a pair of texts."""

    transformers_head = "ForSequenceClassification"
    inputs = COLUMNS
    splits_batches = True

    max_length: int = LONG_LENGTH
    pairs: bool | None = None  # While it is None either is accepted, and `fit` settles it.
    pooling: str = setting("cls", "cls, or mean. A new head takes mean from a sentence-transformers model that has it.")

    def __post_init__(self) -> None:
        if self.pooling not in ("cls", "mean"):
            raise InputError(f'pooling "{self.pooling}" is not one of: cls, mean')

    @classmethod
    def for_checkpoint(cls, checkpoint: "Checkpoint", settings: Settings) -> tuple[Self, bool]:
        """Weights that are kept, if only for some labels, fit no other pooling than their own."""
        if cls.has_head(checkpoint) and cls.reuses_weights(checkpoint, settings):
            if settings.get("pooling") not in (None, checkpoint.head_pooling):
                raise InputError(
                    f'the head of {checkpoint.name} was trained with pooling "{checkpoint.head_pooling}"; for another,'
                    " fine-tune the model that it came from"
                )
            settings = settings | {"pooling": checkpoint.head_pooling}
        return super().for_checkpoint(checkpoint, settings)

    @classmethod
    def reuses_weights(cls, checkpoint: "Checkpoint", settings: Settings) -> bool:
        labels, stored = settings.get("labels"), checkpoint.labels
        return labels is None or stored == placeholder_labels(len(labels)) or bool(known_labels(labels, stored))

    def choices_for(self, checkpoint: "Checkpoint") -> dict[str, tuple[Setting, Setting]]:
        return super().choices_for(checkpoint) | {"pooling": ("mean" if checkpoint.pools_mean else "cls", "cls")}

    @classmethod
    def published_settings(cls, checkpoint: "Checkpoint") -> Settings:
        has_one_segment = checkpoint.config.type_vocab_size == 1 and checkpoint.marks_segments
        return super().published_settings(checkpoint) | ({"pairs": False} if has_one_segment else {})

    def for_data(self, columns: Mapping[str, object]) -> Self:
        check_pairs(self.pairs, columns)
        left = dict(self.open_settings)
        if "text_pair" in columns:  # An embedder's pooling has never seen a pair.
            left.pop("pooling", None)
        return dataclasses.replace(self, pairs="text_pair" in columns, open_settings=left)

    @property
    def reads_pairs(self) -> bool:
        return bool(self.pairs)

    @property
    def pools_mean(self) -> bool:
        return self.pooling == "mean"

    def columns(self, x: Inputs) -> Columns:
        columns = super().columns(x)
        if len(columns["text"]) == 0 and self.pairs:
            return dict.fromkeys(COLUMNS, columns["text"])
        check_pairs(self.pairs, columns)
        return columns

    def signature(self, columns: Columns) -> str:
        return PAIRS_SIGNATURE if self.pairs is None and "text_pair" in columns else DEFAULT_SIGNATURE

    def samples(self, texts: list[str | bytes]) -> list[Inputs]:
        pairs = (texts, texts[::-1])
        return [texts, pairs] if self.pairs is None else [pairs if self.pairs else texts]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelTask(Task):
    """Its head has an output for each named label."""

    description: ClassVar[str]

    labels: list[str]

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "labels", label_names(self.labels))

    @classmethod
    def for_checkpoint(cls, checkpoint: "Checkpoint", settings: Settings) -> tuple[Self, bool]:
        if settings.get("labels") is None and not cls.has_head(checkpoint):
            raise InputError(
                f"{checkpoint.name} has no head for {cls.description}; fine-tune it first, giving it labels."
                f' Its own task is "{checkpoint.task}"'
            )
        labels = checkpoint.labels if settings.get("labels") is None else settings["labels"]
        return super().for_checkpoint(checkpoint, settings | {"labels": label_names(labels)})

    @classmethod
    def keeps_head(cls, checkpoint: "Checkpoint", settings: Settings) -> bool:
        """If the labels are the stored ones in any order, or name a head that had no names."""
        if not cls.has_head(checkpoint):
            return False
        labels, stored = settings["labels"], checkpoint.labels
        if not (fits := sorted(labels) == sorted(stored) or stored == placeholder_labels(len(labels))):
            known = known_labels(labels, stored)
            outcome = f"its head is kept for {listing(known)}" if known else "a new head is made"
            log.warning("%s has other labels (%s), so %s.", checkpoint.name, listing(stored), outcome)
        return fits

    def head_config(self) -> Settings:
        return {"id2label": dict(enumerate(self.labels)), "label2id": {name: at for at, name in enumerate(self.labels)}}

    @classmethod
    def names_in(cls, label: Any) -> list[str]:
        """The labels that one example of a file has."""
        return [label] if isinstance(label, str) else label

    @classmethod
    def labels_for(
        cls, examples: "Sequence[Example]", given: Sequence[str], named: Sequence[str], stored: list[str]
    ) -> list[str]:
        """For a head to train on a file. The user may have `given` labels, and the file may have `named` its own."""
        rows, lines = [cls.names_in(each.label) for each in examples], [each.line for each in examples]
        return list(given) or class_labels(rows, lines, named, stored)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WordTask(Task):
    """An output for each word. It takes raw text or lists of words, of any length."""

    words_signature: ClassVar[str]
    layout = "tag"
    whole_inputs = ("text", "words")
    streams = False

    def columns(self, x: Inputs) -> Columns:
        return word_columns(x)

    def signature(self, columns: Columns) -> str:
        return self.words_signature if "words" in columns else super().signature(columns)

    def samples(self, texts: list[str | bytes]) -> list[Inputs]:
        return [texts, [text.split() for text in texts]]

    def answer_row(self, tokenizer: "PythonTokenizer", signature: str, row: Row) -> RowAnswer:
        """For the caller's own words."""
        ids, firsts = tokenizer.given_words(row["words"][: max(row["length"], 0)])
        return with_count((yield from tokenizer.at_pieces(ids, firsts, self.max_length)))
