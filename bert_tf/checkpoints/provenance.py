"""What made a model: its base and its training runs. A model folder also has this as a card in the Hub's format."""

import dataclasses
import hashlib
import importlib.metadata
import json
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import orjson
import yaml

from bert_tf import storage
from bert_tf.checkpoints.folder import Checkpoint
from bert_tf.hub import CARD, split_revision
from bert_tf.schema.formats import PROVENANCE
from bert_tf.settings import Settings, read_json, write_json

Curves = dict[str, list[tuple[int, float]]]  # By name, a value for each of some steps.
_MOST_POINTS = 100
_CARD_MARK = "\n<!-- bert-tf replaces this card only while its checksum is "
# The Hub's names of our tasks.
_PIPELINES = {
    **dict.fromkeys(("classify", "multi_label", "regress"), "text-classification"),
    **{"tag": "token-classification", "qa": "question-answering", "choice": "multiple-choice"},
    **{"embed": "sentence-similarity", "features": "feature-extraction", "fill_mask": "fill-mask"},
}


@dataclasses.dataclass(frozen=True)
class Provenance:
    """It holds no training text and no path."""

    base_model: str | None = None  # A Hub name; or, without a revision, a folder's last name.
    base_revision: str | None = None
    runs: tuple[Settings, ...] = ()  # The oldest first.

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        """A model that we made keeps its own base and runs."""
        if (folder := checkpoint.folder).parent.name == "snapshots" and not Path(checkpoint.name).is_dir():
            return cls(split_revision(checkpoint.name)[0], folder.name)
        if checkpoint.settings and (stored := read_json(folder / PROVENANCE)):
            return cls.from_json(stored)
        return cls(Path(storage.join(checkpoint.name)).resolve().name)

    @classmethod
    def from_json(cls, values: Settings) -> Self:
        return cls(values.get("base_model"), values.get("base_revision"), tuple(values.get("runs", ())))

    def as_json(self) -> Settings:
        return orjson.loads(orjson.dumps(self, option=orjson.OPT_SERIALIZE_NUMPY))

    def after(self, run: Settings) -> Self:
        return dataclasses.replace(self, runs=(*self.runs, run | {"versions": _versions()}))

    def write(self, folder: Path) -> None:
        write_json(folder / PROVENANCE, self.as_json() | {"versions": _versions()})

    def write_with_card(self, staged: Path, folder: str | Path, settings: Settings) -> None:
        """Into `staged`, which is to take effect in `folder`. A card there that a user wrote or edited stays."""
        self.write(staged)
        with storage.fetched(folder, [CARD]) as local:
            old = (local / CARD).read_text("utf-8", "replace") if (local / CARD).is_file() else None
        if old is None or old == _signed(old.partition(_CARD_MARK)[0]):
            (staged / CARD).write_text(_signed(self._card(settings)), "utf-8")

    def _card(self, settings: Settings) -> str:
        task, record = settings.get("task"), self.as_json()
        metadata = {
            "library_name": "bert-tf",
            "tags": ["tensorflow", "keras"],
            "pipeline_tag": _PIPELINES.get(task or ""),
        }
        metadata["base_model"] = self.base_revision and self.base_model
        front = yaml.safe_dump({name: value for name, value in metadata.items() if value})
        purpose = f"A model for the task `{task}`" if task else "A pretrained encoder, to be fine-tuned"
        parts = [f"---\n{front}---", "# Model card", f"{purpose}. `bert_tf.load` opens this folder."]
        base = {name: record[name] for name in ("base_model", "base_revision")}
        parts += [
            "## Model",
            _block(base | {name: settings[name] for name in ("labels", "max_length") if name in settings}),
        ]
        for number, run in enumerate(record["runs"], 1):
            parts += [f"## Training run {number}", "Its scores are on held-out data, where it had any."]
            parts.append(_block({name: value for name, value in run.items() if name != "curves"}))
        return "\n\n".join(parts) + "\n"


def smoothed(points: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    groups = np.array_split(np.array(points), min(len(points), _MOST_POINTS)) if points else []
    return [(int(group[-1, 0]), float(f"{group[:, 1].mean():.4g}")) for group in groups]


def _versions() -> dict[str, str]:
    import keras
    import tensorflow as tf  # Its package has another name on a TPU.

    own = {"bert-tf": importlib.metadata.version("bert-tf"), "python": platform.python_version()}
    return own | {"tensorflow": tf.__version__, "keras": keras.__version__}


def _block(values: Settings) -> str:
    """No line of JSON can close the fence, so a label stays text."""
    return f"```json\n{json.dumps(values, indent=2, ensure_ascii=False)}\n```"


def _signed(card: str) -> str:
    return f"{card}{_CARD_MARK}{hashlib.sha256(card.encode()).hexdigest()[:16]} -->\n"
