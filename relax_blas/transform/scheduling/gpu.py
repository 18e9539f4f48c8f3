"""Gives each of a GPU's threads several elements of a large elementwise kernel.

TVM gives it one, which keeps few loads in flight: a bf16 kernel then reaches a third of the
memory's bandwidth.
"""

import math
from collections.abc import Sequence
from typing import Any

import tvm

from ... import tir

AFTER = "FuseTIR"
# With fewer elements, one thread for each is resident at once.
_LEAST_ELEMENTS = 1 << 19
_THREADS, _PER_THREAD = 256, 8


def schedule(mod: tvm.IRModule, _target: tvm.target.Target) -> tvm.IRModule:
    for name, function in list(mod.functions_items()):
        if tir.is_kernel(function):
            mod[name] = _scheduled(function).with_attrs(tir.OPAQUE)
    return mod


def is_large(shape: Sequence[Any]) -> bool:
    return all(map(tir.is_static, shape)) and math.prod(map(int, shape)) >= _LEAST_ELEMENTS


def _scheduled(kernel: tir.Kernel) -> tir.Kernel:
    last = kernel.params[-1] if kernel.params else None
    loop = tir.inlined_loop(kernel) if is_large(getattr(last, "shape", [None])) else None
    if loop and is_large(loop.extents):
        return tir.coarsened(kernel, loop, _THREADS, _PER_THREAD)
    return kernel
