"""Paths that may be in object storage. Those with a scheme, such as `gs://`, go through `tf.io.gfile`."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import tempfile
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import tensorflow as tf

from bert_tf.errors import InputError

COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}


def is_remote(path: str | Path) -> bool:
    return "://" in str(path)


def join(folder: str | Path, *names: str) -> str:
    return tf.io.gfile.join(os.path.expanduser(folder), *names)  # noqa: PTH111  Path would fold the scheme's slashes.


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """TensorFlow's file errors, as ours."""
    errors = tf.errors
    try:
        yield
    except (
        errors.NotFoundError,
        errors.PermissionDeniedError,
        errors.UnauthenticatedError,
        errors.UnimplementedError,
        errors.FailedPreconditionError,
        errors.ResourceExhaustedError,
    ) as error:
        raise InputError(error.message) from error


@plain_errors()
def exists(path: str | Path) -> bool:
    return tf.io.gfile.exists(join(path))


def names_in(folder: str | Path) -> list[str]:
    """Nothing if there is no such folder."""
    found = tf.io.gfile.listdir(join(folder)) if exists(folder) and tf.io.gfile.isdir(join(folder)) else []
    return sorted(name.rstrip("/") for name in found)


def remove(path: str) -> None:
    with contextlib.suppress(tf.errors.NotFoundError):
        (tf.io.gfile.rmtree if tf.io.gfile.isdir(path) else tf.io.gfile.remove)(path)


@contextlib.contextmanager
def reading(path: str | Path) -> Iterator[IO[bytes]]:
    """Open a file, unpacking it if its suffix says so."""
    with plain_errors(), io.BufferedReader(_Remote(str(path))) if is_remote(path) else Path(path).open("rb") as file:
        if not (compression := COMPRESSIONS.get(Path(path).suffix.lower())):
            yield file
            return
        try:
            yield compression.open(file)
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"{path} is damaged or incomplete: {error}") from error


@contextlib.contextmanager
def writing(path: str | Path) -> Iterator[str]:
    """Yield a path to write, which replaces `path` if all goes well."""
    if not is_remote(path) and Path(path).is_dir():
        raise InputError(f"{path} is a folder; give the name of a file")
    folder, name = os.path.split(path)
    aside = join(folder or ".", f".partial-{uuid.uuid4().hex}-{name}")
    with plain_errors():
        tf.io.gfile.makedirs(folder or ".")
        try:
            yield aside
            tf.io.gfile.rename(aside, str(path), overwrite=True)
        finally:
            remove(aside)


@contextlib.contextmanager
def fetched(folder: str | Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a local folder that has those of the named files that exist."""
    if not is_remote(folder):
        yield Path(folder).expanduser()
        return
    with tempfile.TemporaryDirectory() as local, plain_errors():
        for name in names:
            if exists(join(folder, name)):
                tf.io.gfile.copy(join(folder, name), join(local, name))
        yield Path(local)


@contextlib.contextmanager
def published(folder: str | Path, last: str) -> Iterator[Path]:
    """Yield a local folder, whose files then go into `folder`. The file `last` shows that the others are there."""
    with tempfile.TemporaryDirectory() as local:
        yield Path(local)
        for file in sorted(Path(local).rglob("*.*"), key=lambda file: file == Path(local, last)):
            with writing(join(folder, str(file.relative_to(local)))) as aside:
                tf.io.gfile.copy(str(file), aside)


class _Remote(io.RawIOBase):
    """A `GFile` is not a stream that `io` can build on."""

    def __init__(self, path: str) -> None:
        self._file = tf.io.gfile.GFile(path, "rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
