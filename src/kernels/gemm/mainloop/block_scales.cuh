// Copies FP8's block scales into their ring in shared memory, with cp.async: they may have strides
// that TMA cannot follow.
//
// Each copy takes time of shared memory from the MMAs. So a row's scales for `L::kScaleGroup`
// k-blocks are copied at once, and four in each copy if they are adjacent and aligned.
#pragma once

#include "kernels/gemm/mainloop/tma_pipeline.cuh"

namespace relax_blas::gemm {

// One thread's share of a group's copies: those for `kCount` k-blocks, from `ahead` of `block` on.
template <typename L, int kCount = 1>
class ScaleCopier {
 public:
  __device__ ScaleCopier(const Params<L>& params, const Tile& tile, const Pipeline<L>& pipeline,
                         int block, int ahead)
      : params_(params),
        tile_(tile),
        block_(block + ahead),
        slot_(SharedAddress(pipeline.scale(0, ahead))) {}

  static __device__ bool IsDue(const Tile& tile, int block) {
    return (block - tile.first_k) % uint32_t{L::kScaleGroup} == 0;
  }

  __device__ bool HasBlock() const { return block_ < tile_.end_k; }

  // For one of the tile's rows, which is `row` in `a`.
  __device__ void CopyRow(int line, int row) const { Copy(line, params_.a_scale, row); }

  __device__ void CopySegment(int segment) const {
    const int column = segment * L::kSegmentN;
    Copy(L::kScaleRows + segment, params_.weights[WeightAt<L>(tile_, column)].quant[kScale],
         WeightRowAt(params_, tile_, column) / 128);
  }

 private:
  __device__ void Copy(int index, const Operand& scale, int row) const {
    const auto* source = static_cast<float*>(scale.data) + Offset(scale, tile_.batch, row, block_);
    const uint32_t to = slot_ + 16 * index;
    if constexpr (kCount == 4) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(source) : "memory");
    } else {
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(source) : "memory");
    }
  }

  const Params<L>& params_;
  const Tile& tile_;
  const int block_;
  const uint32_t slot_;
};

// The producers after the first warp. They copy each group's scales a whole group early, so that no
// stage waits for them, and each of their warps arrives once at every stage.
template <typename L>
class ScaleLoader {
 public:
  __device__ ScaleLoader(const Params<L>& params, char* shared)
      : params_(params), ahead_{shared}, behind_{shared} {}

  __device__ void Load(const Tile& tile) {
    const Operand& scales = params_.a_scale;
    // Four scales are one copy if every offset, counted in floats, is a multiple of four.
    const auto offsets = reinterpret_cast<uintptr_t>(scales.data) / 4 | scales.batch_stride |
                         scales.row_stride | tile.first_k | tile.end_k | ahead_.slot;
    const bool has_quads = scales.column_stride == 1 && offsets % 4 == 0;
#pragma unroll 1
    for (int block = tile.first_k; block < tile.end_k; block += L::kScaleGroup) {
      const ScaleCopier<L> copier(params_, tile, ahead_, block, Own() % L::kScaleGroup);
      const int segment = Own() / L::kScaleGroup;
      if (copier.HasBlock() && segment < L::kSegments) copier.CopySegment(segment);
      has_quads ? CopyRows<4>(tile, block) : CopyRows<1>(tile, block);
      Publish();
      unpublished_ = min(L::kScaleGroup, tile.end_k - block);
      ahead_.Skip(unpublished_);
    }
  }

  // Hands over the k-blocks of the group before the latest copies. A last call follows all tiles.
  __device__ void Publish() {
    asm volatile("cp.async.commit_group; cp.async.wait_group 1;" ::: "memory");
    // One lane arrives for its warp's copies. racecheck takes only a barrier as ordering them.
    SyncNamed(L::kScaleProducers, kScalesBarrier);
#pragma unroll 1
    for (; unpublished_ > 0; --unpublished_, behind_.Advance()) {
      behind_.AwaitEmpty();
      __syncwarp();
      if (Own() % 32 == 0) behind_.full(behind_.stage).Arrive();
    }
  }

 private:
  static __device__ uint32_t Own() { return threadIdx.x - L::kConsumers - 32; }

  template <int kCount>
  __device__ void CopyRows(const Tile& tile, int block) const {
    constexpr int kThreads = L::kScaleGroup / kCount;  // For each row.
    const ScaleCopier<L, kCount> copier(params_, tile, ahead_, block, Own() % kThreads * kCount);
    if (!copier.HasBlock()) return;
#pragma unroll 4
    for (int line = Own() / kThreads; line < tile.rows(); line += L::kScaleProducers / kThreads) {
      copier.CopyRow(line, tile.row + line);
    }
  }

  const Params<L>& params_;
  Pipeline<L> ahead_, behind_;
  int unpublished_ = 0;
};

}  // namespace relax_blas::gemm
