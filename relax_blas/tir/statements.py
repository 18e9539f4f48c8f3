"""Writes a kernel's body, with its own loops and threads. A body is a Python function:

    def copy(source, result):
        with tir.each_thread(source.shape[0]) as i:
            result[i] = source[i]

`kernels.call_scheduled` makes a kernel of one, and `recorded` a statement.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from .values import Value, Variable, alike, maximum

Statement = Any
_THREADS = 128


class Buffer:
    """Indexing it is a load, and assigning to an index emits a store."""

    def __init__(self, variable: Variable) -> None:
        self.variable, self.shape, self.dtype = variable, list(variable.shape), str(variable.dtype)

    def __getitem__(self, index: Any) -> Value:
        return self.variable[tuple(index) if isinstance(index, list) else index]

    def __setitem__(self, index: Any, value: Any) -> None:
        T.buffer_store(self.variable, value, index)


def recorded(body: Callable[..., None], *args: Any) -> Statement:
    """What `body(*args)` emits, which must all be inside one loop or grid."""
    with IRBuilder() as builder:
        body(*args)
    return builder.get()


def emit(statement: Statement) -> None:
    T.add_to_parent(statement)


def local(shape: Sequence[Any], dtype: str) -> Buffer:
    """A thread's registers."""
    return Buffer(T.alloc_local(shape, dtype))


def on_stack(shape: Sequence[Any], dtype: str) -> Buffer:
    """A CPU's registers. TVM would put a "local" or a large buffer on the heap."""
    return Buffer(T.alloc_buffer(shape, dtype, annotations={"disable_lower_builtin": True}))


def flat(parameter: Variable, size: Any, dtype: str) -> Buffer:
    """A dense parameter as one axis, and as any dtype of the same width."""
    return Buffer(T.decl_buffer(alike(size), dtype, data=parameter.data))


def shared(shape: Sequence[Any], dtype: str) -> Buffer:
    return Buffer(T.alloc_shared(shape, dtype))


def sync_threads() -> None:
    T.evaluate(T.tvm_storage_sync("shared"))


def prefetch(buffer: Buffer, index: Value) -> None:
    """Fetches an element's line into a CPU's L2 cache. The index may be out of bounds."""
    is_write, locality, is_data = 0, 2, 1
    address = T.address_of(buffer[index])
    T.evaluate(T.call_llvm_intrin("void", "llvm.prefetch", address, is_write, locality, is_data))


def serial(extent: Any) -> AbstractContextManager[Value]:
    return T.serial(*alike(extent))


def unrolled(extent: int) -> AbstractContextManager[Value]:
    """Leaves the unrolling to the GPU's compiler, as TVM would simplify each copy."""
    return T.unroll(extent, annotations={"pragma_unroll_explicit": 0})


def vectorized(lanes: int) -> AbstractContextManager[Value]:
    return T.vectorized(lanes)


@contextmanager
def when(condition: Value) -> Iterator[None]:
    with T.If(condition), T.Then():
        yield


@contextmanager
def grid(blocks: Any, threads: int) -> Iterator[tuple[Value, Value]]:
    """Yields `blockIdx.x` and `threadIdx.x`. One block runs even if `blocks` is 0."""
    with (
        T.thread_binding(maximum(blocks, 1), thread="blockIdx.x") as block,
        T.thread_binding(*alike(threads), thread="threadIdx.x") as thread,
    ):
        yield block, thread


@contextmanager
def each_thread(count: Any) -> Iterator[Value]:
    """A grid of `count` independent threads. Yields a thread's number."""
    blocks = (count + (_THREADS - 1)) // _THREADS
    with grid(blocks, _THREADS) as (block, thread), when(block * _THREADS + thread < count):
        yield block * _THREADS + thread
