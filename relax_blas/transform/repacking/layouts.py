"""The layout that kernels read, and the way to it from any other: along K, two nibbles a byte."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from tvm import relax

from ...descriptions.dtypes import NIBBLES
from ...descriptions.sizes import ONE, ZERO, volume
from ...ir.builder import Builder
from ...ir.fp8_codes import reinterpret
from ...ir.queries import dtype_of, is_integer, shape_of
from ...ir.shapes import inverse_order
from ...matching.gemm.routing import ROUTE
from ...matching.graph import Graph
from ...matching.producers import Term
from ...ops.quantized import unpack_nibbles


def is_laid_out(term: Term, any_order: bool) -> bool:
    """Whether kernels read this right operand as it stands."""
    strides = term.view.strides()
    return bool(strides and (strides[-2] == ONE or (any_order and term.dtype not in NIBBLES)))


@dataclass(frozen=True)
class SourceLayout:
    """The source as `nest`, permuted by `order`, has the weight's elements in `shape`."""

    source_shape: tuple[int, ...]
    source_dtype: str
    nest: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, ...]
    code: str

    @staticmethod
    def of(term: Term, graph: Graph) -> SourceLayout | None:
        """If the weight has each element of its source once."""
        *batch, along_k, along_n = term.view.axes
        runs = []
        for size, stride in (run for axis in (*batch, along_n, along_k) for run in axis):
            if stride != ZERO and (by_route := stride.divided_by(ROUTE)):
                runs.append((term.routes.experts if term.routes else None, by_route.static))
            elif stride != ZERO:
                runs.append((size.static, stride.static))
        whole, k = volume(graph.shape(term.source) or ()).static, term.view.shape[-2].static
        if not whole or not k or term.view.offset != ZERO or not all(map(all, runs)):
            return None
        nested = sorted(runs, key=lambda run: -(run[1] or 0))
        nest = tuple(size or 0 for size, _ in nested)
        strides = [math.prod(nest[axis + 1 :]) for axis in range(len(nest))]
        if [stride for _, stride in nested] != strides or math.prod(nest) != whole:
            return None
        if whole % k or (term.dtype in NIBBLES and k % 2):
            return None
        source = tuple(shape_of(term.source)), dtype_of(term.source)
        return SourceLayout(
            *source, nest, tuple(map(nested.index, runs)), (whole // k, k), term.dtype
        )

    def pack(self, builder: Builder, x: relax.Expr) -> relax.Expr:
        is_fp8 = not is_integer(self.source_dtype)  # TVM's llvm kernels cannot move those.
        x = builder.emit(reinterpret(x, "uint8")) if is_fp8 else x
        x = builder.reshape(builder.permute(builder.reshape(x, self.nest), self.order), self.shape)
        if is_fp8:
            return builder.emit(reinterpret(x, self.source_dtype))
        if self.code not in NIBBLES:
            return builder.cast(x, "int8" if self.code == "int8" else "uint8")

        def pair(index: list[Any], x: Any) -> Any:
            low, high = (x(index[0], index[1] * 2 + i).astype("int32") & 15 for i in (0, 1))
            return (low | high << 4).astype("uint8")

        return builder.compute("pack", [self.shape[0], self.shape[1] // 2], pair, x)

    def unpack(self, builder: Builder, x: relax.Expr) -> relax.Expr:
        if self.code in NIBBLES:
            x = builder.emit(unpack_nibbles(x, signed=self.code == "int4"))
        x = builder.reshape(x, [self.nest[axis] for axis in self.order])
        x = builder.permute(x, inverse_order(self.order))
        return builder.cast(builder.reshape(x, self.source_shape), self.source_dtype)
