"""The peers, each trying its fast settings. They run in their own environment, on the same `model/` folder.

The name of the folder above that is the precision.
"""

import functools
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors
import torch
import transformers
from contender import Job, Predictor, training_result

Inputs = dict[str, np.ndarray]
Logits = Callable[[Inputs], np.ndarray]
_NAMES = ["input_ids", "attention_mask", "token_type_ids"]
_KERAS_NAMES = ["token_ids", "padding_mask", "segment_ids"]
_CORES = len(os.sched_getaffinity(0))
_HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


class _Peer(Predictor):
    def __init__(self, folder: Path, variants: dict[str, Logits]) -> None:
        self._tokenizer = _tokenizer(folder)
        super().__init__({name: functools.partial(self._predict, logits) for name, logits in variants.items()})

    def lengths(self, texts: list[str]) -> list[int]:
        return list(map(len, self._tokenizer(texts)["input_ids"]))

    def _predict(self, logits: Logits, texts: list[str]) -> np.ndarray:
        inputs = self._tokenizer(texts, padding=True, truncation=True, return_tensors="np")
        scores = np.exp(logits({name: inputs[name] for name in _NAMES if name in inputs}))
        return scores / scores.sum(axis=-1, keepdims=True)


class PyTorch(_Peer):
    def __init__(self, folder: Path) -> None:
        model = _load(folder).to(getattr(torch, folder.name))

        @torch.inference_mode()
        def logits(inputs: Inputs) -> np.ndarray:
            return model(**{name: torch.from_numpy(values) for name, values in inputs.items()}).logits.float().numpy()

        super().__init__(folder, {model.config._attn_implementation: logits})


class OnnxRuntime(_Peer):
    def __init__(self, folder: Path) -> None:
        import onnx
        import onnxruntime
        from onnxruntime import quantization
        from onnxruntime.transformers import optimizer

        config, options = transformers.AutoConfig.from_pretrained(folder / "model"), onnxruntime.SessionOptions()
        options.intra_op_num_threads = _CORES
        # The optimizer fails on norms that have no bias.
        if not (fused := folder.parent / "fused.onnx").exists() and getattr(config, "norm_bias", True):
            optimized = optimizer.optimize_model(
                str(_onnx(folder)), "bert", config.num_attention_heads, config.hidden_size
            )
            optimized.save_model_to_file(str(fused))

        def variant(file: Path) -> Logits:
            if folder.name == "int8":
                defaults = {"DefaultTensorType": onnx.TensorProto.FLOAT}
                quantization.quantize_dynamic(file, folder / file.name, per_channel=True, extra_options=defaults)
                file = folder / file.name
            session = onnxruntime.InferenceSession(file, options)
            return lambda inputs: session.run(None, inputs)[0]

        files = {"plain graph": _onnx(folder), "BERT optimizer": fused}
        super().__init__(folder, {name: variant(file) for name, file in files.items() if file.exists()})


class OpenVino(_Peer):
    def __init__(self, folder: Path) -> None:
        # Without its telemetry package, OpenVINO reports nothing to anyone.
        sys.modules["openvino_telemetry"] = None
        import openvino

        def variant(model: openvino.Model, floats: str) -> Logits:
            settings = {
                "INFERENCE_PRECISION_HINT": floats,
                "PERFORMANCE_HINT": "LATENCY",
                "INFERENCE_NUM_THREADS": _CORES,
            }
            compiled = openvino.Core().compile_model(model, "CPU", settings)
            return lambda inputs: compiled(list(inputs.values()))[0]

        direct = openvino.convert_model(_program(folder))
        if folder.name == "int8":
            import nncf

            texts = json.loads((folder / "calibration.json").read_text())[:100]
            rows = [
                [_tokenizer(folder)(text, return_tensors="np")[name] for name in _NAMES[: len(_example(folder))]]
                for text in texts
            ]
            model = nncf.quantize(
                direct, nncf.Dataset(rows), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(rows)
            )
            variants = {f"NNCF, {kind}": variant(model, kind) for kind in ("f32", "bf16")[: 1 + _HAS_BFLOAT16]}
        else:
            models = {"from PyTorch": direct, "from ONNX": openvino.convert_model(_onnx(folder))}
            kind = {"float32": "f32", "bfloat16": "bf16"}[folder.name]
            variants = {name: variant(model, kind) for name, model in models.items()}
        super().__init__(folder, variants)


class CTranslate2(_Peer):
    def __init__(self, folder: Path) -> None:
        import ctranslate2

        ctranslate2.converters.TransformersConverter(str(folder / "model")).convert(str(folder / "ct2"))
        encoder = ctranslate2.Encoder(str(folder / "ct2"), compute_type=folder.name, intra_threads=_CORES)
        head = _head(folder)

        def logits(inputs: Inputs) -> np.ndarray:
            rows = zip(inputs["input_ids"], inputs["attention_mask"].sum(1), strict=True)
            return head(encoder.forward_batch([ids[:length].tolist() for ids, length in rows]).pooler_output)

        super().__init__(folder, {"Encoder": logits})


class KerasHub(_Peer):
    """Without XLA, which would compile for seconds at each new shape."""

    def __init__(self, folder: Path) -> None:
        import keras_hub
        import tensorflow as tf

        backbone, head = (
            keras_hub.models.BertBackbone.from_preset(str(folder / "model"), dtype=folder.name),
            _head(folder),
        )

        @tf.function(input_signature=[tf.TensorSpec([None, None], tf.int32)] * 3)
        def pooled(*inputs: tf.Tensor) -> tf.Tensor:
            return tf.cast(backbone(dict(zip(_KERAS_NAMES, inputs, strict=True)))["pooled_output"], tf.float32)

        super().__init__(folder, {"tf.function": lambda inputs: head(pooled(*map(np.int32, inputs.values())))})


class KerasHubLite(_Peer):
    """Keras's own conversion, for one row of 128 tokens."""

    optimizations: tuple[str, ...] = ()

    def __init__(self, folder: Path) -> None:
        import keras
        import keras_hub
        import tensorflow as tf
        from ai_edge_litert.interpreter import Interpreter

        backbone, head = keras_hub.models.BertBackbone.from_preset(str(folder / "model")), _head(folder)
        symbols = {name: keras.Input((128,), 1, "int32", name=name) for name in _KERAS_NAMES}
        model, file = keras.Model(symbols, backbone(symbols)["pooled_output"]), folder / f"{type(self).__name__}.tflite"
        model.export(file, format="litert", optimizations=[tf.lite.Optimize[name] for name in self.optimizations])
        runner = Interpreter(str(file), num_threads=_CORES).get_signature_runner()

        def logits(inputs: Inputs) -> np.ndarray:
            rows = (np.pad(np.int32(row), [(0, 0), (0, 128 - row.shape[1])]) for row in inputs.values())
            return head(*runner(**dict(zip(_KERAS_NAMES, rows, strict=True))).values())

        super().__init__(folder, {f"{file.stat().st_size / 1e6:.0f} MB": logits})


class KerasHubLiteInt8(KerasHubLite):
    optimizations = ("DEFAULT",)


class KerasHubFit:
    """Each batch is padded only to its longest text, so XLA is off."""

    def __init__(self, folder: Path) -> None:
        import keras
        import keras_hub

        self.tokenizer, self.policy = _tokenizer(folder), "mixed_bfloat16" if _HAS_BFLOAT16 else "float32"
        keras.config.set_dtype_policy(self.policy)
        backbone = keras_hub.models.BertBackbone.from_preset(str(folder / "model"), dtype=self.policy)
        self.model = keras_hub.models.BertTextClassifier(backbone, 2, preprocessor=None)
        self.model.compile(keras.optimizers.AdamW(5e-5, global_clipnorm=1.0), jit_compile=False)

    def run(self, job: Job) -> Job:
        import keras
        import tensorflow as tf

        def batches():
            for texts, labels in zip(job["batches"], job["labels"], strict=True):
                inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="np")
                yield dict(zip(_KERAS_NAMES, (inputs[name] for name in _NAMES), strict=True)), labels

        spec = dict.fromkeys(_KERAS_NAMES, tf.TensorSpec([None, None], tf.int32)), tf.TensorSpec([None], tf.int32)
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter()))
        self.model.fit(tf.data.Dataset.from_generator(batches, output_signature=spec), verbose=0, callbacks=[clock])
        return training_result(ends, job, self.policy)


class _Training:
    """The same recipe as a bare loop, which is faster than `Trainer`: padding to the longest, SDPA, fused AdamW."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model.train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5, eps=1e-6, fused=True)

    def step(self, **inputs: torch.Tensor) -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=_HAS_BFLOAT16):
            loss = self.model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter()


class Transformers(_Training):
    def __init__(self, folder: Path) -> None:
        super().__init__(_load(folder))
        self.tokenizer = _tokenizer(folder)

    def run(self, job: Job) -> Job:
        ends = []
        for texts, labels in zip(job["batches"], job["labels"], strict=True):
            inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
            ends.append(self.step(**inputs, labels=torch.tensor(labels)))
        return training_result(ends, job, "bfloat16" if _HAS_BFLOAT16 else "float32")


class Pretraining(_Training):
    """Its examples come masked, and padding them is not timed."""

    def __init__(self, folder: Path) -> None:
        super().__init__(transformers.BertForPreTraining.from_pretrained(folder / "model", attn_implementation="sdpa"))

    def run(self, job: Job) -> Job:
        def padded(examples: list[dict], name: str) -> torch.Tensor:
            rows = [torch.tensor(example[name]) for example in examples]
            return torch.nn.utils.rnn.pad_sequence(rows, True, -100 if name == "labels" else 0)

        batches = [
            {name: padded(examples, name) for name in ("input_ids", "token_type_ids", "labels")}
            | {"next_sentence_label": torch.tensor([example["next_sentence_label"] for example in examples])}
            for examples in job["steps"]
        ]
        start = time.perf_counter()
        ends = [self.step(**batch, attention_mask=batch["input_ids"] > 0) for batch in batches]
        return {"seconds": ends[-1] - start}


class Tokenizers(Predictor):
    def __init__(self, folder: Path) -> None:
        tokenizer = _tokenizer(folder).backend_tokenizer
        super().__init__({"encode_batch": lambda texts: [[len(row)] for row in tokenizer.encode_batch(texts)]})


class _Logits(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.eval()

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, *segments: torch.Tensor) -> torch.Tensor:
        return self.model(**dict(zip(_NAMES, (ids, mask, *segments), strict=False))).logits


def _load(folder: Path) -> torch.nn.Module:
    """With SDPA, where the family has it."""
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder / "model")


@functools.cache
def _tokenizer(folder: Path) -> transformers.BertTokenizer:
    return transformers.AutoTokenizer.from_pretrained(folder / "model")


def _example(folder: Path) -> tuple[torch.Tensor, ...]:
    inputs = _tokenizer(folder)(["short", "a somewhat longer text"], padding=True, return_tensors="pt")
    return tuple(inputs[name] for name in _NAMES if name in inputs)


def _program(folder: Path) -> torch.export.ExportedProgram:
    shapes, example = torch.export.ShapesCollection(), _example(folder)
    for grid in example:
        shapes[grid] = (torch.export.Dim.DYNAMIC,) * 2
    return torch.export.export(_Logits(_load(folder)), example, dynamic_shapes=shapes)


def _onnx(folder: Path) -> Path:
    file = folder.parent / "model.onnx"
    if not file.exists():
        torch.onnx.export(_program(folder), f=file, input_names=_NAMES[: len(_example(folder))], external_data=False)
    return file


def _head(folder: Path) -> Callable[[np.ndarray], np.ndarray]:
    with safetensors.safe_open(folder / "model" / "model.safetensors", "np") as file:
        kernel, bias = file.get_tensor("classifier.weight").T, file.get_tensor("classifier.bias")
    return lambda pooled: np.asarray(pooled) @ kernel + bias
