"""Checks that the files of a TFLite folder belong together, also where no checksums vouch for them."""

import mmap
import re
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from bert_tf.errors import InputError
from bert_tf.formats import Settings
from bert_tf.lite.tokens import LiteTokenizer

_FLOAT_TYPES = {schema.TensorType.FLOAT32: np.float32, schema.TensorType.FLOAT16: np.float16}
_TOKEN_LOOKUP = re.compile(rb"embeddings/token(_\d+)?/Gather")


def consistent_tokenizer(folder: Path, flatbuffer: Path, settings: Settings) -> LiteTokenizer:
    """The folder's tokenizer, if it fits the flatbuffer and the settings, and the weights are finite."""
    for name in ("vocab.txt", "tokenizer_config.json"):
        if not (folder / name).is_file():
            raise InputError(f"{folder} is incomplete: it lacks {name}")
    with flatbuffer.open("rb") as file:
        model = schema.Model.GetRootAs(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    _check_weights(model, flatbuffer)
    tokenizer = LiteTokenizer(folder, _token_rows(model))
    if settings.get("mask_id", tokenizer.mask_id) != tokenizer.mask_id:
        raise InputError(f"{folder}: the vocabulary does not have {tokenizer.mask_token} where the model expects it")
    return tokenizer


def _token_rows(model: schema.Model) -> int | None:
    """The rows of the token table. Only the result of its lookup keeps the layer's name in every precision."""
    graph = model.Subgraphs(0)
    for operator in map(graph.Operators, range(graph.OperatorsLength())):
        is_lookup = model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode() == schema.BuiltinOperator.GATHER
        if is_lookup and _TOKEN_LOOKUP.search(graph.Tensors(operator.Outputs(0)).Name()):
            return graph.Tensors(operator.Inputs(0)).Shape(0)
    return None


def _check_weights(model: schema.Model, file: Path) -> None:
    graph = model.Subgraphs(0)
    for tensor in map(graph.Tensors, range(graph.TensorsLength())):
        buffer = model.Buffers(tensor.Buffer())
        if tensor.Type() in _FLOAT_TYPES and buffer.DataLength():
            values = buffer.DataAsNumpy().view(_FLOAT_TYPES[tensor.Type()])
            # A lone number is a threshold or a filler, which may well be infinite.
            if len(values) > 1 and not np.isfinite(values).all():
                raise InputError(f"{file} is damaged: {tensor.Name().decode()} holds NaN or infinity")
