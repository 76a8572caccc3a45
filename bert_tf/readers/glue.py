"""The nine tasks of GLUE (Wang et al. 2019)."""

from typing import NamedTuple

_BINARY = ("0", "1")
_ENTAILMENT = ("entailment", "not_entailment")


class GlueTask(NamedTuple):
    labels: tuple[str, ...]  # As a submission spells them. STS-B, a regression, has none.
    pairs: bool = True

    @property
    def task(self) -> str:
        return "classify" if self.labels else "regress"


GLUE = {
    "cola": GlueTask(_BINARY, pairs=False),
    "sst2": GlueTask(_BINARY, pairs=False),
    "mrpc": GlueTask(_BINARY),
    "stsb": GlueTask(()),
    "qqp": GlueTask(_BINARY),
    "mnli": GlueTask(("entailment", "neutral", "contradiction")),
    "qnli": GlueTask(_ENTAILMENT),
    "rte": GlueTask(_ENTAILMENT),
    "wnli": GlueTask(_BINARY),
}
STSB_RANGE = (0.0, 5.0)
