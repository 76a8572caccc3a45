"""A TFLite export as an app sees it, without our runner."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import tokenizers
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.gpu_options import GpuOptions
from ai_edge_litert.hardware_accelerator import HardwareAccelerator
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.options import Options

from bert_tf.schema.inputs import to_numpy
from tests.resources import ROOT, assert_same

SOFTWARE_GPU = next(Path("/usr/lib").glob("chromium*/vk_swiftshader_icd.json"), None)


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


def in_compiled_model(folder, *texts, options=None):
    """With `tokenizer.json`, and none of our code."""
    row = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json").encode(*texts)
    grids = {"token_ids": row.ids, "padding_mask": row.attention_mask, "segment_ids": row.type_ids}
    with CompiledModel.from_file(f"{folder}/model.tflite", options=options) as model:
        inputs = {name: model.create_input_buffer_by_name("serving_default", name) for name in grids}
        for name, values in grids.items():
            inputs[name].write(np.int32(values))
        [(name, details)] = model.get_output_tensor_details("serving_default").items()
        output = model.create_output_buffer_by_name("serving_default", name)
        model.run_by_name("serving_default", inputs, {name: output})
        assert not options or model.is_non_cpu_fully_accelerated()
        return output.read(int(np.prod(details["shape"])), np.float32).reshape(details["shape"])


def on_gpu(folder, text):
    """LiteRT's WebGPU delegate, on a Vulkan driver that computes on the CPU. It must take every op."""
    command = [sys.executable, "-m", "tests.export.plain_litert", folder, text]
    environment = os.environ | {"VK_ICD_FILENAMES": str(SOFTWARE_GPU)}
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=environment))


if __name__ == "__main__":
    gpu = Options(hardware_accelerators=HardwareAccelerator.GPU, gpu_options=GpuOptions(enforce_f32=True))
    print(json.dumps(in_compiled_model(*sys.argv[1:], options=gpu).tolist()))
