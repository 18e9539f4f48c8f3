"""A module from TVM's own importers has the same operations offloaded as one from ours."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from tvm.relax.frontend.onnx import from_onnx
from tvm.relax.frontend.torch import from_exported_program

import relax_blas
from support.models import Function, assert_as_accurate_as_torch, compile_module
from support.platforms import cuda_target


def plan(mod):
    report = relax_blas.explain(mod, cuda_target())
    offloaded = [each for each in report.operations if each.kind != "fusion"]
    assert offloaded and all(each.backend for each in offloaded), report
    return [(each.kind, each.backend, each.fused) for each in offloaded]


def attention(q, k, v, mask):
    options = [{}, {"is_causal": True}, {"attn_mask": mask}, {"attn_mask": mask > 0}]
    return torch.stack([F.scaled_dot_product_attention(q, k, v, **each) for each in options])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        heads = F.scaled_dot_product_attention(q, k, v, mask[:, None, None] > 0)
        return x + F.gelu(self.out(heads.transpose(1, 2).flatten(2)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2))
        self.body = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8))
        for norm in self.stem[1], self.body[1]:
            norm.running_mean.uniform_(0.5, 1.5)

    def forward(self, x):
        x = self.stem(x)
        return (self.body(x) + x).relu()


def case(name):
    torch.manual_seed(0)
    if name == "attention":
        mask = torch.randn(2, 1, 9, 9)
        mask[0, 0, 3] = -1  # As a boolean, this masks out a whole row.
        return Function(attention), tuple(x.half() for x in (*torch.randn(3, 2, 4, 9, 16), mask))
    if name == "block":
        return Block().eval(), (torch.randn(2, 9, 32), torch.tensor([[1] * 9, [1] * 5 + [0] * 4]))
    return Residual().eval(), (torch.randn(2, 3, 12, 12),)


@pytest.mark.parametrize(
    ("name", "dynamic"), [("attention", False), ("block", False), ("block", True), ("conv", False)]
)
def test_from_exported_program(target, name, dynamic):
    model, args = case(name)
    axes = [{0: Dim("batch"), 1: Dim("length")}] * 2 if dynamic else None
    with torch.no_grad():
        program = torch.export.export(model, args, dynamic_shapes=axes)
    mod = from_exported_program(program, unwrap_unit_return_tuple=True)
    assert plan(mod) == plan(relax_blas.from_torch(program))
    assert_as_accurate_as_torch(*compile_module(mod, target)(*args), model, args)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["block", "conv"])
def test_from_onnx(tmp_path, name):
    path = tmp_path / "model.onnx"
    torch.onnx.export(*case(name), path, dynamo=False, opset_version=17)
    assert plan(from_onnx(onnx.load(path))) == plan(relax_blas.from_onnx(path))
