"""Checks a compiled model's outputs against its reference, element by element."""

import numpy as np
from tvm import relax

from ..ir.queries import dtype_of, is_float, is_tensor
from .models import Example

# Relative to an element's magnitude plus the root mean square of its tensor. The reference rounds
# too, and both roundings compound from layer to layer.
_TOLERANCES = {"float64": 1e-9, "float32": 5e-4, "float16": 2e-2}
_COARSER_TOLERANCE = 1e-1


def _tolerance(example: Example) -> float:
    """The tolerance of the least precise floating-point dtype in the model."""
    if example.output_steps is not None:
        # A value midway between two codes may round either way, which changes all later layers.
        return _COARSER_TOLERANCE
    dtypes = {"float64"}
    relax.analysis.post_order_visit(
        example.mod["main"], lambda expr: dtypes.add(dtype_of(expr)) if is_tensor(expr) else None
    )
    return max(_TOLERANCES.get(dtype, _COARSER_TOLERANCE) for dtype in dtypes if is_float(dtype))


def _relative_errors(actual: np.ndarray, expected: np.ndarray, step: float) -> np.ndarray:
    if not is_float(str(expected.dtype)) and not step:
        return np.where(actual == expected, 0, np.inf)
    # A zero point is no part of a quantized output's magnitude. The mean stands in for it.
    zero = 0 if is_float(str(expected.dtype)) else np.mean(expected)
    actual, expected = actual.astype("float64") - zero, expected.astype("float64") - zero
    finite = expected[np.isfinite(expected)]
    rms = np.sqrt(np.mean(finite**2)) if finite.size else 0
    with np.errstate(invalid="ignore", divide="ignore"):
        beyond_one_step = np.abs(actual - expected) - 1.001 * step
        errors = beyond_one_step / (np.abs(expected) + rms)
    same = (actual == expected) | (beyond_one_step <= 0) | (np.isnan(actual) & np.isnan(expected))
    return np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))


def compare(outputs: list[np.ndarray], example: Example) -> str:
    """Return a line on how close the outputs are, or raise if an element is out of tolerance."""
    tolerance, worst, steps = _tolerance(example), 0.0, example.output_steps
    for number, (actual, expected) in enumerate(zip(outputs, example.expected, strict=True)):
        mismatch = f"output {number} does not match {example.reference}"
        if actual.shape != expected.shape:
            raise ValueError(f"{mismatch}: its shape is {actual.shape}, not {expected.shape}")
        errors = _relative_errors(actual, expected, steps[number] if steps else 0)
        if wrong := np.count_nonzero(errors > tolerance):
            at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
            raise ValueError(
                f"{mismatch} in {wrong} of {errors.size} elements: "
                f"at {list(at)} it is {actual[at]}, not {expected[at]}"
            )
        worst = max(worst, errors.max(initial=0))
    why = "" if steps is None else " for a quantized model"
    return f"Matches {example.reference}: largest error {worst:.1e}, tolerance {tolerance:.0e}{why}"
