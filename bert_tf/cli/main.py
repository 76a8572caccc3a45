"""The entry point of `bert-tf`. It imports little, and starts TensorFlow only when a command asks for it."""

import contextlib
import gc
import importlib
import logging
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from absl import flags

from bert_tf.errors import InputError, log

# The module that has a function of the command's name, and what the command does.
COMMANDS = {
    "vocab": ("pretrain", "Learn a WordPiece vocabulary from text."),
    "prepare": (
        "pretrain",
        "Tokenize text into shards for pretraining. The same command finishes one that was cut short.",
    ),
    "pretrain": ("pretrain", "Pretrain a BERT on text, from scratch or from a pretrained model."),
    "finetune": ("finetune", "Fine-tune a pretrained model on a labelled file."),
    "distill": ("finetune", "Train a small model to follow a fine-tuned one, and compare the two."),
    "evaluate": ("evaluate", "Score a model on a labelled file, as one JSON line."),
    "predict": ("predict", "Answer each row of a file, or a text: as JSON lines, or in a table."),
    "export": ("deploy", "Write a SavedModel that takes raw text, or a TFLite folder."),
    "serve": ("deploy", "Serve SavedModels and TFLite exports over TF Serving's gRPC and REST interfaces."),
}
_HELP = {"-h", "-help", "--help", "help"}
_USAGE_ERROR = 2

# Keras loads each of these that is installed, for features that no command uses.
_UNUSED_BY_COMMANDS = ("matplotlib", "pandas", "scipy", "sklearn")


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in _HELP:
        print("Usage: bert-tf COMMAND [--help], or bert-tf --version\n")
        print("\n".join(f"  {key:10}{summary}" for key, (_, summary) in COMMANDS.items()))
        return
    if name == "--version":
        from importlib.metadata import version

        print(f"bert-tf {version('bert-tf')}")
        return
    start_log()
    log.addFilter(_WarnOnce())
    try:
        run_command(name, arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader of our output, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except (flags.Error, InputError, OSError) as error:
        print(f"bert-tf: {error}", file=sys.stderr)
        sys.exit(_USAGE_ERROR if isinstance(error, flags.Error) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


def run_command(name: str, arguments: Sequence[str]) -> None:
    from bert_tf.cli.flags import define_flags, flags_help

    if name not in COMMANDS:
        raise flags.Error(f'unknown command "{name}"; the commands are: {", ".join(COMMANDS)}')
    (module, summary), values = COMMANDS[name], define_flags(name)
    if not _HELP.isdisjoint(argument for argument in arguments if argument.startswith("-")):
        print(f"Usage: bert-tf {name} FLAGS\n\n{summary}\n\n{flags_help(name)}")
        return
    if stray := values(["bert-tf", *arguments])[1:]:
        raise flags.Error(f'unexpected argument "{stray[0]}"; values follow a flag, as in --model NAME')
    if name in ("evaluate", "predict"):
        # Each such thread keeps 300 MB of oneDNN's kernels for the shapes that it has met, and one is as fast.
        os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
    if any("://" in argument and not re.search("https?://", argument, re.IGNORECASE) for argument in arguments):
        start_tensorflow()  # gRPC and other file systems need it.
    getattr(importlib.import_module(f"bert_tf.cli.{module}"), name)(values)


class _WarnOnce(logging.Filter):
    """A command may score one file after every epoch, and would repeat each warning about it."""

    def __init__(self) -> None:
        super().__init__()
        self._said = set[str]()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        is_new = (message := record.getMessage()) not in self._said
        self._said.add(message)
        return is_new


def start_log() -> None:
    """Leave stderr to our own progress, and to other libraries' warnings."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    log.setLevel(logging.INFO)


def start_tensorflow() -> None:
    """It takes seconds, so a command first checks its flags and files."""
    start_log()
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Or it takes all of every GPU's memory.
        with _stderr_muted(), _importing_quickly():
            tensorflow = importlib.import_module("tensorflow")
            tensorflow.config.list_physical_devices()
        # For good, since the server's threads would undo each other's `exact_float32`.
        tensorflow.config.experimental.enable_tensor_float_32_execution(False)
        tensorflow.get_logger().setLevel(logging.WARNING)


@contextlib.contextmanager
def _stderr_muted() -> Iterator[None]:
    """TensorFlow's C++ writes its start-up notices before it reads any log level."""
    original = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@contextlib.contextmanager
def _importing_quickly() -> Iterator[None]:
    """Nothing that is imported becomes garbage, so collecting it, now or at exit, only costs a second or two."""
    hidden = [name for name in _UNUSED_BY_COMMANDS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]  # None makes an import fail at once.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]
