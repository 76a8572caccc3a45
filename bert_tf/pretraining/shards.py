"""Tokenized text, and the TFRecord files that hold it: a `tf.train.Example` for each document."""

import itertools
from collections.abc import Container, Sequence
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from bert_tf import storage
from bert_tf.errors import InputError

_FEATURES = {
    "document": tf.io.FixedLenFeature([], tf.int64),
    "token_ids": tf.io.RaggedFeature(tf.int64),
    "sentence_lengths": tf.io.RaggedFeature(tf.int64),
}


class Text(NamedTuple):
    tokens: np.ndarray  # [tokens]
    lengths: np.ndarray  # [sentences], none of them 0
    documents: np.ndarray  # [sentences], the number of each one's document

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def sentence_splits(self) -> np.ndarray:
        """`[sentences + 1]` places in `tokens`."""
        return np.concatenate([[0], np.cumsum(self.lengths)])

    def document_splits(self) -> np.ndarray:
        """`[documents + 1]` places in `lengths`."""
        return np.flatnonzero(np.diff(self.documents, prepend=-1, append=-1))

    def sentences(self, first: int, end: int | None = None) -> Self:
        start, lengths = self.lengths[:first].sum(), self.lengths[first:end]
        return type(self)(self.tokens[start : start + lengths.sum()], lengths, self.documents[first:end])

    def document_tokens(self) -> list[bytes]:
        """Each document in a form that can be compared and hashed."""
        places = self.sentence_splits()[self.document_splits()].tolist()
        return [self.tokens[start:end].tobytes() for start, end in itertools.pairwise(places)]

    def without(self, documents: Container[bytes]) -> Self:
        """`documents` are as `document_tokens` gives them."""
        is_kept = np.array([tokens not in documents for tokens in self.document_tokens()], bool)
        kept = np.repeat(is_kept, np.diff(self.document_splits()))  # [sentences]
        return type(self)(self.tokens[np.repeat(kept, self.lengths)], self.lengths[kept], self.documents[kept])


def write_shard(path: str, text: Text) -> None:
    sentences = text.document_splits()
    tokens = text.sentence_splits()[sentences]
    with storage.writing(path) as aside, tf.io.TFRecordWriter(aside) as writer:
        for first, end, start, stop in zip(sentences, sentences[1:], tokens, tokens[1:], strict=False):
            example = tf.train.Example()
            values = (text.documents[first : first + 1], text.tokens[start:stop], text.lengths[first:end])
            for name, numbers in zip(_FEATURES, values, strict=True):
                example.features.feature[name].int64_list.value.extend(numbers.tolist())
            writer.write(example.SerializeToString())


def read_shard(path: str) -> Text:
    try:
        return Text(*(values.numpy() for values in _read(tf.constant(path))))
    except tf.errors.OpError as error:
        raise damaged(path, "its records cannot be read") from error


def damaged(path: str, problem: str) -> InputError:
    return InputError(f"{path} is missing or damaged: {problem}. Copy it again, or run `bert-tf prepare` again")


@tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
def _read(path: tf.Tensor) -> list[tf.Tensor]:
    records = tf.data.TFRecordDataset(path).batch(2**31).get_single_element()
    found = tf.io.parse_example(records, _FEATURES)
    lengths = found["sentence_lengths"]
    documents = tf.gather(found["document"], lengths.value_rowids())
    return [tf.cast(found["token_ids"].values, tf.int32), lengths.values, documents]
