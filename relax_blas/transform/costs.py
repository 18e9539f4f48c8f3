"""The cost by which the plan compares ways to compute a region of the graph."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from tvm import relax

from ..descriptions.sizes import volume
from ..ir.queries import dtype_of, values_read
from ..matching.graph import Graph
from ..matching.match import Match

# Stands for each symbolic size.
_TYPICAL_SIZE = 512


class Cost(NamedTuple):
    """Ordered as a tuple, so a choice holds for any device and for small tensors as for large."""

    launches: int
    # Written to memory by one kernel, or read from it by another.
    bytes: int


class _Kernel(NamedTuple):
    """`match` is an index, or None for a kernel of TVM's. `root` tells a match's kernels apart."""

    match: int | None
    root: int


# Whatever computes the region's inputs, or needs its results.
_OUTSIDE = _Kernel(-1, -1)


class CostModel:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._bytes = cache(self._bytes_of)
        self._reads = cache(lambda var: values_read(graph.values[var]))
        # Whether a binding needs no kernel, wherever it is placed.
        self.is_free = cache(graph.keeps_order)

    def _bytes_of(self, var: relax.Var) -> int:
        if (shape := self._graph.shape(var)) is None:
            return 0
        elements, bits = volume(shape), re.search(r"\d+", dtype_of(var))
        count = elements.factor * _TYPICAL_SIZE ** len(elements.symbols)
        return count * (int(bits[0]) if bits else 8) // 8

    def estimate(
        self, region: Collection[relax.Var], chosen: Sequence[Match], rivals: Sequence[Match] = ()
    ) -> Cost:
        """The cost of `region`, if each of the `chosen` matches is one launch.

        The `rivals` take what they can of the rest, and each chain that is left is a fusion. A part
        of a rival that is cut off from the others is a launch of its own.
        """
        graph, matches = self._graph, [*chosen, *rivals]
        owners = {var: i for i, x in reversed(list(enumerate(matches))) for var in x.computed}
        launches, moved = {_Kernel(index, -1) for index in range(len(chosen))}, 0
        # For each tensor, the kernels that evaluate each of its users in the region. There may be
        # several for one user, as a view or a cast is inlined into all that read it.
        uses: dict[relax.Var, list[set[_Kernel]]] = defaultdict(list)

        def inlines(kernel: _Kernel, var: relax.Var) -> bool:
            is_match = kernel.match is not None and kernel != _OUTSIDE
            return self.is_free(var) or (is_match and var in matches[kernel.match or 0].bindings)

        for var in sorted(region, key=graph.position.__getitem__, reverse=True):
            inside, owner = uses.pop(var, []), owners.get(var)
            readers = set[_Kernel]().union(*inside)
            if not inside or len(inside) < len(graph.users[var]) or not graph.is_internal(var):
                readers.add(_OUTSIDE)
            if owner is not None and owner < len(chosen):
                kernels = {_Kernel(owner, -1)}
            elif (kernels := {kernel for kernel in readers if inlines(kernel, var)}) != readers:
                joined = (kernel for kernel in readers if kernel.match == owner)
                kernels.add(min(joined, default=_Kernel(owner, graph.position[var])))
            launches |= kernels - {_OUTSIDE}
            if others := readers - kernels:
                moved += (1 + len(others)) * self._bytes(var)
            for read in self._reads(var):
                uses[read].append(kernels)
        for var, inside in uses.items():  # The region's inputs are left.
            moved += len(set[_Kernel]().union(*inside) - {_OUTSIDE}) * self._bytes(var)
        return Cost(len(launches), moved)
