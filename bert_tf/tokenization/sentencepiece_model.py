"""SentencePiece's model file: written for its op in the graph, and read where a checkpoint has nothing else."""

import functools
from collections.abc import Collection
from pathlib import Path

import numpy as np
import tokenizers
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from bert_tf.errors import InputError
from bert_tf.settings import Settings

_UNIGRAM, _BPE = 1, 2
_NORMAL, _UNKNOWN = 1, 2
_SCORE_STEPS = 2**16
# The size of a trie, that trie without a key, and no replacement. Given no map at all, the op logs a line.
_EMPTY_MAP = (1024).to_bytes(4, "little") + (1 << 10).to_bytes(4, "little") + bytes(1020) + b"\0"
# The fields that we use of sentencepiece_model.proto: name, number and type.
_MESSAGES = {
    "Piece": [("piece", 1, "string"), ("score", 2, "float"), ("type", 3, "int32")],
    "Trainer": [("model_type", 3, "int32"), ("byte_fallback", 35, "bool")],
    "Normalizer": [
        *(("precompiled_charsmap", 2, "bytes"), ("add_dummy_prefix", 3, "bool")),
        *(("remove_extra_whitespaces", 4, "bool"), ("escape_whitespaces", 5, "bool")),
    ],
    "Model": [("pieces", 1, "Piece"), ("trainer_spec", 2, "Trainer"), ("normalizer_spec", 3, "Normalizer")],
}


@functools.cache
def _model_type() -> type[message.Message]:
    file = descriptor_pb2.FileDescriptorProto(name="sentencepiece.proto")
    for name, fields in _MESSAGES.items():
        described = file.message_type.add(name=name)
        for field, number, kind in fields:
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            label = "LABEL_REPEATED" if field == "pieces" else "LABEL_OPTIONAL"
            described.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Model"))


def _serialized(kind: int, scored: dict[str, tuple[int, float]], unknown_id: int) -> tuple[bytes, np.ndarray]:
    """A model that changes no character; and our id for each of its pieces."""
    untouched = dict.fromkeys(("add_dummy_prefix", "remove_extra_whitespaces", "escape_whitespaces"), False)
    model = _model_type()(
        trainer_spec={"model_type": kind}, normalizer_spec=untouched | {"precompiled_charsmap": _EMPTY_MAP}
    )
    model.pieces.add(piece=" ", type=_UNKNOWN)  # No word has a space.
    for piece, (_, score) in scored.items():
        model.pieces.add(piece=piece, score=score)
    return model.SerializeToString(), np.array([unknown_id, *(id for id, _ in scored.values())], np.int32)


def unigram_model(described: Settings, typed_as_text: Collection[str]) -> tuple[bytes, np.ndarray]:
    """`tokenizers` adds scores in float64. Rounded so, their sums are exact in float32, and ties fall the same way."""
    pieces = {
        piece: (id, round(score * _SCORE_STEPS) / _SCORE_STEPS) for id, (piece, score) in enumerate(described["vocab"])
    }
    kept = {
        piece: each
        for piece, each in pieces.items()
        if piece.strip(" \0") == piece != "" and piece not in typed_as_text
    }
    return _serialized(_UNIGRAM, kept, described["unk_id"])


def bpe_model(described: Settings, model: tokenizers.models.Model) -> tuple[bytes, np.ndarray]:
    """SentencePiece joins any two pieces that spell a third, and `tokenizers` only those of a listed merge.

    The two agree on all tokens that the merges make of the token's own spelling, and no other can ever be made.
    """
    ids = described["vocab"]
    scored = {token: (id, 0.0) for token, id in ids.items() if len(token) == 1 and token != " "}
    for rank, token in enumerate(map("".join, described["merges"])):
        if token not in scored and len(model.tokenize(token)) == 1:
            scored[token] = (ids[token], -float(rank))
    return _serialized(_BPE, scored, 0)


def read_unigram(file: Path) -> tuple[tokenizers.models.Unigram, bytes]:
    """The model, and the character map of its normalizer."""
    try:
        found = _model_type().FromString(file.read_bytes())
    except message.DecodeError as error:
        raise InputError(f"{file} is damaged or incomplete: {error}") from error
    kinds = [piece.type or _NORMAL for piece in found.pieces]
    if (found.trainer_spec.model_type or _UNIGRAM) != _UNIGRAM or _UNKNOWN not in kinds:
        raise InputError(f"{file} is not a Unigram model, and no other kind of SentencePiece's is supported")
    pieces = [(piece.piece, piece.score) for piece in found.pieces]
    return tokenizers.models.Unigram(pieces, kinds.index(_UNKNOWN)), found.normalizer_spec.precompiled_charsmap
