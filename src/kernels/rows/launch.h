// The host side of the row kernel.
//
// The sizes are the columns and `Params::inner`, then for each branch the sizes of its rows and,
// for each tensor, its offset and strides. The buffers are the tensors, in the same order.
#pragma once

#include <algorithm>
#include <limits>

#include "kernels/abi/launch.h"
#include "kernels/rows/layout.h"

namespace relax_blas::rows {

using abi::CeilDiv;

template <typename C>
Params<C> ReadParams(const abi::Call& call) {
  Params<C> params{};
  const int64_t* size = call.sizes;
  void* const* buffer = call.buffers;
  // The union of the bits of everything that a chunk's width must divide.
  int64_t multiples = params.columns = *size++;
  params.inner = *size++;
  if (C::kRotation != Rotation::kNone)
    multiples |= params.inner << (C::kRotation == Rotation::kPairs);
  for (Branch<C>& branch : params.branches) {
    branch.rows = 1;
    for (int64_t& each : branch.sizes) branch.rows *= each = *size++;
    for (int index = 0; index < Slots<C>::kCount; ++index) {
      const Slot slot = C::GetSlot(index);
      Tensor<C>& tensor = branch.tensors[index];
      int64_t starts = *size++;
      tensor.data = static_cast<char*>(*buffer++) + starts * SizeOf(slot.element);
      for (int64_t& stride : tensor.row_strides) starts |= stride = *size++;
      tensor.outer = *size++;
      tensor.inner = *size++;
      if (slot.nest == Nest::kNested) multiples |= params.inner;
      if (slot.nest != Nest::kFlat) starts |= tensor.outer;
      if (slot.access == Access::kAdjacent) multiples |= starts;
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

// Sets the teams. Returns the parts into which a row may be cut.
template <typename C>
int64_t ShareRows(Params<C>& params, int64_t rows, int sm_count) {
  constexpr int kMostParts = C::kClusters ? kMaxCluster : 1;
  const bool few_rows = rows * kMostParts < 2 * sm_count;
  const int64_t wanted = CeilDiv(params.columns, C::kElements);
  // Blocks that wait for each other need more neighbours on their SM to keep the memory busy.
  const int long_team = few_rows || C::kClusters ? 256 : 512;
  const int team = params.team = wanted <= kMaxThreads ? TeamSize(wanted) : long_team;

  // Large blocks start fewer times, and small ones spread few rows over more SMs.
  int threads = 256;
  while (threads > 32 && rows * team < int64_t{threads} * sm_count) threads /= 2;
  params.rows_per_block = std::max(1, threads / team);
  // An SM holds at least four blocks of parts, so all of them run at once.
  return std::min<int64_t>(few_rows ? 4 * sm_count / rows : kMostParts, team);
}

template <typename C>
int64_t ShareSpans(Params<C>& params, int64_t spans, int sm_count) {
  constexpr int kUnits = C::kInner / C::kWidth;
  params.team = kSpanThreads / kUnits * kUnits;
  params.rows_per_block = 1;
  return std::max<int64_t>(1, kSpanBlocks * sm_count / spans);
}

template <typename C>
const char* Launch(const abi::Call& call) {
  if (call.sizes[0] > std::numeric_limits<int>::max()) return "a row has 2^31 elements or more";
  Params<C> params = ReadParams<C>(call);
  int64_t rows = 0, most_parts, measures = 1;
  for (const Branch<C>& branch : params.branches) rows += branch.rows;
  if constexpr (C::kMembers > 0) {
    most_parts = ShareSpans(params, rows, call.sm_count);
    measures = C::kInner / C::kMembers;
  } else {
    most_parts = ShareRows(params, rows, call.sm_count);
  }
  params.tiles = CeilDiv(params.columns, int64_t{params.team} * C::kElements);
  params.tiles_per_part = CeilDiv(params.tiles, most_parts);
  params.parts = CeilDiv(params.tiles, params.tiles_per_part);

  int64_t blocks = 0;
  for (const Branch<C>& branch : params.branches) {
    blocks += CeilDiv(branch.rows, params.rows_per_block) * params.parts;
    if (&branch == params.branches) params.first_blocks = blocks;
  }
  if (blocks > std::numeric_limits<int>::max()) return "there are more rows than a grid can hold";
  const int threads = C::kMembers ? kSpanThreads : params.team * params.rows_per_block;
  abi::Grid grid{dim3(blocks), threads};
  if (C::kClusters && params.parts > 1 && params.parts <= kMaxCluster) {
    params.phase = Phase::kCluster;
    grid.cluster = params.parts;
  } else if (params.parts > 1) {
    params.measures = call.workspace(call.context, blocks * measures * kMeasureBytes);
    params.phase = Phase::kMeasure;
    if (const char* error = abi::Enqueue(call, "relax_blas_rows", grid, params)) return error;
    params.phase = Phase::kWrite;
  }
  return abi::Enqueue(call, "relax_blas_rows", grid, params);
}

}  // namespace relax_blas::rows
