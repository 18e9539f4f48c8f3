"""The passes, the pipelines and `explain`. The cases in support/cases cover what is matched."""

import inspect
import re

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax
from tvm.script import ir as I
from tvm.script import relax as R

from relax_blas import Offload, Partition, explain
from support.cases.fp8 import FP8_CASES, scaled
from support.cases.plain import CASES
from support.graphs import Graph, module_of
from support.platforms import cuda_target, modules_of_kind
from support.values import E4M3, E5M2, op

LLVM = tvm.target.Target("llvm")
SQUARE = R.Tensor((4, 4), "float32")
# Small integers, whose products are exact.
X, W = np.random.default_rng(0).integers(-4, 5, (2, 4, 4)).astype("float32")


def layer(g):
    return (g.linear(8, 16, 32) + g.tensor([16])).activate("relu")


def run(cpu, mod, *arrays, name="main"):
    assert "R.matmul(" not in mod.script()
    return cpu.load(mod)[name](*cpu.tensors(arrays))


def calls(function):
    """The operators and functions that it calls, in order."""
    values = [binding.value for block in function.body.blocks for binding in block.bindings]
    callees = [value.op for value in values if isinstance(value, relax.Call)]
    return [x.name if isinstance(x, tvm.ir.Op) else x.name_hint for x in callees]


@pytest.mark.parametrize(
    ("libs", "pipeline"),
    [(["cblas"], "default"), (["mkl", "cblas"], "default"), ([], "blas"), (["cblas"], "blas")],
)
def test_libs_or_the_pipeline_offloads(cpu, libs, pipeline):
    g = Graph()
    y = layer(g)
    target = tvm.target.Target({"kind": "llvm", "libs": libs})
    executable = tvm.compile(g.module([y]), target, relax_pipeline=pipeline)
    assert modules_of_kind("relax_blas", executable.mod)
    cpu.verify(relax.VirtualMachine(executable, cpu.device), g, y)


def test_libs_of_a_gpu_target_choose_the_backend():
    target = cuda_target(libs=["cublas", "thrust"])
    mod = module_of(lambda g: g.linear(8, 16, 32, "float16").activate("gelu"))
    with target:
        (module,) = relax.get_default_pipeline(target)(mod).attrs["external_mods"]
    assert module["get_symbol"]() == "cublas_matmul"


@pytest.mark.parametrize("libs", [[], ["thrust", "mkl"]])
@pytest.mark.parametrize("kind", ["llvm", "cuda"])
def test_other_libs_leave_tvms_pipeline_as_it_is(kind, libs):
    if kind == "llvm":
        target = tvm.target.Target({"kind": kind, "libs": libs})
        lookup, key = relax.get_pipeline, "default"
    else:
        lookup, key = relax.get_default_pipeline, (target := cuda_target(libs=libs))
    mod = module_of(layer)
    with target:
        assert tvm_ffi.structural_equal(lookup(key)(mod), inspect.unwrap(lookup)(key)(mod))


def test_libs_leave_other_named_pipelines_alone():
    with tvm.target.Target({"kind": "llvm", "libs": ["cblas"]}):
        assert "external_mods" not in relax.get_pipeline("zero")(module_of(layer)).attrs


def test_pipeline_passes_options_on():
    pipeline = relax.get_pipeline("blas", target=cuda_target(), backends=["cublas"], tf32=True)
    (module,) = pipeline(module_of(layer)).attrs["external_mods"]
    assert '"tf32": true' in module.inspect_source()


def test_partition_makes_standard_byoc_functions(cpu):
    g = Graph()
    y = layer(g)
    mod = g.module([y])
    before = mod.script()
    with LLVM:
        partitioned = Partition()(mod)
    assert mod.script() == before
    assert relax.analysis.check_well_formed(partitioned)
    function = partitioned["cblas_matmul_bias_relu"]
    assert function.attrs["Codegen"] == "cblas"
    assert '"Composite": "cblas.matmul_bias_relu"' in function.script()
    for finish in (relax.transform.RunCodegen(), Offload(LLVM)):
        cpu.verify(cpu.load(finish(partitioned)), g, y)


def test_several_and_private_functions(cpu):
    @I.ir_module
    class Module:
        @R.function(private=True)
        def inner(x: SQUARE, w: SQUARE):
            return R.matmul(x, w)

        @R.function
        def main(x: SQUARE, w: SQUARE):
            return R.matmul(Module.inner(x, w), R.permute_dims(w))

        @R.function
        def other(x: SQUARE, w: SQUARE):
            return R.matmul(w, x)

    assert sorted(e.function for e in cpu.explain(Module).entries) == ["inner", "main", "other"]
    mod = cpu.offload(Module)
    assert len(mod.attrs["external_mods"]) == 2
    assert np.array_equal(run(cpu, mod, X, W).numpy(), X @ W @ W.T)
    assert np.array_equal(run(cpu, mod, X, W, name="other").numpy(), W @ X)


@pytest.mark.parametrize("condition", [False, True])
def test_branches_outside_dataflow_blocks(cpu, condition):
    @R.function
    def main(x: SQUARE, w: SQUARE, condition: R.Tensor((), "bool")):
        y = R.matmul(x, w)
        z = R.nn.relu(y)
        if condition:  # noqa: SIM108
            result = R.matmul(y, w) + x
        else:
            result = R.matmul(z, R.permute_dims(w))
        return result

    mod = cpu.offload(tvm.IRModule({"main": main}))
    expected = X @ W @ W + X if condition else np.maximum(X @ W, 0) @ W.T
    assert np.array_equal(run(cpu, mod, X, W, np.array(condition)).numpy(), expected)


def test_local_function(cpu):
    @R.function
    def main(x: SQUARE, w: SQUARE):
        y = R.matmul(x, w)

        @R.function
        def local(v: SQUARE) -> SQUARE:
            return R.matmul(v, y)

        return local(R.nn.relu(y))

    mod = relax.transform.LambdaLift()(cpu.offload(tvm.IRModule({"main": main})))
    assert np.array_equal(run(cpu, mod, X, W).numpy(), np.maximum(X @ W, 0) @ (X @ W))


@pytest.mark.parametrize("pure", [False, True])
def test_matmul_is_not_moved_past_a_write_to_its_operand(cpu, pure):
    def clear(tensor):
        return tensor.copyfrom(np.zeros_like(X))

    tvm.register_global_func("test.clear", clear, override=True)
    x, w, builder = relax.Var("x", SQUARE), relax.Var("w", SQUARE), relax.BlockBuilder()
    with builder.function("main", [x, w], pure=pure):
        y = builder.emit(op.matmul(x, w))
        if pure:
            write = op.call_inplace_packed("test.clear", x, inplace_indices=0, ty_args=SQUARE)
        else:
            write = R.call_packed("test.clear", x, ty_args=SQUARE)
        builder.emit_func_output(op.add(y, builder.emit(write)))
    assert np.array_equal(run(cpu, cpu.offload(builder.get()), X, W).numpy(), X @ W)


def test_matmul_whose_result_is_unused(cpu):
    @R.function
    def main(x: SQUARE, w: SQUARE):
        with R.dataflow():
            _unused = R.matmul(x, R.permute_dims(w))
            y = R.matmul(w, w)
            R.output(y)
        return y

    assert np.array_equal(run(cpu, cpu.offload(tvm.IRModule({"main": main})), X, W).numpy(), W @ W)


@pytest.mark.parametrize(
    ("left", "reason"),
    [
        (relax.TensorType(dtype="float32", ndim=2), "shape of an operand .* is unknown"),
        (relax.TensorType(dtype="float32"), "shape of an operand .* is unknown"),
        (relax.TensorType([4, 4], None), "dtype of an operand is unknown"),
        (relax.TensorType([4, tvm.tirx.Var("k", "int64")], "float32"), "cannot be proved equal"),
    ],
)
def test_unknown_type_is_declined(left, reason):
    x, w, builder = relax.Var("x", left), relax.Var("w", SQUARE), relax.BlockBuilder()
    with builder.function("main", [x, w]):
        builder.emit_func_output(op.matmul(x, w))
    mod = builder.get()
    (entry,) = explain(mod, LLVM).entries
    assert entry.backend is None
    assert re.search(reason, entry.reason)
    assert tvm_ffi.structural_equal(Offload(LLVM)(mod), mod)


def test_sizes_from_match_cast(cpu):
    """The second matmul shares `x`, but cannot run before the size `n` exists."""
    m, n = (tvm.tirx.Var(name, "int64") for name in "mn")
    x, size = (relax.Var(name, relax.TensorType(dtype="float32", ndim=2)) for name in "xs")
    w, builder = relax.Var("w", SQUARE), relax.BlockBuilder()
    with builder.function("main", [x, w, size]):
        known = builder.match_cast(x, relax.TensorType([m, 4], "float32"))
        first = builder.emit(op.matmul(known, w))
        builder.match_cast(size, relax.TensorType([n, 4], "float32"))
        columns = op.strided_slice(w, [1], [0], [n], assume_inbound=True)
        builder.emit_func_output([first, op.matmul(known, columns)])
    mod = cpu.offload(builder.get())
    assert relax.analysis.check_well_formed(mod)
    first, second = run(cpu, mod, X[:3], W, X[:2])
    assert np.array_equal(first.numpy(), X[:3] @ W)
    assert np.array_equal(second.numpy(), X[:3] @ W[:, :2])


def test_matmuls_on_several_devices():
    places = [relax.VDevice(LLVM, 0), relax.VDevice(LLVM, 1), relax.VDevice(cuda_target(), 0)]
    xs = [relax.Var("x", relax.TensorType([4, 4], "float32", place)) for place in places]
    builder = relax.BlockBuilder(tvm.IRModule(global_infos={"vdevice": places}))
    with builder.function("main", xs):
        builder.emit_func_output([op.matmul(x, x) for x in xs])
    reasons = [entry.reason for entry in explain(builder.get(), LLVM).entries]
    assert reasons == [None, None, "it is placed on a cuda device"]


def test_second_offload_changes_nothing(cpu):
    once = cpu.offload(module_of(layer))
    assert cpu.offload(once).script() == once.script()
    assert len(cpu.offload(once).attrs["external_mods"]) == 1


def test_offload_of_a_function_added_later(cpu):
    @R.function
    def first(x: SQUARE):
        return R.matmul(x, R.const(W))

    @R.function
    def later(x: R.Tensor((2, 4), "float32")):
        return R.matmul(x, R.const(X))

    mod = cpu.offload(tvm.IRModule({"first": first}))
    mod["later"] = later
    mod = cpu.offload(mod)
    assert np.array_equal(run(cpu, mod, X, name="first").numpy(), X @ W)
    assert np.array_equal(run(cpu, mod, W[:2], name="later").numpy(), W[:2] @ X)


@pytest.mark.parametrize("constant", [False, True])
def test_identical_layers_share_one_function(cpu, constant):
    g = Graph(m=3)
    y = g.tensor(["m", 8])
    for factor in (2, 2, 2, 3, 2):
        y = y @ g.weight(8, 8, "float32", constant=constant) * factor
    mod = cpu.offload(g.module([y]))
    assert len(mod.attrs["external_mods"]) == 2
    cpu.verify(cpu.load(mod), g, y)


@pytest.mark.parametrize("constant", [False, True])
@pytest.mark.parametrize("backend", ["cblas", "cublas", "cutlass"])
def test_no_weight_is_transposed_or_broadcast_at_run_time(backend, constant):
    def build(g):
        w = g.weight(16, 8, "float16", constant=constant)
        return g.tensor(["b", 5, 16], "float16") @ w.broadcast("b", 16, 8), (
            g.tensor([6, 16], "float16") @ w
        )

    mod = Partition(LLVM if backend == "cblas" else cuda_target(), [backend])(module_of(build, b=3))
    assert [name.partition("_")[0] for name in calls(mod["main"])] == [backend, backend]


def test_absorbed_producer_stays_for_its_other_user(cpu):
    g = Graph()
    w = g.weight(16, 8, "float32")
    outputs = g.tensor([4, 16]) @ w, w.activate("relu")
    names = calls(Partition(LLVM)(g.module(outputs))["main"])
    assert names == ["relax.permute_dims", "cblas_matmul", "relax.nn.relu"]
    cpu.check(g, outputs)


def _fp8(mode, **options):
    return lambda g: scaled(g, mode, m=16, **options)


@pytest.mark.parametrize(
    ("arch", "build", "reason"),
    [
        ("sm_75", lambda g: g.linear(8, 8, 8, "bfloat16"), "no bf16 on sm_75"),
        ("sm_80", _fp8("tensor"), "no e4m3 on sm_80"),
        ("sm_90a", _fp8("tensor", dtypes=(E5M2, E5M2)), "e5m2 by e5m2"),
        ("sm_90a", FP8_CASES["untransposed"].build, "K-major"),
        ("sm_90a", FP8_CASES["K of 60"].build, "multiples of 16"),
        ("sm_90a", CASES["int8 into int8"].build, "no backend writes int8"),
        ("sm_110", _fp8("tensor", dtypes=(E4M3, E5M2)), "no e5m2 on sm_110"),
    ],
)
def test_what_cublas_would_refuse_is_declined(arch, build, reason):
    mod = module_of(build)
    (entry,) = explain(mod, cuda_target(arch), ["cublas"]).entries
    assert entry.backend is None
    assert reason in entry.reason
    target = cuda_target(arch)
    assert Partition(target, ["cublas"])(mod).script() == mod.script()
    assert "external_mods" not in Offload(target, ["cublas"])(mod).attrs


@pytest.mark.parametrize("arch", [89, 90, 100, 103, 110, 120, 121])
@pytest.mark.parametrize("mode", ["tensor", "vector"])
def test_fp8_bmm_on_each_architecture(arch, mode):
    (entry,) = explain(module_of(_fp8(mode, batch=(2,))), cuda_target(f"sm_{arch}")).entries
    assert entry.backend == "cublas" or (arch, entry.backend) == (90, "cutlass")
    assert (entry.dtypes, entry.fused) == ("e4m3fn -> bf16", ("scale", "cast"))


def test_row_scales_are_not_given_to_a_cublas_that_lacks_them():
    def plan(arch):
        mod = Offload(cuda_target(arch), ["cublas"])(module_of(_fp8("vector")))
        return mod.attrs["external_mods"][0].inspect_source()

    assert '"vector_scales": true' in plan("sm_90a")
    assert "vector_scales" not in plan("sm_120")


def test_explain_prints_a_table():
    def build(g):
        y = g.tensor(["b", 8, 32], "float16") @ g.tensor(["b", 32, 16], "float16")
        y = (y + g.tensor([16], "float16")).activate("gelu")
        return y, g.linear(4, 4, 4, "int8")

    report = explain(module_of(build, b=2), cuda_target(), ["cublas"])
    assert str(report).splitlines() == [
        "matmul   batch x M x N x K  dtypes      backend   fused  remarks",
        "main.v0  b x 8 x 16 x 32    f16 -> f16  cublas    bias   "
        "cublas: its GELU is the tanh approximation",
        "main.y1  ?                  i8 -> i8    declined         no backend writes int8",
        "1 of 2 matmuls offloaded",
    ]
    assert report._repr_html_().count("<tr>") == 3
    assert "<td>f16 -&gt; f16</td>" in report._repr_html_()
    assert str(explain(tvm.IRModule(), LLVM)) == "0 of 0 matmuls offloaded"


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((), ValueError, "no target: pass one, or run inside `with target:`"),
        ((["cblas"],), TypeError, "target must be a Target, not list"),
        ((tvm.IRModule(),), TypeError, "target must be a Target, not IRModule"),
        (("llvm", ["mkl"]), ValueError, 'no backend "mkl"; choose from cublas'),
        (("llvm", "cublas"), ValueError, "cublas backend needs a cuda target, not llvm"),
        (({"kind": "llvm", "libs": ["cutlass"]},), ValueError, "needs a cuda target"),
        (("c",), ValueError, "no backend runs on c targets"),
    ],
)
def test_bad_arguments(arguments, error, message):
    mod = module_of(layer)
    for attempt in (lambda: Offload(*arguments)(mod), lambda: explain(mod, *arguments)):
        with pytest.raises(error, match=message):
            attempt()


def test_explain_wants_a_module():
    with pytest.raises(TypeError, match="expected an IRModule, but got Function"):
        explain(module_of(layer)["main"], LLVM)
