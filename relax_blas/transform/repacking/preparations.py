"""What is computed from weights alone, and so only once."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from ...ir.queries import is_constant
from ...target_libs import stock_pipeline
from ..lowering import lower


@dataclass(frozen=True)
class Preparation:
    """`main` of `module` computes the parameter `result` from these weights and constants."""

    result: relax.Var
    sources: tuple[relax.Expr, ...]
    module: tvm.IRModule


class Evaluator:
    """Runs preparations on the CPU. Identical layers share a build."""

    def __init__(self) -> None:
        self._built: dict[int, Callable[..., tvm.runtime.Tensor]] = {}

    def __call__(
        self, preparation: Preparation, given: Mapping[relax.Var, np.ndarray] | None = None
    ) -> tvm.runtime.Tensor:
        if (key := tvm_ffi.structural_hash(preparation.module)) not in self._built:
            with tvm.target.Target("llvm") as target:
                lowered = lower(preparation.module, target)
                built = tvm.compile(lowered, target, relax_pipeline=stock_pipeline(target))
            self._built[key] = relax.VirtualMachine(built, tvm.cpu(), "naive")["main"]
        sources, arrays = preparation.sources, given or {}
        tensors = (x.value if is_constant(x) else tvm.runtime.tensor(arrays[x]) for x in sources)
        return self._built[key](*tensors)
