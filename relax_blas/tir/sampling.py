"""The kernel that samples tokens on CUDA: a shell for src/kernels/sampling/sample.cuh."""

from tvm import tirx

from ..host.libraries import installed
from .kernels import SCHEDULED, Kernel, root_block
from .opaque import cuda_statement
from .statements import Buffer, grid, recorded
from .values import const, symbol

_THREADS = 1024
MOST_SAMPLED_TOKENS = _THREADS * _THREADS
_ELEMENTS = {"float32": "Float32", "float16": "Float16", "bfloat16": "BFloat16"}
_ENTRY = """
__device__ inline void relax_blas_sample(const void* logits, const void* rows, void* sampled,
                                         int vocabulary, int index) {{
  using namespace relax_blas::sampling;
  Sample<{}>(logits, rows, sampled, vocabulary, index);
}}
"""


def sampling_source(dtype: str) -> str:
    header = installed("relax_blas/include/kernels/sampling/sample.cuh")
    if header is None:
        raise ImportError("relax_blas's kernels are missing; install the package with pip")
    return header.read_text() + _ENTRY.format(_ELEMENTS[dtype])


def sampling_kernel(name: str, vocabulary: int, dtype: str, row_words: int) -> Kernel:
    """A public function of the logits, the kernel's `Row`s as int32, and the sampled tokens."""
    rows = symbol("rows")
    buffers = [
        tirx.decl_buffer([rows, const(vocabulary)], dtype, "logits"),
        tirx.decl_buffer([rows, const(row_words)], "int32", "settings"),
        tirx.decl_buffer([symbol("seats")], "int32", "sampled"),
    ]

    def body() -> None:
        with grid(rows, _THREADS) as (block, _):
            arguments = [*map(Buffer, buffers), vocabulary, block.astype("int32")]
            cuda_statement("relax_blas_sample", sampling_source(dtype), *arguments)

    attributes = {**SCHEDULED, "global_symbol": name, "s_tir": True}
    return tirx.PrimFunc(buffers, root_block(recorded(body))).with_attrs(attributes)
