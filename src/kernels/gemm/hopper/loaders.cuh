// Fills the stages with what TMA cannot: rows that are routed.
//
// The loaders lay the lines out as TMA's swizzle would, so the main loop is that of any other GEMM.
#pragma once

#include "kernels/gemm/hopper/pipeline.cuh"
#include "kernels/sm80/async_copy.cuh"

namespace relax_blas::hopper {

__device__ inline int LoaderThread() { return threadIdx.x % 128; }

// Of the `unit`th 16 bytes of a line.
__device__ inline int Swizzled(int line, int unit) {
  return line * kLineBytes + (unit ^ line % 8) * 16;
}

// Eight of the loaders copy each line of `a`. Those beyond the tile's rows keep what they held,
// which reaches only sums that are not stored.
template <typename L>
class Gatherer {
 public:
  __device__ Gatherer(const Params<L>& params, const Tile& tile) : params_(params), tile_(tile) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int64_t offset = RowOfA(Line(i)) * params.gathered.row_stride;
      rows_[i] = static_cast<char*>(params.gathered.data) + offset * L::kOperandBytes;
    }
    if constexpr (L::kBlockScaled) scaled_row_ = RowOfA(LoaderThread());
  }

  __device__ void Copy(int block, const Pipeline<L>& pipeline) const {
    constexpr int kLineK = kLineBytes / L::kOperandBytes;
    const int unit = LoaderThread() % 8, lines = tile_.end_row - tile_.row - Line(0);
#pragma unroll 1
    for (int slab = 0; slab < L::kBlockK / kLineK; ++slab) {
      const int k = block * L::kBlockK + slab * kLineK + unit * 16 / L::kOperandBytes;
      const uint32_t offset = k < params_.k ? k * L::kOperandBytes : 0;
      char* stage = pipeline.a() + slab * L::kTileM * kLineBytes;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (i * L::kLoaders / 8 >= lines) continue;
        sm80::CopyAsync(stage + Swizzled(Line(i), unit), rows_[i] + offset, k < params_.k);
      }
    }
    if constexpr (L::kBlockScaled) {
      static_assert(L::kTileM <= 128);
      if (LoaderThread() < tile_.end_row - tile_.row) {
        CopyScale(pipeline, LoaderThread(), params_.a_scale, tile_, scaled_row_, block);
      }
      CopyWeightScale(params_, tile_, pipeline, LoaderThread(), block);
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(
        reinterpret_cast<uint64_t*>(&pipeline.full(pipeline.stage)));
  }

 private:
  static constexpr int kOwn = L::kTileM * 8 / L::kLoaders;

  static __device__ int Line(int i) { return (i * L::kLoaders + LoaderThread()) / 8; }

  __device__ int RowOfA(int line) const {
    return tile_.order[min(tile_.row + line, tile_.end_row - 1)] / params_.groups.repeats;
  }

  const Params<L>& params_;
  const Tile& tile_;
  const char* rows_[kOwn];
  int scaled_row_;
};

// For all the loaders. The first calls `load_boxes(block)` for what TMA brings.
template <typename L, typename LoadBoxes>
__device__ void LoadRouted(const Params<L>& params, const Tile& tile, Pipeline<L>& pipeline,
                           LoadBoxes load_boxes) {
  const Gatherer<L> rows(params, tile);
#pragma unroll 1
  for (int block = tile.first_k; block < tile.end_k; ++block, pipeline.Advance()) {
    pipeline.empty(pipeline.stage).wait(pipeline.phase ^ 1);
    if (LoaderThread() == 0) load_boxes(block);
    __syncwarp();
    rows.Copy(block, pipeline);
  }
}

}  // namespace relax_blas::hopper
