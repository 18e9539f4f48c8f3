"""The `relax-blas` command."""

import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import tvm
from onnx.helper import make_node
from torch import nn
from tvm import relax

from relax_blas.cli import block, main
from relax_blas.cli.accuracy import compare
from relax_blas.cli.models import load_example
from support.models import onnx_layer, onnx_model
from support.processes import run_without_extras


@pytest.fixture
def on_target(target):
    return ["--target", str(target)]


@pytest.fixture
def layer(tmp_path):
    path = tmp_path / "mes modèles" / "réseau 1.onnx"
    path.parent.mkdir()
    onnx.save(onnx_layer()[0], path, save_as_external_data=True, size_threshold=0)
    return path


def test_the_built_in_block_needs_no_extra(on_target):
    result = run_without_extras("run", *on_target)
    assert (result.returncode, result.stderr) == (0, "")
    assert "8 of 8 matmuls offloaded" in result.stdout
    assert "Matches numpy in float64" in result.stdout
    assert re.search(r"relax_blas +[\d.]+ ms\nstock TVM +[\d.]+ ms", result.stdout)


@pytest.mark.parametrize(("name", "extra"), [("a.onnx", "onnx"), ("a.pt2", "torch")])
def test_a_missing_extra_is_named(monkeypatch, capsys, name, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    assert main(["run", name]) == 1
    advice = f"{extra} is not installed: pip install 'relax-blas[{extra}]'"
    assert capsys.readouterr().err == f"relax-blas: {advice}\n"


def test_a_terminal_sees_progress_before_anything_slow_is_imported():
    script = (
        "import sys; sys.modules.update(tvm=None, tvm_ffi=None, torch=None, numpy=None)\n"
        "from relax_blas.cli import main; main(['info'])"
    )
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", script], stderr=theirs, check=True)
    shown = os.read(ours, 4096).decode()
    os.close(ours)
    os.close(theirs)
    assert shown.startswith("\rLoading TVM... 00:00")


@pytest.mark.parametrize("error", [0.1, np.nan])
def test_one_wrong_element_fails_the_run(monkeypatch, capsys, error):
    reference = block._in_numpy

    def slightly_off(x, layers):
        expected = reference(x, layers)
        expected[0, 5, 7] += error
        return expected

    monkeypatch.setattr(block, "_in_numpy", slightly_off)
    assert main(["run", "--target", "llvm"]) == 1
    assert re.search(r"in 1 of \d+ elements: at \[0, 5, 7\]", capsys.readouterr().err)


@pytest.mark.parametrize(("sizes", "batch"), [([], 8), (["--size", "batch=3"], 3)])
def test_run_an_onnx_file(on_target, layer, capsys, sizes, batch):
    assert main(["run", str(layer), *sizes, *on_target]) == 0
    printed = capsys.readouterr().out
    assert f"float32[{batch}, 32]" in printed
    assert "relu" in printed
    assert "Matches onnxruntime" in printed


def test_the_time_is_a_median(layer, monkeypatch, capsys):
    samples = tvm.runtime.module.BenchmarkResult([0.001, 0.212, 0.004])
    monkeypatch.setattr(relax.VirtualMachine, "time_evaluator", lambda *_, **__: lambda *_: samples)
    assert main(["run", str(layer), "--no-stock", "--target", "llvm"]) == 0
    assert re.search(r"median.*\nrelax_blas +4\.000 ms", capsys.readouterr().out)


def quantized(path):
    """Two layers, each of which rounds its result to 8 bits."""
    generator, nodes = np.random.default_rng(0), []
    weights = {"scale": np.float32(0.05), "origin": np.uint8(128), "small": np.float32(0.001)}
    for source, result in ["xh", "hy"]:
        weights[f"{result}0"] = generator.integers(-127, 128, (256, 256), "int8")
        nodes += [
            make_node("DequantizeLinear", [f"{result}0", "small"], [f"{result}1"]),
            make_node("MatMul", [source, f"{result}1"], [f"{result}2"]),
            make_node("QuantizeLinear", [f"{result}2", "scale", "origin"], [f"{result}3"]),
            make_node("DequantizeLinear", [f"{result}3", "scale", "origin"], [result]),
        ]
    onnx.save(onnx_model(nodes, {"x": [512, 256]}, weights), path)
    return str(path)


def test_a_quantized_model_may_round_the_other_way_but_not_be_wrong(tmp_path, capsys):
    path = quantized(tmp_path / "int8.onnx")
    example = load_example(Path(path), {})
    (expected,) = example.expected
    assert "quantized" in compare([expected + np.float32(0.05)], example)
    with pytest.raises(ValueError, match="does not match"):
        compare([np.roll(expected, 1)], example)
    assert main(["run", path, "--no-stock", "--target", "llvm"]) == 0
    assert "tolerance 1e-01 for a quantized model" in capsys.readouterr().out


def test_run_a_pt2_file(on_target, tmp_path, capsys):
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8)).bfloat16()
    x = torch.randn(4, 32).bfloat16()
    torch.export.save(torch.export.export(model, (), {"input": x}), tmp_path / "é 1.pt2")
    assert main(["run", str(tmp_path / "é 1.pt2"), "--no-stock", *on_target]) == 0
    printed = capsys.readouterr().out
    assert "Matches torch" in printed
    assert "stock TVM" not in printed


def test_compile_replaces_the_output_with_a_library_that_runs(target, on_target, layer, capsys):
    output = layer.with_name("modèle compilé.so")
    output.write_bytes(b"old")
    before = set(layer.parent.iterdir())
    assert main(["compile", str(layer), "-o", str(output), *on_target]) == 0
    assert set(layer.parent.iterdir()) == before

    device = tvm.device_from_target(target)
    vm = relax.VirtualMachine(tvm.runtime.load_module(str(output)), device)
    x = np.random.default_rng(0).standard_normal((5, 32), "float32")
    actual = vm["main"](tvm.runtime.tensor(x, device)).numpy()
    np.testing.assert_allclose(actual, onnx_layer()[1](x), rtol=1e-5, atol=1e-5)

    capsys.readouterr()
    assert main(["run", str(output), "--size", "batch=3"]) == 0
    assert re.search(
        rf"Inputs: float32\[3, 32\]\nTarget: {target.kind.name}\n+Offloaded functions: 1 on "
        r".*float32\[3, 48\].*relax_blas +[\d.]+ ms",
        capsys.readouterr().out,
        re.S,
    )


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Made without the command, and with nothing offloaded."""
    n = tvm.tirx.Var("n", "int64")
    types = {"x": ([n, 2 * n + 1], "float32"), "ids": ([n], "int64"), "flag": ([], "bool")}
    x, ids, flag = (relax.Var(name, relax.TensorType(*each)) for name, each in types.items())
    blocks = relax.BlockBuilder()
    with blocks.function("main", [x, ids, flag]):
        blocks.emit_func_output([relax.op.where(flag, x, -x), ids + ids])
    path = tmp_path_factory.mktemp("library") / "model.so"
    tvm.compile(blocks.get(), "llvm").export_library(str(path))
    return path


def test_any_library_tells_its_inputs(library, capsys):
    assert main(["run", str(library)]) == 0
    printed = capsys.readouterr().out
    assert "Inputs: float32[8, 17], int64[8], bool[]" in printed
    assert "Offloaded functions: none" in printed


@pytest.mark.parametrize(
    ("damage", "options", "message"),
    [
        (lambda whole: b"", [], "is empty"),
        (lambda whole: whole[:3], [], "is truncated"),
        (lambda whole: whole[:100], [], "is truncated"),
        (lambda whole: whole[: len(whole) // 2], [], "is truncated"),
        (lambda whole: whole[:-1], [], "is truncated"),
        # Without section headers, as some tools leave a library, only its segments tell.
        (
            lambda whole: whole[:40] + bytes(8) + whole[48:60] + bytes(4) + whole[64:5000],
            [],
            "trunc",
        ),
        (lambda whole: b"version https://git-lfs", [], "not a 64-bit shared library"),
        (lambda whole: whole[:18] + b"\x01\x00" + whole[20:], [], "cannot load"),
        (lambda whole: Path(np.random.mtrand.__file__).read_bytes(), [], "holds no compiled model"),
        (bytes, ["--size", "rows=2"], "no axis rows; its dynamic axes are: n"),
        (bytes, ["--target", "sm_90"], "compiled for llvm"),
        (bytes, ["--tune"], "already compiled"),
    ],
)
def test_a_bad_library_gets_one_line(library, tmp_path, capfd, damage, options, message):
    path = tmp_path / "model.so"
    path.write_bytes(damage(library.read_bytes()))
    assert main(["run", str(path), *options]) == 1
    assert re.fullmatch(f"relax-blas: .*{message}.*\n", capfd.readouterr().err)


def test_a_library_that_compile_wrote_is_checked_whole(layer, capfd):
    path = layer.with_name("model.so")
    assert main(["compile", str(layer), "-o", str(path), "--target", "llvm"]) == 0
    whole = path.read_bytes()
    spans = [(x, x + 512) for x in range(0, len(whole), 512)]
    # The section headers' offset, the last page, and the checksum alone.
    spans += [(40, 48), (-4096, None), (-9, None)]
    for start, stop in spans:
        damaged = bytearray(whole)
        damaged[start:stop] = bytes(len(whole[start:stop]))
        if damaged != whole:
            path.write_bytes(damaged)
            assert main(["run", str(path)]) == 1
            assert re.fullmatch("relax-blas: .*(damaged|not a 64-bit).*\n", capfd.readouterr().err)


def test_compile_for_a_gpu_that_is_not_there(layer, capsys):
    output = layer.with_name("hopper.so")
    assert main(["compile", str(layer), "-o", str(output), "--target", "sm_90a"]) == 0
    assert re.search("cublas|cutlass", capsys.readouterr().out)
    assert output.read_bytes().startswith(b"\x7fELF")


WHOLE = onnx_layer()[0].SerializeToString()
DETERMINANT = onnx_model([make_node("Det", ["x"], ["y"])], {"x": [2, 2]}).SerializeToString()
EMPTY_ZIP = b"PK\x05\x06" + bytes(18)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.onnx", None, [], "cannot read .*a.onnx: No such file"),
        ("a.onnx", b"", [], "a.onnx is empty"),
        ("a.onnx", WHOLE[: len(WHOLE) // 2], [], "not an ONNX model, or is truncated"),
        ("a.onnx", b"version https://git-lfs", [], "not an ONNX model"),
        ("a.onnx", DETERMINANT, [], "unsupported operator: Det"),
        ("a.onnx", WHOLE, ["--size", "rows=2"], "no axis rows; its dynamic axes are: batch"),
        ("a.onnx", WHOLE, ["--target", "abacus"], "--target abacus is not a target"),
        ("a.pt2", None, [], "cannot read .*a.pt2: No such file"),
        ("a.pt2", b"", [], "a.pt2 is empty"),
        ("a.pt2", WHOLE, [], "not a file of torch.export.save"),
        ("a.pt2", EMPTY_ZIP, [], "not a file of torch.export.save"),
        ("a.txt", WHOLE, [], "neither an .onnx file nor a .pt2 file"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
@pytest.mark.parametrize("command", ["run", "compile"])
def test_bad_input_gets_one_line(tmp_path, capfd, command, name, content, options, message):
    output = tmp_path / "model.so"
    output.write_bytes(b"precious")
    if content is not None:
        (tmp_path / name).write_bytes(content)
    destination = ["-o", str(output)] if command == "compile" else []
    assert main([command, str(tmp_path / name), *destination, *options]) == 1
    assert re.fullmatch(f"relax-blas: .*{message}.*\n", capfd.readouterr().err)
    assert output.read_bytes() == b"precious"


def test_a_failure_while_linking_leaves_the_output_intact(layer, monkeypatch, capsys):
    def fail(_executable, path, **_options):
        with open(path, "wb") as file:
            file.write(b"half")
        raise OSError("No space left on device")

    output = layer.with_name("model.so")
    output.write_bytes(b"precious")
    before = set(layer.parent.iterdir())
    monkeypatch.setattr(tvm.runtime.Executable, "export_library", fail)
    assert main(["compile", str(layer), "-o", str(output)]) == 1
    assert capsys.readouterr().err == "relax-blas: No space left on device\n"
    assert output.read_bytes() == b"precious"
    assert set(layer.parent.iterdir()) == before


@pytest.mark.parametrize(("output", "message"), [("réseau 1.onnx", r"\.so"), ("no/a.so", "folder")])
def test_a_bad_output_path(layer, capsys, output, message):
    before = layer.read_bytes()
    assert main(["compile", str(layer), "-o", str(layer.parent / output)]) == 1
    assert re.search(message, capsys.readouterr().err)
    assert layer.read_bytes() == before


def test_info(capsys):
    assert main(["info"]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Devices\n  cpu.*Libraries.*apache-tvm +0\.27.*Backends", printed, re.S)
    assert re.search(r"cblas +.*OpenBLAS", printed)
    assert "cublas" in printed
