"""A VM with TVM's default allocator, over many sizes."""

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op

import relax_blas
from support.functions import function_of, normal
from support.processes import resident_bytes, used_gpu_bytes


def compiled(way, mod, target):
    plain = tvm.target.Target({**target.export(), "libs": []})
    if way == "Offload":
        return tvm.compile(relax_blas.Offload(plain)(mod), plain)
    return (
        tvm.compile(mod, target) if way == "libs" else tvm.compile(mod, plain, relax_pipeline=way)
    )


@pytest.mark.parametrize("way", ["blas", "libs", "Offload"])
def test_the_pool_stays_bounded(target, way):
    arrays = normal("float32", x=(5, 8), w=(8, 2048), v=(2048, 8))
    mod = function_of(
        lambda x, w, v: {"y": op.matmul(op.abs(op.matmul(x, w)), v)}, arrays, {5: "length"}
    )
    device = tvm.device_from_target(target)
    main = relax.VirtualMachine(compiled(way, mod, target), device)["main"]
    _, w, v = arrays.values()
    weights = [tvm.runtime.tensor(each, device) for each in (w, v)]
    used = resident_bytes if target.kind.name == "llvm" else used_gpu_bytes

    def call(length):
        return main(tvm.runtime.tensor(np.ones((length, 8), "float32"), device), *weights)[0]

    call(300), call(1)
    before = used()
    for length in range(1, 300):
        result = call(length).numpy()
    # Each length would keep two buffers of its own, 700 MiB in all.
    assert used() - before < 64 << 20
    np.testing.assert_allclose(result[-1], abs(w.sum(0, float)) @ v, atol=1e-3)
