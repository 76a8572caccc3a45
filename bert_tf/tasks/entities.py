"""From a tag for each word to entities, in the graph. It follows `readers.tags.find_entities`."""

from collections.abc import Sequence

import tensorflow as tf

from bert_tf.data import ragged
from bert_tf.readers.tags import parse_tag
from bert_tf.tasks.task import Answers
from bert_tf.tokenization.spans import cut_spans


def group_entities(labels: Sequence[str], text: tf.Tensor, counts: tf.Tensor, words: dict[str, tf.Tensor]) -> Answers:
    """`counts` has the words of each text. `words` has their `tag`, `score`, `start` and `end`, end to end."""
    tags = list(map(parse_tag, labels))
    types = [tag.type.casefold() for tag in tags]
    tables = ([tag.prefix != "O" for tag in tags], [tag.opens for tag in tags], [tag.closes for tag in tags])
    inside, opens, closes = (tf.gather(table, words["tag"]) for table in tables)
    kind = tf.gather(list(map(types.index, types)), words["tag"])
    row, place = ragged.spread(counts)
    begins = inside & (opens | tf.roll(closes, 1, 0) | (kind != tf.roll(kind, 1, 0)) | (place == 0))

    first, members = ragged.indices(begins), ragged.indices(inside)
    entity = tf.gather(tf.cumsum(tf.cast(begins, tf.int32)) - 1, members)
    last = tf.math.unsorted_segment_max(members, entity, tf.size(first))
    row, start = tf.gather(row, first), tf.gather(words["start"], first)
    spans, end = cut_spans(text, row, start, tf.gather(words["end"], last))
    found = {
        "type": tf.gather([tag.type for tag in tags], tf.gather(words["tag"], first)),
        "entity": spans,
        "start": start,
        "end": end,
        "score": tf.math.unsorted_segment_mean(tf.gather(words["score"], members), entity, tf.size(first)),
    }
    count = tf.math.unsorted_segment_sum(tf.ones_like(row), row, tf.size(counts))
    return {"count": count, **{name: ragged.padded(values, count) for name, values in found.items()}}
