"""The entry point of `bert-tf`."""

import contextlib
import importlib
import logging as python_logging
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path

from absl import app, flags, logging

from bert_tf.cli.commands import COMMANDS, Command
from bert_tf.errors import InputError

_HELP = {"-h", "-help", "--help", "help"}
_USAGE_ERROR = 2


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in _HELP:
        print("Usage: bert-tf COMMAND [--help]\n")
        print("\n".join(f"  {key:10}{command.summary}" for key, command in COMMANDS.items()))
        return
    try:
        if name not in COMMANDS:
            raise flags.Error(f'unknown command "{name}"; the commands are: {", ".join(COMMANDS)}')
        values = _define_flags(COMMANDS[name])
        if not _HELP.isdisjoint(argument for argument in arguments if argument.startswith("-")):
            print(_help(name, values))
            return
        if stray := values(["bert-tf", *arguments])[1:]:
            raise flags.Error(f'unexpected argument "{stray[0]}"; values follow a flag, as in --model NAME')
    except flags.Error as error:
        print(f"bert-tf: {error}", file=sys.stderr)
        sys.exit(_USAGE_ERROR)
    app.run(lambda _: _run(name, values), argv=["bert-tf"])


def _define_flags(command: Command) -> flags.FlagValues:
    values = flags.FlagValues()
    values.set_gnu_getopt()
    for flag in command.flags:
        flag.define(flag.name, flag.default, flag.help, flag_values=values)
        if flag.required:
            flags.register_validator(flag.name, bool, "this flag is required", flag_values=values)
    return values


def _help(name: str, values: flags.FlagValues) -> str:
    lines = [f"Usage: bert-tf {name} FLAGS", "", COMMANDS[name].summary, ""]
    for flag in COMMANDS[name].flags:
        note = " (required)" if flag.required else "" if flag.default is None else f" (default: {flag.default})"
        lines += [f"  --{flag.name}", f"      {values[flag.name].help}{note}"]
    return "\n".join(lines)


def _run(name: str, values: flags.FlagValues) -> int:
    try:
        _start_quietly()
        importlib.import_module(f"bert_tf.cli.{name}").run(values)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader of our output, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (InputError, OSError) as error:
        print(f"bert-tf: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _start_quietly() -> None:
    """Load TensorFlow, and leave stderr to our own progress and to other libraries' warnings."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with _stderr_muted():
        tensorflow = importlib.import_module("tensorflow")
        tensorflow.config.list_physical_devices()

    tensorflow_folder = str(Path(str(tensorflow.__file__)).parent)

    def is_shown(record: python_logging.LogRecord) -> bool:
        ours = record.name == "absl" and not record.pathname.startswith(tensorflow_folder)
        return ours or record.levelno >= python_logging.WARNING

    logging.get_absl_handler().addFilter(is_shown)
    logging.get_absl_handler().setFormatter(python_logging.Formatter("%(message)s"))
    tensorflow.get_logger().setLevel(python_logging.WARNING)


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
