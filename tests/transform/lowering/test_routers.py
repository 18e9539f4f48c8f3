"""A short `topk` and what surrounds it, as one kernel. Without a GPU, one thread runs it."""

from unittest import mock

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi
from torch.export import Dim
from tvm import tirx

import relax_blas
from relax_blas import tir
from relax_blas.transform import lowering
from relax_blas.transform.lowering.routers import kernel
from support.functions import operators, run
from support.models import Function
from support.platforms import cuda_target

BIAS = torch.arange(16) % 5 / 64


def normalized(x):
    weights, routes = x.softmax(-1).topk(3)
    return weights / weights.sum(-1, keepdim=True), routes


def softmax_last(x):
    scores, routes = x.topk(4)
    return scores.softmax(-1), routes.int(), torch.zeros_like(x).scatter(-1, routes, scores)


def in_groups(x):
    scores = x.sigmoid()
    biased = scores + BIAS.to(x.dtype)
    best = biased.view(-1, 4, 4).topk(2).values.sum(-1).topk(2).indices
    allowed = torch.zeros_like(biased[:, :4]).scatter(1, best, 1).repeat_interleave(4, 1)
    routes = biased.masked_fill(allowed == 0, -torch.inf).topk(3).indices
    return scores.gather(1, routes) * 2.5, routes, scores


def across_rows(x):
    values, places = (x - x.sum(0) / 2).topk(2, largest=False)
    return (
        values - values.sum(0),
        x.flip(0).gather(1, places),
        places + torch.arange(x.shape[0])[:, None],
    )


def along_a_middle_axis(x):
    return (*(x.view(-1, 8, 2) * 2).topk(3, dim=1),)


def on_one_thread(mod):
    def serial(loop):
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    changes = [(tirx.For, serial), (tirx.Evaluate, lambda _: tirx.Evaluate(0))]
    for name, function in mod.functions_items():
        if name.name_hint.startswith("router"):
            mod[name] = function.with_body(tvm_ffi.structural_map(function.body, changes))
    return mod


def emulated(mod):
    fuse, cpu = lowering.fuse_routers, tvm.target.Target("llvm")
    with (
        mock.patch.object(lowering.routers.callees, "raising", lambda kernel, *_: kernel),
        mock.patch.object(kernel, "_MOST_THREADS", 1),
        mock.patch.object(tir, "shared", tir.local),
        mock.patch.object(lowering, "fuse_routers", lambda mod, _: fuse(mod, cuda_target())),
    ):
        return on_one_thread(relax_blas.Offload(cpu, [])(mod))


@pytest.mark.parametrize("rows", [1, 6, None])
@pytest.mark.parametrize(
    "router", [normalized, softmax_last, in_groups, across_rows, along_a_middle_axis]
)
def test_values(target, router, rows):
    sizes = None if rows else (({0: Dim("n")},),)
    mod = relax_blas.from_torch(Function(router), (torch.randn(rows or 3, 16),), sizes)
    lowered = emulated(mod) if target.kind.name == "llvm" else relax_blas.Offload(target)(mod)
    assert lowered["main"].script().count("R.call_tir(router") == 1
    for count in [rows] if rows else [2, 70]:
        x = torch.randn(count, 16, generator=torch.Generator().manual_seed(count))
        for actual, wanted in zip(
            run(lowered, target, {"x": x.numpy()}), router(x.double()), strict=True
        ):
            np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=2e-5)


def test_ties_keep_their_order_and_nan_comes_first(target):
    x = torch.zeros(3, 300)
    x[1, [299, 7]], x[2, [5, 260]] = torch.nan, -1
    mod = relax_blas.from_torch(Function(lambda x: (*(-x).topk(3),)), (x,))
    lowered = emulated(mod) if target.kind.name == "llvm" else relax_blas.Offload(target)(mod)
    _, places = run(lowered, target, {"x": x.numpy()})
    assert places.tolist() == [[0, 1, 2], [7, 299, 0], [5, 260, 0]]


@pytest.mark.parametrize("router", [normalized, softmax_last, in_groups])
def test_a_router_is_one_launch(router):
    mod = relax_blas.from_torch(Function(router), (torch.randn(5, 16),), (({0: Dim("n")},),))
    lowered = relax_blas.Offload(cuda_target())(mod)
    assert operators(lowered) == ["call_tir"]
    tvm.compile(lowered, cuda_target())
