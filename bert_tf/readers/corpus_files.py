"""Finds the files of a corpus, and tells from each one's name and first bytes how to read it, or why not to."""

import contextlib
import enum
import fnmatch
import lzma
import os
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from bert_tf import storage
from bert_tf.errors import InputError

_HEAD_BYTES = 4096
_NOT_CORPUS = re.compile(r"[._].*|(readme|license)(\.\w+)?", re.IGNORECASE)
# Beside a tokenizer_config.json, these belong to a model, a vocabulary or a prepared corpus.
_MODEL_FILE = re.compile(
    r"(vocab|merges)\.txt|(.*config.*|tokenizer|vocab|.*tokens.*|modules|bert_tf|provenance|corpus|state|part-\d+|.*\.index)\.json"
)
_CONTROLS = bytes([*range(8), *range(14, 27), *range(28, 32)])
_MOST_CONTROLS = 1 / 32  # Of the bytes of text. A tenth of random bytes are control characters.

_SHORT_SUFFIXES = {".tgz": ".gz", ".tbz2": ".bz2", ".txz": ".xz"}
# zipfile raises RuntimeError for a password, or for a compression that it lacks.
_ERRORS = (tarfile.TarError, zipfile.BadZipFile, EOFError, OSError, zlib.error, lzma.LZMAError, RuntimeError)


class Kind(enum.Enum):
    TEXT = "text"  # Plain, or a table.
    HTML = "HTML"
    MARKDOWN = "Markdown"
    TAR = "tar"
    ZIP = "zip"
    # The rest are passed over, and their values say why.
    ASIDE = "a README, a licence or a hidden name"
    EMPTY = "empty"
    BINARY = "not text"
    LAID_OUT = "a format whose text cannot be read; convert it to text, HTML or a table"
    PACKED = "packed in a way that cannot be read; unpack it"
    WEB_CODE = "a script or a style sheet"
    STREAM = "a pipe or a device, which cannot be read twice; write it to a file"
    NO_TEXT = "a table without running text"
    BROKEN = "a broken link"
    AGAIN = "the same as one that is read"
    OURS = "part of a model or a prepared corpus"
    DEV = "held out as dev"

    @property
    def is_read(self) -> bool:
        return self in (Kind.TEXT, Kind.HTML, Kind.MARKDOWN, Kind.TAR, Kind.ZIP)


_BY_SUFFIX = {
    suffix: kind
    for kind, suffixes in {
        Kind.TEXT: ".parquet .xlsx",
        Kind.ZIP: ".zip",
        Kind.TAR: ".tar .tgz .tbz2 .txz",
        Kind.BINARY: ".svg .safetensors .tfrecord .npy .arrow",
        Kind.LAID_OUT: ".pdf .ps .eps .rtf .doc .docx .odt .ppt .pptx .odp .xls .ods .epub .ipynb",
        Kind.PACKED: ".zst .7z .rar .lz4",
        Kind.WEB_CODE: ".css .js .mjs .map",
    }.items()
    for suffix in suffixes.split()
}
_BY_START = {
    Kind.TAR: re.compile(rb".{257}ustar[ \0]", re.DOTALL),
    Kind.LAID_OUT: re.compile(rb"%PDF-|%!PS|\{\\rtf"),
    Kind.PACKED: re.compile(rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd"),
    Kind.BINARY: re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|PK\x03\x04|\s*(<\?xml[^>]*>\s*)?<(svg|!DOCTYPE svg)"),
    Kind.EMPTY: re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s{0,4000}\Z"),
    Kind.TEXT: re.compile(rb"\s*<doc "),  # WikiExtractor's output is no XML, whatever its suffix.
    Kind.HTML: re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?<(!doctype html|html[\s>])", re.IGNORECASE),
}
_XML = re.compile(rb"(\xef\xbb\xbf)?\s*<\?xml ")  # Nothing says which of its elements are prose.
_MARKUP = dict.fromkeys([".html", ".htm", ".xhtml"], Kind.HTML) | dict.fromkeys(
    [".md", ".markdown", ".mdx"], Kind.MARKDOWN
)


class CorpusFile(NamedTuple):
    path: str
    kind: Kind
    size: int | None = None  # None for what was not looked into.
    identity: Hashable = None  # The same for all paths of one file.


def find_files(paths: Sequence[str], encoding: str | None) -> list[CorpusFile]:
    """Each path is a file, a folder or a pattern. Files that are to be passed over are listed too."""
    walk, found = _Walk(encoding), dict[str, CorpusFile]()
    for path in paths:
        if not (matches := [path] if storage.exists(path) else storage.glob(path)):
            raise InputError(f"{path}: no such file or folder")
        found |= {file.path: file for match in matches for file in walk.under(match) if file.path not in found}
    if not found:
        raise InputError(f"{paths[0]}: the folder has no files")
    return list(found.values())


def kind_of(path: str, encoding: str | None) -> Kind:
    stem, suffix = os.path.splitext(path.lower())  # noqa: PTH122  It is quicker, and there may be a million files.
    suffix = Path(stem).suffix if suffix in storage.COMPRESSIONS else suffix
    if kind := _BY_SUFFIX.get(suffix):
        return kind
    with storage.reading(path) as file:
        head = file.read(_HEAD_BYTES)
    if kind := next((kind for kind, start in _BY_START.items() if start.match(head)), None):
        return kind
    if suffix == ".xml" or (_XML.match(head) and suffix not in _MARKUP):
        return Kind.LAID_OUT
    is_wide = head.startswith((b"\xff\xfe", b"\xfe\xff")) or re.search("16|32", encoding or "")
    controls = len(head) - len(head.translate(None, _CONTROLS))
    if controls > max(_MOST_CONTROLS * len(head), 1) and not is_wide:
        return Kind.BINARY
    return _MARKUP.get(suffix, Kind.TEXT)


def is_aside(name: str) -> bool:
    """Whether a file or a folder of this name is passed over, inside a folder or an archive."""
    return bool(_NOT_CORPUS.fullmatch(name))


def would_find(pattern: str, path: str | Path) -> bool:
    """Whether a file, a folder or a pattern will take in `path`, which need not exist yet."""

    def parts(whole: str | Path) -> list[str]:
        local = storage.join(whole).removeprefix("file://")
        return (local if storage.is_remote(local) else os.path.realpath(local)).rstrip("/").split("/")

    def takes(wanted: list[str], names: list[str]) -> bool:
        if not wanted:
            return not any(map(is_aside, names))
        if wanted[0] == "**":
            return any(takes(wanted[1:], names[depth:]) for depth in range(len(names) + 1))
        is_match = bool(names) and (names[0] == wanted[0] or fnmatch.fnmatchcase(names[0], wanted[0]))
        return is_match and takes(wanted[1:], names[1:])

    return takes(parts(pattern), parts(path))


def held_out(files: Iterable[CorpusFile], dev: Iterable[CorpusFile]) -> list[CorpusFile]:
    identities = {file.identity for file in dev if file.kind.is_read}
    return [file._replace(kind=Kind.DEV) if file.identity in identities else file for file in files]


class _Walk:
    """Follows links, and remembers where it has been."""

    def __init__(self, encoding: str | None) -> None:
        self._encoding, self._first_paths = encoding, dict[Hashable, str]()

    def under(self, path: str) -> Iterator[CorpusFile]:
        try:
            identity, mode, size = _status(path)
        except OSError:
            if not Path(path).is_symlink():
                raise
            yield CorpusFile(path, Kind.BROKEN)
            return
        is_again = self._first_paths.setdefault(identity, path) != path
        if not stat.S_ISDIR(mode):
            yield CorpusFile(path, Kind.AGAIN if is_again else self._kind(path, mode, size), size, identity)
        elif is_again:
            yield CorpusFile(path, Kind.AGAIN)
        else:
            for name in storage.names_in(path):
                inner = storage.join(path, name)
                yield from [CorpusFile(inner, Kind.ASIDE)] if is_aside(name) else self.under(inner)

    def _kind(self, path: str, mode: int, size: int) -> Kind:
        folder, name = os.path.split(path)
        if _MODEL_FILE.fullmatch(name) and storage.exists(storage.join(folder, "tokenizer_config.json")):
            return Kind.OURS
        if not stat.S_ISREG(mode):
            return Kind.STREAM
        return kind_of(path, self._encoding) if size else Kind.EMPTY


def _status(path: str) -> tuple[Hashable, int, int]:
    """A file's identity, mode and size."""
    if storage.is_remote(local := path.removeprefix("file://")):
        if storage.is_folder(path):
            return path.rstrip("/"), stat.S_IFDIR, 0
        return path, stat.S_IFREG, storage.size(path)
    status = Path(local).stat()
    # Some file systems number no files.
    return (status.st_dev, status.st_ino or os.path.realpath(local)), status.st_mode, status.st_size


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
