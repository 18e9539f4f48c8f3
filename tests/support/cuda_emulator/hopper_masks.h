// The Hopper attention kernel with its loads and MMAs left out: its scheduler, spans and masks.
//
// Every dot product is 1. The workspace gets the scores, as [sequence][head][query][key]. A score
// that no tile covers stays NaN, and one that is covered twice becomes +inf.
#pragma once

#include "kernels/attention/schedule.h"
#ifdef __CUDACC__
#include "kernels/attention/hopper/scheduler.cuh"
#include "kernels/attention/scores.cuh"
#else
#include "kernels/abi/launch.h"
#endif

namespace relax_blas::attention::hopper {

template <typename C>
struct Params {
  Problem<C> problem;
  Schedule schedule;
  float* scores;
};

#ifdef __CUDACC__

template <typename C>
void Run(const Params<C>& params) {
  const Problem<C>& p = params.problem;
  ForEachBlock(p, params.schedule, [&](const QueryBlock& block) {
    __shared__ ScanScratch scratch[C::kBlockM / 16];
    const SpanFinder<C> finder(p, block);
    const Span span = C::kScansMask ? finder.template Scan<C::kBlockM / 16>(
                                          finder.Candidates(), threadIdx.x, scratch, __syncthreads)
                                    : finder.WithoutScan(finder.Candidates());
    __syncthreads();
    const int first_row = threadIdx.x / 32 * 16;
    const Scorer<C, C::kBlockN> scorer(p, block, span, first_row);
    for (int tile = 1; tile <= TileCount<C>(span); ++tile) {
      const int start = span.visited.end - tile * C::kBlockN;
      float x[C::kBlockN / 2];
      for (float& score : x) score = 1;
      scorer.Apply(x, start);
      for (int r = 0; r < 2; ++r) {
        const int row = fragment::Row(first_row, r);
        if (row >= block.rows) continue;
        const int head = block.sequence * p.heads + block.Head(row);
        float* scores = params.scores + (head * p.queries + block.Query(row)) * p.keys;
        for (int c = 0; c < C::kBlockN / 4; ++c) {
          const int key = start + fragment::Column(c);
          const float score = x[fragment::Register(r, c)];
          if (key >= 0) scores[key] = isnan(scores[key]) ? score : INFINITY;
          // Columns before the first key must have no weight.
          if (key < 0 && score != -INFINITY) scores[0] = INFINITY;
        }
      }
    }
  });
}

#else

template <typename C>
const char* Launch(const abi::Call& call, const Arguments<C>& arguments) {
  Params<C> params{};
  Problem<C>& p = params.problem;
  if (!MakeProblem(arguments, p) || !MakeSchedule(p, 1, params.schedule)) return kTooLarge;
  const int64_t bytes = sizeof(float) * p.sequences * p.heads * p.queries * p.keys;
  params.scores = static_cast<float*>(call.workspace(call.context, bytes));
  const dim3 blocks(std::min(params.schedule.items, call.sm_count));
  return abi::Enqueue(call, kKernelName, {blocks, 2 * C::kBlockM}, params);
}

#endif

}  // namespace relax_blas::attention::hopper
