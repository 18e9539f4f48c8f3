"""Runs generated kernels on the CPU, from their real source and through their real entry.

g++ compiles the headers as they are, but for inline PTX, which becomes calls into device.h. That
checks arguments, grids and index arithmetic. It says nothing about races, TMA or wgmma.
"""

import ctypes
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

import relax_blas
from relax_blas.backends import BACKENDS
from relax_blas.backends.base import ANY_M, Job
from relax_blas.backends.generated import compiler
from relax_blas.backends.modules import create_module
from relax_blas.descriptions.sizes import SIZE_OPERATORS
from relax_blas.host.devices import device_of
from support.graphs import as_list
from support.platforms import cuda_target

HERE = Path(__file__).parent
_GUARD_BYTES = 256
_ASM = re.compile(
    r'\basm(?: volatile)?\((?=\s*"(\w+|{))((?:"[^"]*"|[^"()]|\((?:[^()]|\([^()]*\))*\))*)\)'
)
_OPERAND = re.compile(r'"[=+]?[a-z]"\s*(\((?:[^()]|\([^()]*\))*\))')
_Workspace = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class _Call(ctypes.Structure):
    """src/kernels/abi/entry.h"""

    _fields_ = (
        ("buffers", ctypes.c_void_p),
        ("sizes", ctypes.c_void_p),
        ("stream", ctypes.c_void_p),
        ("device", ctypes.c_int),
        ("sm_count", ctypes.c_int),
        ("workspace", _Workspace),
        ("context", ctypes.c_void_p),
    )


@dataclass
class Launch:
    blocks: int
    cluster: int


def _for_host(header):
    def call(statement):
        text = re.match(r'(?:"[^"]*"|[^":])*', statement[2])[0]
        operands = _OPERAND.findall(statement[2][len(text) :])
        name = "guarded_load" if statement[1] == "{" else statement[1]
        return f"ptx::{name}({', '.join([text, *operands])})"

    dynamic = r"char* \1 = emulator::Current().dynamic_shared;"
    return re.sub(r"extern __shared__ .* (\w+)\[\];", dynamic, _ASM.sub(call, header))


class _Guarded:
    """A copy of some bytes between others, which read as NaN and must not be written."""

    def __init__(self, data):
        self._all = np.full(len(data) + 2 * _GUARD_BYTES, 0xFF, np.uint8)
        self.data = self._all[_GUARD_BYTES:-_GUARD_BYTES]
        self.data[:] = np.frombuffer(data, np.uint8)
        self.address = self._all.ctypes.data + _GUARD_BYTES

    def is_intact(self):
        return (self._all[:_GUARD_BYTES] == 0xFF).all() and (
            self._all[-_GUARD_BYTES:] == 0xFF
        ).all()


def _symbols(signature, arguments):
    values = []
    for symbol in signature.symbols:
        left, right = symbol.left.value(values), symbol.right.value(values)
        if symbol.op == "axis":
            values.append(getattr(arguments[left], "shape", arguments[left])[right])
        else:
            values.append(SIZE_OPERATORS[symbol.op](left, right))
    return values


class Emulator:
    """`launches` and `workspace` are those of the last call."""

    def __init__(self, folder):
        self._folder, self._libraries = folder, {}
        tools = compiler.find_toolchain()
        for header in (tools.includes[0] / "kernels").rglob("*.*"):
            copy = folder / header.relative_to(tools.includes[0])
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(_for_host(header.read_text()))
        (folder / "kernel.cubin").touch()
        self._includes = ["-I.", f"-I{HERE}", f"-I{tools.nvcc.resolve().parent.parent}/include"]
        # Fortified jumps refuse to change stacks.
        self._compile("-O1", "-U_FORTIFY_SOURCE", "-c", HERE / "runtime.cc")

    def _compile(self, *arguments):
        flags = ["-std=c++17", "-fPIC", "-w", "-fno-strict-aliasing", *self._includes]
        flags += ["-DRELAX_BLAS_CAPABILITY=90", f"-DRELAX_BLAS_SHARED_BYTES={227 << 10}"]
        subprocess.run(["g++", *flags, *arguments], cwd=self._folder, check=True)

    def _library(self, text):
        if text not in self._libraries:
            kernels = re.findall(r"(\w+)\(const __grid_constant__ (.*) params\)", text)
            run = "".join(
                f'if (!strcmp(name, "{name}")) {name}(*({kind}*)x);' for name, kind in kernels
            )
            run = f'extern "C" void RunKernel(const char* name, const void* x) {{ {run} }}'
            namespace = re.search(r"^namespace \S+", text, re.MULTILINE)[0]
            device = f'#include "device.h"\n{text}\n{namespace} {{ {run} }}\n'
            (self._folder / "device.cc").write_text(device)
            (self._folder / "host.cc").write_text(text)
            path = self._folder / f"kernel{len(self._libraries)}.so"
            flags = ["-shared", "-pthread", "-Wl,-Bsymbolic,-z,defs", "-fno-gnu-unique"]
            self._compile(*flags, "device.cc", "host.cc", "runtime.o", "-o", path)
            self._libraries[text] = ctypes.CDLL(str(path))
        return self._libraries[text]

    def device_library(self, text):
        """Device code that uses no thread's index, for the host to call directly."""
        name = f"device{len(self._libraries)}"
        (self._folder / f"{name}.cc").write_text(f'#include "device.h"\n{text}')
        self._compile("-shared", f"{name}.cc", "-o", f"{name}.so")
        self._libraries[text] = ctypes.CDLL(str(self._folder / f"{name}.so"))
        return self._libraries[text]

    def call(self, description, arguments, tactic=None, sm_count=132, edit=str):
        """Writes to the arrays among `arguments`. `edit` may change the kernel's source."""
        generator = BACKENDS["cutlass"].implementations[description.kind]
        device = device_of(cuda_target())
        assert generator.check(description, device) is None
        plan, sources = generator.generate(
            Job(description, device, ((ANY_M, tactic),) if tactic else ())
        )
        library = self._library(edit(sources[0].text))
        symbols = _symbols(description.signature, arguments)
        terms = (as_list(size) for size in plan["sizes"])
        sizes = np.array([x * np.prod([symbols[i] for i in rest], dtype=int) for x, *rest in terms])
        copies = {index: _Guarded(arguments[index].tobytes()) for index in plan["buffers"]}
        buffers = np.array([copies[index].address for index in plan["buffers"]])

        def workspace(_, count):
            copies["workspace"] = _Guarded(b"\xff" * count)
            self.workspace = copies["workspace"].data
            return copies["workspace"].address

        count = ctypes.c_uint.in_dll(library, "launch_count")
        count.value, library.relax_blas_entry.restype = 0, ctypes.c_char_p
        call = _Call(
            buffers.ctypes.data, sizes.ctypes.data, None, 0, sm_count, _Workspace(workspace)
        )
        assert (error := library.relax_blas_entry(ctypes.byref(call))) is None, error
        assert all(copy.is_intact() for copy in copies.values()), "a write is out of bounds"
        launches = (ctypes.c_uint * 2 * count.value).in_dll(library, "launches")
        self.launches = [Launch(*launch) for launch in launches]
        for index in description.signature.written:
            array = arguments[index]
            array[...] = copies[index].data.view(array.dtype).reshape(array.shape)

    def function(self, mod, tactic=None, edit=str, **precision):
        """`main` on arrays, with each generated kernel emulated and all else on the CPU."""
        descriptions = {}

        def record(backend, symbol, description, *others):
            descriptions[symbol] = description
            return create_module(backend, symbol, description, *others)

        with (
            mock.patch("relax_blas.transform.codegen.create_module", record),
            mock.patch.object(compiler, "build", lambda sources: [b"unused"] * len(sources)),
        ):
            offloaded = relax_blas.Offload(cuda_target(), ["cutlass"], **precision)(mod)
        assert descriptions, "nothing was offloaded"
        options = {"edit": edit}
        for symbol, description in descriptions.items():

            def kernel(*passed, description=description):
                arrays = [x.numpy() if hasattr(x, "numpy") else tuple(x) for x in passed]
                for output in arrays[len(description.signature.arguments) :]:
                    output[...] = np.nan if "int" not in str(output.dtype) else 85
                self.call(description, arrays, tactic, **options)
                for index in description.signature.written:
                    passed[index].copyfrom(arrays[index])

            tvm.register_global_func(symbol, kernel, override=True)
        # The VM finds the kernels among the global functions, and keeps them.
        executable = tvm.compile(offloaded.without_attr("external_mods"), "llvm")
        main = relax.VirtualMachine(executable, tvm.cpu())["main"]
        for symbol in descriptions:
            tvm_ffi.remove_global_func(symbol)

        def run(*arrays, sm_count=132):
            options["sm_count"] = sm_count
            tensors = (
                tvm.runtime.tensor(x) if isinstance(x, np.ndarray | np.generic) else x
                for x in arrays
            )
            results = main(*tensors)
            return results if hasattr(results, "numpy") else [x.numpy() for x in results]

        return run
