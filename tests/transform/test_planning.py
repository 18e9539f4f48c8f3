"""The plan places each contested operator by its cost, whatever the order of the finders."""

from dataclasses import dataclass
from unittest import mock

import pytest
from tvm import relax

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.backends.base import Priority
from relax_blas.descriptions.signature import Description, Precision
from relax_blas.descriptions.sizes import ONE
from relax_blas.host.devices import device_of
from relax_blas.ir.queries import op_name
from relax_blas.matching.finders import FINDERS
from relax_blas.matching.graph import Graph
from relax_blas.matching.match import Finder, Match, Part
from relax_blas.matching.signatures import Numbering
from relax_blas.transform.planning import Planner
from support import graphs
from support.cases.rows import F16, F32, heads, norm, softmax, wide_norm
from support.functions import candidates, operators
from support.graphs import as_list, module_of
from support.platforms import cuda_target
from support.values import Value


def widened(g):
    return g.linear(8, 32, 16, F16).astype(F32)


def cast_for_a_norm(g):
    return norm(widened(g))


def cast_for_a_softmax(g):
    return softmax(widened(g))


def residual_that_is_also_a_result(g):
    total = g.linear(8, 32, 16) + g.tensor([8, 32])
    return norm(total), total


def scaled_residual(g):
    """In the matmul's epilogue, the sum would leave the product a kernel of its own."""
    return norm(g.tensor([8, 32]) * g.tensor([32]) + g.linear(8, 32, 16))


def sum_before_one_of_two_norms_of_heads(g):
    queries, keys, shift = (heads(g, 2, 64) for _ in range(3))
    return wide_norm(queries, centre=False), wide_norm(keys + shift, centre=False)


def spelled_out_attention(g):
    q, k, v = (g.tensor([2, 8, 16]) for _ in range(3))
    return softmax(q @ k.T * 0.25) @ v


PLANS = {
    cast_for_a_norm: ["gemm", "rows layer_norm cast"],
    cast_for_a_softmax: ["gemm", "rows softmax cast"],
    residual_that_is_also_a_result: ["gemm residual", "rows layer_norm"],
    scaled_residual: ["gemm", "rows scale residual layer_norm"],
    sum_before_one_of_two_norms_of_heads: ["rows rms_norm", "rows residual rms_norm"],
    spelled_out_attention: ["attention softmax"],
}
each_graph = pytest.mark.parametrize("build", PLANS, ids=lambda build: build.__name__)


def launches(report):
    return [" ".join([each.kind, *each.fused]) for each in candidates(report)]


@each_graph
def test_each_operator_goes_where_it_costs_least(cpu, build):
    graph = graphs.Graph(b=1, s=3)
    outputs = as_list(build(graph))
    mod = graph.module(outputs)
    assert launches(cpu.explain(mod)) == PLANS[build]
    offloaded = cpu.offload(mod)
    assert operators(offloaded) == ["call_dps_packed"] * len(PLANS[build])
    cpu.verify(cpu.load(offloaded), graph, outputs)


@each_graph
def test_neither_the_finders_order_nor_their_precedence_outweighs_the_cost(cpu, build, monkeypatch):
    mod = module_of(build, b=1, s=3)
    with mock.patch.dict(FINDERS, dict(reversed(FINDERS.items())), clear=True):
        assert launches(cpu.explain(mod)) == PLANS[build]
    for finder in FINDERS.values():
        monkeypatch.setattr(finder, "precedence", -finder.precedence)
    assert launches(cpu.explain(mod)) == PLANS[build]


def test_precedence_breaks_a_tie(cpu, monkeypatch):
    mod = module_of(lambda g: norm(g.linear(8, 32, 16) + g.tensor([8, 32])))
    assert launches(cpu.explain(mod)) == ["gemm residual", "rows layer_norm"]
    monkeypatch.setattr(FINDERS["gemm"], "precedence", 0)
    assert launches(cpu.explain(mod)) == ["gemm", "rows residual layer_norm"]


def test_a_cast_that_is_also_a_result_stays_in_the_epilogue(cpu):
    mod = module_of(lambda g: (wide := widened(g), norm(wide)))
    assert launches(cpu.explain(mod)) == ["gemm cast", "rows layer_norm"]


def test_a_norm_that_is_left_to_tvm_still_gets_its_cast():
    matmul, rows = candidates(
        relax_blas.explain(module_of(cast_for_a_norm), cuda_target(), ["cublas"])
    )
    assert (matmul.backend, matmul.fused, rows.backend) == ("cublas", (), None)


@dataclass(frozen=True)
class Total(Description):
    kind = "total"

    def operands(self):
        return iter(())

    def features(self):
        return set()


class TotalFinder(Finder):
    """A sum, with the cast before it if it can have that."""

    kind, operators = Total.kind, ("sum",)

    def alone(self, var):
        source, computed = self.graph.values[var].args[0], (var,)
        if op_name(cast := self.graph.producer(source)) == "astype":
            source, computed = cast.args[0], (source, var)
        total = Total(Numbering(self.graph, [source]).signature([var]), (), ONE)
        parts = (Part(var, (), (), ()),)
        return iter([[Match(total, parts, (source,), (var,), computed, frozenset(computed))]])


@pytest.mark.parametrize(
    ("own", "cast", "expected"),
    [
        (F16, F32, [["matmul"], ["astype", "sum"]]),
        (F32, F16, [["matmul", "astype"], ["sum"]]),
    ],
)
def test_a_new_kind_gets_a_cast_only_if_that_moves_fewer_bytes(cpu, own, cast, expected):
    def build(g):
        x = g.linear(8, 32, 16, own).astype(cast)
        return Value(g, relax.op.sum(x.expr), x.exact.sum())

    graph = Graph(module_of(build)["main"].body.blocks[0].bindings)
    totals = mock.Mock(**{"check.return_value": None, "priority.return_value": Priority.LIBRARY})
    backend = BACKENDS["cblas"]
    with (
        mock.patch.dict(FINDERS, total=TotalFinder),
        mock.patch.dict(backend.implementations, total=totals),
    ):
        plan = list(Planner([backend], device_of(cpu.target), Precision()).plan(graph))
    computed = ([op_name(graph.values[var]) for var in each.match.computed] for each in plan)
    assert [list(filter(None, names)) for names in computed] == expected
