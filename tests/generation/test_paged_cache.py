"""A model as TVM's own are written: `relax.frontend.nn`, a `PagedKVCache`, and CUDA graphs."""

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm.kv_cache import PagedKVCache, RopeMode, TIRPagedKVCache

import relax_blas
from support.functions import candidates
from support.platforms import modules_of_kind

WIDTH, HEADS, DEPTH, DTYPE = 128, 2, 64, "float16"


class Model(nn.Module):
    def __init__(self, target):
        self._target = target
        self.norm, self.later_norm = (nn.RMSNorm(WIDTH, -1, 1e-5, bias=False) for _ in range(2))
        self.qkv, self.mix = (nn.Linear(WIDTH, n * WIDTH, bias=False) for n in (3, 1))
        self.gate_up, self.down = (nn.Linear(WIDTH, n * WIDTH, bias=False) for n in (2, 1))

    def prefill(self, x, cache):
        qkv = nn.reshape(self.qkv(self.norm(x)), (1, x.shape[1], 3 * HEADS, DEPTH))
        context = cache.attention_with_fused_qkv(0, qkv, HEADS, DEPTH**-0.5)
        x = x + self.mix(nn.reshape(context, x.shape))
        gate, up = nn.split(self.gate_up(self.later_norm(x)), 2, axis=-1)
        return x + self.down(nn.silu(gate) * up)

    decode = prefill

    def create_cache(self):
        sizes = (tvm.tirx.IntImm("int64", n) for n in (1, 64, 32, 16, 0))
        return TIRPagedKVCache(
            "mha", *sizes, relax.ShapeExpr([0, 1]), 1, HEADS, HEADS, DEPTH, DEPTH, 0, 0,
            RopeMode.NONE, 1, 10000, {}, relax.prim_value(0), DEPTH, False, DTYPE, self._target,
        )  # fmt: skip

    def exported(self):
        def step(length):
            x = nn.spec.Tensor([1, length, WIDTH], DTYPE)
            return {"x": x, "cache": nn.spec.Object(PagedKVCache), **modes("packed")}

        def modes(weights):
            return {"$": {"param_mode": weights, "effect_mode": "none"}}

        self.to(DTYPE)
        return self.export_tvm(
            {"prefill": step("n"), "decode": step(1), "create_cache": modes("none")}
        )


def in_numpy(x, w):
    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[f"{name}.weight"]

    q, k, v = (
        (norm(x, "norm") @ w["qkv.weight"].T).reshape(-1, 3, HEADS, DEPTH).transpose(1, 2, 0, 3)
    )
    powers = np.tril(np.exp(q @ k.swapaxes(1, 2) * DEPTH**-0.5))
    context = (powers / powers.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(x.shape)
    x = x + context @ w["mix.weight"].T
    gate, up = np.split(norm(x, "later_norm") @ w["gate_up.weight"].T, 2, -1)
    return x + (gate / (1 + np.exp(-gate)) * up) @ w["down.weight"].T


def test_its_gemms_and_norms_are_offloaded_through_libs(target):
    (mod, parameters), on_gpu = Model(target).exported(), target.kind.name == "cuda"
    operations = candidates(relax_blas.explain(mod, target))
    for name in ("prefill", "decode"):
        own = [each for each in operations if each.function == name]
        assert all(each.backend for each in own)
        assert [sum(each.kind == kind for each in own) for kind in ("gemm", "rows")] == [4, 2]
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": on_gpu}):
        executable = tvm.compile(mod, target)
    assert modules_of_kind("relax_blas", executable.mod)
    assert ("cuda_graph.run_or_capture" in executable.as_text()) == on_gpu

    device, random = tvm.device_from_target(target), np.random.default_rng(0)
    w = {
        name: (random.standard_normal(p.shape) * (WIDTH**-0.5 if p.ndim > 1 else 1)).astype(DTYPE)
        for name, p in parameters
    }
    weights = [tvm.runtime.tensor(array, device) for array in w.values()]
    vm, x = (
        relax.VirtualMachine(executable, device),
        random.standard_normal((9, WIDTH)).astype(DTYPE),
    )
    cache, results = vm["create_cache"](), []

    def state(name, *arguments):
        tvm.get_global_func(f"vm.builtin.kv_state_{name}")(cache, *arguments)

    state("add_sequence", 0)
    for name, rows in [("prefill", x[:5]), *(("decode", x[i : i + 1]) for i in range(5, 9))]:
        state("begin_forward", tvm_ffi.Shape([0]), tvm_ffi.Shape([len(rows)]))
        results.append(vm[name](tvm.runtime.tensor(rows[None], device), cache, weights).numpy()[0])
        state("end_forward")
    exact = in_numpy(
        x.astype("float64"), {name: each.astype("float64") for name, each in w.items()}
    )
    np.testing.assert_allclose(np.concatenate(results), exact, rtol=0, atol=2e-2)
