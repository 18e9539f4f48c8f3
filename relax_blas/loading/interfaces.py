"""Finds out what a library's function takes and returns."""

import contextlib
import re
from typing import Any

from tvm.runtime.vm import VirtualMachine, VMInstrumentReturnKind

from ..frontends.errors import ModelError
from ..interface import INTERFACES, Interface, TensorInfo, from_json, size_text

_PARAMETER = re.compile(r'annotation=R\.Tensor\(\((.*)\), dtype="(\w+)"')
# A comma that is not within the parentheses of a call such as `T.max(n, 1)`.
_BETWEEN_SIZES = re.compile(r",(?![^(]*\))")


def read_interface(vm: VirtualMachine, function: str) -> Interface:
    """It leaves the VM unfit for other calls."""
    if not vm.module.implements_function(function):
        raise ModelError(f"the library has no function named {function}")
    listed = from_json(vm[INTERFACES]()) if vm.module.implements_function(INTERFACES) else {}
    if function in listed:
        return listed[function]
    inputs = _declared_inputs(vm, function)
    return Interface(inputs, None, written=tuple(range(len(inputs))))


def _declared_inputs(vm: VirtualMachine, function: str) -> tuple[TensorInfo, ...]:
    """A library from another pipeline keeps its parameters' types only in its checks' messages.

    So this calls the function with those checks intercepted, and stops it before it does more.
    """
    messages = []

    def intercept(_function: Any, name: str, _before: bool, _result: Any, *arguments: Any) -> int:
        if name == "vm.builtin.check_tensor_info":
            messages.append(str(arguments[-1]))
        elif name != "vm.builtin.alloc_shape_heap":
            raise RuntimeError("the checks have ended")
        return VMInstrumentReturnKind.SKIP_RUN

    count = vm.module["get_function_arity"](function)
    vm.set_instrument(intercept)
    with contextlib.suppress(RuntimeError):
        vm[function](*[None] * count)

    inputs: dict[str, TensorInfo] = {}
    for position in range(count):
        own = (text for text in messages if f"loc=param[{position}]," in text)
        if not (declared := _PARAMETER.search(next(own, ""))):
            raise ModelError(
                f"argument {position} of {function} is not a tensor of a declared shape"
            )
        sizes = filter(None, map(str.strip, _BETWEEN_SIZES.split(size_text(declared[1]))))
        shape = tuple(int(size) if size.isdecimal() else size for size in sizes)
        name = str(vm.module["get_function_param_name"](function, position))
        while name in inputs:
            name += "_"
        inputs[name] = TensorInfo(name, declared[2], shape)
    return tuple(inputs.values())
