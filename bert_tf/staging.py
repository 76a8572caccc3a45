"""Writes outputs aside, so that nobody reads half of one."""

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


@contextlib.contextmanager
def staging_file(target: Path) -> Iterator[Path]:
    """Yield a path to write. It replaces `target` if all goes well."""
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder; give the name of a file")
    with staging_folder(beside=target.parent) as folder:
        yield folder / target.name
        (folder / target.name).replace(target)
