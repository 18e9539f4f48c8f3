"""What a target runs on, found without needing a GPU."""

from __future__ import annotations

import os
import re
import subprocess
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import tvm
from cuda.bindings import driver

from . import arch, run_as
from .libraries import CUDA_EXTRA

ARCH_VARIABLE = "RELAX_BLAS_CUDA_ARCH"
# What TVM fills in when a target names no architecture and it finds no GPU.
_TVM_PLACEHOLDER = "sm_50"
_CUDA_13 = 13000

# For drivers too old to report a compute capability. Names match as whole words.
_CAPABILITY_BY_NAME = {
    70: r"V100S?|TITAN V",
    75: r"T4G?|T(?:[456]00|550|1[02]00|2000)|GTX 16\d0|RTX 20[678]0|Quadro RTX \d000|TITAN RTX",
    89: r"L4|L20|L40S?|RTX 40\d0|Ada",
    86: r"A2|A10G?|A16|A40|RTX A\d{3,4}|RTX 2050|RTX 30\d0",
    80: r"A30|A100|A800",
    87: r"Orin",
    90: r"H20|H100|H200|H800|GH200",
    100: r"G?B200|B100",
    103: r"G?B300",
    110: r"Thor",
    120: r"RTX 50\d0|RTX PRO \d+ Blackwell",
    121: r"GB10",
}


@dataclass(frozen=True)
class DeviceInfo:
    """One NVIDIA GPU. The defaults, an A100's, only guide heuristics: none enables a feature."""

    name: str = "unknown"
    capability: tuple[int, int] | None = None
    sm_count: int = 108
    l2_bytes: int = 40 << 20
    # The most that one thread block may opt in to.
    shared_memory_bytes: int = 163 << 10

    @property
    def arch(self) -> str | None:
        return self.capability and "sm_{}{}".format(*self.capability)


@dataclass(frozen=True)
class Device:
    """What backends know of a target. `info` is there if such a GPU is present, at `index`."""

    kind: str
    architectures: tuple[str, ...]
    info: DeviceInfo | None = None
    index: int = 0

    @property
    def tuned_architecture(self) -> str:
        """The architecture whose tuning records apply: the present GPU's, else the first."""
        return (self.info and self.info.arch) or self.architectures[0]


class DriverError(RuntimeError):
    pass


def ask_driver(function: str, *arguments: Any) -> Any:
    """Calls a function of CUDA's driver API, and returns its first output or raises."""
    try:
        (status,) = driver.cuInit(0)
    except RuntimeError as error:
        raise DriverError("NVIDIA's driver is not installed") from error
    if not status:
        status, *answers = getattr(driver, function)(*arguments)
    if status:
        raise DriverError(f"{function} failed with CUDA error {int(status)}")
    return answers[0] if answers else None


def device_count() -> int:
    """The number of NVIDIA GPUs that this process may use."""
    try:
        return ask_driver("cuDeviceGetCount")
    except DriverError:
        return 0


def device_info(index: int = 0) -> DeviceInfo:
    """GPU `index`, as CUDA numbers them. Where a query fails, it warns once and uses a default."""
    info, number = _query_device(index), run_as.requested()
    if not (number and info.arch) or info.arch == f"sm_{number}":
        return info
    if arch.parse(info.arch)[0] < number:
        raise ValueError(f"{run_as.VARIABLE} is sm_{number}, which an {info.arch} GPU cannot run")
    return replace(
        info,
        name=f"{info.name} as sm_{number}",
        capability=divmod(number, 10),
        shared_memory_bytes=min(info.shared_memory_bytes, arch.shared_memory_bytes(number)),
    )


def assembled_for(architecture: str) -> str:
    """The architecture of the machine code that is built for this one. See `run_as`."""
    if run_as.requested() != arch.parse(architecture)[0] or not device_count():
        return architecture
    return _query_device(_current_index()).arch or architecture


@cache
def _query_device(index: int) -> DeviceInfo:
    count = device_count()
    if index < 0 or 0 < count <= index:
        raise ValueError(f"there is no GPU {index}: this process sees {count}")

    def attribute(name: str) -> int:
        code = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return ask_driver("cuDeviceGetAttribute", code, ask_driver("cuDeviceGet", index))

    def name() -> str:
        padded = ask_driver("cuDeviceGetName", 256, ask_driver("cuDeviceGet", index))
        return padded.partition(b"\0")[0].decode()

    queries = {
        "name": name,
        "capability": lambda: tuple(
            attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR")
        ),
        "sm_count": lambda: attribute("MULTIPROCESSOR_COUNT"),
        "l2_bytes": lambda: attribute("L2_CACHE_SIZE"),
        "shared_memory_bytes": lambda: attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
    }
    found, failures = {}, {}
    for field, query in queries.items():
        try:
            found[field] = query()
        except DriverError as error:
            failures[field] = error
    if failures:
        cause = next(iter(failures.values()))
        warnings.warn(
            f"GPU {index}: {cause}; using defaults for {', '.join(failures)}", stacklevel=3
        )
    return DeviceInfo(**found)  # type: ignore[arg-type]


def _ask_nvidia_smi(field: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return []
    return [line.strip() for line in result.stdout.splitlines() if line.strip()]


def capability_from_name(name: str) -> int | None:
    patterns = _CAPABILITY_BY_NAME.items()
    return next((n for n, pattern in patterns if re.search(rf"\b(?:{pattern})\b", name)), None)


def detect_architectures() -> list[str]:
    """From the environment, else each distinct GPU that the driver or nvidia-smi reports."""
    if override := arch.split(os.environ.get(ARCH_VARIABLE, "")):
        return override
    if found := [name for index in range(device_count()) if (name := device_info(index).arch)]:
        return found
    if found := [text for text in _ask_nvidia_smi("compute_cap") if re.fullmatch(r"\d+\.\d", text)]:
        return found
    numbers = [capability_from_name(name) for name in _ask_nvidia_smi("name")]
    if numbers and all(numbers):
        return [str(number) for number in numbers]
    raise ValueError(
        "cannot tell the GPU's architecture: name it in the target, as in "
        f'{{"kind": "cuda", "arch": "sm_90a"}}, or set {ARCH_VARIABLE}=sm_90'
    )


def _current_index() -> int:
    try:
        return int(ask_driver("cuCtxGetDevice"))
    except DriverError:  # This thread has not used a GPU yet.
        return 0


def cuda_device(architectures: Iterable[str]) -> Device:
    """Picks a GPU of one of these architectures, if there is one; the thread's current first."""
    names = tuple(dict.fromkeys(f"sm_{arch.parse(name)[0]}" for name in architectures))
    for index in sorted(range(device_count()), key=lambda index: index != _current_index()):
        if (info := device_info(index)).arch in names:
            return Device("cuda", names, info, index)
    return Device("cuda", names)


def device_of(target: tvm.target.Target, architectures: str | Iterable[str] = ()) -> Device:
    """`architectures` are further ones on which what is offloaded must run."""
    kind, more = target.kind.name, arch.split(architectures)
    if kind == "cuda":
        named = str(target.attrs.get("arch", _TVM_PLACEHOLDER))
        own = [named] if named != _TVM_PLACEHOLDER else [] if more else detect_architectures()
        return cuda_device(own + more)
    if kind == "rocm":
        names = [str(target.attrs["mcpu"]), *more]
        return Device(kind, tuple(dict.fromkeys(name.split(":")[0] for name in names)))
    return Device(kind, ("cpu",))


def cuda_obstacle() -> str | None:
    """Why an NVIDIA GPU that is present cannot be used, with the remedy."""
    if not device_count():
        return None
    if (version := ask_driver("cuDriverGetVersion")) < _CUDA_13:
        return (
            f"NVIDIA's driver is for CUDA {version // 1000}.{version % 1000 // 10}, and TVM needs "
            "CUDA 13: install driver 580 or later, and a CUDA 13 build of torch if you use torch"
        )
    return None if tvm.cuda().exist else f"CUDA 13's libraries are missing: {CUDA_EXTRA}"


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)


def best_target(index: int = 0) -> tvm.target.Target:
    """GPU `index` if TVM can run on it, else this CPU."""
    if obstacle := cuda_obstacle():
        _warn_once(f"relax_blas cannot use the GPU. {obstacle}")
    elif index < device_count():
        return tvm.target.Target.from_device(tvm.cuda(index))
    if tvm.rocm(index).exist:
        return tvm.target.Target.from_device(tvm.rocm(index))
    return tvm.target.Target.from_device(tvm.cpu())


def target_or_best(given: tvm.target.Target | str | None, index: int = 0) -> tvm.target.Target:
    return best_target(index) if given is None else tvm.target.Target(given)
