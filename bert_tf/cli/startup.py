"""Starts TensorFlow quickly, and without its noise."""

import contextlib
import gc
import importlib
import logging as python_logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from absl import logging

# Keras loads each of these that is installed, for features that no command uses.
_UNUSED_BY_COMMANDS = ("matplotlib", "pandas", "scipy", "sklearn")


def start_quietly() -> None:
    """Load TensorFlow, and leave stderr to our own progress and to other libraries' warnings."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    with _stderr_muted(), _importing_quickly():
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
