"""The entry point of `bert-tf`."""

import importlib
import os
import signal
import sys

from absl import app, flags

from bert_tf.cli.commands import COMMANDS, Command
from bert_tf.cli.startup import start_quietly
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
        values = define_flags(COMMANDS[name])
        if not _HELP.isdisjoint(argument for argument in arguments if argument.startswith("-")):
            print(_help(name, values))
            return
        if stray := values(["bert-tf", *arguments])[1:]:
            raise flags.Error(f'unexpected argument "{stray[0]}"; values follow a flag, as in --model NAME')
    except flags.Error as error:
        print(f"bert-tf: {error}", file=sys.stderr)
        sys.exit(_USAGE_ERROR)
    app.run(lambda _: _run(name, values), argv=["bert-tf"])


def define_flags(command: Command) -> flags.FlagValues:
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
        note = " (required)" if flag.required else "" if flag.default in (None, "") else f" (default: {flag.default})"
        lines += [f"  --{flag.name}", f"      {values[flag.name].help}{note}"]
    return "\n".join(lines)


def _run(name: str, values: flags.FlagValues) -> int:
    if name in ("evaluate", "predict"):
        # Each such thread keeps 300 MB of oneDNN's kernels for the shapes that it has met, and one is as fast.
        os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
    try:
        start_quietly()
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
