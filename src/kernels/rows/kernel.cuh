// The row kernel: elementwise code, a norm or softmax, more elementwise code and a rotary
// embedding or a dynamic quantization, in float32 and in one pass. layout.h defines chunks, teams,
// tiles and splits.
//
// A thread issues all the loads of a stage before it uses any. To keep loads free of branches, a
// chunk past the row's end loads the row's first chunk, and is neither reduced nor stored.
#pragma once

#include "kernels/math/activations.h"
#include "kernels/rows/chunks.cuh"
#include "kernels/rows/cluster.cuh"
#include "kernels/rows/reducers.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::rows {

// One thread's work on its row.
template <typename C, int kWidth>
class Worker {
 protected:
  using S = Slots<C>;
  using Column = uint32_t;
  static constexpr int kChunks = C::kElements / kWidth;
  // Whether the rotary embedding pairs chunk 2i with chunk 2i + 1, not columns of one chunk.
  static constexpr bool kPartnerChunks =
      C::kRotation == Rotation::kHalves || (C::kRotation == Rotation::kPairs && kWidth == 1);

 public:
  __device__ __forceinline__ explicit Worker(const Params<C>& params)
      : params_(params),
        second_(C::kBranches > 1 && blockIdx.x >= params.first_blocks),
        branch_(params.branches[second_]),
        team_{params.team, threadIdx.x / params.team},
        lane_(threadIdx.x - team_.index * team_.size) {
    // The second launch runs backwards, since what the first read last is likeliest to be in L2.
    block_ = phase() == Phase::kNormalize ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const unsigned own = block_ - (second_ ? params.first_blocks : 0);
    split_ = C::kLongRows ? own % params.splits : 0;
    uint64_t row = uint64_t{C::kLongRows ? own / params.splits : own} * params.rows_per_block;
    row += team_.index;
    columns_ = row < branch_.rows ? params.columns : 0;
    Locate(columns_ ? row : 0);
  }

  __device__ __forceinline__ void Run() {
    const Column first = FirstTile(), last = LastTile();
    auto* partials = static_cast<Reducer<C::kReduction>*>(params_.partials);
    Reducer<C::kReduction> reducer;
    static_assert(sizeof(reducer) <= kReducerBytes);
    const float inverse_length = __fdividef(1, params_.columns);
    AdmitNextKernel();
    AwaitPreviousKernel();

    if constexpr (!C::kLongRows && C::kReduction == Reduction::kLayerNorm) {
      Read(0);
      reducer.TwoPass(fragment_, team_, inverse_length);
    } else {
      for (Column tile = phase() == Phase::kNormalize ? last : first; tile <= last; ++tile) {
        Read(tile);
        if (phase() != Phase::kNormalize) reducer.Accumulate(fragment_);
      }
      if (phase() == Phase::kNormalize && lane_ < params_.splits) {
        reducer = partials[block_ - split_ + lane_];
      }
      reducer.AllReduce(team_);
    }
    if (phase() == Phase::kReduce) {
      if (lane_ == 0) partials[block_] = reducer;
      return;
    }
    if constexpr (C::kClusters) {
      if (phase() == Phase::kCluster) ClusterAllReduce(reducer, params_.splits);
    }
    reducer.Finalize(inverse_length, C::kEpsilon);
    if constexpr (C::kReduction == Reduction::kAbsMax) peak_ = reducer;
    for (Column tile = last;; Read(--tile)) {
      Write([&](float x, int) { return reducer.Apply(x); });
      if (tile == first) break;
    }
    if constexpr (C::kClusters) {
      if (phase() == Phase::kCluster) LeaveCluster();
    }
  }

 protected:
  static constexpr int RegistersAfter() {
    int bytes = 0;
    for (int index = S::kAfter; index < S::kKept; ++index) {
      const Slot slot = C::GetSlot(index);
      const int chunk = slot.access == Access::kContiguous ? kWidth * SizeOf(slot.element)
                        : slot.access == Access::kStrided  ? kWidth * 4
                                                           : 4;
      bytes += chunk < 4 ? 4 : chunk;
    }
    return bytes / 4 * kChunks;
  }
  // Where registers allow, the inputs after the reduction are loaded before it, to hide latency.
  static constexpr bool kPrefetches = RegistersAfter() + C::kElements <= 40;

  __device__ __forceinline__ Phase phase() const {
    return C::kLongRows ? params_.phase : Phase::kSinglePass;
  }

  __device__ __forceinline__ Column FirstTile() const {
    return C::kLongRows ? split_ * params_.tiles_per_split : 0;
  }

  __device__ __forceinline__ Column LastTile() const {
    return C::kLongRows ? min((split_ + 1) * params_.tiles_per_split, params_.tiles) - 1 : 0;
  }

  // Sets `starts_` to this row's address in each tensor.
  __device__ __forceinline__ void Locate(uint64_t row) {
    int64_t offsets[S::kCount] = {};
#pragma unroll
    for (int axis = C::kAxes - 1; axis >= 0; --axis) {
      const uint64_t rest = axis ? row / branch_.sizes[axis] : 0;
      const uint64_t index = row - rest * branch_.sizes[axis];
#pragma unroll
      for (int i = 0; i < S::kCount; ++i)
        offsets[i] += index * branch_.tensors[i].row_strides[axis];
      row = rest;
    }
#pragma unroll
    for (int i = 0; i < S::kCount; ++i) {
      starts_[i] = branch_.tensors[i].data + offsets[i] * SizeOf(C::GetSlot(i).element);
    }
  }

  __device__ __forceinline__ Column ColumnOf(int chunk) const {
    if (!kPartnerChunks) return start_ + (chunk * team_.size + lane_) * kWidth;
    const Column first = (chunk / 2 * team_.size + lane_) * kWidth, half = params_.inner;
    const bool apart = C::kRotation == Rotation::kHalves && first < half;
    return apart ? first + chunk % 2 * half : 2 * first + chunk % 2 * kWidth;
  }

  __device__ __forceinline__ bool IsRotated(int chunk) const {
    return ColumnOf(chunk) < 2 * params_.inner;
  }

  __device__ __forceinline__ char* Address(int index, Column column) const {
    const Slot slot = C::GetSlot(index);
    const Tensor<C>& tensor = branch_.tensors[index];
    const Column size = slot.nest == Nest::kPairs ? 2 : C::kInner ? C::kInner : params_.inner;
    const Column outer = slot.nest == Nest::kFlat     ? 0
                         : slot.nest == Nest::kHalves ? column >= size
                                                      : column / size;
    const int64_t stride =
        slot.access == Access::kStrided ? tensor.inner : slot.access == Access::kContiguous;
    return starts_[index] +
           (outer * tensor.outer + (column - outer * size) * stride) * SizeOf(slot.element);
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void Load() {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
#pragma unroll
      for (int index = kFirst; index < kEnd; ++index) {
        // A table's column is clamped. ptxas 13.0 has turned a choice of column 0 there into a
        // CS2R whose zeros were read before they had arrived.
        const Column column = index >= S::kTables  ? min(ColumnOf(i), 2 * params_.inner - kWidth)
                              : fragment_.valid[i] ? ColumnOf(i)
                                                   : 0;
        const Tensor<C>& tensor = branch_.tensors[index];
        inputs_[index][i].Load(C::GetSlot(index), Address(index, column), tensor.outer,
                               tensor.inner);
      }
    }
  }

  // Calls `change(x, j, in)` on element j of each chunk, with the inputs in [kFirst, kEnd) set.
  template <int kFirst, int kEnd, typename Change>
  __device__ __forceinline__ void Update(Change change) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        float in[S::kCount];
#pragma unroll
        for (int index = kFirst; index < kEnd; ++index) in[index] = Input(index, i, j);
        change(fragment_.x[i][j], j, in);
      }
    }
  }

  __device__ __forceinline__ float Input(int index, int chunk, int j) const {
    return inputs_[index][chunk].Get(C::GetSlot(index), j);
  }

  __device__ __forceinline__ void Read(Column tile) {
    start_ = tile * team_.size * C::kElements;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) fragment_.valid[i] = ColumnOf(i) < columns_;
    Load<0, S::kAfter>();
    if (kPrefetches && phase() != Phase::kReduce) Load<S::kAfter, S::kKept>();
    Update<0, S::kAfter>([](float& x, int, const float* in) { x = C::Before(in); });
  }

  template <typename Normalize>
  __device__ __forceinline__ void Write(Normalize normalize) {
    if constexpr (C::kKeeps) StoreFragment<S::kKept>();
    if (!kPrefetches) Load<S::kAfter, S::kKept>();
    Update<S::kAfter, S::kTables>(
        [&](float& x, int j, const float* in) { x = C::After(normalize(x, j), in); });
    if constexpr (C::kRotation != Rotation::kNone) Rotate();
    if constexpr (C::kKeepsUnquantized) StoreFragment<S::kUnquantized>();
    if constexpr (C::kQuantizes) Quantize();
    StoreFragment<S::kOutput>();
  }

  __device__ __forceinline__ void Quantize() {
    if constexpr (C::kReduction != Reduction::kAbsMax && !C::kScaleBlock) {
      peak_.Accumulate(fragment_);
      peak_.AllReduce(team_);
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      QuantizeChunk(i, C::kScaleBlock ? BlockMaximum(i) : peak_.amax);
  }

  // Turns a chunk into codes. The thread with a row's or a block's first chunk stores its scales.
  __device__ __forceinline__ void QuantizeChunk(int i, float amax) {
    float scales[C::kScales + 1], codes[kWidth];
    auto compute = [&](auto&& divide) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        float in[S::kCount];
#pragma unroll
        for (int index = S::kAfter; index < S::kTables; ++index) in[index] = Input(index, i, j);
        codes[j] = C::Quantize(fragment_.x[i][j], amax, in, scales, divide);
      }
    };
    QuickDivisions quick;
    compute(quick);
    if (!quick.AreRight()) compute([](float x, float y) { return DivideByScale(x, y); });
#pragma unroll
    for (int j = 0; j < kWidth; ++j) fragment_.x[i][j] = codes[j];
    const Column column = ColumnOf(i);
    const bool is_first = C::kScaleBlock ? !(column & (C::kScaleBlock - 1)) : !i && !column;
    if (is_first && fragment_.valid[i]) StoreScales<S::kScales>(column, scales);
  }

  __device__ __forceinline__ float BlockMaximum(int chunk) const {
    float amax = 0;
#pragma unroll
    for (float x : fragment_.x[chunk]) amax = Max(amax, fabsf(x));
#pragma unroll
    for (int distance = 1; distance < C::kScaleBlock / kWidth; distance *= 2) {
      amax = Max(amax, __shfl_xor_sync(~0u, amax, distance));
    }
    return amax;
  }

  template <int kIndex>
  __device__ __forceinline__ void StoreScales(Column column, const float* scales) const {
    if constexpr (kIndex < S::kOutput) {
      const float scale[] = {scales[kIndex - S::kScales]};
      Store<C::GetSlot(kIndex).element>(Address(kIndex, column), scale);
      StoreScales<kIndex + 1>(column, scales);
    }
  }

  __device__ __forceinline__ void Rotate() {
    auto mixed = [&](int i, int j, float partner) {
      const float tables[] = {Input(S::kTables, i, j), Input(S::kTables + 1, i, j)};
      return C::Paired(fragment_.x[i][j], partner, tables);
    };
#pragma unroll
    for (int i = 0; i < kChunks; i += kPartnerChunks ? 2 : 1) {
#pragma unroll
      for (int j = 0; j < kWidth; j += kPartnerChunks ? 1 : 2) {
        const int other_i = i + kPartnerChunks, other_j = j + !kPartnerChunks;
        float &a = fragment_.x[i][j], &b = fragment_.x[other_i][other_j];
        const float new_a = mixed(i, j, C::kFirstSign * b);
        const float new_b = mixed(other_i, other_j, C::kSecondSign * a);
        if (IsRotated(i)) a = new_a, b = new_b;
      }
    }
  }

  template <int kIndex>
  __device__ __forceinline__ void StoreChunk(int i) const {
    if (fragment_.valid[i])
      Store<C::GetSlot(kIndex).element>(Address(kIndex, ColumnOf(i)), fragment_.x[i]);
  }

  template <int kIndex>
  __device__ __forceinline__ void StoreFragment() const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) StoreChunk<kIndex>(i);
  }

  const Params<C>& params_;
  const bool second_;
  const Branch<C>& branch_;
  const Team team_;
  const unsigned lane_;
  unsigned block_, split_;
  Column columns_;  // Zero for a team past the last row, which only takes part in barriers.
  Column start_;    // The first column of the current tile.
  char* starts_[S::kCount];
  Chunk<kWidth> inputs_[S::kKept][kChunks];
  Fragment<kChunks, kWidth> fragment_;
  Reducer<Reduction::kAbsMax> peak_;  // Of the row, for a dynamic quantization.
};

template <typename C>
__device__ __forceinline__ void Run(const Params<C>& params) {
  if constexpr (C::kMayBeUnaligned) {
    if (!params.aligned) return Worker<C, 1>(params).Run();
  }
  Worker<C, C::kWidth>(params).Run();
}

}  // namespace relax_blas::rows
