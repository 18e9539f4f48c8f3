"""The error for a model that we cannot take, and the helpers that raise it in one line."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType


class ModelError(ValueError):
    """A model cannot be read or imported. The message is one line, and names the cause."""


def first_line(error: BaseException) -> str:
    """Cut a library's message, which may run to pages, down to the line that says what failed."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0] if lines else type(error).__name__


@contextlib.contextmanager
def as_model_error(failure: str) -> Iterator[None]:
    """Report any error in one line. A library, or a model's own code, may raise anything."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        raise ModelError(f"{failure}: {first_line(error)}") from error


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is not installed: pip install 'relax-blas[{extra}]'", name=error.name
        ) from error
