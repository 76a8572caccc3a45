"""A flatbuffer with the metadata and the vocabulary that MediaPipe's `TextClassifier` and `TextEmbedder` need.

MediaPipe's own writer cannot be imported from its wheel, so the few tables are built with `flatbuffers`.
"""

import contextlib
import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flatbuffers
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from bert_tf import storage
from bert_tf.errors import InputError, log
from bert_tf.schema import formats
from bert_tf.schema.inputs import Arrays
from bert_tf.tasks.model import TaskModel

from .flatbuffer import NumericForm
from .tflite import label_lines, new_folder

_INPUT_NAMES = {"token_ids": "ids", "padding_mask": "mask", "segment_ids": "segment_ids"}
# Values of `AssociatedFileType` and of the union `ProcessUnitOptions`, in metadata_schema.fbs.
_LABELS, _VOCABULARY = 2, 5
_THRESHOLD, _BERT_TOKENIZER = 3, 4

# A table's fields by their numbers in that schema. An int is one byte.
type Table = dict[int, "str | int | float | Table | list[Table]"]


class MediaPipeForm(NumericForm):
    def __init__(self, model: TaskModel, sample: Arrays, length: int | None = None) -> None:
        super().__init__(model, sample, length)
        config = model.tokenizer.config
        if config.pipeline or (config.cls_token, config.sep_token, config.unk_token) != ("[CLS]", "[SEP]", "[UNK]"):
            reason = "has only BERT's tokenizer, without added tokens, and this model has another"
        elif not config.do_lower_case:
            reason = "puts every text in lower case, and this model is cased"
        elif not config.tokenize_chinese_chars:
            reason = "takes each Chinese character for a word, and this model does not"
        else:
            return
        raise InputError(f'MediaPipe {reason}, so its answers would be wrong; give format "tflite" and a fixed_length')

    def finished(self, content: bytes) -> bytes:
        flatbuffer: Any = flatbuffer_utils.convert_bytearray_to_object(bytearray(content))
        names = {each.tensorIndex: each.name.decode() for each in flatbuffer.signatureDefs[0].inputs}
        inputs = [_INPUT_NAMES[names[tensor]] for tensor in flatbuffer.subgraphs[0].inputs]
        entry, buffer = schema.MetadataT(), schema.BufferT()
        entry.name, entry.buffer = "TFLITE_METADATA", len(flatbuffer.buffers)
        buffer.data = list(self._metadata(inputs))
        flatbuffer.buffers.append(buffer)
        flatbuffer.metadata.append(entry)

        # The files follow the flatbuffer as a zip archive. MediaPipe would skip an empty line, and shift all later ids.
        packed = io.BytesIO(flatbuffer_utils.convert_object_to_bytearray(flatbuffer))
        with zipfile.ZipFile(packed, "a") as archive:
            archive.writestr("vocab.txt", "\n".join(token or " " for token in self.model.tokenizer.vocabulary))
            if self.model.labels:
                archive.writestr(formats.LABELS_FILE, label_lines(self.model.labels))
        return packed.getvalue()

    def _metadata(self, inputs: list[str]) -> bytearray:
        task = self.model.task
        output: Table = {0: task.device_output}  # TensorMetadata: name, process_units and associated_files.
        # MediaPipe has one threshold for all labels, so it gets the lowest.
        if threshold := min(getattr(task, "label_thresholds", [getattr(task, "threshold", 0)])):
            output[4] = [{0: _THRESHOLD, 1: {0: float(threshold)}}]
        if self.model.labels:
            output[6] = [{0: formats.LABELS_FILE, 2: _LABELS}]
        tokenizer: Table = {0: _BERT_TOKENIZER, 1: {0: [{0: "vocab.txt", 2: _VOCABULARY}]}}
        # SubGraphMetadata: the inputs, the outputs and input_process_units.
        graph: Table = {2: [{0: name} for name in inputs], 3: [output], 5: [tokenizer]}
        builder = flatbuffers.Builder()
        # ModelMetadata: name, subgraph_metadata and min_parser_version.
        builder.Finish(_build(builder, {0: f"bert-tf {task.name}", 3: [graph], 7: "1.1.0"}), b"M001")
        return builder.Output()


def _build(builder: flatbuffers.Builder, value: str | Table | list[Table]) -> int:
    """Returns its offset. What a table or a list points to must be built before it."""
    if isinstance(value, str):
        return builder.CreateString(value)
    if isinstance(value, list):
        items = [_build(builder, each) for each in value]
        builder.StartVector(4, len(items), 4)
        for item in reversed(items):
            builder.PrependUOffsetTRelative(item)
        return builder.EndVector()
    offsets = {slot: _build(builder, each) for slot, each in value.items() if not isinstance(each, int | float)}
    builder.StartObject(max(value) + 1)
    for slot, each in value.items():
        if slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
        else:
            (builder.PrependUint8Slot if isinstance(each, int) else builder.PrependFloat32Slot)(slot, each, 0)
    return builder.EndObject()


@contextlib.contextmanager
def file_or_folder(path: str) -> Iterator[tuple[str, Path]]:
    """A path that ends in `.tflite` gets the flatbuffer alone, and any other the folder."""
    if not path.lower().endswith(".tflite"):
        with new_folder(path) as place:
            yield place
        return
    with storage.locked(path), tempfile.TemporaryDirectory() as folder:
        if storage.exists(path):
            raise InputError(f"{path} already exists; give another path, or delete it")
        yield path, Path(folder)
        with storage.local_file(path) as local:
            shutil.copyfile(Path(folder, formats.MODEL_FILE), local)
        if measured := formats.TFLITE.read(folder).get("measured"):
            log.info("Its %(metric)s is %(export).4f, where float32 has %(float32).4f.", measured)
