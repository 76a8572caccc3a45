"""A server's address as the model of `evaluate` and `predict`."""

import json
from typing import Any

from bert_tf import formats
from bert_tf.checkpoints.graph_model import SETTINGS_SIGNATURE
from bert_tf.errors import InputError
from bert_tf.serving.client import Client
from bert_tf.tasks.exported import ExportedModel
from bert_tf.tasks.loading import exported_task


def served_model(address: str, task: str | None, settings: dict[str, Any]) -> ExportedModel:
    # One version answers the whole file, since the next may have other labels.
    client = Client(address, timeout=600).pinned()
    if SETTINGS_SIGNATURE not in client.signatures():
        raise InputError(
            f'{address} has no "{SETTINGS_SIGNATURE}" signature to tell its task; export it with this bert-tf'
        )
    stored = formats.SAVED_MODEL.unstamped(json.loads(client.predict([""], SETTINGS_SIGNATURE)["settings"][0]), address)
    return ExportedModel(
        exported_task(address, stored, task, settings), lambda signature, request: client.predict(request, signature)
    )
