"""The commands and their flags. Nothing here imports TensorFlow."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from absl import flags

from bert_tf.training.recipe import PRECISIONS, Recipe


@dataclasses.dataclass(frozen=True)
class Flag:
    name: str
    help: str
    define: Callable[..., Any] = flags.DEFINE_string
    default: Any = None
    required: bool = False


@dataclasses.dataclass(frozen=True)
class Command:
    summary: str
    flags: list[Flag]


def typed_flags(values: flags.FlagValues, names: Iterable[str]) -> dict[str, Any]:
    """Those of the named flags that this command has and the user gave."""
    return {name: values[name].value for name in names if name in values and values[name].present}


def _port(name: str, default: int, help: str, **kwargs: Any) -> None:
    flags.DEFINE_integer(name, default, help, lower_bound=0, upper_bound=65535, **kwargs)


def _one_of(*values: str) -> Callable[..., Any]:
    return lambda name, default, help, **kwargs: flags.DEFINE_enum(name, default, values, help, **kwargs)


def _recipe_flag(name: str, help: str, define: Callable[..., Any]) -> Flag:
    """Its own default is None, so that only a flag that was typed overrides `--config`."""
    default = getattr(Recipe, name)
    return Flag(name, help if default is None else f"{help} (default: {default})", define)


_TASK = Flag("task", "What the model does.", _one_of("classify"), "classify")
_TRAINED_MODEL = Flag("model", "A Hub name, a model folder or a SavedModel export.", required=True)
_MAX_LENGTH = Flag("max_length", "Cut texts to this many tokens. (default: the model's)", flags.DEFINE_integer)
_TEXT_FLAGS = [
    Flag("text_column", "The text's column, by name or by number from 1. (default: found from the header)"),
    Flag("text_pair_column", "The second text's column, for pairs."),
    Flag("encoding", "The file's encoding, if it is not UTF-8, UTF-16 or Windows-1252."),
]
_TABLE_FLAGS = [Flag("label_column", "The label's column, by name or by number from 1."), *_TEXT_FLAGS]

COMMANDS = {
    "finetune": Command(
        "Fine-tune a pretrained model on a CSV or TSV file of texts and labels.",
        [
            Flag("model", "A Hub name, a model folder or a folder with Google's TF1 checkpoint.", required=True),
            Flag("train", "The file to train on.", required=True),
            Flag("out", "The model folder to write.", required=True),
            Flag("dev", "A file to score after each epoch and at the end."),
            _TASK,
            Flag("config", "A recipe: a TOML file, or the name of a shipped one. Flags override it."),
            _recipe_flag("epochs", "Passes over the training file.", flags.DEFINE_integer),
            _recipe_flag("max_steps", "Take this many steps, instead of --epochs.", flags.DEFINE_integer),
            _recipe_flag("batch_size", "Examples in a step.", flags.DEFINE_integer),
            _recipe_flag("learning_rate", "The rate at the end of the warm-up.", flags.DEFINE_float),
            _recipe_flag("precision", "Of the train step.", _one_of(*PRECISIONS)),
            _MAX_LENGTH,
            Flag("seed", "Fixes the new head, the order of rows and dropout. (default: 0)", flags.DEFINE_integer),
            *_TABLE_FLAGS,
        ],
    ),
    "evaluate": Command(
        "Score a model on a labelled file, as one JSON line.",
        [_TRAINED_MODEL, Flag("data", "A CSV or TSV file.", required=True), _TASK, _MAX_LENGTH, *_TABLE_FLAGS],
    ),
    "predict": Command(
        "Print a JSON line of predictions for each row of a file.",
        [
            _TRAINED_MODEL,
            Flag("data", "A CSV or TSV file, or a .txt file with a text on each line.", required=True),
            _TASK,
            _MAX_LENGTH,
            *_TEXT_FLAGS,
        ],
    ),
    "export": Command(
        "Write a SavedModel that takes raw text, as the next version under --out.",
        [
            Flag("model", "A Hub name or a model folder.", required=True),
            Flag("out", "The base path: versions are written to OUT/1, OUT/2 and so on.", required=True),
            Flag("format", "The kind of export.", _one_of("saved_model"), "saved_model"),
            Flag("precision", "Of the export's arithmetic.", _one_of("float32"), "float32"),
            Flag("pairs", "The model reads two texts. (default: what it was fine-tuned on here)", flags.DEFINE_bool),
            _TASK,
            _MAX_LENGTH,
        ],
    ),
    "serve": Command(
        "Serve the newest version of an export over TF Serving's gRPC and REST interfaces.",
        [
            Flag("model_base_path", "The folder that holds the numbered versions.", required=True),
            Flag("model_name", "The name that clients ask for.", default="default"),
            Flag("port", "The gRPC port.", _port, 8500),
            Flag("rest_api_port", "The REST port; 0 turns REST off.", _port, 0),
            Flag("host", "The address to listen on.", default="127.0.0.1"),
            Flag(
                "file_system_poll_wait_seconds",
                "How often to look for a new version; 0 never does.",
                flags.DEFINE_integer,
                1,
            ),
        ],
    ),
}
