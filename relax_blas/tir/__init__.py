"""The only code that builds or reads TIR, whose Python API changes with each release of TVM.

- `values`: scalar expressions and symbolic sizes. `scalars` adds IEEE 754 arithmetic by target.
- `tensors`: definitions element by element, for a scheduler.
- `statements`: bodies with their own loops, threads and shared memory.
- `kernels`: makes a kernel and its Relax call of either. `assertions` makes one raise errors.
- `printing`: the kernel of a graph in the expression language.
- `nests`: reads a kernel's loops, and `operators` the expressions in them.
- `pipelines`: passes on lowered kernels.
"""

from .assertions import asserting_guards, assertion, host_assertion
from .cuda_math import to_fp8
from .entropy import host_entropy
from .kernels import (
    BoundCall,
    Kernel,
    bind_call,
    call,
    call_scatter,
    call_scheduled,
    is_kernel,
    kernel_of,
    scheduled_kernel,
)
from .literals import with_exact_doubles
from .nests import (
    Definition,
    Nest,
    ParallelLoop,
    accesses,
    is_register,
    loads_in,
    nests_of,
    redirect,
    same_position,
    stores_in,
)
from .opaque import (
    call_opaque,
    cuda_statement,
    independent,
    private,
    while_true,
    without_scope_pragmas,
)
from .operators import composed, decomposed, is_instruction, shuffled
from .printing import call_expression
from .scalars import Scalars
from .statements import (
    Buffer,
    Statement,
    each_thread,
    emit,
    flat,
    grid,
    local,
    on_stack,
    prefetch,
    serial,
    shared,
    sync_threads,
    unrolled,
    vectorized,
    when,
)
from .tensors import Tensor, compute, read_broadcast, reduce, reduce_axes
from .values import (
    Key,
    Value,
    Variable,
    all_of,
    any_of,
    as_size,
    bits_of,
    clamp,
    compare,
    const,
    dtype_of,
    equal,
    if_then_else,
    in_bounds,
    intrinsic,
    is_static,
    is_symbol,
    kind_of,
    like,
    limit,
    logical_not,
    maximum,
    minimum,
    not_equal,
    select,
    substitute,
    symbol,
    symbols_in,
    total,
    unflatten,
)
