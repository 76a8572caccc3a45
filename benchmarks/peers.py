"""The peers, each trying its fast settings. They run in their own environment, on the same `model/` folder."""

import functools
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import transformers
from timing import Job, Predict, Predictor, training_result

Inputs = dict[str, np.ndarray]
_NAMES = ["input_ids", "attention_mask", "token_type_ids"]
_CORES = len(os.sched_getaffinity(0))


class PyTorch(Predictor):
    def __init__(self, folder: Path) -> None:
        model = _load(folder, "sdpa")

        @torch.inference_mode()
        def logits(inputs: Inputs) -> np.ndarray:
            return model(**{name: torch.from_numpy(values) for name, values in inputs.items()}).logits.numpy()

        super().__init__({"sdpa": _from_text(folder, logits)})


class OnnxRuntime(Predictor):
    def __init__(self, folder: Path) -> None:
        import onnxruntime
        from onnxruntime.transformers import optimizer

        fused = optimizer.optimize_model(str(_onnx(folder)), "bert", num_heads=12, hidden_size=768)
        fused.save_model_to_file(str(folder / "fused.onnx"))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = _CORES

        def variant(file: Path) -> Predict:
            session = onnxruntime.InferenceSession(file, options)
            return _from_text(folder, lambda inputs: session.run(None, inputs)[0])

        super().__init__({"plain graph": variant(_onnx(folder)), "BERT optimizer": variant(folder / "fused.onnx")})


class OpenVino(Predictor):
    def __init__(self, folder: Path) -> None:
        # Without its telemetry package, OpenVINO reports nothing to anyone.
        sys.modules["openvino_telemetry"] = None
        import openvino

        def variant(model: openvino.Model) -> Predict:
            settings = {
                "INFERENCE_PRECISION_HINT": "f32",
                "PERFORMANCE_HINT": "LATENCY",
                "INFERENCE_NUM_THREADS": _CORES,
            }
            compiled = openvino.Core().compile_model(model, "CPU", settings)
            return _from_text(folder, lambda inputs: compiled([inputs[name] for name in _NAMES])[0])

        direct = openvino.convert_model(_Logits(_load(folder, "sdpa")), example_input=_example(folder))
        super().__init__({"from PyTorch": variant(direct), "from ONNX": variant(openvino.convert_model(_onnx(folder)))})


class _Training:
    """The same recipe as a bare loop, which is faster than `Trainer`: padding to the longest, SDPA, fused AdamW."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model.train()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5, eps=1e-6, fused=True)
        self.mixed = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()

    def step(self, **inputs: torch.Tensor) -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.mixed):
            loss = self.model(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return time.perf_counter()


class Transformers(_Training):
    def __init__(self, folder: Path) -> None:
        super().__init__(_load(folder, "sdpa"))
        self.tokenizer = _tokenizer(folder)

    def run(self, job: Job) -> Job:
        ends = []
        for texts, labels in zip(job["batches"], job["labels"], strict=True):
            inputs = self.tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
            ends.append(self.step(**inputs, labels=torch.tensor(labels)))
        return training_result(ends, job, "bfloat16" if self.mixed else "float32")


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

    def forward(self, ids: torch.Tensor, mask: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=mask, token_type_ids=segments).logits


def _load(folder: Path, attention: str) -> torch.nn.Module:
    return transformers.BertForSequenceClassification.from_pretrained(folder / "model", attn_implementation=attention)


@functools.cache
def _tokenizer(folder: Path) -> transformers.BertTokenizer:
    return transformers.AutoTokenizer.from_pretrained(folder / "model")


def _example(folder: Path) -> tuple[torch.Tensor, ...]:
    inputs = _tokenizer(folder)(["short", "a somewhat longer text"], padding=True, return_tensors="pt")
    return tuple(inputs[name] for name in _NAMES)


def _onnx(folder: Path) -> Path:
    file = folder / "model.onnx"
    if not file.exists():
        axes = {name: {0: "batch", 1: "length"} for name in _NAMES}
        model = _Logits(_load(folder, "eager"))
        torch.onnx.export(
            model, _example(folder), file, input_names=_NAMES, dynamic_axes=axes, opset_version=17, dynamo=False
        )
    return file


def _from_text(folder: Path, logits: Callable[[Inputs], np.ndarray]) -> Predict:
    def predict(texts: list[str]) -> np.ndarray:
        inputs = _tokenizer(folder)(texts, padding=True, truncation=True, return_tensors="np")
        scores = np.exp(logits({name: inputs[name] for name in _NAMES}))
        return scores / scores.sum(axis=-1, keepdims=True)

    return predict
