"""Finds a model's files: in a local folder, under a URL, or on the Hugging Face Hub."""

import contextlib
import difflib
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from bert_tf import storage
from bert_tf.errors import InputError, log

CARD = "README.md"
DESCRIPTIONS = [
    *("config.json", "bert_config.json", "bert_tf.json", "provenance.json", "adapter_config.json"),
    *(
        "vocab.txt",
        "vocab.json",
        "merges.txt",
        "spm.model",
        "tokenizer*.json",
        "added_tokens.json",
        "special_tokens_map.json",
    ),
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json"),
    *("*_Pooling/config.json", "*_Normalize/config.json", "3_Dense/config.json"),
]
WEIGHTS = [
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "adapter_model.safetensors",
    "3_Dense/model.safetensors",
]
PYTORCH_WEIGHTS = "pytorch_model.bin"
_PYTORCH_FILES = [PYTORCH_WEIGHTS, f"{PYTORCH_WEIGHTS}.index.json", "pytorch_model-*-of-*.bin"]
_CONVERTER, _CONVERSION_TITLE = "SFconvertbot", "Adding `safetensors` variant of this model"
_TF1_WEIGHTS = "*.ckpt*"  # Not from the Hub, where they only repeat the safetensors.
_GIVE_TOKEN = 'give an access token with "hf auth login" or in HF_TOKEN'


def locate(name_or_folder: str | Path, weights: bool = True) -> Path:
    """Return the local folder of a model. A string that names no path is a Hub name, or `name@revision`."""
    patterns = [*DESCRIPTIONS, CARD]
    if storage.is_remote(name_or_folder):
        return storage.local_folder(
            name_or_folder, [*patterns, *WEIGHTS, *_PYTORCH_FILES, _TF1_WEIGHTS] if weights else patterns
        )
    path = Path(name_or_folder).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        remedy = "; an export to a path without .tflite makes one" if path.suffix == ".tflite" else ""
        raise InputError(f"{name_or_folder} is a file; give the folder that holds the model{remedy}")
    if isinstance(name_or_folder, Path) or _is_mistyped_folder(name_or_folder):
        raise InputError(_no_such_folder(name_or_folder))
    described = _download(name_or_folder, patterns)
    return locate_weights(name_or_folder, described) if weights else described


def locate_weights(name_or_folder: str | Path, described: Path) -> Path:
    """The folder with the weights that belong to the files in `described`, even if a Hub model has since changed."""
    if storage.is_remote(name_or_folder):
        return locate(name_or_folder)
    if Path(name_or_folder).expanduser() == described:
        return described
    name, commit = split_revision(str(name_or_folder))[0], described.name
    folder = _download(f"{name}@{commit}", WEIGHTS)
    if any(folder.glob("*model*.safetensors")) or (folder / PYTORCH_WEIGHTS).is_file():
        return folder
    if converted := _conversion(name, commit):
        return _download(f"{name}@{converted}", [*DESCRIPTIONS, *WEIGHTS])
    return _download(f"{name}@{commit}", _PYTORCH_FILES)


def _conversion(name: str, commit: str) -> str | None:
    """The commit in which the Hub's own bot proposes safetensors for this one. Anybody else may propose anything."""
    noted = Path(huggingface_hub.cached_assets_path("bert-tf", name)) / commit  # For when the Hub is out of reach.
    if noted.is_file():
        return noted.read_text()
    api = huggingface_hub.HfApi()
    with contextlib.suppress(OSError):
        for found in api.get_repo_discussions(name, author=_CONVERTER, discussion_type="pull_request"):
            if (found.author, found.title) == (_CONVERTER, _CONVERSION_TITLE):
                newest, *earlier = api.list_repo_commits(name, revision=found.git_reference)
                if earlier and earlier[0].commit_id == commit:
                    with storage.writing(noted) as aside:
                        Path(aside).write_text(newest.commit_id)
                    return newest.commit_id
    return None


def split_revision(name: str) -> tuple[str, str | None]:
    """`name@revision` names a branch, a tag or a commit. In a path or a URL, `@` is a character like any other."""
    if storage.is_remote(name) or Path(name).expanduser().is_absolute():
        return name, None
    name, _, revision = name.partition("@")
    return name, revision or None


def _is_mistyped_folder(name: str) -> bool:
    """`runs/suport` has the form of a Hub name, but where `runs/` exists it is a path, which the Hub must not learn."""
    if split_revision(name)[1] or "/" not in name or not Path(name).parent.is_dir():
        return False
    try:
        return not isinstance(huggingface_hub.try_to_load_from_cache(name, "config.json"), str)
    except hub_errors.HFValidationError:
        return True


def _no_such_folder(name: str | Path) -> str:
    path = Path(name).expanduser()
    siblings = [each.name for each in path.parent.glob("*/")]
    if close := difflib.get_close_matches(path.name, siblings, n=1, cutoff=0.75):
        return f"{name}: no such folder; did you mean {path.parent / close[0]}?"
    could_be_on_hub = isinstance(name, str) and name.count("/") == 1 and name[0].isalnum()
    return f"{name}: no such folder" + (f". For the Hub's model of that name, give {name}@main" * could_be_on_hub)


def _download(pinned: str, patterns: list[str]) -> Path:
    name, revision = split_revision(pinned)
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except hub_errors.HFValidationError as error:
        raise InputError(f"{pinned}: no such folder") from error
    except hub_errors.GatedRepoError as error:
        raise InputError(
            f"{name} is a gated model, so it needs a token: accept its terms on the Hub, then {_GIVE_TOKEN}"
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(f'{name} has no branch, tag or commit "{revision}" on the Hugging Face Hub') from error
    except hub_errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{name} is not a folder, and the Hugging Face Hub gave no such model. If it is private, {_GIVE_TOKEN}"
        ) from error
    except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
        reason = str(error).strip().splitlines()[0]
        # Offline, a cache that another program filled may lack files that it had no use for, such as the card.
        if isinstance(error, hub_errors.IncompleteSnapshotError) and CARD in patterns:
            log.warning("%s is read without the files that are not cached. %s", name, reason)
            return Path(error.snapshot_path)
        raise InputError(f"{name} is not a folder, and the Hugging Face Hub did not send it ({reason})") from error
