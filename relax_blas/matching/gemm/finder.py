"""Offers the ways to offload a matmul, alone or with others, the one that absorbs most first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from tvm import relax

from ...descriptions.dtypes import READABLE
from ...descriptions.expressions import HELD, INPUT
from ...descriptions.gemm import Gemm, Product, label
from ...descriptions.signature import Description
from ...descriptions.sizes import Size
from ...ir.queries import dtype_of, op_name
from ..match import Finder, Match, Part
from .consumers import Link, bindings_in, follow, prefixes
from .describe import FusedMatmul, describe
from .operands import Matmul, Side, read_matmul
from .partitions import partitions_of
from .reader import Readings
from .routing import by_expert

_MAX_PRODUCTS = 4
# How far ahead to look for matmuls that share an input, which keeps matching linear.
_MAX_SIBLINGS = 8


class GemmFinder(Finder):
    kind = Gemm.kind
    precedence = 2
    operators = ("matmul",)
    label = "matmul"

    @cached_property
    def _next_sharing(self) -> dict[relax.Var, list[relax.Var]]:
        """For each matmul, the next few that read the same tensor."""
        readers = defaultdict(list)
        for var in self.anchors():
            if isinstance(site := read_matmul(self.graph, var), Matmul):
                readers[site.readings[0][0].term.source].append(var)
        groups = readers.values()
        return {x: xs[i + 1 : i + _MAX_SIBLINGS] for xs in groups for i, x in enumerate(xs)}

    def alone(self, var: relax.Var) -> Iterator[list[Match]] | str:
        site = read_matmul(self.graph, var)
        return site if isinstance(site, str) else self._readings(site)

    def _readings(self, site: Matmul) -> Iterator[list[Match]]:
        for reading in range(len(site.readings)):
            stem = _stem(site, reading)
            matches = list(self._partitioned(stem))
            matches += [m for branch in self._prefixes(stem) for m in self._matches([branch])]
            yield matches
            bare = matches[-1].description if matches else None
            # A later reading would upcast both FP8 operands, and so hide why the matmul is slow.
            if (
                self._parameters is None
                and isinstance(bare, Gemm)
                and bare.is_fp8
                and not bare.scaling
            ):
                return

    def together(self, var: relax.Var, accepts: Callable[[Description], bool]) -> Match | None:
        """A gated pair or parallel products that start with this matmul and share its input."""
        if isinstance(site := read_matmul(self.graph, var), str):
            return None
        siblings = self._siblings(site)
        for sibling in siblings:
            for pair in self._gated_pairs(_stem(site), _stem(sibling)):
                for match in self._matches(pair):
                    if accepts(match.description):
                        return match
        return self._widest([site, *siblings], accepts) if siblings else None

    def _widest(self, sites: list[Matmul], accepts: Callable[[Description], bool]) -> Match | None:
        """A GPU's parallel products share one epilogue, which must load the scales that differ."""
        match = self._parallel(sites, accepts)
        is_whole = match is not None and len(match.parts) == len(sites)
        if is_whole or len(set(map(self._constants, sites))) == 1:
            return match
        other = GemmFinder(self.graph.without_scalars(), self._parameters)
        again = (read_matmul(other.graph, site.var) for site in sites)
        loading = other._parallel([x for x in again if isinstance(x, Matmul)], accepts)
        return max(filter(None, (match, loading)), key=lambda x: len(x.parts), default=None)

    def _constants(self, site: Matmul) -> tuple[float | None, ...]:
        epilogue = self._prefixes(_stem(site))[0].function
        return tuple(x.value for x in epilogue.nodes if x.op == "constant")

    def _consumers(self, branch: FusedMatmul) -> list[Link]:
        links = follow(self.graph, branch.end, branch.site.frame, branch.site.accumulator)[1:]
        if not (routes := branch.b.term.routes):
            return links

        def of_experts(terms: Readings) -> Readings:
            return tuple(by_expert(self.graph, term, routes) for term in terms)

        return [replace(x, function=x.function.with_operands(of_experts)) for x in links]

    def _prefixes(self, stem: FusedMatmul) -> list[FusedMatmul]:
        """`stem` with ever fewer of its consumers."""
        chain = [*stem.chain, *self._consumers(stem)]
        return [replace(stem, chain=x) for x in prefixes(self.graph, chain, len(stem.chain))]

    def _matches(self, branches: list[FusedMatmul]) -> Iterator[Match]:
        uncast = [replace(branch, uncast=True) for branch in branches]
        seen = None
        for variant in (branches, uncast):
            terms = [term for branch in variant for term in branch.terms()]
            dtypes = [term.dtype for term in terms]
            loads = (x for branch in variant for x in branch.epilogue.nodes if x.op == "load")
            if dtypes == seen or not all(x.operand and x.operand.dtype in READABLE for x in loads):
                continue
            seen = dtypes
            sources = list(dict.fromkeys(term.source for term in terms))
            bindings = _bindings(variant)
            if bindings.intersection(sources):  # A function cannot both take and compute a value.
                continue
            inputs = self.arguments(sources, bindings)
            match = _match(describe(self.graph, variant, inputs), variant, inputs)
            if self.graph.can_gather(bindings, match.place):
                yield match

    def _siblings(self, site: Matmul) -> list[Matmul]:
        found = []
        for var in self._next_sharing.get(site.var, ()):
            other = None if var in self.graph.claimed else read_matmul(self.graph, var)
            if isinstance(other, Matmul) and other.accumulator == site.accumulator:
                if _identity(*other.readings[0]) == _identity(*site.readings[0]):
                    found.append(other)
        return found

    def _gated_pairs(self, first: FusedMatmul, second: FusedMatmul) -> Iterator[list[FusedMatmul]]:
        """The two matmuls as a gated pair, if their consumers meet in a multiplication."""
        if first.site.frame != second.site.frame:
            return
        tails = [self._consumers(first), self._consumers(second)]
        places = [{link.end: index for index, link in enumerate(tail)} for tail in tails]
        joint = next((var for var in places[0] if var in places[1]), None)
        if joint is None or op_name(self.graph.values[joint]) != "multiply":
            return
        # In a longer link the factors may be other values than the two results.
        if any(
            tail[at[joint]].bindings != (joint,) for tail, at in zip(tails, places, strict=True)
        ):
            return
        held = [*first.chain, *tails[0][: places[0][joint]]]
        before = [*second.chain, *tails[1][: places[1][joint]]]
        gate = Link(joint, (joint,), INPUT.then("multiply", HELD))
        gated = [*before, gate, *tails[1][places[1][joint] + 1 :]]
        inner = set(bindings_in(held + gated))
        for chain in prefixes(self.graph, held + gated, len(held) + len(before) + 1):
            pair = [
                replace(first, chain=tuple(held), held=True),
                replace(second, chain=chain[len(held) :]),
            ]
            if inner.isdisjoint(term.source for branch in pair for term in branch.terms()):
                yield pair

    def _partitioned(self, stem: FusedMatmul) -> Iterator[Match]:
        """The matmul as a gated pair or as parallel products, if its result is split."""
        partitions = partitions_of(
            self.graph, replace(stem, chain=(*stem.chain, *self._consumers(stem)))
        )
        if len(partitions) == 2:
            for pair in self._gated_pairs(*partitions):
                yield from self._matches(pair)
        if not 0 < len(partitions) <= _MAX_PRODUCTS:
            return
        start = self.graph.position[stem.site.var]

        def is_ready(branch: FusedMatmul) -> bool:
            return all(self.graph.exists_before(term.source, start) for term in branch.terms())

        options = [list(filter(is_ready, self._prefixes(partition))) for partition in partitions]
        if all(options):
            longest, shortest = ([each[end] for each in options] for end in (0, -1))
            for branches in [longest, shortest][: 1 + any(len(each) > 1 for each in options)]:
                for match in self._matches(branches):
                    if all(self.graph.exists_before(x, start) for x in match.inputs):
                        yield match

    def _parallel(
        self, sites: list[Matmul], accepts: Callable[[Description], bool]
    ) -> Match | None:
        """The call takes the first matmul's place, so all its inputs must exist by then."""
        start = self.graph.position[sites[0].var]
        chosen = [self._prefixes(_stem(sites[0]))[0]]
        best = None
        for site in sites[1:]:
            branches = [*chosen, self._prefixes(_stem(site))[0]]
            computed = bindings_in(link for branch in branches for link in branch.chain)
            if len(branches) > _MAX_PRODUCTS or len(set(computed)) < len(computed):
                continue
            for match in self._matches(branches):
                if all(self.graph.exists_before(x, start) for x in match.inputs):
                    if accepts(match.description):
                        chosen, best = branches, match
                        break
        return best


def _stem(site: Matmul, reading: int = 0) -> FusedMatmul:
    return FusedMatmul(site, *site.readings[reading], (Link(site.var, (site.var,)),))


def _match(gemm: Gemm, branches: Sequence[FusedMatmul], inputs: Sequence[relax.Expr]) -> Match:
    outputs = tuple(branch.end for branch in branches if not branch.held)
    parts: dict[relax.Var, Part] = {}
    for branch, product in zip(branches, gemm.products, strict=True):
        var, n = branch.site.var, product.n
        fused = _fused(gemm, branch, product) + ("shared_input",) * (len(outputs) > 1)
        if earlier := parts.get(var):  # Another partition of this matmul.
            n = Size(earlier.sizes[-2].factor + n.factor)
            fused = tuple(dict.fromkeys(earlier.fused + fused))
        dtypes = branch.a.term.dtype, branch.b.term.dtype, dtype_of(branch.end)
        batch = () if gemm.routing else gemm.batch
        parts[var] = Part(var, (*batch, gemm.m, n, gemm.k), dtypes, fused)
    computed = tuple(dict.fromkeys(bindings_in(link for x in branches for link in x.chain)))
    bindings = frozenset(_bindings(branches))
    return Match(gemm, tuple(parts.values()), tuple(inputs), outputs, computed, bindings)


def _fused(gemm: Gemm, branch: FusedMatmul, product: Product) -> tuple[str, ...]:
    names = ["block_scale"] if gemm.a.scale or product.b.scale else []
    names = ["dequantize"] if gemm.is_weight_only else names
    names += ["routes"] * bool(gemm.routing)
    for x in product.epilogue.steps:
        is_bias = gemm.routing and x and x.other.operand and not x.other.operand.varies_by_row
        name = "bias" if is_bias and label(x) == "residual" else label(x)
        if name not in ("scale", "clip") or names[-1:] != [name]:
            names.append(name)
    if branch.held:
        names.append("gate")
    elif dtype_of(branch.end) != dtype_of(branch.site.var):
        names.append("cast")
    return tuple(names)


def _bindings(branches: Sequence[FusedMatmul]) -> set[relax.Var]:
    return {var for branch in branches for var in branch.bindings()}


def _identity(a: Side, b: Side) -> object:
    """Equal for matmuls that may share a launch."""
    terms = [a.term, *(each.term for each in a.all_blocks)]
    read = [(hash(term.source), term.dtype, term.view, term.origin) for term in terms]
    return read, a.repeats, b.term.routes
