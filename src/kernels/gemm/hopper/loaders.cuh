// Fills the stages with what TMA cannot: rows that are routed, and weights that are narrow.
//
// The whole producer warpgroup takes part, and lays the lines out as TMA's swizzle would. So the
// main loop and the epilogue are those of any other GEMM.
#pragma once

#include "kernels/gemm/hopper/pipeline.cuh"
#include "kernels/gemm/narrow.cuh"
#include "kernels/sm80/async_copy.cuh"

namespace relax_blas::hopper {

__device__ inline int LoaderThread() { return threadIdx.x % 128; }

// Of the `unit`th 16 bytes of a line.
__device__ inline int Swizzled(int line, int unit) {
  return line * kLineBytes + (unit ^ line % 8) * 16;
}

// Eight threads copy each line of `a`. Those beyond the tile's rows are zeros.
template <typename L>
class Gatherer {
 public:
  __device__ Gatherer(const Params<L>& params, const Tile& tile) : params_(params), tile_(tile) {
#pragma unroll
    for (int i = 0; i < kLines; ++i) rows_[i] = RowOfA(16 * i + LoaderThread() / 8);
    if constexpr (L::kBlockScaled) scaled_row_ = RowOfA(LoaderThread());
  }

  __device__ void Copy(int block, const Pipeline<L>& pipeline) const {
    const int unit = LoaderThread() % 8, k = block * L::kBlockK + unit * 16 / L::kOperandBytes;
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      const bool exists = rows_[i] >= 0 && k < params_.k;
      const int64_t offset = exists ? rows_[i] * params_.gathered.row_stride + k : 0;
      sm80::CopyAsync(pipeline.a() + Swizzled(16 * i + LoaderThread() / 8, unit),
                      static_cast<char*>(params_.gathered.data) + offset * L::kOperandBytes,
                      exists);
    }
    if constexpr (L::kBlockScaled) {
      static_assert(L::kTileM <= 128);
      if (scaled_row_ >= 0) {
        CopyScale(pipeline, LoaderThread(), params_.a_scale, tile_, scaled_row_, block);
      }
      CopyWeightScale(params_, tile_, pipeline, LoaderThread(), block);
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(
        reinterpret_cast<uint64_t*>(&pipeline.full(pipeline.stage)));
  }

 private:
  static constexpr int kLines = L::kTileM / 16;

  __device__ int RowOfA(int line) const {
    const int place = tile_.row + line;
    return place < tile_.end_row ? params_.groups.order[place] / params_.groups.repeats : -1;
  }

  const Params<L>& params_;
  const Tile& tile_;
  int rows_[kLines], scaled_row_;
};

// Each thread holds its pieces of the next few k-blocks in registers. TMA brings later ones to L2.
template <typename L>
class Widener {
  using Piece = gemm::Piece<L>;
  static constexpr int kPerLine = L::kBlockK / Piece::kCodes, kOwn = L::kTileN * kPerLine / 128;
  static constexpr int kBlocksPerBox = kLineBytes / 16 / kPerLine, kBoxesAhead = 4;

 public:
  static constexpr int kDepth = kOwn > 2 ? 2 : 3;

  __device__ Widener(const Params<L>& params, const Tile& tile) : params_(params), tile_(tile) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int last = params.outputs[tile.output].n - 1;
      rows_[i].Locate(params.weights[L::kGated ? Line(i) / L::kOutputN : tile.output], tile.batch,
                      min(tile.column + Line(i) % L::kOutputN, last));
    }
    for (int box = 0; box < kBoxesAhead; ++box) Prefetch(tile.first_k + box * kBlocksPerBox);
#pragma unroll
    for (int slot = 0; slot < kDepth; ++slot) Load(slot, tile.first_k + slot);
  }

  __device__ void Store(int slot, int block, const Pipeline<L>& pipeline) {
    constexpr int kEights = Piece::kCodes / 8;
#pragma unroll
    for (int each = 0; each < kOwn * kEights; ++each) {
      const int i = each / kEights, unit = LoaderThread() % kPerLine * kEights + each % kEights;
      *reinterpret_cast<uint4*>(pipeline.b() + Swizzled(Line(i), unit)) =
          pieces_[slot][i].Eight(each % kEights);
    }
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
    if (threadIdx.x % 32 == 0) pipeline.full(pipeline.stage).arrive();
    Load(slot, block + kDepth);
    if ((block - tile_.first_k) % kBlocksPerBox == 0) Prefetch(block + kBoxesAhead * kBlocksPerBox);
  }

 private:
  static __device__ int Line(int i) { return (i * 128 + LoaderThread()) / kPerLine; }

  __device__ void Load(int slot, int block) {
    const int k = block * L::kBlockK + LoaderThread() % kPerLine * Piece::kCodes;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      pieces_[slot][i].template Load<false>(rows_[i], k, block < tile_.end_k && k < params_.k);
    }
  }

  __device__ void Prefetch(int block) const {
    if (LoaderThread() != 32 || block >= tile_.end_k) return;
#pragma unroll
    for (int i = 0; i <= L::kGated; ++i) {
      const Map& map = params_.b[tile_.output + i];
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map.tensor, block * kPerLine * 16, tile_.column,
                                             tile_.batch * map.batched);
    }
  }

  const Params<L>& params_;
  const Tile& tile_;
  gemm::NarrowRow<L> rows_[kOwn];
  Piece pieces_[kDepth][kOwn];
};

// Stands for a loader that a config does not need.
struct Idle {
  static constexpr int kDepth = 1;
  template <typename Params>
  __device__ Idle(const Params&, const Tile&) {}
};

template <typename L>
__device__ void LoadByThreads(const Params<L>& params, const Tile& tile, int rank,
                              Pipeline<L>& pipeline) {
  using Weights = std::conditional_t<L::kIsNarrow, Widener<L>, Idle>;
  Weights weights(params, tile);
  const std::conditional_t<L::kIsRouted, Gatherer<L>, Idle> rows(params, tile);
#pragma unroll 1
  for (int first = tile.first_k; first < tile.end_k; first += Weights::kDepth) {
#pragma unroll
    for (int slot = 0; slot < Weights::kDepth; ++slot, pipeline.Advance()) {
      const int block = first + slot;
      if (block >= tile.end_k) break;
      pipeline.empty(pipeline.stage).wait(pipeline.phase ^ 1);
      if (LoaderThread() == 0) LoadBoxes(params, tile, rank, pipeline, block);
      __syncwarp();
      if constexpr (L::kIsRouted) rows.Copy(block, pipeline);
      if constexpr (L::kIsNarrow) weights.Store(slot, block, pipeline);
    }
  }
}

}  // namespace relax_blas::hopper
