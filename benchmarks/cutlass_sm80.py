"""CUTLASS's own sm_80 GEMM in bf16, with each of the tiles of its library that fit an A100."""

import ctypes
import tempfile
from collections.abc import Callable
from functools import partial

import torch

from relax_blas.backends.generated import compiler

# A block's tile, a warp's rows and columns, and the stages.
_TILES = (
    (256, 128, 64, 64, 64, 3),
    (128, 256, 64, 64, 64, 3),
    (128, 256, 32, 64, 64, 3),
    (128, 128, 64, 64, 64, 3),
    (128, 128, 32, 64, 64, 4),
    (64, 128, 64, 32, 64, 3),
    (128, 64, 64, 64, 32, 3),
    (64, 64, 64, 32, 32, 5),
)
_SOURCE = """\
#include <cutlass/gemm/device/gemm.h>

template <int kM, int kN, int kK, int kWarpM, int kWarpN, int kStages>
int Run(void* a, void* b, void* out, int m, int n, int k, int splits, void* locks, void* stream) {
  using namespace cutlass;
  using T = bfloat16_t;
  using Gemm = gemm::device::Gemm<
      T, layout::RowMajor, T, layout::ColumnMajor, T, layout::RowMajor, float,
      arch::OpClassTensorOp, arch::Sm80, gemm::GemmShape<kM, kN, kK>,
      gemm::GemmShape<kWarpM, kWarpN, kK>, gemm::GemmShape<16, 8, 16>,
      epilogue::thread::LinearCombination<T, 8, float, float>,
      gemm::threadblock::GemmIdentityThreadblockSwizzle<8>, kStages, 8, 8, true>;
  const typename Gemm::Arguments arguments(
      {m, n, k}, {(T*)a, k}, {(T*)b, k}, {(T*)out, n}, {(T*)out, n}, {1, 0}, splits);
  return int(Gemm()(arguments, locks, cudaStream_t(stream)));
}

extern "C" __attribute__((visibility("default"))) decltype(&Run<TILE>) const tiles[] = {TILES};
"""
# K is split only where the output is this small.
_MOST_SPLIT_ELEMENTS = 1 << 21
_Run = ctypes.CFUNCTYPE(
    ctypes.c_int, *[ctypes.c_void_p] * 3, *[ctypes.c_int] * 4, *[ctypes.c_void_p] * 2
)


def build() -> bytes:
    """It takes about a minute, and is then cached."""
    tiles = [", ".join(map(str, tile)) for tile in _TILES]
    text = _SOURCE.replace("TILES", ", ".join(f"Run<{tile}>" for tile in tiles))
    return compiler.build([compiler.Source(text.replace("TILE", tiles[0]), "sm_80")])[0]


class Cutlass:
    def __init__(self, binary: bytes) -> None:
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(binary)
            file.flush()
            self._tiles = (_Run * len(_TILES)).in_dll(ctypes.CDLL(file.name), "tiles")
        self._locks = torch.empty(1 << 16, dtype=torch.int32, device="cuda")

    def variants(self, m: int, n: int) -> dict[str, Callable]:
        """Functions of `a`, the weight and the output."""
        return {
            "{}x{}x{}".format(*tile) + f" split {splits}": partial(self._run, run, splits)
            for tile, run in zip(_TILES, self._tiles, strict=True)
            for splits in ((1, 2, 4) if m * n <= _MOST_SPLIT_ELEMENTS else (1,))
        }

    def _run(self, run: Callable, splits: int, *tensors: torch.Tensor) -> None:
        (m, k), n = tensors[0].shape, len(tensors[1])
        rest = splits, self._locks.data_ptr(), torch.cuda.current_stream().cuda_stream
        if status := run(*(x.data_ptr() for x in tensors), m, n, k, *rest):
            raise RuntimeError(f"CUTLASS failed with status {status}")
