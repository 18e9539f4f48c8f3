"""Runs the fusions' GPU schedules on the CPU, one thread after another between barriers.

That checks tilings, masks and what threads exchange through shared memory, which is all of ROCm's
code. On CUDA, shuffles replace a part of that exchange.
"""

from unittest import mock

import tvm_ffi
from tvm import tirx

from relax_blas import tir
from relax_blas.fusion import cpu, gpu, tilings
from relax_blas.tir.nests import nodes_in
from relax_blas.tir.statements import recorded


def _is_barrier(node):
    return any(tir.kind_of(x.value) == "tvm_storage_sync" for x in nodes_in(node, tirx.Evaluate))


def _serial(loop, body):
    return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, body)


def _block(threads):
    """Gives each register a copy for each thread, and runs all threads up to each barrier."""
    thread, count = threads.loop_var, int(threads.extent)
    own = {
        x.buffer: tirx.decl_buffer(
            [count if x.buffer.scope() == "local" else 1, *x.buffer.shape], x.buffer.dtype
        )
        for x in nodes_in(threads.body, tirx.AllocBuffer)
    }
    views = nodes_in(threads.body, tirx.DeclBuffer)

    def moved(buffer, index):
        if buffer in own:
            return own[buffer], [thread if buffer.scope() == "local" else 0, *index]

    def by_phases(statement):
        if not _is_barrier(statement):
            fresh = tirx.Var("thread", thread.ty)
            body = tir.substitute(statement, {thread: fresh})
            return tirx.For(fresh, threads.min, threads.extent, tirx.ForKind.SERIAL, body)
        if isinstance(statement, tirx.SeqStmt):
            return tirx.SeqStmt(list(map(by_phases, statement.seq)))
        if isinstance(statement, tirx.For):
            return _serial(statement, by_phases(statement.body))
        if isinstance(statement, tirx.IfThenElse):
            assert tir.kind_of(statement.condition) == "constant"
            return by_phases(statement.then_case)
        return tirx.Evaluate(0)

    declarations = (tirx.AllocBuffer, tirx.DeclBuffer), lambda _: tirx.Evaluate(0)
    body = tir.redirect(tvm_ffi.structural_map(threads.body, declarations), moved)
    return tirx.SeqStmt([*views, *map(tirx.AllocBuffer, own.values()), by_phases(body)])


def _on_the_cpu(loop):
    if loop.kind == tirx.ForKind.THREAD_BINDING and loop.thread_binding.thread_tag == "threadIdx.x":
        return _block(loop)
    return _serial(loop, loop.body)


def _print_kernel(fusion, parameters, scalars, part, _parts):
    def whole():
        with tir.when(tir.equal(part, 0)):
            gpu.print_kernel(fusion, parameters, scalars)

    tir.emit(tvm_ffi.structural_map(recorded(whole), (tirx.For, _on_the_cpu)))


def gpu_schedules():
    """Within this context, the CPU's fusions are grouped, split and tiled as a GPU's."""
    return mock.patch.multiple(cpu, MACHINE=tilings.MACHINE, print_kernel=_print_kernel)


def emulated(mod):
    """A module that was offloaded for ROCm, with kernels that compile for the CPU."""
    for name, kernel in mod.functions_items():
        if tir.is_kernel(kernel):
            mod[name] = kernel.with_body(
                tvm_ffi.structural_map(kernel.body, (tirx.For, _on_the_cpu))
            )
    return mod
