"""Kernels that TVM cannot see into: those with a sequential body, and those written in CUDA C++."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx
from tvm.backend.cuda.op import cuda_func_call
from tvm.script.ir_builder import tirx as T

from .kernels import OPAQUE, SCHEDULED, declared, root_block, statement_of
from .statements import Buffer, Statement, emit
from .values import Value, alike, symbol


def call_opaque(
    blocks: relax.BlockBuilder,
    name: str,
    body: Callable[[list[Buffer]], None],
    inputs: Sequence[relax.Expr],
    results: Sequence[relax.TensorType | int],
    is_scheduled: bool = True,
) -> relax.Call:
    """Calls the kernel whose statements `body(buffers)` emits, for the inputs and the new results.

    A result is a type, or the position of an input that the kernel overwrites.
    """
    types = [inputs[x].ty if isinstance(x, int) else x for x in results]
    fresh = [x for x in results if not isinstance(x, int)]
    parameters = list(map(declared, [*(x.ty for x in inputs), *fresh]))
    statement = root_block(statement_of(body, list(map(Buffer, parameters))))
    attributes: dict[str, int] = {"s_tir": True, "relax_blas.opaque": True}
    attributes |= SCHEDULED if is_scheduled else OPAQUE
    kernel = tirx.PrimFunc(parameters, statement).with_attrs(attributes)
    added = blocks.add_func(kernel, name)
    if len(fresh) == len(results):
        return relax.call_tir(added, relax.Tuple(inputs), types)
    places = [x if isinstance(x, int) else -1 for x in results]
    return relax.op.call_tir_inplace(added, relax.Tuple(inputs), places, types)


def independent(count: Value, body: Callable[[Value], None]) -> None:
    """Emits `body(i)` for each i below `count`, in a loop that a scheduler may give to threads."""
    (count,), index, counter = alike(count), symbol("index"), symbol("counter")
    axis = tirx.IterVar(tvm.ir.Range(*alike(0, count)), index, tirx.IterVar.DataPar)
    block = s_tir.SBlock([axis], [], [], "independent", statement_of(body, index))
    realized = s_tir.SBlockRealize([counter], True, block)
    emit(tirx.For(counter, *alike(0, count), tirx.ForKind.SERIAL, realized))


def private(shape: Sequence[int], dtype: str) -> Buffer:
    """A thread's own memory on any target: a GPU's registers, or a CPU's stack."""
    unmoved = {"disable_lower_builtin": True}
    return Buffer(T.alloc_buffer(shape, dtype, scope="local", annotations=unmoved))


def while_true(condition: Value) -> AbstractContextManager[None]:
    return T.While(condition)


def cuda_statement(name: str, source: str, *arguments: Buffer | Value) -> None:
    """Emits a call of the device function `name`, which `source` defines. A buffer is a pointer."""
    passed = (x.variable.data if isinstance(x, Buffer) else x for x in arguments)
    emit(tirx.Evaluate(cuda_func_call(name, *passed, source_code=source)))


def without_scope_pragmas(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    def unwrapped(statement: tirx.AttrStmt) -> Statement:
        return statement.body if statement.attr_key == "pragma_scope" else statement

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.AttrStmt, unwrapped)))
