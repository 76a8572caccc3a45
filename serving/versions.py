"""Keeps the newest version of a base path loaded."""

import threading
from pathlib import Path

import grpc
from absl import logging
from tensorflow_serving.apis import model_pb2, status_pb2
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse, ModelVersionStatus

from bert_tf.checkpoints.graph_model import list_versions
from bert_tf.errors import InputError

from .servable import Servable
from .status import RequestError


class ModelVersions:
    """A new version takes over only once it is loaded and warm. One that fails leaves the old one serving."""

    def __init__(self, name: str, base_path: Path) -> None:
        if not base_path.is_dir():
            raise InputError(f"{base_path}: no such folder")
        if not (versions := list_versions(base_path)):
            hint = (
                "; give the folder above it"
                if (base_path / "saved_model.pb").exists()
                else "; run bert-tf export first"
            )
            raise InputError(f"{base_path} holds no numbered versions{hint}")
        self.name, self._base_path = name, base_path
        self._statuses: dict[int, ModelVersionStatus] = {}
        self._failed_files: object = None
        self._load(*versions.popitem())

    def find(self, spec: model_pb2.ModelSpec) -> Servable:
        current = self._current
        if not spec.name:
            raise RequestError("Missing model name")
        if spec.HasField("version_label"):
            raise RequestError(f"Unrecognized servable version label: {spec.version_label}")
        specific = spec.HasField("version")
        if spec.name != self.name or (specific and spec.version.value != current.version):
            wanted = f"Specific({spec.name}, {spec.version.value})" if specific else f"Latest({spec.name})"
            raise RequestError(f"Servable not found for request: {wanted}", grpc.StatusCode.NOT_FOUND)
        return current

    def status(self, spec: model_pb2.ModelSpec) -> GetModelStatusResponse:
        if not spec.name:
            raise RequestError("Missing model name")
        statuses = [
            status for _, status in sorted(self._statuses.copy().items(), reverse=True) if spec.name == self.name
        ]
        wanted = "any versions"
        if spec.HasField("version"):
            statuses = [status for status in statuses if status.version == spec.version.value]
            wanted = f"version {spec.version.value}"
        if not statuses:
            raise RequestError(f"Could not find {wanted} of model {spec.name}", grpc.StatusCode.NOT_FOUND)
        return GetModelStatusResponse(model_version_status=statuses)

    def poll(self, seconds: float, stop: threading.Event) -> None:
        while not stop.wait(seconds):
            try:
                self._refresh()
            except (InputError, OSError) as error:
                logging.log_every_n_seconds(
                    logging.ERROR, "Still serving version %d: %s", 10, self._current.version, error
                )

    def _refresh(self) -> None:
        versions = list_versions(self._base_path)
        if not versions or (version := max(versions)) == self._current.version:
            return
        # A version that failed is tried again when its files change, as they do while it is being copied in.
        files = {file: (file.stat().st_size, file.stat().st_mtime) for file in versions[version].rglob("*")}
        if files != self._failed_files:
            self._failed_files = files
            old_version = self._current.version
            self._load(version, versions[version])
            self._failed_files = None
            self._record(old_version, ModelVersionStatus.END)

    def _load(self, version: int, folder: Path) -> None:
        self._record(version, ModelVersionStatus.LOADING)
        try:
            self._current = Servable(self.name, version, folder)
        except Exception as error:  # Whatever is wrong with the files, the server must outlive it.
            self._record(version, ModelVersionStatus.END, str(error))
            raise InputError(f"version {version} of {self.name} failed to load: {error}") from error
        self._record(version, ModelVersionStatus.AVAILABLE)
        logging.info("Loaded version %d of %s.", version, self.name)

    def _record(self, version: int, state: int, error: str = "") -> None:
        code = grpc.StatusCode.UNKNOWN if error else grpc.StatusCode.OK
        outcome = status_pb2.StatusProto(error_code=code.value[0], error_message=error)
        self._statuses[version] = ModelVersionStatus(version=version, state=state, status=outcome)
