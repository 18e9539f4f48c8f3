// A GEMM on mma.sync and cp.async for sm_80 and later, for any M.
//
// For each batch and product it stores epilogue(a @ b.T). The operands are f16, bf16, TF32, int8 or
// FP8, or halves with quantized weights; their lines are aligned to 16 bytes. A block computes one
// tile, but those of the last wave may share tiles along K (scheduler/stream_k.h). For given sizes
// on a given GPU, the order of each sum is fixed.
#pragma once

#include "kernels/gemm/epilogue/shared_memory.cuh"
#include "kernels/gemm/kernel/multistage.h"
#include "kernels/gemm/mainloop/multistage.cuh"
#include "kernels/gemm/scheduler/grouping.cuh"
#include "kernels/gemm/scheduler/stream_k.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::gemm {

// Transposes the accumulators of the rows from `first` on into shared memory.
template <typename L>
__device__ __forceinline__ void WriteSlice(const WarpAccumulators<L>& accumulators, int first,
                                           char* shared) {
  const int lane = threadIdx.x % 32;
  auto* own = reinterpret_cast<typename L::Sum*>(shared) + lane / 4 +
              (FirstRowOfWarp<L>() + lane % 4 * 2) * L::kSliceStride +
              ColumnOfLine<L>(FirstLineOfWarp<L>());
#pragma unroll
  for (int slice = 0; slice < L::kTileM; slice += L::kSliceRows) {
    if (slice != first) continue;
#pragma unroll
    for (int each = 0; each < L::kRowGroups * L::kColumnBlocks * 4; ++each) {
      const int group = each / 4 / L::kColumnBlocks, block = each / 4 % L::kColumnBlocks;
      const int row = RowOfGroup<L>(group) + each % 2 - slice;
      const int column = ColumnOfLine<L>(16 * block + each / 2 % 2 * 8);
      if (row < 0 || row >= L::kSliceRows) continue;
      own[row * L::kSliceStride + column] = accumulators[group][block][each % 4];
    }
  }
}

template <typename L>
__device__ __forceinline__ void StoreTile(const Params<L>& params, const Tile& tile,
                                          const WarpAccumulators<L>& accumulators, char* shared) {
  using Epilogue = SharedMemoryEpilogue<L>;
  Epilogue epilogue(params, tile, 0);
  // The second bound tells the compiler when there is one slice, after which the registers are
  // free.
#pragma unroll 1
  for (int slice = 0; slice < tile.rows() && slice < L::kTileM; slice += L::kSliceRows) {
    __syncthreads();
    WriteSlice<L>(accumulators, slice, shared);
    __syncthreads();
    const int end = min(tile.rows(), slice + L::kSliceRows);
#pragma unroll 1
    for (int first = slice; first < end; first += Epilogue::kRowsPerRound) {
      epilogue.Load(first);
      epilogue.Store(first, [&](int row, int column, bool exists) {
        const float* sums = reinterpret_cast<float*>(shared) + (row - slice) * L::kSliceStride;
        typename Epilogue::Sums found{};
        if constexpr (L::kStoreWidth == 1) {
          if (exists) found.x = sums[column];
        } else {
          if (exists) found = *reinterpret_cast<const typename Epilogue::Sums*>(sums + column);
        }
        return found;
      });
    }
  }
}

template <typename L>
__device__ __forceinline__ void RunMultistage(const Params<L>& params) {
  extern __shared__ __align__(128) char shared[];
  AwaitPreviousKernel();
  AdmitNextKernel();
  if constexpr (L::kMayPad) {
    if (params.padding.count) return Pad(params.padding);
  }
  alignas(16) WarpAccumulators<L> accumulators;
  Tile tile;
  if constexpr (L::kStreamsK) {
    StreamKShare<L> share(params);
    do {
      tile = share.Next();
      AccumulateStages(params, tile, shared, accumulators);
      if (tile.end_k < params.k_blocks) {
        share.HandOver(accumulators);
      } else {
        if (tile.first_k > 0) share.Collect(accumulators);
        StoreTile(params, tile, accumulators, shared);
        __syncthreads();  // The next tile's copies overwrite the slice.
      }
    } while (!share.IsDone());
  } else {
    if constexpr (L::kIsRouted) {
      if (!LocateRouted<L::kScaleOffset>(params, shared, 0, tile)) return;
    } else {
      tile = Locate(params, blockIdx.x, 0);
    }
    AccumulateStages(params, tile, shared, accumulators);
    StoreTile(params, tile, accumulators, shared);
  }
}

}  // namespace relax_blas::gemm
