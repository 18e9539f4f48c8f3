"""`Model`: calls a library's function by its inputs' names, from any thread."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm.runtime import Tensor
from tvm.runtime.vm import VirtualMachine

from ..frontends.common.size_formulas import parse_size
from ..frontends.errors import ModelError
from ..interface import TensorInfo, output_name
from .interfaces import read_interface
from .library import backends_in, has_size_classes, target_kind_of
from .tensors import InputSlot, as_array

_NUMPY = (np.ndarray, np.generic)
# How TVM words a failed check on a shape or a dtype, in the VM and in a kernel.
_TVM_MISMATCH = re.compile(r"ErrorContext|Mismatched .* when calling")


class Model:
    """What `load` returns. A call takes tensors by position or name, and returns a dict of them."""

    def __init__(self, library: tvm_ffi.Module, device: int = 0, function: str = "main") -> None:
        kind = target_kind_of(library)
        self._on_cpu = kind == "llvm"
        self.library = library
        self.device = tvm.cpu() if self._on_cpu else tvm.device(kind, device)
        if not self.device.exist:
            raise ModelError(f"the model needs the device {kind}:{device}, and there is none")
        interface = read_interface(VirtualMachine(library, tvm.cpu()), function)
        self.inputs, self.outputs = interface.inputs, interface.outputs
        self.backends = tuple(backends_in(library))

        self._function, self._written, self._owned = function, interface.written, interface.owned
        self._names = tuple(each.name for each in self.inputs)
        self._results = [(each.name, np.dtype(each.dtype)) for each in self.outputs or ()]
        is_static = all(isinstance(size, int) for each in self.inputs for size in each.shape)
        # TVM's pool keeps a buffer of every size, so it is bounded only with size classes.
        self._allocator = "pooled" if is_static or has_size_classes(library) else "naive"
        self._lock = threading.Lock()
        # A VM serves one call at a time. On the CPU, VMs share the weights, so each call gets one.
        self._idle = [self._new_vm()]

    def __repr__(self) -> str:
        def listed(tensors: Sequence[TensorInfo]) -> str:
            return ", ".join(f"{each.name}: {each}" for each in tensors)

        outputs = "" if self.outputs is None else f" -> ({listed(self.outputs)})"
        return f"<Model ({listed(self.inputs)}){outputs} on {self.device}>"

    def __call__(self, /, *args: Any, **named: Any) -> dict[str, Any]:
        """The results are numpy arrays if all inputs are, and otherwise tensors on the device."""
        values: Sequence[Any] = args
        if not args and tuple(named) == self._names:
            values = tuple(named.values())
        elif args and isinstance(args[0], dict):
            values = self._in_order(args[1:], args[0] | named)
        elif named or len(args) != len(self._names):
            values = self._in_order(args, named)
        if not self._on_cpu:
            with self._lock, tvm_ffi.use_raw_stream(self.device, 0):
                results = self._run(*self._idle[0], values)
                self.device.sync()
            return results
        try:
            vm = self._idle.pop()
        except IndexError:
            with self._lock:
                vm = self._new_vm()
        try:
            return self._run(vm[0], vm[1], values)
        finally:
            self._idle.append(vm)

    def _new_vm(self) -> tuple[Any, list[InputSlot]]:
        function = VirtualMachine(self.library, self.device, self._allocator)[self._function]
        return function, [InputSlot(each, self.device) for each in self.inputs]

    def _in_order(self, args: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        rest = self._names[len(args) :]
        if len(args) <= len(self._names) and named.keys() == set(rest):
            return [*args, *(named[name] for name in rest)]
        if len(args) > len(self._names):
            problem = f"{len(args)} inputs are too many"
        elif extra := [name for name in named if name not in rest]:
            is_known = extra[0] in self._names
            problem = f"{extra[0]} is {'given twice' if is_known else 'not an input'}"
        else:
            problem = f"{next(name for name in rest if name not in named)} is missing"
        raise TypeError(f"{problem}; the model takes: {', '.join(self._names) or 'none'}")

    def _run(self, function: Any, slots: list[InputSlot], values: Sequence[Any]) -> dict[str, Any]:
        tensors, wants_arrays = [], True
        for position, value in enumerate(values):
            if isinstance(value, _NUMPY):
                tensors.append(slots[position].from_array(value))
            else:
                tensors.append(slots[position].from_dlpack(value))
                wants_arrays = False
        try:
            result = function(*tensors)
        except (RuntimeError, ValueError) as error:
            if _TVM_MISMATCH.search(str(error)):
                raise ValueError(_misfit(self.inputs, tensors)) from None
            raise
        for position in self._written:
            slots[position].write_back(tensors[position], values[position])

        results = {}
        for position, x in enumerate((result,) if type(result) is Tensor else _flattened(result)):
            name, dtype = (
                self._results[position] if self._results else (output_name(position), None)
            )
            is_owned = position in self._owned
            if wants_arrays and self._on_cpu and dtype is not None:
                results[name] = as_array(x, dtype) if is_owned else as_array(x, dtype).copy()
            elif not isinstance(x, Tensor):  # A shape or a number, from a hand-written function.
                results[name] = np.array(x)
            elif wants_arrays:
                results[name] = x.numpy()
            else:
                results[name] = x if is_owned else x.copyto(x.device)
        return results


def _flattened(result: Any) -> Iterator[Any]:
    if isinstance(result, tvm_ffi.Array):
        for each in result:
            yield from _flattened(each)
    else:
        yield result


def _misfit(inputs: Sequence[TensorInfo], tensors: Sequence[Tensor]) -> str:
    """Why the VM has refused these tensors. It checks them, so a good call pays nothing more."""
    for info, tensor in zip(inputs, tensors, strict=True):
        if tensor.dtype != info.dtype:
            return f"the input {info.name} must be {info.dtype}, not {tensor.dtype}"
    shapes = [tensor.shape for tensor in tensors]
    axes: dict[str, int] = {}
    for info, shape in zip(inputs, shapes, strict=True):
        for declared, size in zip(info.shape, shape, strict=False):
            if isinstance(declared, str) and len(shape) == len(info.shape):
                axes.setdefault(declared, size)

    def wanted(declared: int | str | None) -> int | None:
        if not isinstance(declared, str):
            return declared
        value = parse_size(declared, axes)
        return axes.get(declared) if value is None else value

    for info, shape in zip(inputs, shapes, strict=True):
        problem = f"the input {info.name} has the shape {list(shape)}, but must be {info}"
        if len(shape) != len(info.shape):
            return problem
        for declared, size in zip(info.shape, shape, strict=True):
            if (value := wanted(declared)) not in (None, size):
                return problem + (f", where {declared} is {value}" if declared != value else "")
    listed = ", ".join(f"{x.name} {list(shape)}" for x, shape in zip(inputs, shapes, strict=True))
    return f"the model cannot take these inputs together: {listed}"
