"""The CPU's target has only instructions that run here, and a library checks for its own."""

import re

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.target import codegen

import relax_blas
from relax_blas.cli import main
from relax_blas.transform.build_keys import build_key
from relax_blas.transform.cpu_features import with_cpu_check
from support.graphs import Graph

pytestmark = pytest.mark.skipif(
    "x86_64" not in codegen.llvm_get_system_triple(), reason="names x86 features"
)


@pytest.mark.parametrize("has_avx512", [False, True])
def test_a_feature_that_the_machine_hides_is_not_used(monkeypatch, has_avx512):
    features = {"avx2": True, "avx512f": has_avx512, "amx-tile": False}
    monkeypatch.setattr(codegen, "llvm_get_system_cpu", lambda: "znver4")
    monkeypatch.setattr(tvm, "get_global_func", lambda _: lambda: features)
    target = tvm.target.Target.from_device(tvm.cpu())
    monkeypatch.undo()
    assert target.attrs["mcpu"] == "znver4"
    assert list(target.attrs.get("mattr", ())) == ([] if has_avx512 else ["-avx512f"])

    x = tvm.te.placeholder([1024], "float32")
    squares = tvm.te.create_prim_func([x, tvm.te.compute([1024], lambda i: x[i] * x[i])])
    assembly = tvm.compile(squares, target).mod.inspect_source("asm")
    assert ("%zmm" in assembly) == has_avx512


def present():
    features = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    return {name: bool(has) for name, has in features.items()}


def foreign():
    """No CPU has both AVX-512 and XOP."""
    cpu = "bdver2" if present()["avx512f"] else "skylake-avx512"
    return tvm.target.Target({"kind": "llvm", "mcpu": cpu})


def squares():
    x, blocks = relax.Var("x", relax.TensorType([1024], "float32")), relax.BlockBuilder()
    with blocks.function("main", [x]):
        blocks.emit_func_output(x * x)
    return blocks.get()


def test_the_runtime_and_llvm_agree_on_what_this_cpu_has():
    require = tvm.get_global_func("relax_blas.require_cpu_features")
    load = tvm.get_global_func("ffi.Module.load_from_bytes.relax_blas_cpu_features")
    checked = {name: has for name, has in present().items() if require(name) is not None}
    assert {"avx2", "fma", "bmi2", "avx512f", "avx512vl", "avxvnni"} <= checked.keys()
    assert not {"aes", "rdrnd", "pku", "amx-tile", "xsaves", "sse2"} & checked.keys()
    for name, has in checked.items():
        if has:
            load(name.encode())
        else:
            with pytest.raises(RuntimeError, match=f"a CPU with {name}, which"):
                load(name.encode())


def product():
    graph = Graph()
    return graph.module([graph.linear(4, 4, 4)])


@pytest.mark.parametrize("make", [squares, product])
def test_a_library_for_another_cpu_says_so(make, tmp_path, capfd):
    executable, path = tvm.compile(make(), foreign(), relax_pipeline="blas"), tmp_path / "a.so"
    executable.export_library(str(path))
    words = "compiled for a CPU with .*(avx512f|xop).*, which this one lacks"
    with pytest.raises(RuntimeError, match=words):
        relax.VirtualMachine(executable, tvm.cpu())
    with pytest.raises(RuntimeError, match=words):
        tvm.runtime.load_module(str(path))
    assert main(["run", str(path)]) == 1
    assert re.fullmatch(f"relax-blas: .*{words}.*\n", capfd.readouterr().err)


def test_a_library_for_this_cpu_runs(tmp_path):
    target, x = tvm.target.Target.from_device(tvm.cpu()), np.arange(1024, dtype="float32")
    twice = relax_blas.Offload(target)(relax_blas.Offload(target)(squares()))
    assert len(twice.attrs["external_mods"]) == 1
    tvm.compile(twice, target).export_library(str(tmp_path / "a.so"))
    vm = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "a.so")), tvm.cpu())
    assert np.array_equal(vm["main"](tvm.runtime.tensor(x)).numpy(), x * x)


def test_the_host_of_a_gpu_is_checked_too():
    gpu = {"kind": "cuda", "arch": "sm_90"}
    targets = [tvm.target.Target(gpu, host) for host in (None, "llvm", foreign())]
    checked = ["external_mods" in with_cpu_check(squares(), each).attrs for each in targets]
    assert checked == [False, False, True]


def test_cpus_that_hide_different_features_share_no_build():
    model = {"kind": "llvm", "mcpu": "znver4"}
    targets = [model, model | {"mattr": ["-avx512f"]}, model | {"mcpu": "znver3"}]
    assert len({build_key(tvm.target.Target(each), {}) for each in targets}) == 3
