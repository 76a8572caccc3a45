"""What a checkpoint was trained to do. The files that other tools edit outrank our `bert_tf.json`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import huggingface_hub
import yaml
from absl import logging

from bert_tf.checkpoints.config_file import architecture
from bert_tf.checkpoints.hub import CARD
from bert_tf.checkpoints.pooling_files import read_activation, read_embedder
from bert_tf.checkpoints.stated import MODULES_FILE, stated_length
from bert_tf.errors import InputError, listing
from bert_tf.formats import STAMP, Settings
from bert_tf.readers.cells import label_name

if TYPE_CHECKING:
    from bert_tf.checkpoints.folder import Checkpoint

# The end of a transformers class name, and the task.
_ARCHITECTURES = {
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "qa",
    "ForMultipleChoice": "choice",
    "ForMaskedLM": "fill_mask",
    "ForPreTraining": "fill_mask",
}
_SQUAD_2 = re.compile(r"squad[ _-]?v?\.?2(?!\d)", re.IGNORECASE)


def stored_task(checkpoint: "Checkpoint") -> str:
    """A checkpoint with no head at all is an embedder."""
    if task := checkpoint.settings.get("task") or _described_task(checkpoint.folder, checkpoint.description):
        return task
    if checkpoint.has_layer("classifier"):
        return _sequence_task(checkpoint.folder, checkpoint.description, len(stored_labels(checkpoint)))
    return "qa" if checkpoint.has_layer("qa_outputs") else "fill_mask" if checkpoint.has_layer("cls") else "embed"


def stored_labels(checkpoint: "Checkpoint") -> list[str]:
    """The names of the outputs of the checkpoint's `classifier` layer."""
    if labels := _described_labels(checkpoint.folder, checkpoint.description):
        return labels
    bias = checkpoint.tensors.get("classifier.bias")
    return placeholder_labels(len(bias()) if bias else 2)


def placeholder_labels(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]


def current_settings(stored: Settings, folder: Path, description: Settings) -> Settings:
    """What `bert_tf.json` has `stored`, less whatever the other files now state otherwise."""
    stated: Settings = {"max_length": stated_length(folder) or stored.get("max_length")}
    if "task" in stored:
        task, labels = _described_task(folder, description), _described_labels(folder, description)
        if stored["task"] == "features" and task == "embed" and not (folder / MODULES_FILE).is_file():
            task = "features"  # To transformers, both are the bare encoder.
        if task not in (None, stored["task"]) or len(labels) not in (0, len(stored.get("labels", labels))):
            logging.warning("%s is ignored: the folder now holds another head than it describes.", folder / STAMP)
            return {}
        stated |= {"labels": labels} if labels else {}
    if stored.get("task") == "embed" and (embedder := read_embedder(folder)):
        stated |= embedder | {"layers": "last"}
    if stored.get("task") == "regress":
        stated["activation"] = read_activation(folder, description) or "identity"
    if stored.get("objective") == "left_to_right" and not description.get("is_decoder"):
        stated["objective"] = "masked"
    if stale := [name for name in stated if name in stored and stored[name] != stated[name]]:
        logging.warning("The model's other files overrule %s of %s.", listing(stale), folder / STAMP)
    return {name: value for name, value in stored.items() if name not in stale}


def names_squad_2(folder: Path) -> bool:
    """Whether the model's card says that it learnt from SQuAD 2.0, where some questions have no answer."""
    if not (card := folder / CARD).is_file():
        return False
    try:
        listed = str((huggingface_hub.metadata_load(card) or {}).get("datasets"))
    except (ValueError, yaml.YAMLError):
        listed = ""
    # The card of a SQuAD 1.1 model may well mention 2.0, so its list of training data decides if that has either.
    return bool(_SQUAD_2.search(listed if "squad" in listed.lower() else card.read_text("utf-8", "replace")))


def _described_task(folder: Path, description: Settings) -> str | None:
    """Nothing where only the tensors can tell."""
    name = architecture(description)
    if name.endswith("ForSequenceClassification"):
        count = len(_described_labels(folder, description)) or description.get("num_labels", 2)
        return _sequence_task(folder, description, count)
    task = next((task for ending, task in _ARCHITECTURES.items() if name.endswith(ending)), None)
    if (folder / MODULES_FILE).is_file() and task in (None, "fill_mask"):
        return "embed"
    return task or ("embed" if name else None)


def _sequence_task(folder: Path, description: Settings, outputs: int) -> str:
    problem, activation = description.get("problem_type"), read_activation(folder, description)
    if problem == "multi_label_classification" or (activation == "sigmoid" and outputs > 1):
        task, applied = "multi_label", ("sigmoid",)
    elif problem == "regression" or outputs == 1:
        task, applied = "regress", ("sigmoid", "tanh")
    else:
        task, applied = "classify", ("softmax",)
    if activation not in (None, "identity", *applied):
        raise InputError(f'{folder}: activation_fn "{activation}" is not supported in a head with {outputs} outputs')
    return task


def _described_labels(folder: Path, description: Settings) -> list[str]:
    names_by_id = description.get("id2label") or {}
    ids = [str(index) for index in range(len(names_by_id))]
    if not isinstance(names_by_id, dict) or names_by_id.keys() != set(ids):
        raise InputError(f"{folder / 'config.json'}: id2label must name each id from 0 to {len(ids) - 1}")
    return [label_name(names_by_id[index]) for index in ids]
