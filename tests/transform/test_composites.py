"""A composite survives TVM's passes, and is right both offloaded and under TVM alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
from scipy import special
from tvm import relax
from tvm.relax import transform
from tvm.relax.dpl import is_op, wildcard

import relax_blas
from relax_blas.ir.attention import AttentionComposite
from relax_blas.ir.builder import Builder
from relax_blas.ir.composites import is_composite
from support.functions import assert_near, candidates, exactly, normal, run, without_libs
from support.models import Function
from support.platforms import cuda_target, modules_of_kind

CPU = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})
ARRAYS = normal("float32", x=(2, 4, 9, 8), k=(2, 2, 7, 8), bias=(7,))
ARRAYS["keep"] = np.array([[True] * 6 + [False], [False] * 7])[:, None, None]
MATMULS = [("other.matmul", is_op("relax.matmul")(wildcard(), wildcard()))]


def model(layers=1):
    """The queries are every other position, so their number is a formula in a symbol."""
    sizes = {9: tvm.tirx.Var("length", "int64"), 7: tvm.tirx.Var("keys", "int64")}
    x, k, bias, keep = parameters = [
        relax.Var(name, relax.TensorType([sizes.get(n, n) for n in a.shape], str(a.dtype)))
        for name, a in ARRAYS.items()
    ]
    blocks = relax.BlockBuilder()
    composite = AttentionComposite(scale=0.5, cap=4.0, causal="BottomRight", window=3)
    with blocks.function("main", parameters):
        with blocks.dataflow():
            x = blocks.emit(relax.op.strided_slice(x, [2], [0], [sizes[9]], [2], True))
            for _ in range(layers):
                x = blocks.emit(composite.call(Builder(blocks), [x, k, k, bias, keep]))
            result = blocks.emit_output(relax.Tuple([x]))
        blocks.emit_func_output(result)
    return blocks.get()


def expected():
    x, k, bias, keep = exactly(ARRAYS).values()
    k = k.repeat(2, 1)
    scores = 4 * np.tanh(x[:, :, ::2] @ k.swapaxes(2, 3) * 0.5 / 4) + bias
    age = np.arange(5)[:, None] + 2 - np.arange(7)
    with np.errstate(invalid="ignore"):
        weights = special.softmax(
            np.where((age >= 0) & (age < 3) & (keep > 0), scores, -np.inf), -1
        )
    return {"y": np.nan_to_num(weights) @ k}


def composites(mod):
    return [name for name, function in mod.functions_items() if is_composite(function)]


PASSES = {
    "none": lambda mod: mod,
    "zero pipeline": relax.get_pipeline("zero"),
    "DeadCodeElimination": transform.DeadCodeElimination(),
    "FoldConstant": transform.FoldConstant(),
    "LambdaLift": transform.LambdaLift(),
    "CanonicalizeBindings": transform.CanonicalizeBindings(),
    "ToNonDataflow": transform.ToNonDataflow(),
    "ConvertToDataflow": lambda mod: transform.ConvertToDataflow(1)(transform.ToNonDataflow()(mod)),
    "BindSymbolicVars": transform.BindSymbolicVars({"length": 9, "keys": 7}, "main"),
    "JSON": lambda mod: tvm.ir.load_json(tvm.ir.save_json(mod)),
}


@pytest.mark.parametrize("name", PASSES)
def test_it_survives_a_pass(name):
    mod = PASSES[name](model())
    assert len(composites(mod)) == 1
    (operation,) = candidates(relax_blas.explain(mod, CPU))
    assert (operation.backend, operation.fused) == ("cblas", ("cap", "bias", "mask", "softmax"))
    # The finder would also fuse the body, so check that it is the composite that was offloaded.
    assert len(composites(relax_blas.Partition(CPU)(mod))) == 1


@pytest.mark.parametrize("name", ["none", "zero pipeline"])
def test_it_is_right_with_and_without_us(name):
    mod = PASSES[name](model())
    for target in (CPU, without_libs(CPU)):
        assert_near(run(mod, target, ARRAYS), expected())


def test_layers_share_one_function_which_goes_once_it_is_offloaded():
    mod = model(layers=3)
    assert len(composites(mod)) == 1
    offloaded = relax_blas.Offload(CPU)(transform.LegalizeOps()(mod))
    assert composites(offloaded) == []
    assert not any("matmul" in name.name_hint for name in offloaded.get_global_vars())


def test_one_that_no_backend_accepts_is_inlined():
    options = cuda_target(), ["cublas"]
    report = relax_blas.explain(model(), *options)
    assert [entry.backend for entry in report.entries] == ["cublas"] * 2
    assert [x.reason for x in candidates(report) if x.kind == "attention"] == [
        "no backend that was named has attention"
    ]
    assert composites(relax_blas.Partition(*options)(model())) == []


def test_another_partitioner_keeps_what_it_took_from_the_body():
    mod = transform.FuseOpsByPattern(MATMULS, annotate_codegen=True)(model())
    assert composites(mod) == []
    assert relax_blas.explain(mod, CPU).entries == []
    assert relax_blas.Partition(CPU)(mod).script().count('"Codegen": "other"') == 2


def test_tvm_can_inline_it_for_a_pass_that_takes_only_main():
    mod = transform.InlinePrivateFunctions()(PASSES["BindSymbolicVars"](model()))
    mod = transform.FuseOpsByPattern(MATMULS)(mod)
    assert transform.MergeCompositeFunctions()(mod).script().count('"Codegen": "other"') == 2


def test_stock_tvm_reads_no_mask_in_a_matmuls_epilogue():
    """It would load two bools as two halves."""
    q, k = (torch.zeros(1, 2, length, 64).half() for length in (24, 8))
    model = Function(lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True))
    target = cuda_target(max_shared_memory_per_block=49152)
    compiled = tvm.compile(relax_blas.from_torch(model, (q, k)), target)
    source = modules_of_kind("cuda", compiled.mod)[0].inspect_source("cuda")
    assert "bool* __restrict__" in source and "*(ushort2*)" not in source
