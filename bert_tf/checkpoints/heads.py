"""What a checkpoint was trained to do."""

from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.readers.cells import label_name

# The end of a transformers class name, and the task.
_ARCHITECTURES = {
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "qa",
    "ForMultipleChoice": "choice",
    "ForMaskedLM": "fill_mask",
    "ForPreTraining": "fill_mask",
}


def stored_task(checkpoint: Checkpoint) -> str:
    """A checkpoint with no head at all is an embedder."""
    if task := checkpoint.settings.get("task"):
        return task
    architecture = (checkpoint.description.get("architectures") or [""])[0]
    if architecture.endswith("ForSequenceClassification") or (not architecture and checkpoint.has_layer("classifier")):
        problem = checkpoint.description.get("problem_type")
        if problem == "multi_label_classification":
            return "multi_label"
        return "regress" if problem == "regression" or len(stored_labels(checkpoint)) == 1 else "classify"
    if (checkpoint.folder / "modules.json").is_file():
        return "embed"
    if architecture:
        return next((task for ending, task in _ARCHITECTURES.items() if architecture.endswith(ending)), "embed")
    return "qa" if checkpoint.has_layer("qa_outputs") else "fill_mask" if checkpoint.has_layer("cls") else "embed"


def stored_labels(checkpoint: Checkpoint) -> list[str]:
    """The names of the outputs of the checkpoint's `classifier` layer."""
    if names_by_id := checkpoint.description.get("id2label"):
        return [label_name(names_by_id[index]) for index in sorted(names_by_id, key=int)]
    bias = checkpoint.tensors.get("classifier.bias")
    return placeholder_labels(len(bias()) if bias else 2)


def placeholder_labels(count: int) -> list[str]:
    return [f"LABEL_{index}" for index in range(count)]
