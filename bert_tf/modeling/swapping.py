"""Changes how layers compute for a while, without a branch in their own code."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

Calls = dict[keras.Layer, Callable[..., Any]]


@contextlib.contextmanager
def swapped(calls: Mapping[keras.Layer, Callable[..., Any]]) -> Iterator[None]:
    """Each of these layers is called through its function."""
    try:
        for layer, call in calls.items():
            vars(layer)["call"] = call
        yield
    finally:
        for layer in calls:
            vars(layer).pop("call", None)
