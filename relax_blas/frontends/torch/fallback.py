"""Leaves to torch, with one warning, what cannot be compiled or has failed to run."""

import warnings
from collections.abc import Callable
from typing import Any

from .compiled import CallFailed


def warn(cause: str, what: str = "a graph") -> None:
    warnings.warn(f"relax_blas leaves {what} to torch: {cause}", stacklevel=2)


def with_fallback(
    compiled: Callable[..., Any], eager: Callable[..., Any], what: str = "a graph"
) -> Callable[..., Any]:
    """Repeats a failed call in torch, which raises its own error if the fault is the caller's."""
    warned = False

    def call(*arguments: Any) -> Any:
        nonlocal warned
        try:
            return compiled(*arguments)
        except CallFailed as error:
            cause = str(error)
        results = eager(*arguments)
        if not warned:
            warned = True
            warn(cause, what)
        return results

    return call
