// The host side of the row kernel: chooses teams, splits and the grid, as layout.h defines them.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/abi/launch.h"
#include "kernels/rows/layout.h"

namespace relax_blas::rows {

using abi::CeilDiv;

template <typename C>
struct Arguments {
  int64_t columns, inner;
  struct {
    abi::Sizes rows;
    // In the order of `Slots`. Their strides run over (*rows, outer, inner).
    abi::Tensor tensors[Slots<C>::kCount];
  } branches[C::kBranches];
};

template <typename C>
Params<C> MakeParams(const Arguments<C>& arguments) {
  Params<C> params{};
  params.columns = arguments.columns, params.inner = arguments.inner;
  // The bitwise or of every size and offset that `kWidth`, a power of two, must divide.
  int64_t multiples = params.columns;
  if (C::kRotation != Rotation::kNone) {
    multiples |= params.inner << (C::kRotation == Rotation::kPairs);
  }
  for (int i = 0; i < C::kBranches; ++i) {
    Branch<C>& branch = params.branches[i];
    const abi::Sizes& sizes = arguments.branches[i].rows;
    const int padding = C::kAxes - sizes.count;  // Leading axes of size one.
    branch.rows = 1;
    for (int axis = 0; axis < C::kAxes; ++axis) {
      branch.rows *= branch.sizes[axis] = axis < padding ? 1 : sizes[axis - padding];
    }
    for (int index = 0; index < Slots<C>::kCount; ++index) {
      const Slot slot = C::GetSlot(index);
      const abi::Tensor& x = arguments.branches[i].tensors[index];
      Tensor<C>& tensor = branch.tensors[index];
      tensor = {x.data, {}, x.strides[sizes.count], x.strides[sizes.count + 1]};
      int64_t starts = x.offset;
      for (int axis = 0; axis < sizes.count; ++axis) {
        starts |= tensor.row_strides[padding + axis] = x.strides[axis];
      }
      if (slot.nest == Nest::kNested) multiples |= params.inner;
      if (slot.nest != Nest::kFlat) starts |= tensor.outer;
      if (slot.access == Access::kContiguous) multiples |= starts;
    }
  }
  params.aligned = multiples % C::kWidth == 0;
  return params;
}

// A power of two within a warp, or whole warps.
inline int TeamSize(int64_t wanted) {
  int team = 1;
  while (team < wanted && team < 32) team *= 2;
  return wanted > 32 ? CeilDiv(wanted, 32) * 32 : team;
}

// Sets `team` and `rows_per_block`. Returns the most splits that a row should have.
template <typename C>
int64_t PlanRows(Params<C>& params, int64_t rows, int sm_count) {
  constexpr int kMaxSplits = C::kClusters ? kMaxCluster : 1;
  const bool few_rows = rows * kMaxSplits < 2 * sm_count;
  const int64_t wanted = CeilDiv(params.columns, C::kElements);
  // CTAs that wait for each other are smaller, so that others on their SM keep loads in flight.
  const int long_team = few_rows || C::kClusters ? 256 : 512;
  const int team = params.team = wanted <= kMaxThreads ? TeamSize(wanted) : long_team;

  // Large CTAs are cheaper to launch, but small ones spread few rows over more SMs.
  int threads = 256;
  while (threads > 32 && rows * team < int64_t{threads} * sm_count) threads /= 2;
  params.rows_per_block = std::max(1, threads / team);
  // Four such CTAs fit on an SM, so all splits run in one wave. Each needs a thread to merge it.
  return std::min<int64_t>(few_rows ? 4 * sm_count / rows : kMaxSplits, team);
}

// The same for group_norm.cuh.
template <typename C>
int64_t PlanSlabs(Params<C>& params, int64_t slabs, int sm_count) {
  constexpr int kPixelThreads = C::kInner / C::kWidth;
  params.team = kGroupNormThreads / kPixelThreads * kPixelThreads;
  params.rows_per_block = 1;
  return std::max<int64_t>(1, kGroupNormBlocks * sm_count / slabs);
}

template <typename C>
const char* Launch(const abi::Call& call, const Arguments<C>& arguments) {
  if (arguments.columns > std::numeric_limits<int>::max()) return "a row has 2^31 elements or more";
  Params<C> params = MakeParams(arguments);
  int64_t rows = 0, max_splits, groups = 1;
  for (const Branch<C>& branch : params.branches) rows += branch.rows;
  if constexpr (C::kGroupSize > 0) {
    max_splits = PlanSlabs(params, rows, call.sm_count);
    groups = C::kInner / C::kGroupSize;
  } else {
    max_splits = PlanRows(params, rows, call.sm_count);
  }
  params.tiles = CeilDiv(params.columns, int64_t{params.team} * C::kElements);
  params.tiles_per_split = CeilDiv(params.tiles, max_splits);
  params.splits = CeilDiv(params.tiles, params.tiles_per_split);

  int64_t blocks = 0;
  for (const Branch<C>& branch : params.branches) {
    blocks += CeilDiv(branch.rows, params.rows_per_block) * params.splits;
    if (&branch == params.branches) params.first_blocks = blocks;
  }
  if (blocks > std::numeric_limits<int>::max()) return "there are more rows than a grid can hold";
  const int threads = C::kGroupSize ? kGroupNormThreads : params.team * params.rows_per_block;
  abi::Grid grid{dim3(blocks), threads};
  if (C::kClusters && params.splits > 1 && params.splits <= kMaxCluster) {
    params.phase = Phase::kCluster;
    grid.cluster = params.splits;
  } else if (params.splits > 1) {
    params.partials = call.workspace(call.context, blocks * groups * kReducerBytes);
    params.phase = Phase::kReduce;
    if (const char* error = abi::Enqueue(call, "relax_blas_rows", grid, params)) return error;
    params.phase = Phase::kNormalize;
  }
  return abi::Enqueue(call, "relax_blas_rows", grid, params);
}

}  // namespace relax_blas::rows
