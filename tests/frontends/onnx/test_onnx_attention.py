"""ONNX's attention and onnxruntime's fused layers, against onnxruntime."""

from dataclasses import replace

import numpy as np
import pytest
import tvm

import relax_blas
from relax_blas.frontends.errors import ModelError
from relax_blas.host.devices import best_target
from support.onnx_layers import ATTENTIONS, OTHERS, floats, integers
from support.onnx_nodes import assert_same, build
from support.platforms import cuda_target

LAYERS = ATTENTIONS | OTHERS
BY_DEFAULT = (
    "causal, with lengths",
    "merged, with ends and starts",
    "multi-head, across",
    "grouped, packed, a window",
    "grouped, capped, with sinks",
    "grouped, a bias and a cache with room",
    "rotary, on part of each head",
    "skip norm",
    "embedding",
)


def assert_one_attention(mod, target):
    found = [x for x in relax_blas.explain(mod, target).operations if x.kind == "attention"]
    assert [bool(x.backend) for x in found] == [True], found


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in BY_DEFAULT else pytest.mark.exhaustive) for x in LAYERS],
)
def test_on_the_cpu(name):
    layer = LAYERS[name]
    if name in ATTENTIONS:
        assert_one_attention(relax_blas.from_onnx(layer.model()), "llvm")
    assert_same(build(layer.model(), "llvm")(*layer.feeds().values()), layer.expected(), 1e-4, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_on_a_gpu_in_half_precision(name):
    layer, target = LAYERS[name], best_target()
    model = layer.model("float16")
    if name in ATTENTIONS:
        assert_one_attention(relax_blas.from_onnx(model), target)
    results = build(model, target)(*layer.feeds("float16").values())
    for result, expected in zip(results, layer.expected("float16"), strict=True):
        # Projections, rotations, probabilities and results are each rounded once.
        allowed = 4 * np.finfo("float16").eps * np.abs(expected).max()
        assert_same(result.astype(expected.dtype), expected, atol=allowed)


def test_masks_of_positions_are_never_stored():
    for name in ("causal, with lengths", "merged, padded", "grouped, a step in a cache with room"):
        layer = ATTENTIONS[name]
        mod = relax_blas.from_onnx(layer.model("float16"))
        assert_one_attention(mod, cuda_target())
        left = relax_blas.Partition(cuda_target())(mod)["main"].script()
        assert not any(f"R.{x}(" in left for x in ("where", "logical_and", "repeat", "matmul")), (
            name
        )


def test_the_import_is_right_without_our_passes():
    layer = ATTENTIONS["grouped, a prompt"]
    executable = tvm.compile(relax_blas.from_onnx(layer.model(dynamic=False)), "llvm")
    main = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]
    results = main(*map(tvm.runtime.tensor, layer.feeds().values()))
    assert_same([x.numpy() for x in results], layer.expected(), 1e-4, 1e-5)


def changed(name, inputs=(), outputs=None, **attributes):
    layer = LAYERS[name]
    given = dict(enumerate(layer.inputs)) | dict(inputs)
    return replace(
        layer,
        inputs=[given.get(index) for index in range(max(given) + 1)],
        attributes=layer.attributes | attributes,
        outputs=outputs or layer.outputs,
    )


REFUSED = {
    "cannot be split into 5 heads": changed("causal, after a past", q_num_heads=5),
    "3 heads cannot share 2": changed("causal, after a past", q_num_heads=3),
    "must be given together": changed("causal, after a past", {5: None}),
    "attn_mask has the shape": changed("boolean mask", {3: floats(4, 7)}),
    "do_rotary=1 is not supported": changed("merged, padded", do_rotary=1),
    "a mask of lengths has the shape": changed("merged, padded", {3: integers([1] * 8)}),
    "a unidirectional key has the shape": changed("multi-head, across", unidirectional=1),
    "the output y3": changed("multi-head, after a past", outputs=(0, 3)),
    "a quantized cache": changed("grouped, a prompt", k_quant_type="PER_TENSOR"),
    "sliding_window_cache=1": changed("grouped, a prompt", sliding_window_cache=1),
    "query_seqlens": changed("grouped, a prompt", {16: integers([5, 5])}),
    "cannot be rotated in pairs": changed("rotary, on part of each head", rotary_embedding_dim=7),
    "the output y1": changed("skip norm", outputs=(0, 1)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusals(reason):
    with pytest.raises(ModelError, match=reason):
        relax_blas.from_onnx(REFUSED[reason].model(dynamic=False))
