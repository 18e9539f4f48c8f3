"""Offloaded functions on the stand-in, and the rest of a graph on llvm."""

from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.backend.pattern_registry import get_patterns_with_prefix
from tvm.relax.backend.rocm import hipblas  # noqa: F401  It registers its patterns.

from relax_blas import ops
from relax_blas.descriptions.dtypes import FP8
from relax_blas.transform import passes
from support.graphs import as_list
from support.platforms import Platform
from support.values import assert_close

from .control import view


def rocm_target(architecture):
    return tvm.target.Target({"kind": "rocm", "mcpu": architecture})


def _is_fp8(expr):
    return isinstance(expr.ty, relax.TensorType) and str(expr.ty.dtype) in FP8


@relax.expr_functor.mutator
class _ExactFp8(relax.PyExprMutator):
    """Keeps what is left to TVM away from its FP8 casts, which are wrong on llvm."""

    def visit_call_(self, original):
        call = self.visit_expr_post_order(original)
        name = getattr(call.op, "name", "")
        if name not in ("relax.astype", "relax.matmul") or not any(
            map(_is_fp8, [*call.args, original])
        ):
            return call
        wide = [ops.decode_fp8(x) if _is_fp8(x) else x for x in call.args]
        result = self.builder_.emit(relax.op.matmul(*wide) if len(wide) == 2 else wide[0])
        cast = ops.encode_fp8 if _is_fp8(original) else relax.op.astype
        return cast(result, str(original.ty.dtype))


def _initialized(module, offloaded):
    """The module's function, given its constants as TVM's constant loader would."""
    symbol = module["get_symbol"]()
    if names := module["get_const_vars"]():
        constants = offloaded.attrs["const_name_to_constant"]
        module[f"__init_{symbol}"]([constants[name] for name in names])
    return module[symbol]


@cache
def _compiled(serialized):
    """Architectures mostly leave the same graph to TVM."""
    return tvm.compile(tvm.ir.load_json(serialized), "llvm")


class StandInPlatform(Platform):
    def __init__(self, stand_in, architecture):
        super().__init__("hipblas", rocm_target(architecture), tvm.cpu())
        self.stand_in, self.architecture = stand_in, architecture
        stand_in["architecture"] = int(architecture.removeprefix("gfx"), 16)

    def offload(self, mod, **options):
        """The CPU runs what is not offloaded. tests/fusion emulates ROCm's fusions."""
        with mock.patch.object(passes, "fuse", lambda mod, *_, **__: (mod, [])):
            return super().offload(mod, **options)

    def explain(self, mod, **options):
        with mock.patch.object(passes, "fusions_of", lambda *_: []):
            return super().explain(mod, **options)

    def _call(self, function, *arguments):
        with self.stand_in.on_device(arguments) as labelled:
            function(*labelled)

    def load(self, offloaded):
        # The VM looks among global functions for those that its executable lacks.
        symbols = []
        for module in offloaded.attrs.get("external_mods", ()):
            symbols.append(module["get_symbol"]())
            function = partial(self._call, _initialized(module, offloaded))
            tvm.register_global_func(symbols[-1], function)
        try:
            host = tvm.IRModule(offloaded.functions)
            host["main"] = _ExactFp8().visit_expr(offloaded["main"])
            return relax.VirtualMachine(_compiled(tvm.ir.save_json(host)), self.device)
        finally:
            for symbol in symbols:
                tvm_ffi.remove_global_func(symbol)

    def kernel(self, graph, outputs, **options):
        """The function of a graph that is offloaded whole. Dropping it unloads its module."""
        offloaded = self.offload(graph.module(as_list(outputs)), **options)
        (module,) = offloaded.attrs["external_mods"]
        return _initialized(module, offloaded)

    def kernel_with_constants(self, graph, value):
        """A kernel that holds the graph's constants, which our own partitioner would pass to it."""
        patterns = get_patterns_with_prefix("hipblas")
        bind = relax.transform.FuseOpsByPattern(patterns, True, annotate_codegen=True)
        offloaded = relax.transform.RunCodegen()(bind(graph.module([value])))
        (module,) = offloaded.attrs["external_mods"]
        return _initialized(module, offloaded)

    @contextmanager
    def bound(self, graph, value, device=0, offset=0):
        """A kernel's arguments, each `offset` bytes past alignment, and a check of its result."""

        def placed(array):
            memory = np.empty(array.nbytes + 256 + offset, np.uint8)
            start = -memory.ctypes.data % 256 + offset
            copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
            copy[...] = array
            return copy

        def check():
            assert_close(arrays[-1], value)
            arrays[-1][...] = np.nan

        blank = np.full(value.exact.shape, np.nan, value.dtype)
        arrays = [placed(array) for array in (*graph.inputs, blank)]
        with self.stand_in.on_device(map(view, arrays), device) as arguments:
            yield arguments, check

    def call(self, kernel, graph, value, **placement):
        with self.bound(graph, value, **placement) as (arguments, check):
            kernel(*arguments)
            check()
