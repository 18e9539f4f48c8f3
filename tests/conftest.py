import gc
import os

import pytest
import tvm

from relax_blas.host import libraries
from relax_blas.host.devices import best_target, device_info
from support.cuda_emulator import Emulator
from support.index_errors import run_alone
from support.platforms import platform_for
from support.processes import shared_folder

gpu = pytest.mark.gpu


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests leave the user's cache alone. Workers share one, unless another is named."""
    os.environ.setdefault("RELAX_BLAS_CACHE", str(shared_folder(tmp_path_factory) / "cache"))


@pytest.fixture(scope="session", autouse=True)
def _untimed_choices():
    """Tests assert which backend is chosen, which must not depend on timings."""
    os.environ.setdefault("RELAX_BLAS_VET", "0")


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Keeps later collections from walking the millions of objects that torch has left."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        vendor = marker.args[0] if marker.args else "NVIDIA"
        if not (tvm.rocm() if vendor == "AMD" else tvm.cuda()).exist:
            pytest.skip(f"needs an {vendor} GPU")
    if item.get_closest_marker("hopper") and device_info().arch != "sm_90":
        pytest.skip("needs a Hopper GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    is_fatal = all(map(pyfuncitem.get_closest_marker, ("gpu", "index_error")))
    return run_alone(pyfuncitem) if is_fatal else None


def _platform(backend):
    if backend == "cblas" and not libraries.own_library("_cblas"):
        pytest.skip("built without OpenBLAS")
    if backend in ("cutlass", "cudnn") and device_info().capability < (8, 0):
        pytest.skip("needs sm_80 or later")
    return platform_for(backend)


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def cpu():
    return _platform("cblas")


@pytest.fixture
def cublas():
    return _platform("cublas")


@pytest.fixture
def cudnn():
    return _platform("cudnn")


@pytest.fixture
def cutlass():
    return _platform("cutlass")


@pytest.fixture(
    params=["cblas", pytest.param("cublas", marks=gpu), pytest.param("cutlass", marks=gpu)]
)
def platform(request):
    return _platform(request.param)


@pytest.fixture(params=["llvm", pytest.param("cuda", marks=gpu)])
def target(request):
    """A target whose `libs` name every backend that suits it."""
    if request.param == "llvm":
        return tvm.target.Target({"kind": "llvm", "libs": ["cblas"]})
    return tvm.target.Target({**best_target().export(), "libs": ["cublas", "cudnn", "cutlass"]})
