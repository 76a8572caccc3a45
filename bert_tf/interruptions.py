"""What cuts a save short: a full disk, or SIGTERM. Each becomes one message, after the clean-up has run."""

import contextlib
import errno
import logging
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

TERMINATED = 128 + signal.SIGTERM  # The exit status.
_LOG = logging.getLogger(__name__)  # Not absl's, which the environment of a `LiteModel` lacks.
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]


@contextlib.contextmanager
def reported(path: str | Path) -> Iterator[None]:
    """Around the writing of `path`. TensorFlow and safetensors have errors of their own, with the system's words."""
    try:
        with _exiting_on_sigterm(path):
            yield
    except Exception as error:
        if not isinstance(error, NoRoomError) and (found := [each for each in _NO_ROOM if each in str(error)]):
            raise NoRoomError(f"{path} could not be written: {found[0]}. Make room, and run it again") from error
        raise


class NoRoomError(OSError):
    """The disk or the quota is full."""


@contextlib.contextmanager
def _exiting_on_sigterm(path: str | Path) -> Iterator[None]:
    """By default the signal ends the process on the spot. A handler that the program has set stays."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        raise SystemExit(TERMINATED)

    signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        # Python drops an exception that is raised in a `__del__`, and a library may turn it into another.
        if signal.signal(signal.SIGTERM, signal.SIG_DFL) == signal.SIG_IGN:
            _LOG.warning("Stopped by SIGTERM while working on %s. Run it again to go on.", path)
            raise SystemExit(TERMINATED) from None
