"""Builds generated kernels into shared objects with nvcc, through a disk cache."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
from tqdm import tqdm

from ...host import arch, libraries
from ...host.cache import entry_lock, entry_path, publish, read_sealed, sealed, trim
from ...host.devices import assembled_for

# -O is for the host code alone, which only fills in a launch's parameters.
_FLAGS = ("-std=c++17", "-O1", "-DNDEBUG", "--expt-relaxed-constexpr")
_LINK_FLAGS = ("-shared", "-cudart=none", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=-s")


@dataclass(frozen=True)
class Source:
    text: str
    architecture: str
    # What the compiler needs for it, which bounds how many run at once.
    memory_bytes: int = 1 << 30
    # Compiled twice: into "kernel.cubin", then as plain C++ that includes that file.
    embeds_cubin: bool = False


@dataclass(frozen=True)
class Toolchain:
    nvcc: Path
    cudart: Path
    includes: tuple[Path, ...]
    # Of nvcc, CUTLASS and our own headers.
    version: str
    fingerprint: str


class MissingToolError(RuntimeError):
    pass


def _find_nvcc() -> Path | None:
    if override := os.environ.get("RELAX_BLAS_NVCC"):
        return Path(override) if shutil.which(override) else None
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    places = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    found = next(filter(None, map(shutil.which, places)), None)
    return libraries.installed("nvidia/cu13/bin/nvcc") or (Path(found) if found else None)


def find_toolchain() -> Toolchain:
    return _inspect(_find_nvcc())


@cache
def _inspect(nvcc: Path | None) -> Toolchain:
    cutlass = libraries.installed("cutlass_library/source/include")
    if nvcc is None or cutlass is None:
        missing = "nvcc" if nvcc is None else "CUTLASS"
        raise MissingToolError(f"{missing} was not found; {libraries.CUDA_EXTRA}")
    if not shutil.which("g++"):
        raise MissingToolError("nvcc needs g++, which was not found; install a C++ compiler")
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    release = re.search(r"V(13\.\d+\.\d+)", banner)
    root = nvcc.resolve().parent.parent
    folders = [root / "lib", root / "lib64", libraries.installed("nvidia/cu13/lib")]
    files = [folder / "libcudart.so.13" for folder in folders if folder]
    cudart = next(filter(Path.exists, files), None)
    if not release or not cudart:
        raise MissingToolError(f"{nvcc} is not that of CUDA 13; {libraries.CUDA_EXTRA}")
    own = libraries.installed("relax_blas/include")
    if own is None:
        raise MissingToolError("relax_blas was built with RELAX_BLAS_CUDA off; install it again")
    numbers = re.findall(r"#define CUTLASS_\w+ (\d+)", (cutlass / "cutlass/version.h").read_text())
    version = f"CUTLASS {'.'.join(numbers[:3])}, nvcc {release[1]}"
    includes = (own, cutlass, cutlass.parent / "tools/util/include")
    return Toolchain(nvcc, cudart, includes, version, fingerprint_of(own / "kernels"))


def fingerprint_of(folder: Path) -> str:
    """Changes with the name or the content of any file below `folder`."""
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    listing = [(str(path.relative_to(folder)), path.read_bytes()) for path in files]
    return hashlib.sha256(repr(listing).encode()).hexdigest()


def _architecture_flags(name: str) -> list[str]:
    """The macros are for src/kernels/abi/launch.h."""
    (gencode,) = arch.gencode_flags(name)
    if (machine := assembled_for(name)) != name:
        gencode = f"{gencode.partition(',')[0]},code={machine}"
    return [
        gencode,
        f"-DRELAX_BLAS_CAPABILITY={arch.parse(name)[0]}",
        f"-DRELAX_BLAS_SHARED_BYTES={arch.shared_memory_bytes(name)}",
    ]


def run_nvcc(source: Source, *flags: str, cubin: bytes = b"") -> bytes:
    """The compiler's output for `source`; `flags` say of what kind."""
    tools = find_toolchain()
    with tempfile.TemporaryDirectory() as folder:
        # nvcc hands its paths to a shell, so it sees only plain names of links.
        Path(folder, "kernel.cu").write_text(source.text)
        Path(folder, "kernel.cubin").write_bytes(cubin)
        Path(folder, "libcudart.so").symlink_to(tools.cudart)
        for index, include in enumerate(tools.includes):
            Path(folder, f"include{index}").symlink_to(include)
        command = [str(tools.nvcc), *_FLAGS, *_architecture_flags(source.architecture), *flags]
        command += [f"-Iinclude{index}" for index in range(len(tools.includes))]
        done = subprocess.run(
            [*command, "kernel.cu", "-L.", "-lcudart", "-o", "output"],
            cwd=folder,
            env={**os.environ, "TMPDIR": "."},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if done.returncode:
            raise RuntimeError(f"nvcc failed on a kernel for {source.architecture}:\n{done.stdout}")
        return Path(folder, "output").read_bytes()


def build(sources: Sequence[Source]) -> list[bytes]:
    """A shared object for each source."""
    binaries = {source: read_sealed(_entry_path(source)) for source in sources}
    missing = [source for source, binary in binaries.items() if binary is None]
    if missing:
        by_memory = _available_memory() // max(source.memory_bytes for source in missing)
        with ThreadPoolExecutor(max(1, min(len(os.sched_getaffinity(0)), by_memory))) as pool:
            built = pool.map(_build_once, missing)
            progress = tqdm(built, "Compiling kernels", len(missing), leave=False, disable=None)
            binaries.update(zip(missing, progress, strict=True))
        trim()
    return [binaries[source] or b"" for source in sources]


def _entry_path(source: Source) -> Path:
    tools = find_toolchain()
    flags = [*_FLAGS, *_LINK_FLAGS, *_architecture_flags(source.architecture)]
    return entry_path("kernels", [source.text, flags, tools.version, tools.fingerprint])


def _build_once(source: Source) -> bytes:
    path = _entry_path(source)
    with entry_lock(path):
        if binary := read_sealed(path):  # Another process was quicker.
            return binary
        binary = _link(source)
        publish(path, sealed(binary))
        return binary


def _link(source: Source) -> bytes:
    if not source.embeds_cubin:
        return run_nvcc(source, *_LINK_FLAGS)
    cubin = run_nvcc(source, "-cubin")
    return run_nvcc(source, *_LINK_FLAGS, "--x=c++", "--no-device-link", cubin=cubin)


def _available_memory() -> int:
    """psutil reports the machine's, which a container may not use whole."""
    limit = Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else "max"
    return min(psutil.virtual_memory().available, int(allowed) if allowed.isdigit() else 1 << 62)
