// Fills the multistage GEMM's stages with cp.async. What lies outside an operand becomes zeros.
//
// The block copies a tile in passes, in each of which a thread copies one vector of 16 bytes.
#pragma once

#include "kernels/gemm/scheduler/tiles.cuh"
#include "kernels/sm80/async_copy.cuh"

namespace relax_blas::gemm {

// The tile's column whose weight is at this position of a stage. The halves of a gated pair
// alternate in eights there, so that each thread copies from one of them.
template <typename L>
constexpr uint32_t ColumnOfLine(uint32_t line) {
  return L::kGated ? line / 8 % 2 * L::kOutputN + line / 16 * 8 + line % 8 : line;
}

// One thread's copies of `a` or of the weights, from k-block to k-block.
template <typename L, bool kIsA>
class TileCopier {
  using T = std::conditional_t<kIsA, typename L::ATile, typename L::BTile>;
  static constexpr bool kKMajor = kIsA ? L::kAKMajor : L::kBKMajor;
  static constexpr bool kGathers = kIsA && L::kIsRouted;
  static constexpr int kBits = kIsA ? L::kABits : L::kBBits, kPerVector = 128 / kBits;
  static constexpr int kPassLines = L::kThreads / T::kVectors;
  static constexpr int kPasses = (T::kLines + kPassLines - 1) / kPassLines;
  // From pass to pass, in the operand's own rows.
  static constexpr int kPassRows = kIsA ? kPassLines : kPassLines >> L::kGated;
  static_assert(kIsA || !kKMajor || !L::kGated || kPassLines % 16 == 0);

 public:
  __device__ __forceinline__ TileCopier(const Params<L>& params, const Tile& tile)
      : to_(T::At(Line(), Vector()) + (kIsA ? 0 : L::ATile::kBytes)) {
    const uint32_t position = kKMajor ? Line() : Vector() * kPerVector;
    const int column = ColumnOfLine<L>(position % L::kTileN);
    const Operand& x = kIsA ? params.a : params.weights[WeightAt<L>(tile, column)].values;
    const int row = kIsA ? tile.row + position : tile.column + column % L::kOutputN;
    const int k = tile.first_k * L::kBlockK + (kKMajor ? Vector() * kPerVector : Line());
    rows_left_ = (kIsA ? tile.end_row : params.outputs[tile.output].n) - row;
    k_left_ = min(params.k, tile.end_k * L::kBlockK) - k;

    constexpr int kStrideBytes = (kBits + 7) / 8;
    const int64_t pitch = (kKMajor ? x.row_stride : x.column_stride) * kStrideBytes;
    from_ = static_cast<const char*>(x.data);
    if constexpr (!kGathers) from_ += tile.batch * x.batch_stride * kStrideBytes;
    from_ += kKMajor ? k / kPerVector * int64_t{16} : k * pitch + int64_t{row} * kStrideBytes;
    if constexpr (kGathers) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        gathered_[pass] =
            from_ + RowAt<L>(tile, row + pass * kPassRows) / params.groups.repeats * pitch;
      }
    } else {
      if constexpr (kKMajor) from_ += row * pitch;
      to_next_pass_ = pitch * (kKMajor ? kPassRows : std::min(+kPassLines, +T::kLines));
    }
  }

  // Starts the passes that belong to one of the mainloop's steps. The last moves on along K.
  __device__ __forceinline__ void Copy(char* stage, int step) {
    const int left = kKMajor ? (k_left_ > 0 ? rows_left_ : 0) : (rows_left_ > 0 ? k_left_ : 0);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * L::kSteps / kPasses != step) continue;
      if (T::kLines < kPassLines && Line() >= T::kLines) continue;
      char* to = stage + T::Moved(to_, pass * kPassLines, 0);
      const char* from = kGathers ? gathered_[pass] : from_;
      const bool exists = pass * (kKMajor ? kPassRows : kPassLines) < left;
      if constexpr (kKMajor && L::kRaggedK) {
        sm80::CopyPartAsync(to, from, exists ? min(k_left_, kPerVector) * kBits / 8 : 0);
      } else {
        sm80::CopyAsync(to, from, exists);
      }
      if constexpr (kGathers) {
        gathered_[pass] += T::kVectors * 16;
      } else if (kKMajor && pass == kPasses - 1) {
        from_ += T::kVectors * 16 - (kPasses - 1) * to_next_pass_;
      } else {
        from_ += to_next_pass_;
      }
    }
    if (step == L::kSteps - 1) k_left_ -= L::kBlockK;
  }

 private:
  static __device__ uint32_t Line() { return threadIdx.x / T::kVectors; }
  static __device__ uint32_t Vector() { return threadIdx.x % T::kVectors; }

  const uint32_t to_;
  const char *from_, *gathered_[kGathers ? kPasses : 1];
  int64_t to_next_pass_;
  // From the thread's first vector to the edges of the operand, or of the block's share of K.
  int rows_left_, k_left_;
};

// A stage's scales of FP8 blocks: one for each row of the tile, then one for each weight.
template <typename L>
__device__ __forceinline__ float* BlockScalesOf(char* shared, int stage) {
  return reinterpret_cast<float*>(shared + L::kScaleOffset + stage * L::kScaleBytes);
}

// All that a thread copies into the stages, which it fills in turn.
template <typename L>
class StageCopier {
 public:
  __device__ __forceinline__ StageCopier(const Params<L>& params, const Tile& tile, char* shared)
      : params_(params),
        tile_(tile),
        shared_(shared),
        a_(params, tile),
        b_(params, tile),
        block_(tile.first_k) {
    if constexpr (L::kBlockScaled) {
      scaled_row_ = RowAt<L>(tile, tile.row + threadIdx.x);
      if constexpr (L::kIsRouted) scaled_row_ /= params.groups.repeats;
    }
  }

  // A stage's copies are spread over the mainloop's steps, and committed as one group in the last.
  __device__ __forceinline__ void Copy(int step) {
    char* stage = shared_ + stage_ * L::kStageBytes;
    a_.Copy(stage, step);
    b_.Copy(stage, step);
    if (step < L::kSteps - 1) return;
    if constexpr (L::kBlockScaled) CopyBlockScales();
    sm80::CommitCopies();
    stage_ = stage_ == L::kStages - 1 ? 0 : stage_ + 1;
  }

 private:
  __device__ __forceinline__ void CopyBlockScales() {
    float* scales = BlockScalesOf<L>(shared_, stage_) + threadIdx.x;
    auto copy = [&](float* to, const Operand& scale, int row) {
      const int64_t offset = Offset(scale, tile_.batch, row, block_ / (128 / L::kBlockK));
      if (block_ < tile_.end_k) sm80::CopyWordAsync(to, static_cast<float*>(scale.data) + offset);
    };
    if (threadIdx.x < L::kTileM) copy(scales, params_.a_scale, scaled_row_);
    if (threadIdx.x <= L::kGated) {
      const Weight& weight = params_.weights[tile_.output + threadIdx.x];
      copy(scales + L::kTileM, weight.quant[kScale], tile_.column / 128);
    }
    ++block_;
  }

  const Params<L>& params_;
  const Tile& tile_;
  char* const shared_;
  TileCopier<L, true> a_;
  TileCopier<L, false> b_;
  int stage_ = 0, block_, scaled_row_;
};

}  // namespace relax_blas::gemm
