"""Starts TensorFlow without its noise."""

import contextlib
import importlib
import logging as python_logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from absl import logging


def start_quietly() -> None:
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
