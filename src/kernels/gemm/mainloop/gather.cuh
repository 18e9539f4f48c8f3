// Gathers a routed GEMM's rows of `a` into the pipeline's stages with cp.async, as TMA cannot.
//
// The producers swizzle the lines as TMA would, so the mainloop is that of any other GEMM.
#pragma once

#include "kernels/gemm/mainloop/block_scales.cuh"
#include "kernels/sm80/async_copy.cuh"

namespace relax_blas::gemm {

__device__ inline int ProducerThread() { return threadIdx.x % 128; }

// The offset in a stage of one of a line's eight 16-byte vectors.
__device__ inline int Swizzled(int line, int vector) {
  return line * kLineBytes + (vector ^ line % 8) * 16;
}

// Eight producer threads copy each line of `a`. Lines beyond the tile's rows keep stale data, which
// reaches only accumulators that are not stored.
template <typename L>
class RowGather {
 public:
  __device__ RowGather(const Params<L>& params, const Tile& tile) : params_(params), tile_(tile) {
#pragma unroll
    for (int i = 0; i < kLinesPerThread; ++i) {
      indices_[i] = RowOfA(Line(i));
      rows_[i] = static_cast<char*>(params.a.data) + indices_[i] * params.a.row_stride * kBytes;
    }
  }

  __device__ void Copy(int block, const Pipeline<L>& pipeline) const {
    constexpr int kLineK = kLineBytes / kBytes;
    const int vector = ProducerThread() % 8, lines = tile_.rows() - Line(0);
#pragma unroll 1
    for (int slab = 0; slab < L::kBlockK / kLineK; ++slab) {
      const int k = block * L::kBlockK + slab * kLineK + vector * 16 / kBytes;
      const uint32_t offset = k < params_.k ? k * kBytes : 0;
      char* stage = pipeline.a() + slab * L::kTileM * kLineBytes;
#pragma unroll
      for (int i = 0; i < kLinesPerThread; ++i) {
        if (i * L::kProducerThreads / 8 >= lines) continue;
        sm80::CopyAsync(stage + Swizzled(Line(i), vector), rows_[i] + offset, k < params_.k);
      }
    }
    if constexpr (L::kBlockScaled) {
      if (ScaleCopier<L>::IsDue(tile_, block)) CopyScales(block, pipeline);
    }
    pipeline.full(pipeline.stage).ArriveAfterCopies();
  }

 private:
  static constexpr int kBytes = SizeOf(L::kElement);
  static constexpr int kLinesPerThread = L::kTileM * 8 / L::kProducerThreads;

  static __device__ int Line(int i) { return (i * L::kProducerThreads + ProducerThread()) / 8; }

  __device__ void CopyScales(int block, const Pipeline<L>& pipeline) const {
    static_assert(L::kScaleGroup == 8);
    const ScaleCopier<L> copier(params_, tile_, pipeline, block, ProducerThread() % 8);
    if (!copier.HasBlock()) return;
    if (Line(0) < L::kSegments) copier.CopySegment(Line(0));
#pragma unroll
    for (int i = 0; i < kLinesPerThread; ++i) {
      if (Line(i) < tile_.rows()) copier.CopyRow(Line(i), indices_[i]);
    }
  }

  __device__ int RowOfA(int line) const {
    return RowAt<L>(tile_, tile_.row + line) / params_.groups.repeats;
  }

  const Params<L>& params_;
  const Tile& tile_;
  const char* rows_[kLinesPerThread];
  int indices_[kLinesPerThread];  // Only block scales need them.
};

// All `L::kProducerThreads` call this. The first also calls `load_boxes(block)`, for the weights.
template <typename L, typename LoadBoxes>
__device__ void LoadRouted(const Params<L>& params, const Tile& tile, Pipeline<L>& pipeline,
                           LoadBoxes load_boxes) {
  const RowGather<L> rows(params, tile);
#pragma unroll 1
  for (int block = tile.first_k; block < tile.end_k; ++block, pipeline.Advance()) {
    pipeline.AwaitEmpty();
    if (ProducerThread() == 0) load_boxes(block);
    __syncwarp();
    rows.Copy(block, pipeline);
  }
}

}  // namespace relax_blas::gemm
