// A GEMM for sm_80 and later, made for a few rows of `a`, and right for any.
//
// It stores epilogue(a @ b.T) for f16 or bf16 activations, and weights of that type or narrower.
// Both run along K, in whole units of 16 bytes. Its time is that of reading the weights, so they go
// straight from global memory to the MMAs. A block takes a few of their rows. Its warps divide K,
// and their sums are added in a fixed order.
#pragma once

#include "kernels/gemm/portable/sums.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::gemm::portable {

template <typename C>
__device__ __forceinline__ void Run(const Params<C>& params) {
  __shared__ Parts<C> parts;
  Tile<C> tile(params);
  if constexpr (C::kExperts > 0) {
    AwaitPreviousKernel();
    AdmitNextKernel();
    __shared__ Tally<C::kExperts, C::kWarps, 4096> tally;
    __shared__ FoundGroup<C::kExperts, C::kRows> found;
    if (params.groups.is_first_launch) {
      return FillAllGroups<C::kExperts, C::kRows>(params.groups, tally);
    }
    tile.Route(found);
    if (tile.rows() == 0) return;
  }
  auto begin = [&] {
    if constexpr (C::kExperts == 0) AwaitPreviousKernel(), AdmitNextKernel();
    tile.LoadInputs();
  };
  if constexpr (C::kIsNarrow) {
    SumNarrow(tile, parts, begin);
  } else {
    SumWide(tile, parts, begin);
  }
  __syncthreads();
  tile.Store(parts);
}

}  // namespace relax_blas::gemm::portable
