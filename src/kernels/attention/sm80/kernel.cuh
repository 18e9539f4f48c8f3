// Dense attention for sm_80 and later, of any lengths, in f16, bf16 or f32.
//
// A block's rows pack the queries of all the heads that share a KV head, so K and V are read once.
// A CTA takes one block and, as in Flash-Decoding, one split of its keys. A second launch combines
// the splits, if there are several. Results are deterministic, and no key outside the span is read.
#pragma once

#include "kernels/attention/sm80/mainloop.cuh"

namespace relax_blas::attention::sm80 {

template <typename C>
__device__ QueryBlock BlockOf(const Params<C>& params, int index) {
  const Problem<C>& problem = params.problem;
  const Schedule::Item item = params.schedule.At(index, false);
  const int head = item.head * problem.group, first = item.block * C::kBlockM;
  return {head / problem.heads, head % problem.heads, problem.group, first,
          min(C::kBlockM, problem.queries * problem.group - first)};
}

// The first row of a split's partial results.
template <typename C>
__device__ float* PartialsOf(const Params<C>& params, int item, int split) {
  return params.partials +
         (int64_t{item} * params.splits + split) * params.rows * kPartialFloats<C>;
}

// Splits are equal multiples of 16 keys, so the last ones may be short or empty.
template <typename C>
__device__ Span SpanOfSplit(const Params<C>& params, const QueryBlock& block, int split) {
  const SpanFinder<C> finder(params.problem, block);
  const Range all = finder.Candidates();
  const int steps = (max(all.end - all.begin, 0) + 15) / 16;
  const int split_keys = (steps + params.splits - 1) / params.splits * 16;
  Range keys{min(all.begin, all.end) + split * split_keys, all.end};
  keys.end = min(keys.end, keys.begin + split_keys);
  if constexpr (C::kScansMask) {
    __shared__ ScanScratch scratch[Layout<C>::kWarps];
    return finder.template Scan<Layout<C>::kWarps>(keys, threadIdx.x, scratch,
                                                   [] { __syncthreads(); });
  } else {
    return finder.WithoutScan(keys);
  }
}

template <typename C>
__device__ void CombineSplits(const Params<C>& params) {
  constexpr int kVectors = C::kHeadDimV / 4;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, lane = thread % kCombineLanes;
  const int index = thread / kCombineLanes / kVectors,
            column = thread / kCombineLanes % kVectors * 4;
  const int item = index / params.rows, row = index % params.rows;
  const QueryBlock block = BlockOf(params, min(item, params.schedule.items - 1));
  const bool in_bounds = item < params.schedule.items && row < block.rows;
  const int head = block.Head(row), query = block.Query(row);
  AwaitPreviousKernel();
  Partial merged;
  merged.MergeRows<C, 4>(
      column, lane, kCombineLanes, in_bounds ? params.splits : 0,
      [&](int split) { return PartialsOf(params, item, split) + row * kPartialFloats<C>; });
#pragma unroll
  for (int lane_mask = 1; lane_mask < kCombineLanes; lane_mask *= 2) {
    const Partial other[] = {merged.ShuffleXor(lane_mask)};
    merged.Merge(other);
  }
  if (in_bounds && lane == 0) {
    merged.StoreOutput(params.problem, block.sequence, head, query, column);
  }
}

template <typename C>
__device__ void Run(const Params<C>& params) {
  extern __shared__ __align__(128) char shared[];
  AdmitNextKernel();
  if (params.combines) return CombineSplits(params);
  const int split = blockIdx.x % params.splits, item = blockIdx.x / params.splits;
  const QueryBlock block = BlockOf(params, item);
  if (C::kScansMask) AwaitPreviousKernel();
  Attend<C, ChosenTiling<C>>(params.problem, block, SpanOfSplit(params, block, split), shared,
                             params.splits > 1 ? PartialsOf(params, item, split) : nullptr);
}

}  // namespace relax_blas::attention::sm80
