// Paged attention for sm_80 and later, in f16, bf16 or f32, and over an FP8 cache.
//
// Persistent CTAs run the mainloop of sm80/mainloop.cuh on the work of scheduler.cuh. A decoding
// sequence has too few rows for the warps to divide, so for such an item they divide the keys.
#pragma once

#include "kernels/attention/paged/scheduler.cuh"
#include "kernels/attention/paged/sm80.h"
#include "kernels/attention/paged/write.cuh"
#include "kernels/attention/sm80/mainloop.cuh"

namespace relax_blas::attention::sm80 {

template <typename C>
__device__ void RunPaged(const PagedParams<C>& params) {
  using L = Layout<C>;
  using Decoding = Tiling<C, 16, 16, Least(L::kWarps, C::kBlockN / 16)>;
  using Scheduler = paged::Scheduler<C, C::kBlockM, 128 / C::kBlockN>;
  static_assert(paged::kPageRows % C::kBlockN == 0);
  extern __shared__ __align__(128) char shared[];
  // These wait in shared memory, as the mainloop needs every register.
  __shared__ Scheduler saved;
  __shared__ paged::Work work;
  __shared__ bool is_last;
  const Problem<C>& problem = params.problem;
  AdmitNextKernel();
  for (bool is_first = true;; is_first = false) {
    if (threadIdx.x < 32) {
      Scheduler scheduler;
      is_first ? scheduler.Start(problem) : void(scheduler = saved);
      const paged::Work next = scheduler.Next(problem, params.workspace);
      __syncwarp();
      if (threadIdx.x == 0) saved = scheduler, work = next;
    }
    __syncthreads();
    if (!work.rows) break;
    float* partials = work.Partials<C>(params.workspace, blockIdx.x);
    if (C::kBlockM == 16 || work.rows <= 16) {
      Attend<C, Decoding>(problem, work.Block<C>(), work.ToSpan(), shared, partials);
    } else if constexpr (C::kBlockM > 16) {
      Attend<C, ChosenTiling<C>>(problem, work.Block<C>(), work.ToSpan(), shared, partials);
    }
    if (work.splits > 1) {
      paged::MergeSplits<C, L::kThreads>(problem, params.workspace, work, threadIdx.x, is_last,
                                         [] { __syncthreads(); });
    }
    __syncthreads();
  }
  AwaitPreviousKernel();
  paged::ClearFillers(problem, threadIdx.x, L::kThreads);
}

}  // namespace relax_blas::attention::sm80
