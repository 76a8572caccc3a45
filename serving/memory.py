"""Gives freed memory back to the system."""

import ctypes
import gc
import sys


def release_memory(collect: bool = True) -> None:
    """A graph's objects refer to each other, so only a collection frees them. glibc keeps pages until asked."""
    if collect:
        gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
