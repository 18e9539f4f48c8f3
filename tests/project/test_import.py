"""What importing does and does not do, and what is said when something is not installed."""

import os
import shutil
from importlib import import_module, metadata
from textwrap import dedent

import pytest

import relax_blas
from relax_blas.host import libraries
from support.graphs import Graph
from support.platforms import cuda_target
from support.processes import run_python

# tvm-ffi would import torch, and with it the vendor's libraries.
WITHOUT_EXTRAS = "sys.modules.update(torch=None, onnx=None)\n"


def run(code, *arguments, **options):
    return run_python(WITHOUT_EXTRAS + dedent(code), *arguments, **options)


def test_import_tvm_registers_everything_and_loads_next_to_nothing(cpu):
    done = run(
        """
        import tvm
        ours = {name.partition(".")[2] for name in sys.modules if name.startswith("relax_blas.")}
        assert ours == {"autoload", "host", "host.libraries", "target_libs"}, ours
        assert not {"scipy_openblas32", "filelock", "tqdm"} & set(sys.modules)
        mapped = open("/proc/self/maps").read()
        assert "librelax_blas.so" in mapped
        for name in ("librelax_blas_", "cublasLt", "libcudnn", "openblas32"):
            assert name not in mapped
        for name in ("cublas", "cudnn", "cutlass", "hipblas", "cblas"):
            assert tvm.get_global_func(f"relax.ext.{name}")

        import numpy as np
        from tvm import relax
        x, builder = relax.Var("x", relax.TensorType([2, 2], "float32")), relax.BlockBuilder()
        with builder.function("main", [x]):
            builder.emit_func_output(relax.op.matmul(x, x))
        target = tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})
        vm = relax.VirtualMachine(tvm.compile(builder.get(), target), tvm.cpu())
        result = vm["main"](tvm.runtime.tensor(np.float32([[1, 2], [3, 4]])))
        assert result.numpy().tolist() == [[7, 10], [15, 22]]
        assert "librelax_blas_cblas.so" in open("/proc/self/maps").read()
        """
    )
    assert done.stderr == ""


@pytest.mark.parametrize("autoload", ["1", "0"])
def test_our_package_first(autoload):
    done = run(
        """
        import relax_blas
        assert "tvm" not in sys.modules
        from relax_blas import Offload, ops
        from support.graphs import Graph
        g = Graph()
        assert len(Offload("llvm")(g.module([g.linear(4, 4, 4)])).attrs["external_mods"]) == 1
        """,
        env={**os.environ, "TVM_DEVICE_BACKEND_AUTOLOAD": autoload},
    )
    assert done.stderr == ""


def test_import_tvm_sets_only_the_documented_variables(monkeypatch):
    if not libraries.installed("nvidia/cu13/include/cccl"):
        pytest.skip("needs the cuda extra")
    monkeypatch.setattr(os, "environ", {"CUDA_PATH": "/mine"})
    monkeypatch.setattr(shutil, "which", lambda _: "/no/toolkit/bin/nvcc")
    libraries.point_tvm_to_cuda_wheels()
    assert os.environ == {"CUDA_PATH": "/mine"}
    os.environ.clear()
    libraries.point_tvm_to_cuda_wheels()
    assert set(os.environ) == {"CUDA_PATH", "TVM_CUDA_NVRTC_EXTRA_OPTS"}


def test_public_names():
    assert all(getattr(relax_blas, name) for name in dir(relax_blas))
    assert issubclass(import_module("relax_blas.frontends.errors").ModelError, ValueError)
    with pytest.raises(AttributeError, match="no attribute 'offload'"):
        relax_blas.offload  # noqa: B018


def test_tvm_ffi_is_a_version_with_which_tvm_can_schedule_for_cuda():
    """With tvm-ffi 0.1.15 and 0.1.16 this ends in a segmentation fault."""
    pin = next(r for r in metadata.requires("relax-blas") if r.startswith("apache-tvm-ffi"))
    assert "<0.1.15" in pin
    run(
        """
        from tvm import relax
        from support.platforms import cuda_target
        x, w = (relax.Var(name, relax.TensorType([4096, 4096], "float16")) for name in "xw")
        builder = relax.BlockBuilder()
        with builder.function("main", [x, w]):
            builder.emit_func_output(relax.op.matmul(x, w))
        with cuda_target() as target:
            assert "blockIdx" in relax.get_default_pipeline(target)(builder.get()).script()
        """
    )


# Calls a stored module with tvm-ffi alone, and prints the error. The tensors only claim a device,
# which does no harm as no GPU is visible.
CALL_STORED_MODULE = """
    import ctypes
    import numpy as np, tvm_ffi
    core, stored, device_type, *preloaded = sys.argv[1:]
    for path in (*preloaded, core):
        ctypes.CDLL(path)
    address = ctypes.pythonapi.PyCapsule_GetPointer
    address.restype, address.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]

    def tensor():
        capsule = np.zeros((4, 4), "float32").__dlpack__()
        ctypes.c_int.from_address(address(capsule, b"dltensor") + 8).value = int(device_type)
        return tvm_ffi.from_dlpack(capsule)

    load = tvm_ffi.get_global_func("ffi.Module.load_from_bytes.relax_blas")
    module = load(open(stored, "rb").read())
    try:
        module[module["get_symbol"]()](tensor(), tensor(), tensor())
    except RuntimeError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("backend", "missing", "remedy"),
    [
        ("cblas", "build", "Build relax_blas with -DRELAX_BLAS_CBLAS=ON"),
        ("cblas", "library", "pip install scipy-openblas32"),
        ("cublas", "library", "pip install 'relax-blas[cuda]'"),
        ("cublas", "driver", "Install NVIDIA's driver"),
    ],
)
def test_message_says_what_to_install(tmp_path, backend, missing, remedy):
    target, device_type, suffix = ("llvm", 1, "_cblas")
    if backend == "cublas":
        target, device_type, suffix = (cuda_target(), 2, "_cuda")
    if missing != "build" and not libraries.own_library(suffix):
        pytest.skip(f"built without {backend}")
    # Away from site-packages, our libraries do not find the vendors' wheels.
    folder = tmp_path / "relax_blas/lib"
    folder.mkdir(parents=True)
    core = shutil.copy(libraries.own_library(), folder)
    if missing != "build":
        shutil.copy(libraries.own_library(suffix), folder)
    preloaded = []
    if missing == "driver":
        preloaded = [libraries.load_cuda_library(name)._name for name in ("cudart", "cublasLt")]

    g = Graph()
    mod = relax_blas.Offload(target, [backend])(g.module([g.linear(4, 4, 4)]))
    stored = tmp_path / "payload"
    stored.write_bytes(mod.attrs["external_mods"][0]["get_payload"]())
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "LD_LIBRARY_PATH": ""}
    message = run(CALL_STORED_MODULE, core, stored, device_type, *preloaded, env=env).stdout
    if missing == "library" and "driver" in message:
        pytest.skip("cuBLASLt is installed for the whole system")
    assert remedy in message
