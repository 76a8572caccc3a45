"""The labels of the head that `finetune` trains: the model's own where they fit the file, else the file's."""

import collections
import contextlib

from absl import logging

from bert_tf.cli.files import LabelledFile
from bert_tf.data.labels import discover_labels, label_ids
from bert_tf.errors import InputError, listing
from bert_tf.readers.tags import OUTSIDE, is_prefixed, parse_tag, retag


def head_labels(task: str, train: LabelledFile, stored: list[str]) -> list[str]:
    rows = [[example.label] if task == "classify" else example.label for example in train.examples]
    found, path = discover_labels(label for row in rows for label in row), train.source.path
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
        f'"{found[index]}" (line {line})' for index, line in zip(ids, lines, strict=True) if counts[index] == 1
    ]:
        logging.warning("%s: labels that occur only once may be typing mistakes: %s", path, listing(lone, 5))
    with contextlib.suppress(InputError):
        if sorted(label_ids(found, stored)) == list(range(len(stored))):
            return stored
    return found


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
