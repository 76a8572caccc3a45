"""The files inside a tar or zip archive."""

import contextlib
import lzma
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from bert_tf import storage
from bert_tf.errors import InputError

_SHORT_SUFFIXES = {".tgz": ".gz", ".tbz2": ".bz2", ".txz": ".xz"}
# zipfile raises RuntimeError for a password, or for a compression that it lacks.
_ERRORS = (tarfile.TarError, zipfile.BadZipFile, EOFError, OSError, zlib.error, lzma.LZMAError, RuntimeError)


def unpacked(archive: str, is_zip: bool) -> Iterator[tuple[str, str]]:
    """Each file's name in the archive, and the path of a copy that lasts until the next is asked for.

    Links are left out: what they point to is in the archive too, or is not part of it.
    """
    with tempfile.TemporaryDirectory() as folder, storage.reading(archive) as file:
        try:
            for name, content in _zip_files(file) if is_zip else _tar_files(file, Path(archive).suffix.lower()):
                # Only its suffixes are taken from a name, which may be any path.
                copy = Path(folder, "member" + "".join(PurePosixPath(name).suffixes[-2:])[-40:])
                with copy.open("wb") as written:
                    shutil.copyfileobj(content, written)
                yield name, str(copy)
                copy.unlink()
        except _ERRORS as error:
            raise InputError(f"{archive} cannot be unpacked: {error}") from error


def _zip_files(file: IO[bytes]) -> Iterator[tuple[str, IO[bytes]]]:
    with zipfile.ZipFile(file) as zipped:
        for entry in zipped.infolist():
            if not entry.is_dir() and not stat.S_ISLNK(entry.external_attr >> 16):
                yield entry.filename, zipped.open(entry)


def _tar_files(file: IO[bytes], suffix: str) -> Iterator[tuple[str, IO[bytes]]]:
    """tarfile's own unpacking would not compare gzip's checksum."""
    compression = storage.COMPRESSIONS.get(_SHORT_SUFFIXES.get(suffix, ""))
    with (
        compression.open(file) if compression else contextlib.nullcontext(file) as stream,
        tarfile.open(fileobj=stream, mode="r|*") as tar,
    ):
        for member in tar:
            if member.isfile() and (content := tar.extractfile(member)):
                yield member.name, content
        # tarfile takes any header that it cannot read for the end, where there should be blocks of zeros.
        if not tar.fileobj or not (rest := tar.fileobj.read(2**20)) or rest.strip(b"\0"):
            raise tarfile.ReadError("it is damaged or incomplete")
