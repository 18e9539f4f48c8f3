"""The libraries that `torch.compile` and `relax-blas compile` build."""

from tvm.relax import op

from relax_blas.transform.building import build_library
from support.functions import function_of, normal
from support.platforms import cuda_target


def test_a_gpus_library_registers_nothing_with_the_process(tmp_path):
    """A system library's kernels go into one table, where the next library's replace them."""
    mod = function_of(lambda x: {"y": op.exp(x)}, normal("float32", x=(4, 5)))
    build_library(mod, cuda_target(), {}, tmp_path / "graph.so")
    binary = (tmp_path / "graph.so").read_bytes()
    assert b"fusion_exp" in binary and b"RegisterSystemLibSymbol" not in binary
