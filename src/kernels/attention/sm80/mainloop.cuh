// A CTA's attention of one block of rows over one span of keys, in the style of FlashAttention-2.
//
// The warps divide the rows and, where those are few, also each tile's keys. Warps that share rows
// merge their results through shared memory.
#pragma once

#include <utility>

#include "kernels/attention/output.cuh"
#include "kernels/attention/sm80/gemms.cuh"
#include "kernels/attention/sm80/loader.cuh"

namespace relax_blas::attention::sm80 {

template <typename C, typename T>
__device__ void MergeWarps(const Problem<C>& problem, const QueryBlock& block, const float* shared,
                           float* partials) {
  constexpr int kVectors = C::kHeadDimV / 4;
  for (int index = threadIdx.x; index < block.rows * kVectors; index += Layout<C>::kThreads) {
    const int row = index / kVectors, column = index % kVectors * 4;
    Partial merged;
    merged.MergeRows<C, T::kKeyWarps>(column, 0, 1, T::kKeyWarps, [&](int warp) {
      return shared + (warp * T::kRows + row) * kPartialFloats<C>;
    });
    if (partials) {
      merged.Write<C>(partials + row * kPartialFloats<C>, column);
    } else {
      merged.StoreOutput(problem, block.sequence, block.Head(row), block.Query(row), column);
    }
  }
}

template <typename C, typename T, int... kTile>
__device__ __forceinline__ void Attend(const Problem<C>& problem, const QueryBlock& block,
                                       const Span& span, char* shared, float* partials,
                                       std::integer_sequence<int, kTile...>) {
  // The shuffle tells the compiler that the index is uniform across the warp.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), key_warp = warp % T::kKeyWarps;
  const int first_row = warp / T::kKeyWarps * T::kWarpRows, first_key = key_warp * T::kWarpKeys;
  const bool has_rows = first_row < block.rows;
  Loader<C, T> loader(problem, block, span.visited, shared);
  Gemms<C, T> gemms(shared, first_row, first_key);
  const Scorer<C, T::kWarpKeys> scorers[] = {{problem, block, span, first_row + 16 * kTile}...};
  OnlineSoftmax<C> softmaxes[] = {(void(kTile), OnlineSoftmax<C>(problem.scale))...};
  typename Gemms<C, T>::Outputs acc_o = {};
  if constexpr (T::kHoldsQuery) {
    loader.Await();
    if (has_rows) gemms.HoldQuery();
  }
  for (int start = span.visited.begin; start < span.visited.end; start += C::kBlockN) {
    typename Gemms<C, T>::Scores scores;
    const int keys = loader.template Next<false>();
    if (has_rows) gemms.MultiplyKeys(keys, scores);
    // With no barrier or branch between them, the exponentials can overlap the MMAs of P V.
    const int values = loader.template Next<true>();
    if (!has_rows) continue;
    (scorers[kTile].Apply(scores[kTile], start + first_key), ...);
    (softmaxes[kTile].UpdateMax(scores[kTile]), ...);
    if (__any_sync(kAllLanes, (softmaxes[kTile].HasGrown() | ...))) {
      (softmaxes[kTile].Rescale(acc_o[kTile]), ...);
    }
    (softmaxes[kTile].Exponentiate(scores[kTile]), ...);
    gemms.MultiplyValues(scores, values, acc_o);
  }
  AwaitCopies<0>();
  if (has_rows) gemms.Reorder(acc_o);
  if constexpr (T::kKeyWarps > 1) __syncthreads();
  float* const merged = reinterpret_cast<float*>(shared);
  float* const own = T::kKeyWarps > 1 ? merged + key_warp * T::kRows * kPartialFloats<C> : partials;
  if (has_rows) {
    (StoreRows(problem, block, first_row + 16 * kTile, softmaxes[kTile], acc_o[kTile], own,
               T::kKeyWarps > 1 || partials),
     ...);
  }
  if constexpr (T::kKeyWarps > 1) {
    __syncthreads();
    MergeWarps<C, T>(problem, block, merged, partials);
  }
}

// Stores the block's output or, if `partials` is not null, its partial results there. `T` is a
// `Tiling`. The CTA needs a barrier before it writes to `shared` again.
template <typename C, typename T>
__device__ __forceinline__ void Attend(const Problem<C>& problem, const QueryBlock& block,
                                       const Span& span, char* shared, float* partials) {
  Attend<C, T>(problem, block, span, shared, partials,
               std::make_integer_sequence<int, T::kRowTiles>());
}

}  // namespace relax_blas::attention::sm80
