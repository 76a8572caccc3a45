"""`bert-tf serve`"""

from pathlib import Path

from absl import flags

from bert_tf.serving.server import serve


def run(values: flags.FlagValues) -> None:
    serve(
        values.model_name,
        Path(values.model_base_path).expanduser(),
        values.host,
        values.port,
        values.rest_api_port,
        values.file_system_poll_wait_seconds,
    )
