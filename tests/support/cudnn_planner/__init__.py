"""Asks cuDNN itself for the kernel of a problem, on an architecture that need not be present."""

import ctypes
import json
import os
import subprocess
from dataclasses import astuple, dataclass
from pathlib import Path

from relax_blas.host import arch, libraries
from support.processes import ROOT

# In KiB, the most that one block may use.
_SHARED_MEMORY = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}


@dataclass(frozen=True)
class Problem:
    """As `AttentionProblem` of src/cudnn/attention_graph.h."""

    f16: bool = False
    sequences: int = 2
    heads: int = 6
    group: int = 3
    queries: int = 197
    keys: int = 300
    head_dim: int = 64
    value_head_dim: int = 64
    capped: bool = False
    has_log_sums: bool = False
    has_last: bool = False
    shifted: bool = False
    has_window: bool = False
    narrow_bias: bool = False
    bias_extents: tuple = (0, 0, 0)


def build(folder):
    """The environment of a process in which `refusal` works."""
    ffi, cudnn = libraries.installed("tvm_ffi"), libraries.installed("nvidia/cudnn")
    includes = [ROOT / "src", ffi / "include", cudnn / "include", cudnn.parent / "cu13/include"]
    linked = [ffi / "lib/libtvm_ffi.so", cudnn / "lib/libcudnn.so.9"]
    flags = [*(f"-I{path}" for path in includes), *(f"-Wl,-rpath,{x.parent}" for x in linked)]
    compiler, here = ["g++", "-std=c++17", "-shared", "-fPIC"], Path(__file__).parent
    for arguments in (
        [here / "planner.cc", *flags, *linked, "-o", folder / "libplanner.so"],
        [here / "driver.cc", "-o", folder / "libcuda.so.1"],
    ):
        subprocess.run([*compiler, *arguments], check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(folder)}


def refusal(architecture, problem):
    """None if cuDNN compiles a kernel for the problem."""
    plan = ctypes.CDLL("libplanner.so").PlanAttention
    plan.restype = ctypes.c_char_p
    *fields, bias_extents = astuple(problem)
    fields += bias_extents
    return plan(_properties(architecture), (ctypes.c_int64 * len(fields))(*fields))


def conv_refusal(architecture, has_silu):
    plan = ctypes.CDLL("libplanner.so").PlanConv
    plan.restype = ctypes.c_char_p
    return plan(_properties(architecture), has_silu)


def _properties(architecture):
    capability = arch.parse(architecture)[0]
    properties = {
        "deviceName": architecture,
        "deviceVer": 10 * capability,
        "driverVer": 13000,
        "cudaDeviceId": 0,
        "pciDeviceId": 0,
        "isTccDriver": 0,
        "supportCoopLaunch": 1,
        "multiProcessorCount": 108,
        "smCountOrigin": 0,
        "warpSize": 32,
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "maxBlockSize": [1024, 1024, 64],
        "regsPerBlock": 65536,
        "maxRegistersPerSM": 65536,
        "maxCtasPerSM": 16,
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": 1536,
        "maxSharedMemoryPerBlock": 48 << 10,
        "maxSharedMemoryPerBlockOptin": _SHARED_MEMORY.get(capability, 99) << 10,
        "oversizedSharedMemoryPerBlock": 0,
        "reservedSharedMemoryPerBlock": 1024,
        "smClockRateKHz": 1_500_000,
        "memClockRateKHz": 1_500_000,
        "memoryBusWidth": 5120,
        "l2CacheSize": 40 << 20,
        "totalGlobalMem": 40 << 30,
    }
    return json.dumps(properties).encode()
