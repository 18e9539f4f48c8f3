"""The cost by which the plan compares ways to compute a region of the graph."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from functools import cache
from typing import NamedTuple

from tvm import relax

from ..descriptions.sizes import volume
from ..matching.graph import Graph
from ..matching.match import Match
from ..ops.expressions import dtype_of, values_read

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

        The `rivals` take what they can of the rest, and TVM fuses each chain that is left. A part
        of a rival that is cut off from the others is a launch of its own.
        """
        graph, matches = self._graph, [*chosen, *rivals]
        owners = {var: i for i, x in reversed(list(enumerate(matches))) for var in x.computed}
        inputs = {read for var in region for read in self._reads(var)}.difference(region)
        # The kernels that evaluate each binding. A view or a cast may be inlined into several.
        kernels: dict[relax.Var, set[_Kernel]] = {}
        launches, moved = {_Kernel(index, -1) for index in range(len(chosen))}, 0

        def readers_of(var: relax.Var) -> set[_Kernel]:
            readers = set().union(*(kernels.get(user, {_OUTSIDE}) for user in graph.users[var]))
            return readers if readers and graph.is_internal(var) else readers | {_OUTSIDE}

        def inlines(kernel: _Kernel, var: relax.Var) -> bool:
            is_match = kernel.match is not None and kernel != _OUTSIDE
            return self.is_free(var) or (is_match and var in matches[kernel.match or 0].bindings)

        for var in sorted(region, key=graph.position.__getitem__, reverse=True):
            readers, owner = readers_of(var), owners.get(var)
            if owner is not None and owner < len(chosen):
                home, kernels[var] = _Kernel(owner, -1), set()
            else:
                kernels[var] = {kernel for kernel in readers if inlines(kernel, var)}
                if kernels[var] == readers:
                    continue
                joined = (kernel for kernel in readers if kernel.match == owner)
                home = min(joined, default=_Kernel(owner, graph.position[var]))
            launches.add(home)
            kernels[var].add(home)
            if others := readers - kernels[var]:
                moved += (1 + len(others)) * self._bytes(var)
        moved += sum(len(readers_of(var) - {_OUTSIDE}) * self._bytes(var) for var in inputs)
        return Cost(len(launches), moved)
