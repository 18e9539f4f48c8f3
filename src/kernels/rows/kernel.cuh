// The row kernel. layout.h says how its work is shared.
//
// A thread issues all the loads of a stage before it uses any. A chunk beyond its row loads the
// row's first one instead, and is left out of the measure and the stores, so that no load branches.
#pragma once

#include "kernels/math/activations.h"
#include "kernels/rows/chunks.cuh"
#include "kernels/rows/cluster.cuh"
#include "kernels/rows/measures.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::rows {

// One thread's work on its row.
template <typename C, int kWidth>
class Worker {
 protected:
  using S = Slots<C>;
  using Column = uint32_t;
  static constexpr int kChunks = C::kElements / kWidth;
  // Whether chunks come in twos that hold each other's partners in the rotation.
  static constexpr bool kTwinned =
      C::kRotation == Rotation::kHalves || (C::kRotation == Rotation::kPairs && kWidth == 1);

 public:
  __device__ __forceinline__ explicit Worker(const Params<C>& params)
      : params_(params),
        second_(C::kBranches > 1 && blockIdx.x >= params.first_blocks),
        branch_(params.branches[second_]),
        team_{params.team, threadIdx.x / params.team},
        lane_(threadIdx.x - team_.index * team_.size) {
    // What was measured last is the likeliest to be in the cache still.
    block_ = phase() == Phase::kWrite ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const unsigned own = block_ - (second_ ? params.first_blocks : 0);
    part_ = C::kLong ? own % params.parts : 0;
    uint64_t row = uint64_t{C::kLong ? own / params.parts : own} * params.rows_per_block;
    row += team_.index;
    columns_ = row < branch_.rows ? params.columns : 0;
    Locate(columns_ ? row : 0);
  }

  __device__ __forceinline__ void Run() {
    const Column first = FirstTile(), last = LastTile();
    auto* measures = static_cast<Measure<C::kReduction>*>(params_.measures);
    Measure<C::kReduction> measure;
    static_assert(sizeof(measure) <= kMeasureBytes);
    const float inverse_length = __fdividef(1, params_.columns);
    AdmitNextKernel();
    AwaitPreviousKernel();

    if constexpr (!C::kLong && C::kReduction == Reduction::kLayerNorm) {
      Read(0);
      measure.AddAndJoin(share_, team_, inverse_length);
    } else {
      for (Column tile = phase() == Phase::kWrite ? last : first; tile <= last; ++tile) {
        Read(tile);
        if (phase() != Phase::kWrite) measure.Add(share_);
      }
      if (phase() == Phase::kWrite && lane_ < params_.parts) {
        measure = measures[block_ - part_ + lane_];
      }
      measure.Join(team_);
    }
    if (phase() == Phase::kMeasure) {
      if (lane_ == 0) measures[block_] = measure;
      return;
    }
    if constexpr (C::kClusters) {
      if (phase() == Phase::kCluster) JoinCluster(measure, params_.parts);
    }
    measure.Finish(inverse_length, C::kEpsilon);
    for (Column tile = last;; Read(--tile)) {
      Write([&](float x, int) { return measure.Apply(x); });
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
      const int chunk = slot.access == Access::kAdjacent  ? kWidth * SizeOf(slot.element)
                        : slot.access == Access::kStrided ? kWidth * 4
                                                          : 4;
      bytes += chunk < 4 ? 4 : chunk;
    }
    return bytes / 4 * kChunks;
  }
  // Where registers allow, the later inputs travel while the row is measured.
  static constexpr bool kLoadsEarly = RegistersAfter() + C::kElements <= 40;

  __device__ __forceinline__ Phase phase() const {
    return C::kLong ? params_.phase : Phase::kWhole;
  }

  __device__ __forceinline__ Column FirstTile() const {
    return C::kLong ? part_ * params_.tiles_per_part : 0;
  }

  __device__ __forceinline__ Column LastTile() const {
    return C::kLong ? min((part_ + 1) * params_.tiles_per_part, params_.tiles) - 1 : 0;
  }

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
    if (!kTwinned) return start_ + (chunk * team_.size + lane_) * kWidth;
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
        slot.access == Access::kStrided ? tensor.inner : slot.access == Access::kAdjacent;
    return starts_[index] +
           (outer * tensor.outer + (column - outer * size) * stride) * SizeOf(slot.element);
  }

  template <int kFirst, int kEnd>
  __device__ __forceinline__ void Load() {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
#pragma unroll
      for (int index = kFirst; index < kEnd; ++index) {
        const bool exists = index < S::kTables ? share_.valid[i] : IsRotated(i);
        const Tensor<C>& tensor = branch_.tensors[index];
        inputs_[index][i].Load(C::GetSlot(index), Address(index, exists ? ColumnOf(i) : 0),
                               tensor.outer, tensor.inner);
      }
    }
  }

  // Sets each element to `change` of it, its place in the chunk, and its inputs in [kFirst, kEnd).
  template <int kFirst, int kEnd, typename Change>
  __device__ __forceinline__ void Update(Change change) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        float in[S::kCount];
#pragma unroll
        for (int index = kFirst; index < kEnd; ++index) in[index] = Input(index, i, j);
        change(share_.x[i][j], j, in);
      }
    }
  }

  __device__ __forceinline__ float Input(int index, int chunk, int j) const {
    return inputs_[index][chunk].Get(C::GetSlot(index), j);
  }

  __device__ __forceinline__ void Read(Column tile) {
    start_ = tile * team_.size * C::kElements;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) share_.valid[i] = ColumnOf(i) < columns_;
    Load<0, S::kAfter>();
    if (kLoadsEarly && phase() != Phase::kMeasure) Load<S::kAfter, S::kKept>();
    Update<0, S::kAfter>([](float& x, int, const float* in) { x = C::Before(in); });
  }

  template <typename Normalise>
  __device__ __forceinline__ void Write(Normalise normalise) {
    if constexpr (C::kKeeps) StoreShare<S::kKept>();
    if (!kLoadsEarly) Load<S::kAfter, S::kKept>();
    Update<S::kAfter, S::kTables>(
        [&](float& x, int j, const float* in) { x = C::After(normalise(x, j), in); });
    if constexpr (C::kRotation != Rotation::kNone) Rotate();
    StoreShare<S::kOutput>();
  }

  __device__ __forceinline__ void Rotate() {
    auto mixed = [&](int i, int j, float partner) {
      const float tables[] = {Input(S::kTables, i, j), Input(S::kTables + 1, i, j)};
      return C::Paired(share_.x[i][j], partner, tables);
    };
#pragma unroll
    for (int i = 0; i < kChunks; i += kTwinned ? 2 : 1) {
#pragma unroll
      for (int j = 0; j < kWidth; j += kTwinned ? 1 : 2) {
        const int other_i = i + kTwinned, other_j = j + !kTwinned;
        float &a = share_.x[i][j], &b = share_.x[other_i][other_j];
        const float new_a = mixed(i, j, C::kFirstSign * b);
        const float new_b = mixed(other_i, other_j, C::kSecondSign * a);
        if (IsRotated(i)) a = new_a, b = new_b;
      }
    }
  }

  template <int kIndex>
  __device__ __forceinline__ void StoreShare() const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (share_.valid[i])
        Store<C::GetSlot(kIndex).element>(Address(kIndex, ColumnOf(i)), share_.x[i]);
    }
  }

  const Params<C>& params_;
  const bool second_;
  const Branch<C>& branch_;
  const Team team_;
  const unsigned lane_;
  unsigned block_, part_;
  Column columns_;  // Zero for a team beyond the last row, which only attends the barriers.
  Column start_;    // Of the tile that is held.
  char* starts_[S::kCount];
  Chunk<kWidth> inputs_[S::kKept][kChunks];
  Share<kChunks, kWidth> share_;
};

template <typename C>
__device__ __forceinline__ void Run(const Params<C>& params) {
  if constexpr (C::kMayBeUnaligned) {
    if (!params.aligned) return Worker<C, 1>(params).Run();
  }
  Worker<C, C::kWidth>(params).Run();
}

}  // namespace relax_blas::rows
