"""Streams, graphs, faults and memory on a real GPU."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tvm
import tvm_ffi

from relax_blas import device_info
from runtime.test_runtime import biased
from support.cases.fp8 import scaled
from support.graphs import Graph
from support.hip_stand_in.control import relabelled
from support.platforms import with_tactic
from support.processes import run_python
from support.values import E4M3, assert_close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


@pytest.fixture(params=["cublas", "cutlass"])
def gpu(request):
    return request.getfixturevalue(request.param)


def staged(g):
    """On cuBLASLt this needs scratch memory. Without FP8, a long K makes our own kernel need it."""
    if device_info().capability < (8, 9):
        return g.linear(256, 512, 4096, "bfloat16")
    return scaled(g, "vector", batch=(4,), m=256, n=512, k=1024)


def _arguments(platform, seed):
    graph = Graph(seed)
    y = staged(graph)
    return platform.tensors([*graph.inputs, np.zeros(y.exact.shape, y.dtype)]), y


def _function(platform):
    graph = Graph()
    return platform.function(graph, staged(graph))[1]


def _capture(function, arguments):
    graph = torch.cuda.CUDAGraph()
    with tvm_ffi.use_torch_stream(torch.cuda.graph(graph)):
        function(*arguments)
    return graph


def test_cpu_tensor_is_refused(gpu):
    arguments, _ = _arguments(gpu, 0)
    arguments[1] = tvm.runtime.tensor(arguments[1].numpy())
    with pytest.raises(ValueError, match=r"argument 1 .* must be on cuda:0, but is on cpu:0"):
        _function(gpu)(*arguments)


def test_one_graph_destroyed_the_other_replayed(gpu):
    function = _function(gpu)  # Its first call is captured.
    (first, _), (second, y) = _arguments(gpu, 1), _arguments(gpu, 2)
    graphs = [_capture(function, first), _capture(function, second)]
    assert not second[-1].numpy().any()
    graphs[0].replay()
    del graphs[0]
    torch.cuda.synchronize()
    function(*first)
    del function
    gc.collect()
    graphs[0].replay()
    assert_close(second[-1].numpy(), y)


def test_graphs_replay_at_the_same_time(gpu):
    function = _function(gpu)
    cases = [_arguments(gpu, seed) for seed in range(3)]
    graphs = [(_capture(function, arguments), torch.cuda.Stream()) for arguments, _ in cases]
    for _ in range(100):
        for graph, stream in graphs:
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for arguments, y in cases:
        assert_close(arguments[-1].numpy(), y)


def test_tvms_cuda_graphs(gpu):
    def build(g):
        x = g.tensor([32, 64], "float16")
        for _ in range(4):
            x = x @ g.weight(64, 64, "float16", constant=True)
        return x

    graph = Graph()
    y = build(graph)
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}):
        executable = tvm.compile(gpu.offload(graph.module([y])), gpu.target)
    assert "cuda_graph.run_or_capture" in executable.as_text()
    vm = tvm.relax.VirtualMachine(executable, gpu.device)
    for _ in range(3):
        gpu.verify(vm, graph, y)


def test_eight_threads_on_their_own_streams(gpu):
    function = _function(gpu)
    cases = [_arguments(gpu, seed) for seed in range(8)]

    def work(arguments):
        stream, output = torch.cuda.Stream(), torch.from_dlpack(arguments[-1])
        with tvm_ffi.use_torch_stream(torch.cuda.stream(stream)):
            for _ in range(50):
                # On any other stream, the product would race with this.
                torch.cuda._sleep(100_000)
                output.zero_()
                function(*arguments)
        stream.synchronize()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, [arguments for arguments, _ in cases]))
    for arguments, y in cases:
        assert_close(arguments[-1].numpy(), y)


def test_per_tensor_fp8_bmm_is_one_launch(gpu):
    from cuda.bindings import runtime

    graph = Graph()
    y = scaled(graph, "tensor", batch=(8,), m=256, n=256, k=256)
    arguments = gpu.tensors([*graph.inputs, np.zeros(y.exact.shape, y.dtype)])
    captured = torch.cuda.CUDAGraph(keep_graph=True)
    function = gpu.function(graph, y)[1]
    with tvm_ffi.use_torch_stream(torch.cuda.graph(captured)):
        function(*arguments)
    raw = runtime.cudaGraph_t(captured.raw_cuda_graph())
    _, nodes, _ = runtime.cudaGraphGetNodes(raw, runtime.cudaGraphGetNodes(raw)[2])
    kinds = [runtime.cudaGraphNodeGetType(node)[1].name for node in nodes]
    assert kinds.count("cudaGraphNodeTypeKernel") == 1, kinds


def test_ten_thousand_shapes_leave_memory_bounded(gpu):
    run_python(
        """
        import tvm
        from runtime.test_runtime import biased
        from support.graphs import Graph
        from support.processes import used_gpu_bytes, resident_bytes
        from support.platforms import platform_for
        platform, graph = platform_for(sys.argv[1]), Graph(m=15000)
        _, function = platform.function(graph, biased(graph))
        x, w, bias = platform.tensors(graph.inputs)
        y = tvm.runtime.empty([15000, 24], "float16", platform.device)

        def run(sizes):
            for m in sizes:
                function(x._create_view([m, 32]), w, bias, y._create_view([m, 24]))
            return resident_bytes(), used_gpu_bytes()

        before, after = run(range(1, 15000, 3)), run(m for m in range(1, 15000) if m % 3 != 1)
        assert after[0] - before[0] < 8 << 20 and after[1] - before[1] < 8 << 20, (before, after)
        """,
        gpu.backend,
    )


def test_out_of_memory_then_success(cublas):
    graph = Graph(m=1)
    _, function = cublas.function(
        graph, scaled(graph, "column", n=16384, k=16, out="float8_e4m3fn")
    )
    # The result fits, but not its float32 stage.
    m = torch.cuda.mem_get_info()[1] // 16384 // 4 + 1
    arguments = cublas.tensors(graph.inputs)
    x, y = (tvm.runtime.empty([m, n], "float8_e4m3fn", cublas.device) for n in (16, 16384))
    with pytest.raises(RuntimeError, match=r"could not allocate \d+ bytes of GPU memory"):
        function(x, *arguments[1:], y)
    graph = Graph(m=3)
    expected = scaled(graph, "column", n=16384, k=16, out="float8_e4m3fn")
    result = y._create_view([3, 16384])
    function(*cublas.tensors(graph.inputs), result)
    assert_close(result.numpy(), expected)


def test_exit_after_an_illegal_address(gpu):
    if device_info().capability < (8, 9):
        pytest.skip("its operands are FP8")
    done = run_python(
        """
        import torch, tvm_ffi
        from runtime.test_cuda_runtime import _function
        from support.platforms import platform_for

        platform = platform_for(sys.argv[1])
        dropped, kept = _function(platform), _function(platform)
        # torch's tensors, as the destructors of TVM's own throw after a fault.
        shapes = [(4, 256, 1024), (4, 512, 1024), (4, 256, 1), (4, 512, 1)]
        arguments = [torch.ones(shape, device="cuda") for shape in shapes]
        arguments[:2] = [x.to(torch.float8_e4m3fn) for x in arguments[:2]]
        output = torch.empty(4, 256, 512, dtype=torch.bfloat16, device="cuda")
        for function in (dropped, kept):
            function(*arguments, output)
        stray = torch._C._construct_storage_from_data_pointer(256, output.device, 1 << 30)
        try:
            torch.empty(0, device="cuda").set_(stray, 0, (1024,), (1,)).add_(1)
            torch.cuda.synchronize()
        except RuntimeError as error:
            print(error)
        del dropped, function
        """,
        gpu.backend,
    )
    assert "illegal memory access" in done.stdout
    assert "terminate" not in done.stderr


def test_context_of_the_caller_stays_current(gpu):
    """The arguments and the stream belong to a context that is not the primary one."""
    from cuda.bindings import driver

    def checked(result):
        assert result[0] == driver.CUresult.CUDA_SUCCESS
        return result[-1]

    function = _function(gpu)
    expected, y = _arguments(gpu, 0)
    hosted = [tensor.copyto(tvm.cpu()) for tensor in expected]
    function(*expected)  # The primary context has its own resources by now.
    own = checked(driver.cuCtxCreate(None, 0, 0))
    try:
        stream = checked(driver.cuStreamCreate(1))
        arguments, addresses = [], []
        for tensor in hosted:
            addresses.append(checked(driver.cuMemAlloc(size := tensor.numpy().nbytes)))
            source = tensor.numpy()
            checked(driver.cuMemcpyHtoD(addresses[-1], source.ctypes.data, size))
            arguments.append(relabelled(tensor, gpu.device, int(addresses[-1])))
        with tvm_ffi.use_raw_stream(gpu.device, int(stream)):
            function(*arguments)
        assert checked(driver.cuCtxGetCurrent()) == own
        checked(driver.cuStreamSynchronize(stream))
        result = np.zeros(y.exact.shape, y.dtype)
        checked(driver.cuMemcpyDtoH(result.ctypes.data, addresses[-1], result.nbytes))
        del function
        gc.collect()
        assert checked(driver.cuCtxGetCurrent()) == own
    finally:
        checked(driver.cuCtxDestroy(own))
    assert_close(result, y)


def test_kernel_for_another_architecture(cutlass):
    graph = Graph(m=5)
    module, _ = cutlass.function(graph, biased(graph))
    description = json.loads(module.inspect_source())
    description["plan"]["architectures"][0]["capability"] = 50
    other = tvm.get_global_func("relax_blas.create_module")([json.dumps(description).encode(), b""])
    with pytest.raises(RuntimeError, match=r"has kernels for sm_50, but this GPU is sm_\d+"):
        other[description["symbol"]](
            *cutlass.tensors([*graph.inputs, np.zeros((5, 24), "float16")])
        )


def test_tf32_only_on_request(cublas):
    graph = Graph()
    y = graph.linear(256, 256, 256)
    cublas.check(graph, y)
    with pytest.raises(AssertionError, match="elements are wrong"):
        cublas.check(graph, y, tf32=True)
    y.error = np.abs(graph.inputs[0]) @ np.abs(graph.inputs[1].T) * 2**-9
    cublas.check(graph, y, tf32=True)


@pytest.mark.hopper
def test_fast_accumulation_only_on_request(gpu):
    graph = Graph()
    # The tensor cores' 14 bits hold a sum of 128 such products, but not of 8192.
    a, b = (graph.given(graph.random.choice([1, 1.5], (128, 8192)).astype(E4M3)) for _ in "ab")
    y = a.matmul(b.T, "float32")
    y.error = np.zeros_like(y.exact)
    gpu.check(graph, y)
    with with_tactic("cooperative 128x64 split 2"):  # Four parts would each be exact.
        with pytest.raises(AssertionError, match="elements are wrong"):
            gpu.check(graph, y, fast_accumulation=True)
        y.error = y.exact * 2**-4
        gpu.check(graph, y, fast_accumulation=True)
