"""A TFLite export as an app sees it, without our runner."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from bert_tf.schema.inputs import to_numpy
from tests.resources import assert_same


def assert_plain_interpreter_matches(model, folder):
    content = (folder / "model.tflite").read_bytes()
    assert not any(code.customCode for code in schema.ModelT.InitFromPackedBuf(content).operatorCodes)
    runner = Interpreter(model_content=content).get_signature_runner("from_ids")
    for lengths in ([7], [128, 7, 13], [128]):
        ids = np.random.default_rng(0).integers(1000, 2000, (len(lengths), max(lengths)), np.int32)
        ids[:, [0, 3]] = 101, 103
        request = {"token_ids": ids, "length": np.int32(lengths)}
        request |= {"segment_ids": np.int32(np.indices(ids.shape)[1] > 2)} if model.task.reads_pairs else {}
        found = {name: v.astype(object) if v.dtype.kind == "S" else v for name, v in runner(**request).items()}
        found.pop("span", None)
        assert_same(to_numpy(found), model.run("from_ids", request))
