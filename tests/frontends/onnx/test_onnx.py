"""`from_onnx`, on files as exporters write them."""

import itertools
import shutil

import numpy as np
import onnx
import pytest
import torch
import tvm
from onnx.helper import make_node
from torch.export import Dim

import relax_blas
from relax_blas.frontends.errors import ModelError
from relax_blas.frontends.onnx.importer import from_onnx
from support import models
from support.models import (
    assert_as_accurate_as_torch,
    assert_offloaded,
    compile_module,
    onnx_layer,
    onnx_model,
)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("flip_a", "flip_b"), list(itertools.product([0, 1], repeat=2)))
def test_gemm(target, flip_a, flip_b, dtype):
    a, b, c = (torch.randn(shape).to(getattr(torch, dtype)) for shape in [(8, 32), (32, 16), (16,)])
    stored_a, stored_b = a.T if flip_a else a, b.T if flip_b else b
    node = make_node("Gemm", [*"abc"], ["y"], alpha=0.25, beta=-1.5, transA=flip_a, transB=flip_b)
    weights = {"b": stored_b.numpy(), "c": c.numpy()}
    mod = from_onnx(onnx_model([node], {"a": stored_a.shape}, weights, dtype))
    assert_offloaded(relax_blas.explain(mod, target), 1)
    exact = 0.25 * a.double() @ b.double() - 1.5 * c.double()
    torch.testing.assert_close(*compile_module(mod, target)(stored_a), exact.to(a.dtype))


def test_half_precision_reductions_accumulate_in_float32(target):
    nodes = [
        make_node("ReduceMean", ["x", "axes"], ["mean"]),
        make_node("Softmax", ["x"], ["soft"]),
        make_node("LayerNormalization", ["x", "ones"], ["norm", "unused"]),
        make_node("Concat", ["mean", "soft", "norm"], ["y"], axis=1),
    ]
    weights = {"axes": np.array([1]), "ones": np.ones(4096, "float16")}
    main = compile_module(
        from_onnx(onnx_model(nodes, {"x": [2, 4096]}, weights, "float16")), target
    )
    x = (torch.rand(2, 4096) + 30).half().double()
    exact = torch.cat([x.mean(1, True), x.softmax(1), torch.layer_norm(x, [4096])], 1)
    torch.testing.assert_close(*main(x.half()), exact.half(), rtol=1e-3, atol=1e-4)


def test_external_weights_and_a_named_axis(target, tmp_path):
    model, reference = onnx_layer()
    path = tmp_path / "mes modèles" / "réseau 1.onnx"
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="poids é.bin", size_threshold=0)
    mod = from_onnx(path)
    assert_offloaded(relax_blas.explain(mod, target), 1)
    main = compile_module(mod, target)
    for batch in 1, 19:
        x = torch.randn(batch, 32)
        torch.testing.assert_close(*main(x), torch.tensor(reference(x)).float())

    (path.parent / "poids é.bin").write_bytes(b"short")
    with pytest.raises(ModelError, match="external weights"):
        from_onnx(path)
    (path.parent / "poids é.bin").unlink()
    with pytest.raises(ModelError, match=r"external weights.*poids é\.bin"):
        from_onnx(path)


def test_sizes_fix_an_axis_and_leave_the_callers_model_alone():
    model, _ = onnx_layer()
    (x,) = from_onnx(model, {"batch": 5})["main"].params
    assert [int(size) for size in x.ty.shape] == [5, 32]
    assert model == onnx_layer()[0]
    with pytest.raises(ModelError, match="no axis bacth; its dynamic axes are: batch"):
        from_onnx(model, {"bacth": 5})
    with pytest.raises(ModelError, match="must be positive"):
        from_onnx(model, {"batch": 0})


def test_unnamed_axes_are_independent(target):
    model = onnx_model([make_node("MatMul", ["a", "b"], ["y"])], {"a": [None, 8], "b": [8, -1]})
    a, b = torch.randn(3, 8), torch.randn(8, 5)
    torch.testing.assert_close(*compile_module(from_onnx(model), target)(a, b), a @ b)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_slices_of_a_dynamic_axis(target, step):
    bounds = [(1, -1), (-4, 2**63 - 1), (0, 5), (-1, -(2**63)), (100, 1)]
    weights, nodes = {"axis": np.array([0]), "step": np.array([step])}, []
    for i, (start, end) in enumerate(bounds):
        weights |= {f"start{i}": np.array([start]), f"end{i}": np.array([end])}
        nodes.append(make_node("Slice", ["x", f"start{i}", f"end{i}", "axis", "step"], [f"s{i}"]))
    nodes.append(make_node("Concat", [node.output[0] for node in nodes], ["y"], axis=0))
    main = compile_module(from_onnx(onnx_model(nodes, {"x": ["n"]}, weights)), target)
    for length in 4, 9:
        x = np.arange(length, dtype="float32")
        expected = np.concatenate([x[start:end:step] for start, end in bounds])
        np.testing.assert_array_equal(*main(torch.tensor(x)), expected)


def test_a_sequence_longer_than_its_position_table_is_refused(target):
    nodes = [
        make_node("Shape", ["x"], ["length"], end=1),
        make_node("Slice", ["table", "zero", "length"], ["positions"]),
        make_node("Add", ["x", "positions"], ["y"]),
    ]
    table = torch.randn(6, 4)
    weights = {"table": table.numpy(), "zero": np.array([0])}
    main = compile_module(from_onnx(onnx_model(nodes, {"x": ["n", 4]}, weights)), target)
    assert torch.equal(*main(torch.ones(5, 4)), table[:5] + 1)
    with pytest.raises(ValueError, match="requires n <= 6"):
        main(torch.ones(7, 4))


def _as_in_a_download_cache(folder):
    """A model and its weights, each a link into a store of files named by their contents."""
    snapshot, store = folder / "snapshots/abc/onnx", folder / "blobs"
    snapshot.mkdir(parents=True)
    store.mkdir()
    external = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(onnx_layer()[0], snapshot / "model.onnx", **external)
    for name, blob in [("model.onnx", "1f"), ("weights", "2e")]:
        (snapshot / name).rename(store / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    return snapshot / "model.onnx"


def test_external_weights_behind_links(tmp_path):
    path = _as_in_a_download_cache(tmp_path)
    expected = from_onnx(onnx_layer()[0])
    tvm.ir.assert_structural_equal(from_onnx(path), expected)
    (tmp_path / "linked folder").symlink_to(path.parent)
    tvm.ir.assert_structural_equal(from_onnx(tmp_path / "linked folder/model.onnx"), expected)
    with pytest.raises(ModelError, match="external weights are not loaded"):
        from_onnx(onnx.load(path, load_external_data=False))


@pytest.mark.parametrize("location", ["link", "folder/2e", "../../../blobs/2e", "ABSOLUTE", "loop"])
def test_external_weights_stay_in_the_models_folder(tmp_path, location):
    path, elsewhere = _as_in_a_download_cache(tmp_path), tmp_path / "elsewhere"
    shutil.copytree(tmp_path / "blobs", elsewhere)
    for name, destination in {
        "link": elsewhere / "2e",
        "folder": elsewhere,
        "loop": "loop",
    }.items():
        path.with_name(name).symlink_to(destination)
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        tensor.external_data[0].value = location.replace("ABSOLUTE", str(tmp_path / "blobs/2e"))
    path.write_bytes(model.SerializeToString())
    with pytest.raises(ModelError, match="loop" if location == "loop" else "out of the model's"):
        from_onnx(path)


def test_axes_with_different_names_must_be_equal_to_meet(target):
    nodes = [make_node("Add", ["a", "b"], ["s"]), make_node("MatMul", ["s", "c"], ["y"])]
    inputs = {"a": ["n", "k"], "b": ["batch-size", "k"], "c": ["depth", 7]}
    mod = from_onnx(onnx_model(nodes, inputs))
    assert_offloaded(relax_blas.explain(mod, target), 1)
    main, (a, b), c = compile_module(mod, target), torch.randn(2, 3, 8), torch.randn(8, 7)
    torch.testing.assert_close(*main(a, b, c), (a + b) @ c)
    with pytest.raises(ValueError, match=r"requires batch.size == n"):
        main(a, b[:2], c)


def test_a_dynamic_axis_that_meets_a_static_one_must_equal_it():
    weights = {"w": np.ones((4, 4), "float32"), "c": np.ones((3, 4), "float32")}
    model = onnx_model([make_node("Gemm", [*"xwc"], ["y"])], {"x": ["n", 4]}, weights)
    main = compile_module(from_onnx(model), "llvm")
    assert torch.equal(*main(torch.ones(3, 4)), torch.full((3, 4), 5.0))
    with pytest.raises(ValueError, match="requires n == 3"):
        main(torch.ones(2, 4))


def test_an_axis_named_by_a_formula():
    nodes = [make_node("Concat", [*"abb"], ["all"], axis=0), make_node("Add", ["all", "c"], ["y"])]
    model = onnx_model(nodes, {"a": ["past"], "b": ["new"], "c": ["past + 2*new"]})
    main = compile_module(from_onnx(model, {"new": 2}), "llvm")
    assert main(torch.ones(1), torch.zeros(2), torch.ones(5))[0].tolist() == [2, 1, 1, 1, 1]


@pytest.mark.parametrize(
    ("name", "dtype", "exporter", "opset", "sizes"),
    [
        ("bert", torch.float16, "dynamo", 23, None),
        ("gpt2", torch.float32, "torchscript", 14, None),
        ("llama", torch.float32, "dynamo", 20, {"batch": 3, "length": 5}),
        pytest.param("bert", torch.float32, "torchscript", 17, None, marks=pytest.mark.exhaustive),
        pytest.param("llama", torch.float16, "dynamo", 23, None, marks=pytest.mark.exhaustive),
    ],
)
def test_exported_transformers(target, tmp_path, name, dtype, exporter, opset, sizes):
    model, path = models.build(name, dtype), str(tmp_path / "model.onnx")
    if exporter == "dynamo":
        options = {"dynamic_shapes": ({0: Dim("batch"), 1: Dim("length", max=64)},) * 2}
    else:
        axes = {each: {0: "batch", 1: "length"} for each in ("ids", "mask")}
        options = {"dynamo": False, "input_names": [*axes], "dynamic_axes": axes}
    example = models.inputs(name, 2, 8)
    torch.onnx.export(model, example, path, verbose=False, opset_version=opset, **options)
    mod = from_onnx(path, sizes)
    report = relax_blas.explain(mod, target)
    models.assert_model_offloaded(report, name)
    if target.kind.name == "llvm" or dtype != torch.float32:
        assert models.fused_attentions(report) == models.LAYERS
    args = models.inputs(name, 3, 5)
    assert_as_accurate_as_torch(*compile_module(mod, target)(*args), model, args)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (make_node("Det", ["x"], ["y"]), "unsupported operator: Det"),
        (make_node("Relu", ["x"], ["y"], domain="mine"), "unsupported operator: mine.Relu"),
        (make_node("MatMul", ["x", "x"], ["y"], "square"), "cannot import MatMul square"),
        (make_node("Add", ["x", "z"], ["y"]), "reads z, which nothing defines"),
        (make_node("MaxPool", ["x"], ["n", "y"]), "the output y is not supported"),
    ],
)
def test_what_cannot_be_imported_is_named(node, message, capsys):
    with pytest.raises(ModelError, match=message):
        from_onnx(onnx_model([node], {"x": [2, 3]}))
    assert capsys.readouterr().out == ""
