"""`weights="parameters"`: the weights stay outside the module, and entry points share them."""

import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
import tvm
from onnx import helper
from torch import nn
from tvm import relax

import relax_blas
from relax_blas.frontends.errors import ModelError
from relax_blas.target_libs import stock_pipeline
from relax_blas.transform.passes import offload
from relax_blas.weights import save_weights
from support import models
from support.models import onnx_layer, onnx_model
from support.processes import run_python


def loaded(mod, target, path):
    device = tvm.device_from_target(target)
    vm = models.load(mod, target)
    held = relax_blas.load_weights(path, device)

    def call(name, *arrays):
        return vm[name](*(tvm.runtime.tensor(np.asarray(x), device) for x in arrays), *held).numpy()

    return call


def names(function, start=1):
    return [parameter.name for parameter in function.params[start:]]


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.head.weight, self.unused = self.embedding.weight, nn.Linear(3, 3)
        self.mix = nn.Parameter(torch.randn(16, 16).T)
        self.register_buffer("factor", torch.tensor(3.0), persistent=False)

    def encode(self, ids):
        return self.embedding(ids) @ self.mix

    def forward(self, ids):
        return self.head(self.encode(ids)) * self.factor


@torch.no_grad()
def test_entry_points_share_the_weights(target, tmp_path):
    model, ids, path = Tied(), torch.randint(50, (2, 3)), tmp_path / "poids é.safetensors"
    examples, shapes = {"main": (ids,), "encode": (ids,)}, {"encode": ({1: torch.export.Dim("n")},)}
    mod = relax_blas.from_torch(model, examples, shapes, weights="parameters", weights_file=path)
    wanted = ["mix.permute(1, 0)", "embedding.weight", "head.bias"]
    assert names(mod["main"]) == names(mod["encode"]) == wanted
    assert safetensors.numpy.load_file(path).keys() == set(wanted)
    assert len(tvm.ir.save_json(mod)) < 60_000
    models.assert_offloaded(relax_blas.explain(mod, target), 3)
    call, longer = loaded(mod, target, path), torch.randint(50, (2, 7))
    np.testing.assert_allclose(call("main", ids), model(ids), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(call("encode", longer), model.encode(longer), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int8, torch.bool])
def test_the_file_keeps_every_bit(tmp_path, dtype):
    model = models.Function(lambda x: x + model.first.float() + model.second.float())
    for name, shape in {"first": (2, 3), "second": ()}.items():
        model.register_buffer(name, (torch.randn(shape) * 9).to(dtype))
    relax_blas.from_torch(
        model, (torch.ones(3),), weights="parameters", weights_file=tmp_path / "w"
    )
    for ours, theirs in zip(
        relax_blas.load_weights(tmp_path / "w", tvm.cpu()), model.buffers(), strict=True
    ):
        assert torch.from_dlpack(ours).dtype == dtype
        assert torch.equal(torch.from_dlpack(ours).float(), theirs.float())


def test_a_bad_file_or_option_is_named(tmp_path):
    path, layer = tmp_path / "w", nn.Linear(8, 8)
    with pytest.raises(ValueError, match='"constants" or "parameters"'):
        relax_blas.from_torch(layer, (torch.ones(8),), weights="outside")
    with pytest.raises(ModelError, match="cannot read the weights"):
        relax_blas.load_weights(path, tvm.cpu())
    safetensors.numpy.save_file({"a": np.ones(64)}, path)
    with pytest.raises(ModelError, match="not the weights_file"):
        relax_blas.load_weights(path, tvm.cpu())
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ModelError, match="cannot read the weights"):
        relax_blas.load_weights(path, tvm.cpu())


def test_a_damaged_file_is_refused_and_one_without_checksums_opens(tmp_path):
    path, arrays = tmp_path / "w", {"b": np.arange(1.0, 9.0), "empty": np.ones(0), "a": np.ones(2)}
    save_weights(arrays, path)
    whole = path.read_bytes()
    for start in range(0, len(whole), 8):
        path.write_bytes(whole[:start] + bytes(8) + whole[start + 8 :])
        with pytest.raises(ModelError, match=r"cannot read the weights|is damaged"):
            relax_blas.load_weights(path, tvm.cpu())
    listing = json.dumps([[name, "float64"] for name in arrays])
    safetensors.numpy.save_file(arrays, path, {"relax_blas.parameters": listing})
    loaded = relax_blas.load_weights(path, tvm.cpu())
    assert [x.numpy().tolist() for x in loaded] == [x.tolist() for x in arrays.values()]


def test_onnx_models_share_equal_weights(target, tmp_path):
    model, reference = onnx_layer()
    w = onnx.numpy_helper.to_array(model.graph.initializer[0])
    weights = {"same": w, "b": np.ones(48, "float32"), "shape": np.array([-1])}
    nodes = [
        helper.make_node("Gemm", ["x", "same", "b"], ["h"], transB=1),
        helper.make_node("Reshape", ["h", "shape"], ["y"]),
    ]
    other = onnx_model(nodes, {"x": [1, 32]}, weights)
    onnx.save(model, tmp_path / "a.onnx", save_as_external_data=True, size_threshold=0)
    sources, path = {"many": tmp_path / "a.onnx", "one": other}, tmp_path / "w"
    mod = relax_blas.from_onnx(sources, {"batch": 3}, weights="parameters", weights_file=path)
    assert names(mod["many"]) == names(mod["one"]) == ["w", "b", "b_"]
    assert len(other.graph.initializer) == 3
    call, x = (
        loaded(mod, target, path),
        np.random.default_rng(0).standard_normal((3, 32), "float32"),
    )
    np.testing.assert_allclose(call("many", x), reference(x), atol=1e-4)
    np.testing.assert_allclose(call("one", x[:1]), x[0].astype("float64") @ w.T + 1, atol=1e-4)


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_onnx_writes_its_cache_in_place_if_asked(target, mode):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 24]>
        g (float[2, 4, 3] cache, float[2, 2, 3] x, int64[2] at) => (float[2, 4, 3] y, float[] z) {{
            before = ReduceSum<keepdims = 0>(cache)
            y = TensorScatter<mode = "{mode}">(cache, x, at)
            z = Add(y, before)
        }}""")
    device, at = tvm.device_from_target(target), np.array([0, 3 if mode == "circular" else 2])
    mod = relax_blas.from_onnx(model, in_place=["cache"])
    executable = tvm.compile(mod, target, relax_pipeline="blas")
    old, x = np.ones((2, 4, 3), "float32"), np.arange(12, dtype="float32").reshape(2, 2, 3)
    given = [tvm.runtime.tensor(each, device) for each in (old, x, at)]
    y, z = relax.VirtualMachine(executable, device)["main"](*given)
    old[[[0], [1]], (at[:, None] + [0, 1]) % 4] = x
    assert y.data_ptr() == given[0].data_ptr()
    assert np.array_equal(y.numpy(), old) and np.array_equal(z.numpy(), old + 24)


def test_identical_layers_compile_once(target):
    def kernels(count):
        layers = [
            nn.Sequential(nn.Linear(8, 8), nn.Softplus(), nn.LogSoftmax(0)) for _ in range(count)
        ]
        shapes, x = ({0: torch.export.Dim("n")},), torch.ones(4, 8)
        mod = relax_blas.from_torch(nn.Sequential(*layers), (x,), shapes, weights="parameters")
        with target:
            lowered = stock_pipeline(target)(offload(mod, target)[0])
        return len(lowered.functions), len(lowered.attrs["external_mods"])

    assert kernels(2) == kernels(5)


def test_exporting_and_loading_hold_the_weights_at_most_once(tmp_path):
    done = run_python(
        """
        import re, torch, tvm, relax_blas
        def peak_of(action):
            def kib(name):
                return int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
            open("/proc/self/clear_refs", "w").write("5")
            before, result = kib("VmRSS"), action()
            print((kib("VmHWM") - before) / (8 * 32 << 10))
        def export(width):
            mod = relax_blas.from_torch(
                model, (torch.ones(width),), weights="parameters", weights_file=sys.argv[1] + "/w"
            )
            tvm.compile(mod, "llvm", relax_pipeline="blas").export_library(sys.argv[1] + "/a.so")
        model = torch.nn.Linear(2, 2)
        export(2)
        model = torch.nn.Sequential(*(torch.nn.Linear(2896, 2896) for _ in range(8)))
        peak_of(lambda: export(2896))
        peak_of(lambda: relax_blas.load_weights(sys.argv[1] + "/w", tvm.cpu()))
        """,
        tmp_path,
    )
    exporting, loading = map(float, done.stdout.split())
    assert exporting < 0.3 and loading < 1.3
