"""Gives the memory of an unloaded version back to the system."""

import ctypes
import gc
import sys


def release_memory() -> None:
    """A graph's objects refer to each other, so only a collection frees them. glibc keeps the pages until asked."""
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
