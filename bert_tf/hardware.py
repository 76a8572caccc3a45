"""What Linux says of the machine: how many CPUs there are to use, what they can do, and whether it has a GPU."""

import functools
import math
import os
import platform
from collections.abc import Iterable
from pathlib import Path

from bert_tf.errors import InputError, log
from bert_tf.settings import Settings

BFLOAT16_FEATURES = ("avx512_bf16", "amx_bf16")
# Without these, a sum of two 8-bit products can saturate.
INT8_FEATURES = ("avx512_vnni", "avx_vnni", "amx_int8")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"  # As PCI numbers them.


def usable_cpus(root: Path = Path("/")) -> int:
    """The CPUs that this process may run on, or fewer if its cgroup or one above has a quota, as a container does."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)  # Version 2 of cgroups names no controllers.
        for folder in (Path(group), *Path(group).parents):
            place = root / "sys/fs/cgroup" / controllers / folder.relative_to("/")
            stated = " ".join(_text(place / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
            if len(numbers := stated.split()) == 2 and numbers[0].isdecimal():  # No quota is "max" or -1.
                counts.append(math.ceil(int(numbers[0]) / int(numbers[1])))
    return min(counts)


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


CPUS = usable_cpus()


def has_nvidia_card(root: Path = Path("/")) -> bool:
    """One that this process may open, as under WSL too; or one that has no driver.

    A container sees its host's cards on the bus, but those that it was not given are none of its business.
    """
    if any(root.glob("dev/nvidia[0-9]*")) or (root / "usr/lib/wsl/lib/libcuda.so.1").exists():
        return True
    return any(
        _text(device / "vendor").strip() == _NVIDIA and _text(device / "class").startswith(_DISPLAY_CLASS)
        for device in root.glob("sys/bus/pci/devices/*")
        if (device / "driver").resolve().name not in ("nvidia", "vfio-pci")
    )


def is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def cpu_has(features: Iterable[str]) -> bool:
    """Whether it has any one of them."""
    return not _cpu_features().isdisjoint(features)


def check_cpu(export: Path, settings: Settings) -> None:
    """Without its instructions a portable bfloat16 export is only slow. Others would fail, or give other answers."""
    if settings.get("fused") and not is_x86():
        raise InputError(f"{export} is fused, which needs an x86 CPU. Export it again without --fused")
    if not (features := settings.get("cpu_features")) or cpu_has(features):
        return
    problem = (
        f"{export} is in {settings['precision']}, which needs a CPU with {' or '.join(features)}; this one lacks it"
    )
    if settings["precision"] != "bfloat16" or settings.get("fused"):
        raise InputError(f"{problem}. Export in float32, or export on this machine")
    if not has_nvidia_card():
        log.warning("%s. On this CPU, float32 is much faster.", problem)


@functools.cache
def _cpu_features() -> frozenset[str]:
    return frozenset(_text(Path("/proc/cpuinfo")).split())
