"""Opens a SavedModel as TF Serving does: in a session, by its restore op and its signatures."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_text  # noqa: F401  Registers the text ops that the stock server links in.
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.saved_model.loader_impl import SavedModelLoader

from bert_tf import formats
from bert_tf.checkpoints.fused_kernels import fuse_kernels
from bert_tf.errors import InputError

DEFAULT_SIGNATURE = "serving_default"
SETTINGS_SIGNATURE = "settings"
EXTRA_ASSETS = "assets.extra"
WARMUP_FILE = formats.WARMUP_FILE
# As `inter_op_threads`. Our graphs are one chain of ops, which only loses time in passing between threads.
CALLERS_THREAD = -1

Runner = tuple[list[str], list[str], Callable[..., list[np.ndarray]]]  # Input names, output names, the graph.


class GraphModel:
    """A model that loads through `tf.saved_model.load` can still fail in the server; one that loads here does not.

    Two private APIs are used. The loader's public form prints a deprecation notice. `Session.run` compares
    each input's shape with the signature's, which TF Serving does not, and parses its arguments on every call.
    """

    def __init__(
        self,
        folder: Path,
        tags: Sequence[str] = ("serve",),
        intra_op_threads: int = 0,
        inter_op_threads: int = CALLERS_THREAD,
        fuse: bool = True,
    ) -> None:
        """With `fuse=False` the graph runs just as stock TF Serving has it."""
        formats.SAVED_MODEL.verify(folder)
        config = config_pb2.ConfigProto(
            intra_op_parallelism_threads=intra_op_threads, inter_op_parallelism_threads=inter_op_threads
        )
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        try:
            loader = SavedModelLoader(str(folder))
            if fuse:
                fuse_kernels(loader.get_meta_graph_def_from_tags(tags).graph_def.library)
            self.meta_graph = loader.load(self._session, tags)
        except (OSError, DecodeError, RuntimeError, ValueError, tf.errors.OpError) as error:
            reason = str(error).strip().splitlines()[0]
            raise InputError(f"{folder} is not a whole SavedModel: {reason}") from error
        self.signatures = self.meta_graph.signature_def
        self._runners: dict[str, Runner] = {}

    def run(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Strings go in and come out as bytes."""
        if signature not in self._runners:
            definition = self.signatures[signature]
            feeds, fetches = sorted(definition.inputs), sorted(definition.outputs)
            options = config_pb2.CallableOptions(
                feed=[definition.inputs[name].name for name in feeds],
                fetch=[definition.outputs[name].name for name in fetches],
            )
            self._runners[signature] = feeds, fetches, self._session._make_callable_from_options(options)
        feeds, fetches, function = self._runners[signature]
        values = function(*(inputs[name] for name in feeds))
        return {
            name: np.asarray(value, object if isinstance(value, bytes) else None)
            for name, value in zip(fetches, values, strict=True)
        }


def list_versions(base_path: Path) -> dict[int, Path]:
    """The children of a base path whose names are integers, lowest first."""
    children = [child for child in base_path.iterdir() if child.name.isascii() and child.name.isdecimal()]
    return dict(sorted((int(child.name), child) for child in children))
