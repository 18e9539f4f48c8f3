"""`relax_blas.load`, and calls of the model that it gives."""

import collections
import gc
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import tvm
from onnx.helper import make_node
from tvm import relax

import relax_blas
from relax_blas import ModelError
from relax_blas.interface import TensorInfo
from relax_blas.loading import compiling
from support.models import onnx_layer, onnx_model
from support.processes import resident_bytes, run_python

generator = np.random.default_rng(0)
W = generator.standard_normal((8, 2048), "float32")


def normal(*shape):
    return generator.standard_normal(shape, "float32")


def assert_right(results, x, bias):
    assert list(results) == ["y"]
    np.testing.assert_allclose(results["y"], x.astype(float) @ W + bias, rtol=1e-5, atol=1e-5)


def export(mod, path, **options):
    tvm.compile(mod, "llvm", **options).export_library(str(path))
    return path


@pytest.fixture(scope="module")
def onnx_file(tmp_path_factory):
    nodes = [make_node("MatMul", ["x.1", "w"], ["h"]), make_node("Add", ["h", "self"], ["y"])]
    path = tmp_path_factory.mktemp("load") / "modèle 1.onnx"
    onnx.save(onnx_model(nodes, {"x.1": ["batch", 8], "self": ["batch", 1]}, {"w": W}), path)
    return path


@pytest.fixture(scope="module")
def library(onnx_file):
    mod = relax_blas.from_onnx(onnx_file)
    return export(mod, onnx_file.with_name("model.so"), relax_pipeline="blas")


@pytest.fixture(scope="module")
def model(library):
    return relax_blas.load(library)


def test_it_lists_its_inputs_and_outputs(model):
    assert model.inputs == (
        TensorInfo("x.1", "float32", ("batch", 8)),
        TensorInfo("self", "float32", ("batch", 1)),
    )
    assert model.outputs == (TensorInfo("y", "float32", ("batch", 2048)),)
    assert model.backends == ("cblas",)
    assert "self: float32[batch, 1]) -> (y: float32[batch, 2048])" in repr(model)


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_by_position_name_or_dict(model, batch):
    x, bias = normal(batch, 8), normal(batch, 1)
    assert_right(model(x, bias), x, bias)
    assert_right(model(x, self=bias), x, bias)
    assert_right(model(**{"x.1": x, "self": bias}), x, bias)
    assert_right(model({"self": bias, "x.1": x}), x, bias)


def test_any_layout_and_any_dlpack_tensor(target, onnx_file):
    model = relax_blas.load(onnx_file, target=target)
    whole, bias = normal(17, 16), np.broadcast_to(np.float32(2), (8, 1))
    in_torch = torch.tensor(whole)
    for view in (
        lambda x: x[:8, ::2],
        lambda x: x[:8, :8].T,
        lambda x: x.reshape(-1)[1:65].reshape(8, 8),
        lambda x: x.reshape(-1)[:64].reshape(8, 8),
    ):
        x = view(whole)
        assert_right(model(x, bias), x, bias)
        for tensor in view(in_torch), tvm.runtime.tensor(x, model.device):
            y = torch.from_dlpack(model(tensor, bias)["y"])
            assert_right({"y": y.cpu().numpy()}, x, bias)


X, BIAS = normal(3, 8), normal(3, 1)


@pytest.mark.parametrize(
    ("args", "named", "error", "message"),
    [
        ([X], {}, TypeError, "self is missing; the model takes: x.1, self"),
        ([X], {"bias": BIAS}, TypeError, "bias is not an input"),
        ([X], {"x.1": X}, TypeError, "x.1 is given twice"),
        ([X, BIAS, X], {}, TypeError, "3 inputs are too many"),
        ([X.tolist(), BIAS], {}, TypeError, "x.1 must be a numpy array or a tensor, not a list"),
        ([X.astype(float), BIAS], {}, ValueError, "x.1 must be float32, not float64"),
        ([X.astype(">f4"), BIAS], {}, ValueError, "x.1 must be float32, not >f4"),
        ([X, torch.ones(3, 1).half()], {}, ValueError, "self must be float32, not float16"),
        ([X, torch.ones(3, 2).int()[:, :1]], {}, ValueError, "self must be float32, not int32"),
        ([X[0], BIAS], {}, ValueError, r"x.1 has the shape \[8\], but must be float32\[batch, 8\]"),
        ([X[:, :7], BIAS], {}, ValueError, r"x.1 has the shape \[3, 7\]"),
        ([X, BIAS[:2]], {}, ValueError, r"self has the shape \[2, 1\].*where batch is 3"),
        ([torch.ones(3, 8, device="meta"), BIAS], {}, ValueError, "cannot read the input x.1"),
    ],
)
def test_a_wrong_input_gets_one_line_and_does_no_harm(model, args, named, error, message):
    with pytest.raises(error) as raised:
        model(*args, **named)
    assert re.fullmatch(f".*{message}.*", str(raised.value))
    assert_right(model(X, BIAS), X, BIAS)


def test_threads_get_their_own_results(model):
    inputs = [(normal(1 + i % 7, 8), normal(1 + i % 7, 1)) for i in range(300)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda each: model(*each), inputs))
    for result, each in zip(results, inputs, strict=True):
        assert_right(result, *each)


@pytest.mark.parametrize("has_size_classes", [True, False])
def test_memory_is_bounded(model, onnx_file, tmp_path, has_size_classes):
    if not has_size_classes:
        model = relax_blas.load(export(relax_blas.from_onnx(onnx_file), tmp_path / "stock.so"))
    x, bias = normal(300, 8), normal(300, 1)
    model(x, bias)
    before = resident_bytes()
    for batch in range(1, 300, 2):
        (y,) = model(x[:batch], bias[:batch]).values()
    # A buffer for each size would be 175 MiB.
    assert resident_bytes() - before < 48 << 20
    assert_right({"y": y}, x[:batch], bias[:batch])


def test_a_dropped_model_is_unloaded_and_its_results_stay(library):
    def mapped():
        return set(re.findall(r"\S+\.so \(deleted\)", Path("/proc/self/maps").read_text()))

    before, model = mapped(), relax_blas.load(library)
    (own,) = mapped() - before
    results = model(X, BIAS)
    del model
    gc.collect()
    assert own not in mapped()
    assert_right(results, X, BIAS)


@pytest.mark.parametrize("runtime_only", ["0", "1"])
def test_a_library_imports_no_framework(library, runtime_only, monkeypatch):
    monkeypatch.setenv("TVM_USE_RUNTIME_LIB", runtime_only)
    code = """
        import numpy as np, relax_blas
        model = relax_blas.load(sys.argv[1])
        assert model(np.zeros((1, 8), "float32"), np.ones((1, 1), "float32"))["y"].sum() == 2048
        assert not {"torch", "onnx", "relax_blas.transform"} & set(sys.modules)
    """
    assert run_python(code, library).stderr == ""


def test_a_file_is_compiled_once_until_it_or_its_weights_change(tmp_path, monkeypatch):
    monkeypatch.setenv("RELAX_BLAS_CACHE", str(tmp_path / "cache"))
    builds, build = [], compiling._compiled
    monkeypatch.setattr(compiling, "_compiled", lambda *args: builds.append(1) or build(*args))
    (proto, reference), path, x = onnx_layer(), tmp_path / "a.onnx", normal(2, 32)
    onnx.save(proto, path, save_as_external_data=True, location="weights", size_threshold=0)

    def assert_gives(expected, count):
        model = relax_blas.load(path, {"batch": 2}, target="llvm")
        np.testing.assert_allclose(model(x=x)["y"], expected, rtol=1e-5, atol=1e-5)
        assert (len(builds), model.inputs[0].shape, model.backends) == (count, (2, 32), ("cblas",))

    assert_gives(reference(x), 1)
    assert_gives(reference(x), 1)
    (entry,) = (tmp_path / "cache/models").glob("*.bin")
    entry.write_bytes(entry.read_bytes()[:-100])
    assert_gives(reference(x), 2)
    (np.fromfile(tmp_path / "weights", "float32") * 2).tofile(tmp_path / "weights")
    assert_gives(2 * reference(x), 3)


Pair = collections.namedtuple("Pair", "same weight")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="test_load.Pair")


class Stateful(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8).bfloat16()

    def forward(self, x, cache):
        cache[1] = x[0]
        return {"logits": self.linear(x), "none": None, "pair": Pair(x, self.linear.bias)}


def test_a_pt2_file_with_names_writes_and_results_that_alias(tmp_path):
    module, x = Stateful(), torch.randn(4, 8).bfloat16()
    program = torch.export.export(module, (x, torch.zeros(2, 8).bfloat16()))
    torch.export.save(program, tmp_path / "model.pt2")
    model = relax_blas.load(tmp_path / "model.pt2", target="llvm")
    assert [each.name for each in model.outputs] == ["logits", "pair.same", "pair.weight"]
    assert model.backends == ("cblas",)
    weight, bias = (each.detach().double().numpy() for each in module.linear.parameters())

    array, cache = x.float().numpy().astype(ml_dtypes.bfloat16), np.zeros((2, 8), "bfloat16")
    results = model(x=array, cache=cache)
    assert cache.tolist() == [[0] * 8, x[0].tolist()]
    expected = array.astype(float) @ weight.T + bias
    np.testing.assert_allclose(results["logits"].astype(float), expected, rtol=2**-8, atol=1e-6)
    results["pair.weight"][:] = 7
    for strided in True, False:
        cache = torch.zeros(8, 2).bfloat16().T if strided else torch.zeros(2, 8).bfloat16()
        later = model(-x.T.contiguous().T, cache)
        assert cache.tolist() == [[0] * 8, (-x[0]).tolist()]
        assert torch.from_dlpack(later["pair.weight"]).tolist() == bias.tolist()
        torch.from_dlpack(later["pair.weight"]).zero_()
    assert results["pair.same"].tolist() == x.tolist()
    with pytest.raises(ValueError, match="writes to cache, which is read-only"):
        model(array, np.broadcast_to(array[1], (2, 8)))


def test_a_replaced_library_loads_anew(library, tmp_path):
    x, blocks = relax.Var("x", relax.TensorType([], "int64")), relax.BlockBuilder()
    with blocks.function("main", [x]):
        blocks.emit_func_output([x + x, relax.Tuple([x])])
    path = shutil.copy(library, tmp_path / "model.so")
    old = relax_blas.load(path)
    shutil.copy(export(blocks.get(), tmp_path / "new.so"), path)
    new = relax_blas.load(path)
    assert (new.inputs, new.outputs) == ((TensorInfo("x", "int64", ()),), None)
    assert new(np.int64(4)) == {"output0": 8, "output1": 4}
    assert_right(old(X, BIAS), X, BIAS)


@pytest.mark.parametrize(
    ("name", "kept", "options", "error", "message"),
    [
        ("a.txt", 1, {}, ModelError, "not a library, an .onnx file or a .pt2 file"),
        ("a.onnx", None, {}, ModelError, "cannot read .*No such file"),
        ("a.onnx", 0.5, {}, ModelError, "not an ONNX model"),
        ("a.pt2", 0.5, {}, ModelError, "not a file of torch.export.save"),
        ("a.so", 0.5, {}, ModelError, "is truncated"),
        ("a.so", 1, {"function": "decode"}, ModelError, "no function named decode"),
        ("a.so", 1, {"tune": True}, ValueError, "already compiled, so it takes no tune"),
    ],
)
def test_a_bad_file_gets_one_line(library, tmp_path, name, kept, options, error, message):
    if kept:
        (tmp_path / name).write_bytes(library.read_bytes()[: int(kept * library.stat().st_size)])
    with pytest.raises(error) as raised:
        relax_blas.load(tmp_path / name, **options)
    assert re.fullmatch(f".*{message}.*", str(raised.value))
