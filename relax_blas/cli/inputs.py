"""Makes random inputs for a model that brings none."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from .. import tir
from ..frontends.errors import ModelError
from ..ir.queries import is_float

# For a dynamic axis that `--size` leaves open.
DEFAULT_SIZE = 8


def random_inputs(types: Sequence[relax.TensorType], sizes: Mapping[str, int]) -> list[np.ndarray]:
    axes = {axis for each in types for axis in tir.symbols_in(*each.shape.values)}
    names = {axis.name for axis in axes}
    if unknown := sorted(sizes.keys() - names):
        known = ", ".join(sorted(names)) or "none"
        raise ModelError(f"the model has no axis {unknown[0]}; its dynamic axes are: {known}")
    analyzer, generator = tvm.sym.Analyzer(), np.random.default_rng(0)
    for axis in axes:
        analyzer.bind(axis, tir.const(sizes.get(axis.name, DEFAULT_SIZE)))
    return [
        _random(generator, [analyzer.simplify(n).value for n in each.shape.values], str(each.dtype))
        for each in types
    ]


def _random(generator: np.random.Generator, shape: list[Any], dtype: str) -> np.ndarray:
    if is_float(dtype):
        return np.asarray(generator.standard_normal(shape)).astype(dtype)
    # Zeros and ones are valid as token ids, segment ids and masks alike. Each row starts with a
    # one, so that no sequence is wholly masked out.
    values = np.asarray(generator.integers(0, 2, shape))
    if shape:
        values[..., :1] = 1
    return values.astype(dtype)
