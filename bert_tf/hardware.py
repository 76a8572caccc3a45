"""What this machine's CPU can do, by Linux's names for its features."""

import functools
import logging
import os
import platform
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bert_tf.errors import InputError

CPUS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
BFLOAT16_FEATURES = ("avx512_bf16", "amx_bf16")
# Without these, a sum of two 8-bit products can saturate.
INT8_FEATURES = ("avx512_vnni", "avx_vnni", "amx_int8")


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def cpu_has(features: Iterable[str]) -> bool:
    """Whether it has any one of them."""
    return not _cpu_features().isdisjoint(features)


def check_cpu(export: Path, settings: dict[str, Any]) -> None:
    """Without its instructions a bfloat16 export is only slow, but an int8 one would give other answers."""
    if not (features := settings.get("cpu_features")) or cpu_has(features):
        return
    problem = (
        f"{export} is in {settings['precision']}, which needs a CPU with {' or '.join(features)}; this one lacks it"
    )
    if settings["precision"] != "bfloat16":
        raise InputError(f"{problem}. Export in float32, or export on this machine")
    logging.getLogger(__name__).warning("%s. On this CPU, float32 is much faster.", problem)


@functools.cache
def _cpu_features() -> frozenset[str]:
    info = Path("/proc/cpuinfo")
    return frozenset(info.read_text().split() if info.is_file() else ())
