"""Every path that we read or write: it lists, opens, locks, writes aside and publishes.

A path with a scheme, such as `gs://`, goes through `tf.io.gfile`. No other loads TensorFlow.
"""

import atexit
import bz2
import contextlib
import ctypes
import errno
import fnmatch
import glob as local_glob
import gzip
import importlib
import io
import lzma
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import IO

import filelock

from bert_tf.errors import InputError, log

COMPRESSIONS: dict[str, ModuleType] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
_ASIDE = ".partial-"
_TF_ERRORS = (
    *("NotFound", "PermissionDenied", "Unauthenticated"),
    *("Unimplemented", "FailedPrecondition", "ResourceExhausted"),
)

TERMINATED = 128 + signal.SIGTERM  # The exit status.
_NO_ROOM = [os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)]

# Finding files.


def is_remote(path: str | Path) -> bool:
    if folded := re.match(r"(gs|s3|hdfs|az|ram|file):/(?!/)", str(path)):
        raise InputError(f"{path} has lost a slash of {folded[1]}://; give a URL as a string, not as a Path")
    return "://" in str(path)


def join(folder: str | Path, *names: str) -> str:
    return os.path.join(os.path.expanduser(folder), *names)  # noqa: PTH111, PTH118  Path would fold a URL's slashes.


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    """TensorFlow's file errors, as ours."""
    try:
        yield
    except Exception as error:
        tf = sys.modules.get("tensorflow")
        if tf and isinstance(error, tuple(getattr(tf.errors, f"{name}Error") for name in _TF_ERRORS)):
            raise InputError(str(error)) from error
        raise


@plain_errors()
def exists(path: str | Path) -> bool:
    return _gfile().exists(path) if is_remote(path) else Path(join(path)).exists()


def is_folder(path: str | Path) -> bool:
    return exists(path) and (_gfile().isdir(path) if is_remote(path) else Path(join(path)).is_dir())


@plain_errors()
def size(path: str | Path) -> int:
    return _gfile().stat(path).length if is_remote(path) else Path(join(path)).stat().st_size


@plain_errors()
def names_in(folder: str | Path) -> list[str]:
    """Sorted. Nothing if there is no such folder."""
    found = (_gfile().listdir if is_remote(folder) else os.listdir)(join(folder)) if is_folder(folder) else []
    return sorted({name.rstrip("/") for name in found} - {""})


def files_in(folder: str | Path) -> list[str]:
    """At any depth and relative to `folder`, without hidden ones."""
    found = []
    for name in (name for name in names_in(folder) if not name.startswith(".")):
        path = join(folder, name)
        found += [f"{name}/{inner}" for inner in files_in(path)] if is_folder(path) else [name]
    return found


@plain_errors()
def glob(pattern: str | Path) -> list[str]:
    """Sorted. In a local pattern, `**` stands for any depth."""
    if is_remote(pattern):
        return sorted(set(_gfile().glob(pattern)))
    return sorted(local_glob.glob(join(pattern), recursive=True))  # noqa: PTH207  Path takes no absolute pattern.


# Reading.


@contextlib.contextmanager
def reading(path: str | Path) -> Iterator[IO[bytes]]:
    """Open a file as a seekable stream, unpacking it if its suffix says so."""
    with (
        plain_errors(),
        io.BufferedReader(_RemoteFile(str(path)), 2**20) if is_remote(path) else Path(join(path)).open("rb") as file,
    ):
        if not (compression := COMPRESSIONS.get(Path(path).suffix.lower())):
            yield file
            return
        try:
            yield compression.open(file)
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise InputError(f"{path} is damaged or incomplete: {error}") from error


@contextlib.contextmanager
def fetched(folder: str | Path, names: Sequence[str]) -> Iterator[Path]:
    """Yield a local folder that has those of the named files that exist."""
    if not is_remote(folder):
        yield Path(join(folder))
        return
    with tempfile.TemporaryDirectory() as local:
        _copy([name for name in names if exists(join(folder, name))], folder, local)
        yield Path(local)


def local_folder(folder: str | Path, patterns: Sequence[str] = ("*",)) -> Path:
    """The folder itself; or, for a URL, a copy of the files that match, which lasts until the process ends."""
    if not is_folder(folder):
        raise InputError(f"{folder}: no such folder")
    if not is_remote(folder):
        return Path(join(folder))
    atexit.register(shutil.rmtree, local := tempfile.mkdtemp(prefix="bert-tf-"), ignore_errors=True)
    _copy([name for name in files_in(folder) if any(fnmatch.fnmatch(name, each) for each in patterns)], folder, local)
    return Path(local)


class _RemoteFile(io.RawIOBase):
    """A `GFile` is not a stream that `io` can build on."""

    def __init__(self, path: str) -> None:
        self._file, self._size, self._position = _gfile().GFile(path, "rb"), size(path), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        if self._position >= self._size:  # A `GFile` refuses to seek past its end.
            return 0
        self._file.seek(self._position)
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


# Writing.


@contextlib.contextmanager
def locked(path: str | Path, wait: bool = False) -> Iterator[None]:
    """Keep other processes and threads from writing a local file or folder. The lock ends with its process.

    Object stores have no locks. The thread that holds one may take it again.
    """
    with _reported(path), plain_errors():
        if is_remote(local := str(path).removeprefix("file://")):
            yield
            return
        file = Path(f"{_hidden_twin(Path(join(local)).resolve())}.lock")
        lock = filelock.FileLock(file, is_singleton=True)
        with _made_for_now(file.parent):
            try:
                lock.acquire(blocking=wait)
            except filelock.Timeout:
                raise InputError(f"another run is writing to {path}; wait for it, or give another path") from None
            try:
                yield
            finally:
                if lock.lock_counter == 1:
                    file.unlink(missing_ok=True)  # While it is held. Whoever waits on it opens a new one.
                lock.release()


@contextlib.contextmanager
def writing(path: str | Path) -> Iterator[str]:
    """Yield a path to write, which replaces the file `path` if all goes well."""
    if is_folder(path):
        raise InputError(f"{path} is a folder; give the name of a file")
    if not is_remote(path) and exists(path) and not Path(join(path)).is_file():
        yield join(path)  # A pipe or a device.
        return
    folder, name = os.path.split(target := str(path) if is_remote(path) else str(Path(join(path)).resolve()))
    with _reported(path), _aside(join(folder, f"{_ASIDE}{uuid.uuid4().hex}-{name[-50:]}")) as aside:
        yield aside
        _rename(aside, target)


@contextlib.contextmanager
def published(folder: str | Path, last: str) -> Iterator[Path]:
    """Yield a local folder, whose files are then added to `folder`. The file `last` shows that the others are there.

    It takes no lock, so several processes can add their own files to one folder.
    """
    with _reported(folder), tempfile.TemporaryDirectory() as local:
        yield Path(local)
        for name in sorted(files_in(local), key=last.__eq__):
            with writing(join(folder, name)) as aside:
                (_gfile().copy if is_remote(folder) else shutil.copyfile)(join(local, name), aside)


@contextlib.contextmanager
def replaced(folder: str | Path, last: str, stale: Sequence[str] = ()) -> Iterator[Path]:
    """Lock `folder`, and yield an empty local one whose files then take effect in it, all or none.

    The files `stale` go, and any others stay. Where a folder cannot be renamed, as in an object store,
    the file `last` is taken away first and put there last.
    """
    if is_remote(folder):
        with locked(folder), tempfile.TemporaryDirectory() as local:
            yield Path(local)
            with _aside(join(folder, _ASIDE + uuid.uuid4().hex)) as aside:
                _copy(names := files_in(local), local, aside)
                _move_files(aside, str(folder), names, last, stale)
        return
    target = Path(join(folder)).resolve()
    with locked(folder), _aside(str(staged := _hidden_twin(target))):
        staged.mkdir()
        yield staged
        for name in (names := files_in(staged)):
            with (staged / name).open("rb") as file:
                os.fsync(file.fileno())  # A network file system may report a full disk only now.
        if not target.exists():
            staged.rename(target)
        elif not ((target / last).exists() and _exchanged(staged, target, {*names, *stale})):
            _move_files(str(staged), str(target), names, last, stale)


@contextlib.contextmanager
def local_file(path: str) -> Iterator[Path]:
    """Yield a file to write, which then replaces `path`. That may be a URL."""
    folder, name = os.path.split(path)
    with published(folder or ".", last=name) as local:
        yield local / name


def check_writable(folder: str | Path) -> None:
    """For a long run, which should not learn at its end that it cannot save."""
    with (
        _reported(folder),
        _aside(join(folder, _ASIDE + uuid.uuid4().hex)) as aside,
        _gfile().GFile(aside, "wb") if is_remote(folder) else Path(aside).open("wb") as file,
    ):
        file.write(b"\n")


@plain_errors()
def remove(path: str | Path) -> None:
    """A file or a folder, if it is there."""
    if is_remote(path):
        if exists(path):
            (_gfile().rmtree if is_folder(path) else _gfile().remove)(path)
    elif (local := Path(join(path))).is_dir() and not local.is_symlink():
        shutil.rmtree(local)
    else:
        local.unlink(missing_ok=True)


def _hidden_twin(target: Path) -> Path:
    """Beside `target`; or inside it, if it is a mounted volume or its parent is not ours to write."""
    is_inside = target.is_dir() and (target.is_mount() or not os.access(target.parent, os.W_OK))
    name = os.fsdecode(os.fsencode(target.name)[-200:])  # A file's name has at most 255 bytes.
    return target / _ASIDE if is_inside else target.with_name(_ASIDE + name)


@contextlib.contextmanager
def _made_for_now(folder: str | Path) -> Iterator[None]:
    """Make a folder. Afterwards those that were made for it go again, if they are empty."""
    made = [] if is_remote(folder) else [each for each in (Path(folder), *Path(folder).parents) if not each.exists()]
    _make_folder(str(folder))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for each in made:
                each.rmdir()


@contextlib.contextmanager
def _aside(path: str) -> Iterator[str]:
    """What a killed process left at `path` goes first, and what is left there goes afterwards."""
    with plain_errors(), _made_for_now(os.path.split(path)[0]):
        remove(path)
        try:
            yield path
        finally:
            remove(path)


def _exchanged(new: Path, old: Path, dropped: set[str]) -> bool:
    """Link the old folder's other files into the new one, and exchange the two in one step, as Linux can."""

    def ignored(folder: str, names: list[str]) -> list[str]:
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} could not be emptied afterwards")
        return [name for name in names if Path(folder, name).relative_to(old).as_posix() in dropped]

    # A shell whose working directory was renamed would be left in a deleted folder.
    if new.is_relative_to(old) or Path.cwd().is_relative_to(old):
        return False
    here, exchange = -100, 2  # AT_FDCWD, RENAME_EXCHANGE. `os` has no call for it.
    with contextlib.suppress(OSError, AttributeError):
        shutil.copytree(old, new, symlinks=True, ignore=ignored, copy_function=os.link, dirs_exist_ok=True)
        return ctypes.CDLL(None).renameat2(here, bytes(new), here, bytes(old), exchange) == 0
    return False


def _move_files(source: str, folder: str, names: list[str], last: str, stale: Sequence[str]) -> None:
    """After a failure, those that were moved go back."""
    names = sorted(names, key=lambda name: (name == last, "/" in name))
    old = [name for name in dict.fromkeys([last, *names, *stale]) if exists(join(folder, name))]
    moves = [(join(folder, name), join(source, ".old", name)) for name in old]
    moves += [(join(source, name), join(folder, name)) for name in names]
    begun = []
    try:
        for move in moves:
            begun.append(move)
            _rename(*move)
    except BaseException:
        for before, after in reversed(begun):
            if not exists(before):
                _rename(after, before)
        raise


def _rename(source: str, target: str) -> None:
    _make_folder(os.path.split(target)[0])
    if is_remote(target):
        _gfile().rename(source, target, overwrite=True)
    else:
        Path(source).replace(target)


@plain_errors()
def _copy(names: Sequence[str], source: str | Path, folder: str) -> None:
    for name in names:
        _make_folder(os.path.split(target := join(folder, name))[0])
        _gfile().copy(join(source, name), target, overwrite=True)


def _make_folder(folder: str) -> None:
    if is_remote(folder):
        _gfile().makedirs(folder)
    else:
        Path(folder).mkdir(parents=True, exist_ok=True)


def _gfile() -> ModuleType:
    return importlib.import_module("tensorflow").io.gfile


# A full disk, or SIGTERM. Each becomes one message, after the clean-up has run.


@contextlib.contextmanager
def _reported(path: str | Path) -> Iterator[None]:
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
            log.warning("Stopped by SIGTERM while working on %s. Run it again to go on.", path)
            raise SystemExit(TERMINATED) from None
