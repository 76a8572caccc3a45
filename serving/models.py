"""Which models and versions are loaded, as the config and the folders change."""

import ctypes
import gc
import itertools
import math
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from tensorflow_serving.apis import model_pb2, status_pb2
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse, ModelVersionStatus
from tensorflow_serving.config.model_server_config_pb2 import ModelConfig

from bert_tf.errors import InputError, listing, log
from bert_tf.runtime.lite import is_lite_folder
from bert_tf.schema import formats

from .calls import warm_up
from .config_files import read_models
from .protocol import Code, RequestError
from .servable import Servable
from .settings import ServerSettings

_TRIM_SECONDS = 10
_RELEASE_DELAYS = (1, 30)  # Seconds. Requests in flight keep a version for a while after it is unloaded.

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
        numbered = {version: Path(folder) for version, folder in reversed(formats.versions(base_path).items())}
        folders = {1: base_path} if is_lite_folder(base_path) else numbered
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
            log.error("%s", reason)
            return
        self.loaded, self._loaded_files[version] = self.loaded | {version: servable}, files
        self._record(version, ModelVersionStatus.AVAILABLE)
        log.info("Loaded version %d of %s, %s.", version, name, servable.runs_as)

    def _record(self, version: int, state: int, error: str = "") -> None:
        code = Code.UNKNOWN if error else Code.OK
        outcome = status_pb2.StatusProto(error_code=code.value[0], error_message=error)
        self.statuses = self.statuses | {version: ModelVersionStatus(version=version, state=state, status=outcome)}


class Models:
    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._models: dict[str, ModelVersions] = {}
        self._configure()
        for model in self._models.values():
            model.refresh()
        release_memory()

    @property
    def names(self) -> list[str]:
        return list(self._models)

    def latest(self) -> list[Servable]:
        """Of each model that has a version loaded."""
        return [loaded[max(loaded)] for model in self._models.values() if (loaded := model.loaded)]

    def find(self, spec: model_pb2.ModelSpec) -> Servable:
        model = self._model(spec)
        loaded = model.loaded if model else {}
        version = spec.version.value if spec.HasField("version") else None
        if spec.HasField("version_label"):
            if not model or spec.version_label not in model.config.version_labels:
                raise RequestError(f"Unrecognized servable version label: {spec.version_label}")
            version = model.config.version_labels[spec.version_label]
        if (servable := loaded.get(max(loaded, default=0) if version is None else version)) is None:
            wanted = f"Latest({spec.name})" if version is None else f"Specific({spec.name}, {version})"
            raise RequestError(f"Servable not found for request: {wanted}", Code.NOT_FOUND)
        return servable

    def is_foreign(self, spec: model_pb2.ModelSpec) -> bool:
        """Whether it names a loaded model that is not one of our exports."""
        try:
            return not self.find(spec).is_stamped
        except RequestError:
            return False

    def status(self, spec: model_pb2.ModelSpec) -> GetModelStatusResponse:
        model = self._model(spec)
        statuses = [status for _, status in sorted(model.statuses.items(), reverse=True)] if model else []
        wanted = "any versions"
        if spec.HasField("version"):
            statuses = [status for status in statuses if status.version == spec.version.value]
            wanted = f"version {spec.version.value}"
        if not statuses:
            raise RequestError(f"Could not find {wanted} of model {spec.name}", Code.NOT_FOUND)
        return GetModelStatusResponse(model_version_status=statuses)

    def poll(self, stop: threading.Event) -> None:
        """Follow the config file and the base paths. Whatever is wrong with them, what is loaded goes on serving."""
        periods = self._settings.model_config_file_poll_wait_seconds, self._settings.file_system_poll_wait_seconds
        reported: set[str] = set()
        changed_at = -math.inf
        for second in itertools.count(1):
            if stop.wait(1):
                return
            reads_config, reads_folders = (period and second % period == 0 for period in periods)
            problems, before = set(), self._state()
            try:
                reads_folders = (reads_config and self._configure()) or reads_folders
            except (InputError, OSError) as error:
                problems.add(str(error))
            for model in self._models.values() if reads_folders else ():
                try:
                    model.refresh()
                except (InputError, OSError) as error:
                    problems.add(str(error))
            for problem in problems - reported:
                log.error("Serving on as before: %s", problem)
            reported |= problems
            if self._state() != before:
                reported, changed_at = problems, second
            if second - changed_at in _RELEASE_DELAYS:
                release_memory()
            elif second % _TRIM_SECONDS == 0:
                release_memory(collect=False)

    def _state(self) -> dict[str, object]:
        """It changes with each load, also of a version that was loaded before."""
        return {name: (model.statuses, list(map(id, model.loaded.values()))) for name, model in self._models.items()}

    def _model(self, spec: model_pb2.ModelSpec) -> ModelVersions | None:
        if not spec.name:
            raise RequestError("Missing model name")
        return self._models.get(spec.name)

    def _configure(self) -> bool:
        """Take the whole of the config or none of it, and say whether it differs from the last."""
        configs = read_models(self._settings)
        if configs == {name: model.config for name, model in self._models.items()}:
            return False
        for config in configs.values():
            self._check_labels(config)
        models = {name: self._models.get(name) or ModelVersions(configs[name], self._settings) for name in configs}
        for name, model in models.items():
            model.config = configs[name]
        self._models = models
        return True

    def _check_labels(self, config: ModelConfig) -> None:
        model = self._models.get(config.name)
        loaded, in_use = (model.loaded, model.config.version_labels) if model else ({}, {})
        for label, version in config.version_labels.items():
            if version in loaded or in_use.get(label) == version:
                continue
            problem = f'the label "{label}" names version {version} of {config.name}, which is not loaded'
            if label in in_use:
                raise InputError(f"{problem}; load the version first, then move the label")
            if not self._settings.allow_version_labels_for_unavailable_models:
                raise InputError(f"{problem}; give --allow_version_labels_for_unavailable_models")


def _files(folder: Path) -> _Files:
    """A copy may keep a file's size and its time of modification, but not the time at which its inode changed."""
    stats = {file: file.stat() for file in folder.rglob("*") if file.is_file()}
    return {file: (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats.items()}


def release_memory(collect: bool = True) -> None:
    """A graph's objects refer to each other, so only a collection frees them. glibc keeps pages until asked."""
    if collect:
        gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
