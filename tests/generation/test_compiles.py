"""A language model for a GPU, without one: its launches, and that TVM's kernels compile."""

import pytest
import torch
from tvm.support import nvcc

from relax_blas.backends import BACKENDS
from relax_blas.generation.folder import Manifest
from relax_blas.generation.tracing import trace
from relax_blas.target_libs import stock_pipeline
from relax_blas.transform.external_allocator import compile_with_external_allocator
from relax_blas.transform.passes import explain, offload
from support import language_models as lm
from support.functions import candidates
from support.platforms import cuda_target, modules_of_kind

pytestmark = pytest.mark.skipif(bool(BACKENDS["cutlass"].missing_tool()), reason="needs nvcc")


@pytest.fixture(scope="module")
def mod():
    model = lm.build("llama", torch.bfloat16, hidden_size=512, intermediate_size=512)
    return trace(model, Manifest("cuda", 64, 0, [], [], None, {}, {}), None)[0]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90a"])
def test_a_decode_step_is_fused(mod, architecture):
    operations = candidates(explain(mod, cuda_target(architecture)))
    own = [each for each in operations if each.function == "short_step"]
    assert all(each.backend for each in own)
    assert [sum(x.kind == kind for x in own) for kind in ("paged_attention", "rows")] == [1, 3]
    assert sorted(len(x.variables) for x in own if x.kind == "gemm")[-2:] == [2, 3]


@pytest.mark.parametrize("architecture", ["sm_80", "sm_120"])
def test_other_gpus_need_no_more_launches_than_hopper(mod, architecture):
    own, hoppers = (explain(mod, cuda_target(name)).operations for name in (architecture, "sm_90"))
    assert len(own) <= len(hoppers)


@pytest.mark.parametrize(("architecture", "overlaps"), [("sm_80", False), ("sm_90a", True)])
def test_tvms_kernels_compile(mod, architecture, overlaps):
    target = cuda_target(architecture)
    offloaded, _ = offload(mod, target, backends=["cublas"])
    executable = compile_with_external_allocator(offloaded, target, stock_pipeline(target))
    (kernels,) = modules_of_kind("cuda", executable.mod)
    source = kernels.inspect_source("cuda")
    assert ("griddepcontrol" in source) == overlaps == ("__restrict__" not in source)
    assert nvcc.compile_cuda(source, "cubin", architecture).startswith(b"\x7fELF")
