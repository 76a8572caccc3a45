"""The models that the server has, by name, version and label."""

import itertools
import math
import threading

from absl import logging
from tensorflow_serving.apis import model_pb2
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse

from bert_tf.errors import InputError

from .config_files import ModelConfig, read_models
from .memory import release_memory
from .servable import Servable
from .settings import ServerSettings
from .status import Code, RequestError
from .versions import ModelVersions

_TRIM_SECONDS = 10
_RELEASE_DELAYS = (1, 30)  # Seconds. Requests in flight keep a version for a while after it is unloaded.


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
                logging.error("Serving on as before: %s", problem)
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
