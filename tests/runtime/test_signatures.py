"""Arguments that are updated, and outputs with strides, on each backend."""

import json
from dataclasses import dataclass, replace

import numpy as np
import pytest
import tvm
import tvm_ffi

from relax_blas.descriptions.gemm import Gemm
from relax_blas.descriptions.sizes import ONE, Size
from relax_blas.descriptions.stored import record_key
from support.graphs import Graph, module_of
from support.values import assert_close


def storing_in(gemm, operands, **signature):
    products = tuple(replace(p, output=o) for p, o in zip(gemm.products, operands, strict=True))
    return replace(gemm, products=products, signature=replace(gemm.signature, **signature))


@pytest.mark.parametrize("offset", [0, 4], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_argument_that_is_read_and_written(platform, dtype, offset):
    """c += a @ b, with no output."""
    if (platform.backend, dtype) == ("cutlass", "float32"):
        pytest.skip("cutlass has no f32")
    graph = Graph(m=150)
    y = graph.linear("m", 72, 32, dtype) + graph.tensor(["m", 72], dtype)
    gemm = platform.described(graph.module([y]))
    *read, c = gemm.signature.arguments
    (residual,) = gemm.products[0].epilogue.operands
    updating = storing_in(gemm, [residual], arguments=(*read, replace(c, updated=True)), outputs=())
    sums, read_back = platform.placed(graph.inputs[2], offset)
    platform.function_of(updating)(*platform.tensors(graph.inputs[:2]), sums)
    assert_close(read_back(), y)


@pytest.mark.parametrize("width", [88, 90])
def test_outputs_with_strides(platform, width):
    """The results land side by side in one wider tensor, and the columns between them survive."""
    torch = pytest.importorskip("torch")
    graph = Graph(m=150)
    x = graph.tensor(["m", 32], "float16")
    columns = [slice(0, 40), slice(48, 72)][: 1 if platform.backend == "cublas" else 2]
    ys = [x @ graph.weight(32, part.stop - part.start, "float16") for part in columns]
    gemm, strides = platform.described(graph.module(ys)), (Size(width), ONE)
    function = platform.function_of(
        storing_in(
            gemm,
            [replace(product.output, strides=strides) for product in gemm.products],
            outputs=tuple(replace(output, strides=strides) for output in gemm.signature.outputs),
        )
    )
    *inputs, whole = platform.tensors([*graph.inputs, np.full((150, width), 7, "float16")])
    function(*inputs, *(tvm_ffi.from_dlpack(torch.from_dlpack(whole)[:, part]) for part in columns))
    result = whole.numpy()
    for part, y in zip(columns, ys, strict=True):
        assert_close(result[:, part], y)
        result[:, part] = 7
    assert (result == 7).all()

    dense = platform.tensors([np.zeros(y.exact.shape, "float16") for y in ys])
    with pytest.raises(ValueError, match=rf"output\) must have strides \[{width}, 1\], but has"):
        function(*inputs, *dense)


def test_new_field_changes_a_key_only_away_from_its_default(cpu):
    @dataclass(frozen=True)
    class Later(Gemm):
        groups: int = 1

    gemm = cpu.described(module_of(lambda g: g.linear(4, 4, 4)))
    assert record_key(Later(**vars(gemm))) == record_key(gemm)
    assert record_key(Later(**vars(gemm), groups=2)) != record_key(gemm)


def test_kind_of_a_later_release_asks_for_an_upgrade(cpu):
    graph = Graph()
    module, _ = cpu.function(graph, graph.linear(4, 4, 4))
    header = json.loads(module.inspect_source())
    assert (bytes(module["get_payload"]())[8], header["kind"]) == (3, "gemm")
    text = json.dumps(header | {"kind": "fft"}).encode()
    later = tvm.get_global_func("relax_blas.create_module")([text])[header["symbol"]]
    with pytest.raises(TypeError, match="takes 3 arguments"):
        later()
    with pytest.raises(ValueError, match=r"cblas has no fft\. Upgrade relax_blas"):
        later(*cpu.tensors([*graph.inputs, np.zeros((4, 4), "float32")]))
