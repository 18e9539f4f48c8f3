"""Makes random inputs for a model that brings none."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..frontends.common.size_formulas import parse_size
from ..frontends.errors import ModelError
from ..interface import TensorInfo
from ..ir.queries import is_float

# For a dynamic axis that `--size` leaves open.
DEFAULT_SIZE = 8


def random_inputs(inputs: Sequence[TensorInfo], sizes: Mapping[str, int]) -> list[np.ndarray]:
    texts = {size for each in inputs for size in each.shape if isinstance(size, str)}
    names = {name for text in texts for name in _axes_in(text)}
    if unknown := sorted(sizes.keys() - names):
        known = ", ".join(sorted(names)) or "none"
        raise ModelError(f"the model has no axis {unknown[0]}; its dynamic axes are: {known}")
    axes, generator = dict.fromkeys(names, DEFAULT_SIZE) | dict(sizes), np.random.default_rng(0)
    values: dict[Any, int] = {text: axes.get(text, parse_size(text, axes)) for text in texts}
    values[None] = DEFAULT_SIZE
    return [_random(generator, [values.get(n, n) for n in x.shape], x.dtype) for x in inputs]


def _axes_in(text: str) -> list[str]:
    """The names in a formula. Any other text is itself a name, as ONNX allows "batch size"."""
    names = re.findall(r"[^\W\d]\w*", text)
    return [text] if parse_size(text, dict.fromkeys(names, DEFAULT_SIZE)) is None else names


def _random(generator: np.random.Generator, shape: list[Any], dtype: str) -> np.ndarray:
    if is_float(dtype):
        return np.asarray(generator.standard_normal(shape)).astype(dtype)
    # Zeros and ones are valid as token ids, segment ids and masks alike. Each row starts with a
    # one, so that no sequence is wholly masked out.
    values = np.asarray(generator.integers(0, 2, shape))
    if shape:
        values[..., :1] = 1
    return values.astype(dtype)
