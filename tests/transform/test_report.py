"""The operations of a report, and the names of its sizes."""

import tvm
from tvm import relax

from relax_blas import explain
from support.graphs import module_of
from support.values import op


def test_one_operation_for_each_launch_or_declined_candidate():
    def build(g):
        x = g.tensor([4, 8])
        gate, up = (x @ g.weight(8, 16, "float32") for _ in range(2))
        return g.linear(4, 4, 4, "int8"), gate.activate("silu") * up @ g.weight(16, 8, "float32")

    report = explain(module_of(build), "llvm")
    assert [
        (o.kind, len(o.variables), o.backend, o.fused, o.reason) for o in report.operations
    ] == [
        ("gemm", 2, "cblas", ("silu", "gate"), None),
        ("gemm", 1, None, (), "no backend writes int8"),
        ("gemm", 1, "cblas", (), None),
        ("fusion", 1, "tir", ("permute_dims",), None),
    ]
    named = [name for operation in report.operations[:3] for name in operation.variables]
    assert named == [entry.variable for entry in report.entries]


def test_a_size_has_the_models_name_in_every_row():
    def build(g):
        x = g.tensor(["batch", "length", 8]) @ g.weight(8, 8, "float32")
        return x @ x.T, g.tensor(["length", 8]) @ g.tensor([8, "batch"])

    assert [
        entry.shape for entry in explain(module_of(build, batch=2, length=3), "llvm").entries
    ] == [
        "batch*length x 8 x 8",
        "batch x length x length x 8",
        "length x batch x 8",
    ]


def test_derived_sizes_and_two_sizes_of_one_name():
    n, other = (tvm.tirx.Var("n", "int64") for _ in range(2))
    shapes = [n, 4], [other, 4], [4, 4]
    x, y, w = (relax.Var("x", relax.TensorType(shape, "float32")) for shape in shapes)
    builder = relax.BlockBuilder()
    with builder.function("main", [x, y, w]):
        builder.emit_func_output([op.matmul(y, w), op.matmul(op.concat([x, y]), w)])
    shown = [entry.shape for entry in explain(builder.get(), "llvm").entries]
    assert shown == ["n x 4 x 4", "(n' + n) x 4 x 4"]
