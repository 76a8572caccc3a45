"""`bert-tf serve`"""

from absl import flags

from bert_tf.serving.server import serve
from bert_tf.serving.settings import ServerSettings


def run(values: flags.FlagValues) -> None:
    serve(ServerSettings(**values.flag_values_dict()))
