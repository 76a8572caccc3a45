"""Each task in transformers on PyTorch, as a careful user would write it: rows sorted by length, no pipeline.

As a script it stands beside `bert-tf predict`: task_peer.py MODEL_FOLDER ROWS.jsonl BATCH_SIZE
"""

import functools
import sys
from pathlib import Path

import orjson
import torch
import transformers
from contender import Predictor

HEADS = {
    "tag": "ForTokenClassification",
    "qa": "ForQuestionAnswering",
    "choice": "ForMultipleChoice",
    "fill_mask": "ForMaskedLM",
    "embed": "",
    "features": "",
}
BATCH_SIZES = (4, 16, 64)


class Transformers(Predictor):
    def __init__(self, folder: Path) -> None:
        settings = orjson.loads((folder / "bert_tf.json").read_bytes())
        self.task, self.max_length = settings["task"], settings["max_length"]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, split_special_tokens=False)
        self.model = getattr(
            transformers, f"AutoModel{HEADS.get(self.task, 'ForSequenceClassification')}"
        ).from_pretrained(folder)
        super().__init__({str(size): functools.partial(self.first_numbers, batch_size=size) for size in BATCH_SIZES})

    def first_numbers(self, rows: list[dict], batch_size: int) -> list[list[float]]:
        return [answer.ravel()[:1].tolist() for answer in self.answers(rows, batch_size)]

    @torch.inference_mode()
    def answers(self, rows: list[dict], batch_size: int) -> list[torch.Tensor]:
        """It stops at numbers. Grouping entities and cutting out strings, which our times include, are left out."""
        encoded, owners = self._encode(rows)
        order = sorted(range(len(owners)), key=lambda index: len(encoded["input_ids"][index]))
        outputs = {}
        for start in range(0, len(order), batch_size):
            part = order[start : start + batch_size]
            batch = self.tokenizer.pad({"input_ids": [encoded["input_ids"][at] for at in part]}, return_tensors="pt")
            outputs.update(zip(part, self._forward(batch), strict=True))
        by_row = [[] for _ in rows]
        for index, owner in enumerate(owners):
            by_row[owner].append(outputs[index])
        merge = {
            "choice": lambda parts: torch.cat(parts).softmax(0),
            "qa": lambda parts: max(parts, key=lambda span: span[0]),
        }
        return list(map(merge.get(self.task, torch.cat), by_row))

    def _encode(self, rows: list[dict]) -> tuple[dict, list[int]]:
        options = {"max_length": self.max_length, "truncation": True}
        if self.task == "choice":
            pairs = [(at, row["context"], choice) for at, row in enumerate(rows) for choice in row["choices"]]
            owners, *texts = map(list, zip(*pairs, strict=True))
            return self.tokenizer(*texts, **options), owners
        if self.task == "qa":
            options["truncation"] = "only_second"
        texts = [[row[name] for row in rows] for name in rows[0]]
        if self.task not in ("qa", "tag", "features"):
            return self.tokenizer(*texts, **options), list(range(len(rows)))
        encoded = self.tokenizer(*texts, **options, stride=128, return_overflowing_tokens=True)
        return encoded, encoded["overflow_to_sample_mapping"]

    def _forward(self, batch: dict) -> list[torch.Tensor]:
        if self.task == "choice":
            return list(self.model(**{name: values[:, None] for name, values in batch.items()}).logits)
        outputs, mask = self.model(**batch), batch["attention_mask"].bool()
        if self.task == "qa":
            starts, ends = (logits.masked_fill(~mask, -1e4) for logits in outputs[:2])
            bands = torch.nn.functional.pad(ends, (0, 29), value=-1e4).unfold(1, 30, 1)
            return list(torch.stack((starts[..., None] + bands).flatten(1).max(1), 1))
        if self.task == "fill_mask":
            masks = batch["input_ids"] == self.tokenizer.mask_token_id
            return [logits[where].softmax(-1).topk(5).values for logits, where in zip(outputs[0], masks, strict=True)]
        if self.task == "embed":
            return list((outputs[0] * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))
        if self.task in ("tag", "features"):
            states = outputs[0].argmax(-1) if self.task == "tag" else outputs[0]
            return [row[real][1:-1] for row, real in zip(states, mask, strict=True)]
        return list(
            {"classify": outputs[0].softmax(-1), "multi_label": outputs[0].sigmoid()}.get(self.task, outputs[0])
        )


if __name__ == "__main__":
    folder, file, size = sys.argv[1:]
    for answer in Transformers(Path(folder)).answers(
        list(map(orjson.loads, Path(file).read_bytes().splitlines())), int(size)
    ):
        sys.stdout.buffer.write(
            orjson.dumps(answer.numpy(), option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)
        )
