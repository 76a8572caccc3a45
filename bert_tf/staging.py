"""Writes folders aside, so that nobody reads half of one."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def staging_folder(beside: Path) -> Iterator[Path]:
    """Yield an empty folder from which a rename into `beside` is atomic. What is left in it is removed."""
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as private:
        # One level down, since a temporary folder is readable by its owner alone and a rename would keep that.
        folder = Path(private) / "output"
        folder.mkdir()
        yield folder
