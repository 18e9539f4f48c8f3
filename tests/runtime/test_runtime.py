"""Argument checks, unusual arguments and stored modules, on each backend."""

import os
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm import relax

from support.graphs import Graph
from support.platforms import load_payload
from support.processes import run_python
from support.values import E4M3, Value, assert_close, op

F16 = "float16"


def biased(g):
    return g.linear("m", 24, 32, F16) + g.tensor([24], F16)


@pytest.fixture
def call(platform):
    graph = Graph(m=5)
    y = biased(graph)
    arguments = platform.tensors([*graph.inputs, np.zeros((5, 24), F16)])
    return platform.function(graph, y)[1], arguments, y


@pytest.mark.parametrize(
    ("position", "array", "message"),
    [
        (
            1,
            np.zeros((24, 32), "float32"),
            r"argument 1 \(the right operand\) must have dtype float16",
        ),
        (
            2,
            np.zeros(23, F16),
            r"argument 2 \(a bias or residual\) must have shape \[24\], but has \[23\]",
        ),
        (3, np.zeros((6, 24), F16), r"argument 3 \(the output\) must have shape \[5, 24\]"),
        (0, np.zeros(32, F16), r"argument 0 \(the left operand\) must have rank 2"),
    ],
)
def test_wrong_argument_is_named(platform, call, position, array, message):
    function, arguments, _ = call
    arguments[position] = platform.tensors([array])[0]
    with pytest.raises((TypeError, ValueError), match=message):
        function(*arguments)


def test_wrong_count_and_kind(call):
    function, arguments, _ = call
    with pytest.raises(TypeError, match="takes 4 arguments"):
        function(*arguments[:3])
    with pytest.raises(TypeError, match=r"argument 1 .* must be a tensor"):
        function(arguments[0], 7, *arguments[2:])


def test_non_contiguous_tensor_is_refused(platform, call):
    torch = pytest.importorskip("torch")
    function, arguments, _ = call
    weight = torch.from_dlpack(platform.tensors([np.zeros((32, 24), F16)])[0]).T
    with pytest.raises(
        ValueError, match=r"argument 1 .* must be contiguous, but has strides \[1, 24\]"
    ):
        function(arguments[0], tvm_ffi.from_dlpack(weight), *arguments[2:])


@pytest.mark.parametrize("position", range(4))
def test_view_two_bytes_into_a_buffer(platform, call, position):
    function, arguments, y = call
    arguments[position], read_back = platform.placed(arguments[position].numpy(), 2)
    function(*arguments)
    result = read_back() if position == 3 else arguments[3].numpy()
    assert_close(result, y)


def test_view_between_elements_is_refused(platform, call):
    function, arguments, _ = call
    arguments[0], _ = platform.placed(arguments[0].numpy(), 1)
    with pytest.raises(ValueError, match=r"argument 0 .* aligned to its 2-byte elements"):
        function(*arguments)


def test_threads_share_a_function(platform, call):
    function = call[0]

    def work(seed):
        for m in range(1 + seed, 80, 8):
            graph = Graph(seed, m=m)
            y = biased(graph)
            arguments = platform.tensors([*graph.inputs, np.zeros((m, 24), F16)])
            function(*arguments)
            assert_close(arguments[-1].numpy(), y)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_result_outlives_its_module(platform):
    graph = Graph(m=5)
    y = biased(graph)
    vm = platform.compile(biased, m=5)
    (result,) = vm["main"](*platform.tensors(graph.inputs))
    del vm
    assert_close(result.numpy(), y)


@pytest.mark.parametrize("runtime_only", ["0", "1"])
def test_exported_library_runs_in_a_fresh_process(platform, tmp_path, runtime_only):
    graph = Graph(m=7)
    y = biased(graph) * graph.scale([24], F16, constant=True)
    library = tmp_path / "model.so"
    tvm.compile(platform.offload(graph.module([y])), platform.target).export_library(str(library))
    np.savez(tmp_path / "inputs.npz", *graph.inputs)
    run_python(
        """
        import numpy as np, tvm
        from tvm.runtime.vm import VirtualMachine
        folder, device = sys.argv[1], tvm.device(sys.argv[2])
        vm = VirtualMachine(tvm.runtime.load_module(folder + "/model.so"), device)
        inputs = [tvm.runtime.tensor(x, device) for x in np.load(folder + "/inputs.npz").values()]
        np.save(folder + "/result.npy", vm["main"](*inputs)[0].numpy())
        """,
        tmp_path,
        platform.device.type,
        env={**os.environ, "TVM_USE_RUNTIME_LIB": runtime_only, "RELAX_BLAS_NVCC": "none"},
    )
    assert_close(np.load(tmp_path / "result.npy"), y)


def test_load_cycles_leave_no_memory_behind(platform):
    run_python(
        """
        import numpy as np, tvm
        from runtime.test_runtime import biased
        from support.graphs import Graph
        from support.processes import used_gpu_bytes, resident_bytes
        from support.platforms import platform_for
        platform, graph = platform_for(sys.argv[1]), Graph(m=5)
        module, _ = platform.function(graph, biased(graph))
        payload, symbol = module["get_payload"](), module["get_symbol"]()
        del module, _
        arguments = platform.tensors([*graph.inputs, np.zeros((5, 24), "float16")])
        # An unaligned view makes each module allocate device memory.
        (buffer,) = platform.tensors([np.zeros(25, "float16")])
        arguments[2] = buffer._create_view([24], "float16", 2)
        load = tvm.get_global_func("ffi.Module.load_from_bytes.relax_blas")

        def cycle(count):
            for _ in range(count):
                load(payload)[symbol](*arguments)
            return resident_bytes(), used_gpu_bytes() if sys.argv[1] != "cblas" else 0

        before, after = cycle(50), cycle(1000)
        assert after[0] - before[0] < 1 << 20, (before, after)
        assert after[1] - before[1] <= 0, (before, after)
        """,
        platform.backend,
    )


def test_exit_with_live_modules(platform):
    done = run_python(
        """
        import ctypes
        from runtime.test_runtime import biased
        from support.graphs import Graph
        from support.platforms import platform_for
        platform, graph = platform_for(sys.argv[1]), Graph(m=5)
        y = biased(graph)
        kept, leaked = platform.compile(biased, m=5), platform.compile(biased, m=5)
        for vm in (kept, leaked):
            platform.verify(vm, graph, y)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))
        """,
        platform.backend,
    )
    assert "rror" not in done.stderr


@pytest.fixture
def payload(cpu):
    graph = Graph(m=5)
    return bytes(cpu.function(graph, biased(graph))[0]["get_payload"]())


def test_every_damaged_or_short_payload_is_refused(payload):
    for position in range(len(payload)):
        flipped = payload[:position] + bytes([payload[position] ^ 1]) + payload[position + 1 :]
        for damaged in (flipped, payload[:position]):
            with pytest.raises(ValueError, match="damaged"):
                load_payload(damaged)


def test_newer_format_asks_for_an_upgrade(payload):
    with pytest.raises(ValueError, match=r"format version 4.*Upgrade relax_blas"):
        load_payload(payload[:8] + struct.pack("<Q", 4) + payload[16:])


@pytest.mark.parametrize(("batch", "rows"), [(514, 1024), (2, 2**19 + 16)], ids=["count", "stride"])
def test_offset_beyond_2_to_the_31(platform, batch, rows):
    """The last batch lies more than 2^31 elements into the weights, of which 16 rows are read."""
    graph = Graph()
    x, w = graph.tensor([4, 4096], E4M3), graph.tensor([1, 16, 4096], E4M3)
    graph.parameters[1] = relax.Var("weights", relax.TensorType([batch, rows, 4096], E4M3))
    first_rows = op.strided_slice(graph.parameters[1], [1], [0], [16])
    used = Value(graph, first_rows, w.exact, rounds=False)
    y = x.matmul(used.T, "float32")
    _, function = platform.function(graph, y)
    weights = tvm.runtime.empty([batch, rows, 4096], E4M3, platform.device)
    left, last = platform.tensors(graph.inputs)
    last.copyto(weights._create_view(last.shape, E4M3, (batch - 1) * rows * 4096))
    output = tvm.runtime.empty([batch, 4, 16], "float32", platform.device)
    function(left, weights, output)
    assert_close(output.numpy()[-1:], y)
