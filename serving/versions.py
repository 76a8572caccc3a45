"""Keeps loaded the versions of one model that its policy names."""

import time
from pathlib import Path
from typing import NamedTuple

from absl import logging
from tensorflow_serving.apis import status_pb2
from tensorflow_serving.apis.get_model_status_pb2 import ModelVersionStatus

from bert_tf.checkpoints.graph_model import list_versions
from bert_tf.errors import InputError, listing
from bert_tf.lite.model import is_lite_folder

from .config_files import ModelConfig
from .servable import Servable
from .settings import ServerSettings
from .status import Code
from .warmup import warm_up

_Files = dict[Path, tuple[int, int, int]]


class _Failure(NamedTuple):
    files: _Files
    tries: int
    time: float
    reason: str


class ModelVersions:
    """One thread refreshes it. Others read `loaded` and `statuses`, which are replaced, never changed."""

    def __init__(self, config: ModelConfig, settings: ServerSettings) -> None:
        self.config, self._settings = config, settings
        self.loaded: dict[int, Servable] = {}
        self.statuses: dict[int, ModelVersionStatus] = {}
        self._failures: dict[Path, _Failure] = {}
        self._loaded_files: dict[int, _Files] = {}

    def refresh(self) -> None:
        """The old versions go only once a wanted one is loaded and warm. If none is, raise the reason."""
        folders, count = self._candidates()
        kept: list[int] = []
        for version, folder in folders.items():
            if len(kept) < count and self._ensure_loaded(version, folder):
                kept.append(version)
        if not kept:
            raise InputError(self._failures[next(iter(folders.values()))].reason)
        for version in self.loaded.keys() - kept:
            # A request in flight holds its servable until it has been answered.
            self.loaded = {number: servable for number, servable in self.loaded.items() if number != version}
            self._record(version, ModelVersionStatus.END)

    def _candidates(self) -> tuple[dict[int, Path], int]:
        """The versions that the policy allows, highest first, and how many of them it wants."""
        base_path, policy = Path(self.config.base_path).expanduser(), self.config.model_version_policy
        if not base_path.is_dir():
            raise InputError(f"{self.config.base_path}: no such folder")
        folders = {1: base_path} if is_lite_folder(base_path) else dict(reversed(list_versions(base_path).items()))
        if not folders:
            hint = "give the folder above it" if (base_path / "saved_model.pb").exists() else "run bert-tf export first"
            raise InputError(f"{base_path} holds no numbered versions; {hint}")
        if policy.HasField("specific"):
            if not (folders := {key: folder for key, folder in folders.items() if key in policy.specific.versions}):
                raise InputError(f"{base_path} holds none of the versions {listing(policy.specific.versions)}")
        elif not policy.HasField("all"):
            return folders, policy.latest.num_versions or 1
        return folders, len(folders)

    def _ensure_loaded(self, version: int, folder: Path) -> bool:
        """A version whose files were replaced is loaded again. Until that succeeds, it serves as it was."""
        files = _files(folder)
        if version not in self.loaded or self._loaded_files[version] != files:
            self._load(version, folder, files)
        return version in self.loaded

    def _load(self, version: int, folder: Path, files: _Files) -> None:
        # A version that failed is tried again when its files change, as they do while it is being copied in.
        tries = 0
        if (failure := self._failures.get(folder)) and failure.files == files:
            tries, waited = failure.tries, time.monotonic() - failure.time
            if tries > self._settings.max_num_load_retries or waited < self._settings.load_retry_interval_micros / 1e6:
                return
        name, is_new = self.config.name, version not in self.loaded
        if is_new:
            self._record(version, ModelVersionStatus.LOADING)
        try:
            servable = Servable(name, version, folder, self._settings)
            warm_up(servable)
            if _files(folder) != files:
                raise InputError(f"{folder} changed while it was read")
        except Exception as error:  # Whatever is wrong with the files, the server must outlive it.
            reason = f"version {version} of {name} failed to load: {error}"
            self._failures[folder] = _Failure(files, tries + 1, time.monotonic(), reason)
            if is_new:
                self._record(version, ModelVersionStatus.END, str(error))
            logging.error("%s", reason)
            return
        self.loaded, self._loaded_files[version] = self.loaded | {version: servable}, files
        self._record(version, ModelVersionStatus.AVAILABLE)
        logging.info("Loaded version %d of %s.", version, name)

    def _record(self, version: int, state: int, error: str = "") -> None:
        code = Code.UNKNOWN if error else Code.OK
        outcome = status_pb2.StatusProto(error_code=code.value[0], error_message=error)
        self.statuses = self.statuses | {version: ModelVersionStatus(version=version, state=state, status=outcome)}


def _files(folder: Path) -> _Files:
    """A copy may keep a file's size and its time of modification, but not the time at which its inode changed."""
    stats = {file: file.stat() for file in folder.rglob("*") if file.is_file()}
    return {file: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()}
