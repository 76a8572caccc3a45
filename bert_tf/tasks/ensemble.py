"""Several fine-tuned models that answer as one, as in the paper's SQuAD result."""

from collections.abc import Sequence
from pathlib import Path

from bert_tf.errors import InputError
from bert_tf.runtime.loading import check_members, find_members
from bert_tf.runtime.predictor import Predictor
from bert_tf.tasks.model import TaskModel


class Ensemble(Predictor):
    """It decodes the mean of its members' logits. It has `predict`, `predict_rows`, `score`, `report` and `export`.

    Args:
        members: Models, or their Hub names or folders. They must have one task, one set of labels and one vocabulary.

    >>> name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    >>> bert_tf.Ensemble([name, name]).predict(["A joy to watch."])["label"].tolist()
    ['POSITIVE']
    """

    def __init__(self, members: Sequence[TaskModel | str | Path]) -> None:
        if not isinstance(members, list | tuple) or len(members) < 2:
            raise InputError("an ensemble needs a list of two or more models")
        if not any(isinstance(member, TaskModel) for member in members):
            self._model = find_members(members, None, {})[1]()
        else:
            self._model = joined([_own_copy(member) for member in members])
        super().__init__(self._model.task, self._model.run)
        self.export = self._model.export


def _own_copy(member: TaskModel | str | Path) -> TaskModel:
    return member.merged_copy() if isinstance(member, TaskModel) else find_members([member], None, {})[1]()


def joined(models: Sequence[TaskModel]) -> TaskModel:
    """The first of them, which from now on answers for all."""
    first, *others = models
    task = check_members({f"model {number}": model.task for number, model in enumerate(models, 1)})
    for number, other in enumerate(others, 2):
        if other.tokenizer.splitting != first.tokenizer.splitting:
            raise InputError(f"an ensemble needs one vocabulary, but those of models 1 and {number} differ")
        other.reorder_head(other.labels, first.labels)
    first.task = task
    first.take_members(others)
    return first
