"""Each command's flags."""

import collections
import dataclasses
import functools
import itertools
import typing
from collections.abc import Callable, Iterable

from absl import flags

from bert_tf.modeling.config import BertConfig
from bert_tf.pretraining.recipe import MASK_UNITS, OBJECTIVES, SENTENCE_TASKS, PretrainingRecipe
from bert_tf.readers.column_names import key
from bert_tf.schema import GLUE, TASKS
from bert_tf.schema.exporting import EXPORT_PRECISIONS
from bert_tf.serving.settings import ServerSettings
from bert_tf.settings import Setting, Settings
from bert_tf.training.recipe import OPTIMIZERS, PRECISIONS, STRATEGIES, Recipe


class _OnceParser(flags.ArgumentParser):
    """Otherwise the last of two models or files would win, and the other be dropped without a word."""

    was_given = False

    def parse(self, argument: str) -> str:
        if self.was_given:
            raise ValueError("it was given twice, but takes one value; run the command once for each")
        self.was_given = True
        return argument


def _once(name: str, default: None, help: str, flag_values: flags.FlagValues) -> None:
    parser = object.__new__(_OnceParser)  # Calling the class would give one shared instance.
    flags.DEFINE(parser, name, default, help, flag_values, flags.ArgumentSerializer())


@dataclasses.dataclass(frozen=True)
class Flag:
    name: str
    help: str
    define: Callable[..., object] = flags.DEFINE_string
    default: Setting = None
    required: bool = False


def typed_flags(values: flags.FlagValues, names: Iterable[str]) -> Settings:
    """Those of the named flags that this command has and the user gave."""
    return {name: values[name].value for name in names if name in values and values[name].present}


def _definer(field: dataclasses.Field) -> Callable[..., object]:
    whole = functools.partial(flags.DEFINE_integer, lower_bound=0, upper_bound=field.metadata["highest"])
    kinds: dict[object, Callable[..., object]] = {
        str: flags.DEFINE_string,
        int: whole,
        float: flags.DEFINE_float,
        bool: flags.DEFINE_bool,
    }
    return kinds[(typing.get_args(field.type) or [field.type])[0]]


def _setting_flags() -> list[Flag]:
    """One for each task setting that has a help text. Its default is None, which keeps the model's."""
    fields, uses = {}, collections.defaultdict[str, dict[str, list[str]]](dict)
    for name, row in TASKS.items():
        for field in (field for field in dataclasses.fields(row.schema) if field.metadata):
            fields[field.name] = field
            default = "the model's" + ("" if field.default in (None, "") else f", else {field.default}")
            uses[field.name].setdefault(f"{field.metadata['help']} (default: {default})", []).append(name)
    return [
        Flag(name, " ".join(f"For {', '.join(tasks)}. {help}" for help, tasks in uses[name].items()), _definer(field))
        for name, field in fields.items()
    ]


def _one_of(*values: str) -> Callable[..., object]:
    return lambda name, default, help, **kwargs: flags.DEFINE_enum(name, default, values, help, **kwargs)


def _task(name: str, default: None, help: str, flag_values: flags.FlagValues) -> None:
    flags.DEFINE(_TaskParser(), name, default, help, flag_values, flags.ArgumentSerializer())


class _TaskParser(flags.ArgumentParser):
    """Takes `SST-2` for `sst2`, and `fill-mask` for `fill_mask`."""

    def parse(self, argument: str) -> str:
        names = {key(name): name for name in (*TASKS, *GLUE)}
        if key(argument) not in names:
            raise ValueError(f"value should be one of: {', '.join(names.values())}")
        return names[key(argument)]


def _recipe_flag(name: str, help: str, define: Callable[..., object]) -> Flag:
    """Its own default is None, so that only a flag that was typed overrides `--config`."""
    default = getattr(Recipe, name)
    return Flag(name, help if default is None else f"{help} (default: {default})", define)


_TASK = Flag(
    "task", f"One of {', '.join(TASKS)}; or of {', '.join(GLUE)}. (default: from the model or the file)", _task
)
_TRAINED_MODEL = Flag(
    "model",
    "A Hub name, a model folder, an export, or an address: http://HOST:PORT/v1/models/NAME. Give several names or"
    " folders for an ensemble.",
    flags.DEFINE_multi_string,
    required=True,
)
_MAX_LENGTH = Flag("max_length", "Tokens that the encoder reads at once. (default: the model's)", flags.DEFINE_integer)
_SETTING_FLAGS = [_MAX_LENGTH, *_setting_flags()]
SETTINGS = ["pairs", *(flag.name for flag in _SETTING_FLAGS)]
_ENCODING = Flag("encoding", "The file's encoding, if it is not UTF-8, UTF-16 or Windows-1252.")
_TEXT_FLAGS = [
    Flag("text_column", "The column of the text, question or words, by name or number from 1. (default: found)"),
    Flag("text_pair_column", "The column of the second text, the question's context or the list of choices."),
    _ENCODING,
    Flag("header", "Whether the first row names the columns; --noheader if not. (default: found)", flags.DEFINE_bool),
    Flag("sheet", "The sheet of an xlsx workbook, or the list in a JSON object, where there are several."),
    Flag("document_context", "tag: read a CoNLL file's documents whole, not sentence by sentence.", flags.DEFINE_bool),
]
_TABLE_FLAGS = [
    Flag("label_column", "The column of the label, answer, tags or spans."),
    Flag("skip_unlabelled", "Leave out the rows that have no label, rather than stop.", flags.DEFINE_bool),
    Flag("keep_longest_span", "tag: of spans that overlap, keep the longest, rather than stop.", flags.DEFINE_bool),
    *_TEXT_FLAGS,
]
_STEP_FLAGS = [
    _recipe_flag("accumulation_steps", "Take each batch in this many parts, to save memory.", flags.DEFINE_integer),
    _recipe_flag("optimizer", "The update rule.", _one_of(*OPTIMIZERS)),
    _recipe_flag("precision", "Of the train step.", _one_of(*PRECISIONS)),
    Flag("xla", "Compile the step with XLA. (default: on a GPU or a TPU)", flags.DEFINE_bool),
    Flag("steps_per_execution", "Steps between returns to Python. (default: 1; 25 on a TPU)", flags.DEFINE_integer),
    Flag("checkpoint_steps", "Save to OUT/checkpoints this often. The same command resumes.", flags.DEFINE_integer),
    Flag(
        "strategy", "The devices: one, this machine's GPUs, TF_CONFIG's or a TPU.", _one_of(*STRATEGIES), STRATEGIES[0]
    ),
    Flag("tpu", 'With --strategy tpu, its name or address; "local" on a TPU VM.'),
]
_BY_DATA = "for classify, multi_label, regress and tag, chosen from the data and the model; else"
_RECIPE_FLAGS = [
    Flag("epochs", f"Passes over the training file. (default: {_BY_DATA} {Recipe.epochs})", flags.DEFINE_integer),
    _recipe_flag("max_steps", "Take this many steps, instead of --epochs.", flags.DEFINE_integer),
    _recipe_flag("batch_size", "Examples in a step; for tag and qa, windows.", flags.DEFINE_integer),
    Flag(
        "learning_rate",
        f"The rate at the end of the warm-up. (default: {_BY_DATA} {Recipe.learning_rate})",
        flags.DEFINE_float,
    ),
    *_STEP_FLAGS,
    _recipe_flag("keep_best", "A metric, such as f1. Keep the epoch that is best on --dev.", flags.DEFINE_string),
    Flag("seed", "Fixes the new head, the order of rows and dropout. (default: 0)", flags.DEFINE_integer),
]
_CORPUS_FLAGS = [
    Flag("cased", "Keep case in a new vocabulary.", flags.DEFINE_bool),
    Flag("strip_accents", "Drop accents and other marks in a new vocabulary, as English BERT does.", flags.DEFINE_bool),
    Flag("text_column", "The field or column of the text, in a table. (default: all that hold running text)"),
    _ENCODING,
]
VOCABULARY_FLAGS = ["vocab_size", "cased", "strip_accents"]
_CORPUS = "A file, folder, pattern or archive of text, HTML, Markdown or tables. It may be given again."
_ADDED_TOKENS = Flag(
    "added_tokens", "A text file with a word or marker on each line, to add to the model's vocabulary.", _once
)
_VOCAB = Flag("vocab", "A Hub name, a folder or a vocab.txt file. (default: one is learnt from the corpus)")
_VOCAB_SIZE = Flag("vocab_size", "The most tokens in a new vocabulary.", flags.DEFINE_integer, BertConfig.vocab_size)
_EXPORT_PRECISIONS = dict.fromkeys(itertools.chain(*EXPORT_PRECISIONS.values()))
_FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet, xlsx, CoNLL columns, fastText or a folder for each class"

FLAGS = {
    "vocab": [
        Flag("corpus", _CORPUS, flags.DEFINE_multi_string, required=True),
        Flag("out", "The folder to write, or a .txt file for the tokens alone.", required=True),
        _VOCAB_SIZE,
        *_CORPUS_FLAGS,
    ],
    "prepare": [
        Flag("corpus", _CORPUS, flags.DEFINE_multi_string, required=True),
        Flag("out", "The folder to write.", required=True),
        _VOCAB,
        _VOCAB_SIZE,
        Flag("parts", "How many machines share the files.", flags.DEFINE_integer, 1),
        Flag("part", "Which of them this is, from 0.", flags.DEFINE_integer, 0),
        *_CORPUS_FLAGS,
    ],
    "pretrain": [
        Flag("corpus", f"{_CORPUS} Or a prepared corpus.", flags.DEFINE_multi_string, required=True),
        Flag("out", "The model folder to write.", required=True),
        Flag("model", "A Hub name or a model folder to go on from. (default: a new model)", _once),
        Flag(
            "config",
            "A TOML recipe, or scratch, adapt, laptop, domain, base or large. (default: scratch; with --model, adapt)",
        ),
        Flag(
            "weights",
            "For each --corpus, its share of the rows, such as 3,1. (default: all are one corpus)",
            flags.DEFINE_list,
        ),
        Flag(
            "dev",
            "A corpus to score on, and to leave out of training. (default: a little of --corpus)",
            flags.DEFINE_multi_string,
        ),
        _ADDED_TOKENS,
        Flag("size", "Of a new model: tiny, mini, small, medium, base, large or a TOML file."),
        _VOCAB,
        dataclasses.replace(_VOCAB_SIZE, default=None),
        Flag("objective", "Masked tokens, the next token, ELECTRA's or SpanBERT's.", _one_of(*OBJECTIVES)),
        Flag("sentence_task", "The next sentence, the sentences' order, or no pairs.", _one_of(*SENTENCE_TASKS)),
        Flag("mask_unit", "What is masked as one.", _one_of(*MASK_UNITS)),
        Flag("mask_share", "The share of tokens that are masked.", flags.DEFINE_float),
        Flag("anchor_weight", "How firmly the outputs are held to those at the start.", flags.DEFINE_float),
        Flag("max_steps", "The steps of the whole run. (default: from the corpus's size)", flags.DEFINE_integer),
        Flag("epochs", "Passes over the corpus, instead of --max_steps.", flags.DEFINE_float),
        Flag(
            "keep_best", "Keep the best model on held-out text, and stop when it no longer improves.", flags.DEFINE_bool
        ),
        Flag("batch_size", "Rows in a step, over all devices.", flags.DEFINE_integer),
        Flag("learning_rate", "The rate at the end of the warm-up.", flags.DEFINE_float),
        Flag("short_length", "The tokens in a row, until the long steps.", flags.DEFINE_integer),
        Flag("max_length", "The tokens in a row, in the long steps.", flags.DEFINE_integer),
        Flag("long_fraction", "The share of steps, at the end, that are long.", flags.DEFINE_float),
        Flag("long_batch_size", "Rows in a long step. (default: in proportion to --batch_size)", flags.DEFINE_integer),
        Flag("evaluation_steps", "Score the held-out text this often.", flags.DEFINE_integer),
        Flag("seed", "Fixes the new weights, the rows, the masks and dropout. (default: 0)", flags.DEFINE_integer),
        *_STEP_FLAGS,
        *_CORPUS_FLAGS,
    ],
    "finetune": [
        Flag("model", "A Hub name, a model folder or a folder with Google's TF1 checkpoint.", _once, required=True),
        Flag("train", f"The file to train on: {_FORMATS}.", _once, required=True),
        Flag("out", "The model folder to write.", required=True),
        Flag(
            "dev",
            "A file to score after each epoch. Further ones are scored at the end.",
            flags.DEFINE_multi_string,
        ),
        _TASK,
        Flag("config", "A recipe: a TOML file, or the name of a shipped one. Flags override it."),
        *_RECIPE_FLAGS,
        _recipe_flag("freeze_layers", "Freeze the embeddings and this many blocks.", flags.DEFINE_integer),
        _recipe_flag("lora_rank", "Train LoRA adapters of this rank, such as 8.", flags.DEFINE_integer),
        Flag("fit_head", "First fit a new head on the frozen encoder. (default: without a recipe)", flags.DEFINE_bool),
        Flag("calibrate", "Make each score the chance of being right. (default: without a recipe)", flags.DEFINE_bool),
        Flag("unlabelled", "classify: a file of texts without labels, used as far as they help.", _once),
        Flag("seeds", "Train with this many seeds, from --seed on, and keep the best on --dev.", flags.DEFINE_integer),
        _ADDED_TOKENS,
        Flag("adapter_out", "With --lora_rank, a second folder to write, for the adapter alone."),
        Flag(
            "labels",
            "The label names in order, which a file's integers index. (default: the file's)",
            flags.DEFINE_list,
        ),
        *_SETTING_FLAGS,
        *_TABLE_FLAGS,
    ],
    "distill": [
        Flag("teacher", "A fine-tuned model: a Hub name or a model folder.", _once, required=True),
        Flag(
            "student",
            "A pretrained model; a number of the teacher's blocks, such as 4; or a list, such as 1,5,12.",
            _once,
            required=True,
        ),
        Flag("train", f"The file to train on, with or without labels: {_FORMATS}.", _once, required=True),
        Flag("out", "The model folder to write.", required=True),
        Flag("dev", "A labelled file on which to score both.", _once),
        Flag("unlabelled", "A file of further texts, which the teacher labels.", _once),
        _TASK,
        Flag(
            "max_loss",
            "Search for the smallest student that scores at most this far below the teacher.",
            flags.DEFINE_float,
        ),
        Flag("max_minutes", "The search starts no student that would end later.", flags.DEFINE_float, 60),
        Flag("blocks", "Keep only this many of the student's blocks.", flags.DEFINE_integer),
        Flag("units", "Keep only this many feed-forward units in each of its blocks.", flags.DEFINE_integer),
        Flag("config", "A recipe: a TOML file, or the name of a shipped one. (default: distill)"),
        Flag("temperature", "Softens both models' probabilities. (default: 2)", flags.DEFINE_float),
        Flag(
            "teacher_weight",
            "Its outputs' share of the loss, beside the labels'. (default: 0.8)",
            flags.DEFINE_float,
        ),
        Flag("hidden_weight", "The weight of the hidden states' distance. (default: 1)", flags.DEFINE_float),
        *(dataclasses.replace(flag, help=flag.help.partition(" (default")[0]) for flag in _RECIPE_FLAGS),
        _MAX_LENGTH,
        *_TABLE_FLAGS,
    ],
    "evaluate": [
        _TRAINED_MODEL,
        Flag("data", f"{_FORMATS}. It may be given again.", flags.DEFINE_multi_string, required=True),
        _TASK,
        Flag("confusion_matrix", "Draw the confusion matrix to this PNG, SVG or PDF file."),
        Flag("mistakes", "Write the worst mistakes to this CSV file."),
        Flag("raw_text", "tag: join the file's words, and have the model find them itself.", flags.DEFINE_bool),
        *_SETTING_FLAGS,
        *_TABLE_FLAGS,
    ],
    "predict": [
        _TRAINED_MODEL,
        Flag("data", f"{_FORMATS}; or a .txt file with a text on each line. (default: stdin)", _once),
        Flag(
            "text",
            "A text or a question to answer, instead of --data. It may be given again.",
            flags.DEFINE_multi_string,
        ),
        Flag("text_pair", "Its second text, its context, or one of its choices.", flags.DEFINE_multi_string),
        Flag(
            "out",
            "Write the input's columns and the answers to this CSV, TSV, xlsx, Parquet or JSON Lines file.",
            _once,
        ),
        _TASK,
        Flag("submission", "With a GLUE task, write this TSV file for the leaderboard instead."),
        *_SETTING_FLAGS,
        *_TEXT_FLAGS,
    ],
    "export": [
        Flag(
            "model",
            "A Hub name or a model folder. Give several for an ensemble.",
            flags.DEFINE_multi_string,
            required=True,
        ),
        Flag("out", "A SavedModel goes to OUT/1, OUT/2 and so on; the other formats to OUT itself.", required=True),
        Flag("format", "The kind of export.", _one_of(*EXPORT_PRECISIONS), "saved_model"),
        Flag(
            "precision",
            "bfloat16 is for a SavedModel, and float16 and int4 for TFLite and MediaPipe.",
            _one_of(*_EXPORT_PRECISIONS),
            "float32",
        ),
        Flag(
            "data",
            "For a lower precision or a fallback: a file, best with labels, to calibrate and to measure the loss on.",
            _once,
        ),
        Flag(
            "fused",
            "Use oneDNN's fused kernels: faster in stock TF Serving, but only for x86.",
            flags.DEFINE_bool,
            False,
        ),
        Flag("fallback", "A larger model, which answers the rows that --model is unsure of."),
        Flag("fixed_length", "For a phone or a browser: static shapes, of this many tokens.", flags.DEFINE_integer),
        Flag(
            "max_loss",
            "Refuse an export that scores this much below float32, or below the fallback.",
            flags.DEFINE_float,
            0.01,
        ),
        Flag("pairs", "The model reads two texts. (default: what it was fine-tuned on here)", flags.DEFINE_bool),
        _TASK,
        *_SETTING_FLAGS,
        *_TABLE_FLAGS,
    ],
    "serve": [
        Flag(field.name, field.metadata["help"], _definer(field), getattr(ServerSettings, field.name))
        for field in dataclasses.fields(ServerSettings)
    ],
}


def define_flags(command: str) -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for flag in FLAGS[command]:
        flag.define(flag.name, flag.default, flag.help, flag_values=values)
        if flag.required:
            flags.register_validator(flag.name, bool, "this flag is required", flag_values=values)
    return values


def flags_help(command: str) -> str:
    lines, values = [], define_flags(command)
    for flag in FLAGS[command]:
        note = " (required)" if flag.required else "" if flag.default in (None, "") else f" (default: {flag.default})"
        lines += [f"  --{flag.name}", f"      {values[flag.name].help}{note}"]
    return "\n".join(lines)


def pretraining_recipe(values: flags.FlagValues) -> tuple[str, Settings]:
    """Its name or file, and the fields that flags change."""
    changes = typed_flags(values, [field.name for field in dataclasses.fields(PretrainingRecipe)])
    return values.config or ("adapt" if values.model else "scratch"), changes
