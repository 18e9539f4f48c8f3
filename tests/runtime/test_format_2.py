"""Files that commit 6e9cc0b wrote. Later releases must run them, so they are never regenerated.

Each archive holds `operations.so`, an exported library, and `model`, a compiled language model. The
CPU's also holds a weights file. The host code is for baseline x86-64, and the kernels for sm_90a.
"""

import json
import tarfile
from platform import machine

import numpy as np
import pytest
import tvm

import relax_blas
from support import language_models
from support.graphs import Graph, as_list
from support.platforms import load_payload
from support.processes import ROOT
from support.stored_graphs import GRAPHS, ON_HOPPER, PROMPTS, SIZES, WEIGHTS, language_model
from support.values import assert_close

pytestmark = pytest.mark.skipif(machine() != "x86_64", reason="the libraries hold x86-64 code")
MAGIC = b"RELAXBLS" + (2).to_bytes(8, "little")


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("format_2")
    for device in "cpu", "hopper":
        with tarfile.open(ROOT / f"tests/fixtures/format_2/{device}.tar.xz") as archive:
            archive.extractall(folder / device, filter="data")
    return folder


def payloads_in(library):
    """TVM stores each after its length."""
    content, start = library.read_bytes(), 0
    while (start := content.find(MAGIC, start + 1)) > 0:
        yield content[start : start + int.from_bytes(content[start - 8 : start], "little")]


def header_of(payload):
    return json.loads(payload[32 : 32 + int.from_bytes(payload[24:32], "little")])


def assert_computes(platform, library, name):
    function = tvm.relax.VirtualMachine(tvm.runtime.load_module(library), platform.device)[name]
    for sizes in SIZES:
        graph = Graph(**sizes)
        expected = as_list(GRAPHS[name](graph))
        for result, value in zip(function(*platform.tensors(graph.inputs)), expected, strict=True):
            assert_close(result.numpy(), value)


def assert_generates(folder):
    model, generator = language_model(), relax_blas.TextGenerator(folder)
    expected = [language_models.greedy(model, prompt, 8) for prompt in PROMPTS]
    assert language_models.by_prompt(generator.tokens(PROMPTS, 8), len(PROMPTS)) == expected
    assert language_models.by_prompt(generator.tokens(PROMPTS[:1], 8), 1) == expected[:1]
    assert generator.encode("hi") == language_models.byte_tokenizer().encode("<s>[user]hi[reply]")


@pytest.mark.parametrize("name", GRAPHS)
def test_cpu_library_computes_what_it_did(cpu, stored, name):
    assert_computes(cpu, stored / "cpu/operations.so", name)


@pytest.mark.parametrize("name", ["bias_residual_relu", "fp8_output", "windowed_attention"])
def test_load_calls_a_stored_library_by_position(cpu, stored, name):
    model = relax_blas.load(stored / "cpu/operations.so", function=name)
    for sizes in SIZES:
        graph = Graph(**sizes)
        expected = as_list(GRAPHS[name](graph))
        assert [each.dtype for each in model.inputs] == [x.dtype.name for x in graph.inputs]
        for result, value in zip(model(*graph.inputs).values(), expected, strict=True):
            assert_close(result, value)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("name", ON_HOPPER)
def test_hopper_library_computes_what_it_did(cutlass, stored, name):
    assert_computes(cutlass, stored / "hopper/operations.so", name)


def test_cpu_model_generates_what_it_did(cpu, stored):
    assert_generates(stored / "cpu/model")


@pytest.mark.gpu
@pytest.mark.hopper
def test_hopper_model_generates_what_it_did(cutlass, stored):
    assert_generates(stored / "hopper/model")


@pytest.mark.parametrize(
    ("library", "launches"),
    [
        ("cpu/operations.so", "cblas attention, cblas conv, cblas gemm, cblas rows"),
        ("cpu/model/model.so", "cblas attention, cblas gemm, cblas rows"),
        (
            "hopper/operations.so",
            "cublas gemm, cudnn attention, cudnn conv, "
            "cutlass attention, cutlass conv, cutlass gemm, cutlass rows",
        ),
        ("hopper/model/model.so", "cublas gemm, cutlass attention, cutlass gemm, cutlass rows"),
    ],
    ids=["cpu", "cpu model", "hopper", "hopper model"],
)
def test_payloads_open_without_their_device(stored, library, launches):
    """One by one, since TVM needs a driver to load a whole library that has its CUDA kernels."""
    payloads = list(payloads_in(stored / library))
    headers = list(map(header_of, payloads))
    assert {f"{each['backend']} {each['kind']}" for each in headers} == set(launches.split(", "))
    for payload, header in zip(payloads, headers, strict=True):
        module = load_payload(payload)
        assert module["get_symbol"]() == header["symbol"]
        assert bytes(module["get_payload"]()) == payload


def test_weights_file_gives_its_tensors_in_order(stored):
    tensors = relax_blas.load_weights(stored / "cpu/weights.safetensors", tvm.cpu())
    for tensor, array in zip(tensors, WEIGHTS.values(), strict=True):
        assert (str(tensor.dtype), tuple(tensor.shape)) == (array.dtype.name, array.shape)
        np.testing.assert_array_equal(tensor.numpy().astype(float), array.astype(float))
