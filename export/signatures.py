"""The entry points of an export, and sample requests for each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from bert_tf.checkpoints.graph_model import DEFAULT_SIGNATURE
from bert_tf.data.texts import COLUMNS
from bert_tf.tasks.answers import Answers
from bert_tf.tasks.task_model import TaskModel

Request = dict[str, np.ndarray]


class Signature(NamedTuple):
    function: Callable[..., Answers]  # Takes the inputs by name.
    samples: list[Request]  # Warm the server up, and check the export. The first also gives the inputs' types.


def signatures(model: TaskModel) -> dict[str, Signature]:
    def answer_texts(**columns: tf.Tensor) -> Answers:
        return model.answer(columns)

    def answer_ids(**ids: tf.Tensor) -> Answers:
        return model.answer_from_tokens(model.tokenizer.from_ids(**ids, max_length=model.max_length))

    texts = [_request(["A first request."], model), _request(_awkward_texts(model.max_length), model)]
    return {
        DEFAULT_SIGNATURE: Signature(answer_texts, texts),
        "tokenize": Signature(model.tokenizer.tokenize, [{"text": texts[-1]["text"]}]),
        "from_ids": Signature(answer_ids, [_as_ids(texts[0], model)]),
    }


def _awkward_texts(max_length: int) -> list[str | bytes]:
    return ["", "Café naïve, 好 😀 [SEP]\x00!", b"not UTF-8: \xff\xfe", "word " * max_length]


def _request(texts: Sequence[str | bytes], model: TaskModel) -> Request:
    column = tf.constant(texts).numpy()
    return dict(zip(COLUMNS, [column, column[::-1]] if model.pairs else [column], strict=False))


def _as_ids(texts: Request, model: TaskModel) -> Request:
    features = {name: values.numpy() for name, values in model.tokenizer(**texts, max_length=model.max_length).items()}
    segments = {"segment_ids": features["segment_ids"]} if model.pairs else {}
    return {"token_ids": features["token_ids"], "length": features["padding_mask"].sum(1, np.int32), **segments}
