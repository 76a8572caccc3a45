"""The formats that users store, each with a version of its own."""

import dataclasses
import enum
import fnmatch
import hashlib
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from bert_tf import storage
from bert_tf.errors import InputError
from bert_tf.settings import Settings, read_json, write_json

STAMP, PROVENANCE = "bert_tf.json", "provenance.json"
VOCABULARY_FILES = ("vocab.txt", "tokenizer.json", "tokenizer_config.json")

MODEL_FILE, ANSWERS_FILE, LABELS_FILE = "model.tflite", "answers.tflite", "labels.txt"
FALLBACK_FOLDER = "fallback"  # In a TFLite folder: that of its teacher.
WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
# All that some library reads as part of a model. Those that a new model lacks must not outlive the old one.
_MODEL_FILES = (
    *(STAMP, PROVENANCE, "config.json", "model.safetensors", "model.safetensors.index.json"),
    *("adapter_config.json", "adapter_model.safetensors", "vocab.txt", "tokenizer_config.json", "tokenizer.json"),
    *("special_tokens_map.json", "added_tokens.json", "modules.json", "sentence_bert_config.json"),
    *("config_sentence_transformers.json", "1_Pooling/config.json", "2_Normalize/config.json"),
    *("3_Dense/config.json", "3_Dense/model.safetensors"),
)
_VERSION, _CHECKSUMS = "format_version", "checksums"


class NewerFormatError(InputError):
    """The file is not damaged, but a later release wrote it."""


@dataclasses.dataclass(frozen=True)
class Format:
    """A folder with a stamp: a JSON file of its version and settings, which is written last."""

    stamp: str = STAMP
    has_checksums: bool = False
    unlisted: tuple[str, ...] = ()  # Files that users may replace, and so have no checksum.
    # The first turns settings of version 1 into those of version 2, and so on. Adding one raises the version.
    migrations: tuple[Callable[[Settings], Settings], ...] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def read(self, folder: str | Path) -> Settings:
        """The settings in today's form, or nothing for a folder that another library wrote."""
        with storage.fetched(folder, [self.stamp]) as local:
            return self.unstamped(read_json(local / self.stamp), storage.join(folder, self.stamp))

    def write(self, folder: Path, settings: Settings) -> None:
        names = [name for name in storage.files_in(folder) if name not in (self.stamp, *self.unlisted)]
        listed = {_CHECKSUMS: {name: _sha256(folder / name) for name in names}} if self.has_checksums else {}
        write_json(folder / self.stamp, self.stamped(settings) | listed)

    def verify(self, folder: Path) -> None:
        """Refuse a folder in which a file that the stamp lists is missing or has changed."""
        for name, expected in read_json(folder / self.stamp).get(_CHECKSUMS, {}).items():
            if not (folder / name).is_file():
                raise InputError(f"{folder} is incomplete: it lacks {name}")
            if _sha256(folder / name) != expected:
                raise InputError(
                    f"{folder / name} is damaged, incomplete or edited: its checksum is not the stored one"
                )

    def stamped(self, settings: Settings) -> Settings:
        return {_VERSION: self.version, **settings}

    def unstamped(self, values: Settings, source: str) -> Settings:
        if not values:
            return {}
        if type(version := values.get(_VERSION)) is not int or version < 1:
            raise InputError(f"{source} is damaged, or bert-tf did not write it: its {_VERSION} is {version}")
        if version > self.version:
            raise NewerFormatError(
                f"{source} has format version {version}, and this release reads up to {self.version}; upgrade bert-tf"
            )
        settings = {name: value for name, value in values.items() if name not in (_VERSION, _CHECKSUMS)}
        for migrate in self.migrations[version - 1 :]:
            settings = migrate(settings)
        return settings


MODEL_FOLDER = Format()
ADAPTER = Format()
SAVED_MODEL = Format(f"assets.extra/{STAMP}", has_checksums=True, unlisted=(WARMUP_FILE,))
TFLITE = Format(has_checksums=True)
CORPUS = Format("corpus.json")
CHECKPOINT = Format("state.json", has_checksums=True)


class Kind(enum.StrEnum):
    """What a folder holds, in words for a message."""

    MODEL = "a whole model"
    ADAPTER = "an adapter"
    UNFINISHED = "a model whose saving was cut short"
    TFLITE = "a TFLite export"
    SAVED_MODEL = "a SavedModel"
    VERSIONS = "the versions of an export"
    CORPUS = "a prepared corpus"
    FOREIGN = "another program's files"


# The files by which a folder is known: one for each pattern. The first row that matches counts.
_SIGNS = [
    (Kind.TFLITE, [MODEL_FILE]),
    (Kind.SAVED_MODEL, ["saved_model.pb*"]),
    *((Kind.CORPUS, [CORPUS.stamp, name]) for name in ("vocab.txt", "tokenizer.json")),
    (Kind.MODEL, [STAMP, "config.json", "model*.safetensors"]),
    (Kind.ADAPTER, [STAMP, "config.json", "adapter_model.safetensors"]),
    (Kind.FOREIGN, ["config.json"]),
    (Kind.UNFINISHED, [STAMP]),
    *((Kind.FOREIGN, [name]) for name in ("bert_config.json", "adapter_config.json", "*model*.safetensors")),
    *((Kind.FOREIGN, [name]) for name in ("pytorch_model*.bin", "tf_model.h5", "*.ckpt.index")),
]


def kind_of(folder: str | Path) -> Kind | None:
    """None if the folder is absent, or has only a user's own files."""
    if storage.exists(folder) and not storage.is_folder(folder):
        raise InputError(f"{folder} already exists, and is a file; give a folder")
    names = storage.names_in(folder)
    for kind, patterns in _SIGNS:
        if all(fnmatch.filter(names, pattern) for pattern in patterns):
            return kind
    is_base_path = any(
        {"saved_model.pb", MODEL_FILE} & set(storage.names_in(each)) for each in versions(folder).values()
    )
    return Kind.VERSIONS if is_base_path else None


def vocabulary_files(names: Collection[str]) -> tuple[str, str]:
    """Those that a tokenizer needs in a folder that we wrote, and that now has these files."""
    return "tokenizer.json" if "tokenizer.json" in names else "vocab.txt", "tokenizer_config.json"


def model_files_in(folder: str | Path) -> list[str]:
    """Those files in the folder that a model saved there would replace or be mixed with."""
    shards = fnmatch.filter(storage.names_in(folder), "model-*-of-*.safetensors")
    return [name for name in _MODEL_FILES if storage.exists(storage.join(folder, name))] + shards


def versions(base_path: str | Path) -> dict[int, str]:
    """The children of a base path whose names are integers, lowest first."""
    names = [name for name in storage.names_in(base_path) if name.isascii() and name.isdecimal()]
    return {int(name): storage.join(base_path, name) for name in sorted(names, key=int)}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_prepared(path: str | Path) -> bool:
    """A folder of text may have a `corpus.json` too."""
    names = storage.names_in(path)
    return CORPUS.stamp in names and any(
        name == "tokenizer_config.json" or name.endswith(".tfrecord") for name in names
    )


def refuse_prepared(paths: Iterable[str | Path]) -> None:
    if done := next(filter(is_prepared, paths), None):
        raise InputError(f"{done} is a prepared corpus, where files of text are needed")
