// Attention for many queries on sm_90a, in the style of FlashAttention-3.
//
// The kernel is persistent and warp-specialized. One producer thread loads Q, K and V by TMA, for
// the two or three warpgroups of consumer.cuh. It takes f16 and bf16 and any lengths, and its
// results are deterministic.
#pragma once

#include "kernels/attention/hopper/consumer.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::attention::hopper {

template <typename C>
__device__ void Run(const Params<C>& params) {
  using L = Layout<C>;
  constexpr int kProducerRegisters = L::kConsumers == 3 ? 32 : C::kScansMask ? 56 : 40;
  extern __shared__ __align__(1024) char shared[];
  auto& control = *reinterpret_cast<Control<C>*>(shared + L::kControlOffset);
  // The shuffle tells the compiler that the index is uniform across the warp.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    control.Init();
  } else if (threadIdx.x == 32 && params.problem.keys) {
    for (const HeadMap* map : {&params.query, &params.key, &params.value}) {
      PrefetchMap(&map->tensor);
    }
  }
  __syncthreads();
  AwaitPreviousKernel();
  AdmitNextKernel();

  if (warp < 4) {
    ShrinkRegisters<kProducerRegisters>();
    if (threadIdx.x == 0) LoadTiles(params, shared, control);
    if constexpr (C::kScansMask) {
      if (warp > 0) ScanMasks(params, control, threadIdx.x - 32);
    }
  } else {
    GrowRegisters<(512 - kProducerRegisters) / L::kConsumers / 8 * 8>();
    Consumer<C> consumer(params.problem, shared, control, warp / 4 - 1);
    auto spans = RingOf(control.spans);
    ForEachBlock(params.problem, params.schedule, [&](const QueryBlock& block) {
      consumer.Run(block, NextSpan(params.problem, block, control, spans, kAllLanes), nullptr);
    });
  }
}

}  // namespace relax_blas::attention::hopper
