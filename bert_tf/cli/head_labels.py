"""The labels of the head that `finetune` trains: the model's own where they fit the file, else the file's."""

import collections
import contextlib

from absl import logging

from bert_tf.cli.files import LabelledFile, label_names
from bert_tf.data.labels import discover_labels, label_ids
from bert_tf.errors import InputError, listing, quoted
from bert_tf.readers.tags import OUTSIDE, is_prefixed, parse_tag, retag


def head_labels(task: str, train: LabelledFile, stored: list[str]) -> list[str]:
    given, rows = list(train.source.labels), [label_names(example.label) for example in train.examples]
    found, path = discover_labels(label for row in rows for label in row), train.source.path
    if task == "tag" and isinstance(train.examples[0].texts, str) and not any(map(is_prefixed, given)):
        if not found:
            raise InputError(f"{path}: no row has a span, so there is nothing to learn")
        # The types of spans, which the head has as B- and I- tags.
        return _tags([f"B-{kind}" for kind in given or found if kind != OUTSIDE], [] if given else stored, path)
    if given:
        return given
    if task == "tag":
        return _tags(found, stored, path)
    if len(found) < 2:
        raise InputError(f"{path}: a classifier needs two or more labels, and the file has: {listing(found) or 'none'}")
    if task == "classify" and len(found) > max(len(rows) * 0.8, 50):
        raise InputError(
            f"{path}: {len(rows)} rows have {len(found)} different labels ({listing(found, 3)}), so that column"
            " holds no classes; check --label_column, or give --task=regress"
        )
    ids = label_ids((label for row in rows for label in row), found).tolist()
    lines = [example.line for example, row in zip(train.examples, rows, strict=True) for _ in row]
    counts = collections.Counter(ids)
    if lone := [
        f"{quoted(found[index])} (line {line})" for index, line in zip(ids, lines, strict=True) if counts[index] == 1
    ]:
        logging.warning("%s: labels that occur only once may be typing mistakes: %s", path, listing(lone, 5))
    labels = list(train.named_labels) or found
    with contextlib.suppress(InputError):
        if sorted(label_ids(labels, stored)) == list(range(len(stored))):
            return stored
    return labels


def _tags(found: list[str], stored: list[str], path: object) -> list[str]:
    with contextlib.suppress(InputError):
        label_ids(retag(found, stored), stored)
        return stored
    if all(map(str.isdecimal, found)):
        raise InputError(f"{path}: the tags are numbers; name them in order, as in --labels O,B-PER,I-PER")
    plain = [tag for tag in found if not is_prefixed(tag) and tag.upper() != OUTSIDE]
    kinds = discover_labels(parse_tag(tag).type for tag in found if is_prefixed(tag))
    if kinds and plain:
        logging.warning("%s: these tags lack B- or I-, so each of their words stands alone: %s", path, listing(plain))
    outside = [OUTSIDE] if kinds or len(plain) < len(found) else []
    return [*outside, *plain, *(prefix + (kind and f"-{kind}") for kind in kinds for prefix in "BI")]
