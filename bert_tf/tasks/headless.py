"""What the tasks that return hidden states share."""

from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.modeling.layer_choice import LayerChoice
from bert_tf.tasks.task_model import TaskModel


class HeadlessModel(TaskModel):
    """Any encoder will do, and its vectors have `size` numbers."""

    transformers_head = "Model"
    uses_pooler = None

    @classmethod
    def has_head(cls, checkpoint: Checkpoint) -> bool:
        return True

    def _build_head(self) -> None:
        config = self.encoder.config
        self.size = config.hidden_size * LayerChoice(self.task.layers, config.num_hidden_layers).width
