// The Hopper attention kernel's pipelines through shared memory, and their producers.
//
// Q, K, V and, with `C::kScansMask`, the spans each have a ring of slots. The producer waits on a
// slot's `empty` barrier and completes its `full` one. Each consumer warp releases the slot after
// its last read. In the producer warpgroup one thread issues TMA loads, and three warps scan the
// masks.
#pragma once

#include "kernels/attention/hopper/layout.h"
#include "kernels/attention/hopper/scheduler.cuh"
#include "kernels/sm90/tma.cuh"

namespace relax_blas::attention::hopper {

using namespace sm90;

constexpr int kScanWarps = 3, kSpanSlots = 2;
// Named barriers. Consumer warpgroup i waits for its turn on `kTurnBarrier` + i.
constexpr int kScanBarrier = 0, kTurnBarrier = 1;

template <int kSlots>
struct Barriers {
  Barrier full[kSlots], empty[kSlots];

  __device__ void Init(int readers) {
    for (int slot = 0; slot < kSlots; ++slot) full[slot].Init(1), empty[slot].Init(readers);
  }
};

template <typename C>
struct Control {
  Barriers<Layout<C>::kQueryStages> queries;
  Barriers<Layout<C>::kStages> keys, values;
  Barriers<kSpanSlots> spans;
  Span span[kSpanSlots];
  ScanScratch scan_scratch[kSpanSlots][kScanWarps];

  // One thread calls this, before a barrier of the CTA.
  __device__ void Init() {
    constexpr int kWarps = 4 * Layout<C>::kConsumers;
    queries.Init(kWarps), keys.Init(kWarps), values.Init(kWarps);
    if (C::kScansMask) spans.Init(kWarps + 1);
    FenceAsyncProxy();
  }
};

// One thread's position in a ring, like CUTLASS's PipelineState.
template <int kSlots>
struct Ring {
  Barriers<kSlots>& barriers;
  uint32_t slot = 0, phase = 0;

  __device__ Barrier& full() const { return barriers.full[slot]; }
  __device__ void AwaitEmpty() const { barriers.empty[slot].Wait(phase ^ 1); }
  __device__ void AwaitFull() const { full().Wait(phase); }
  __device__ void Advance() {
    if (++slot == kSlots) slot = 0, phase ^= 1;
  }
  // Each consumer warp arrives once.
  __device__ void Release() {
    if (threadIdx.x % 32 == 0) barriers.empty[slot].Arrive();
    Advance();
  }
};

template <int kSlots>
__device__ Ring<kSlots> RingOf(Barriers<kSlots>& barriers) {
  return {barriers};
}

// The callers are `lanes` of a warp, which must include its first.
template <typename C>
__device__ Span NextSpan(const Problem<C>& problem, const QueryBlock& block, Control<C>& control,
                         Ring<kSpanSlots>& spans, uint32_t lanes) {
  if constexpr (!C::kScansMask) {
    const SpanFinder<C> finder(problem, block);
    return finder.WithoutScan(finder.Candidates());
  } else {
    spans.AwaitFull();
    const Span span = control.span[spans.slot];
    __syncwarp(lanes);
    spans.Release();
    return span;
  }
}

// `kScanWarps` warps call this, with `thread` counting from 0.
template <typename C>
__device__ void ScanMasks(const Params<C>& params, Control<C>& control, int thread) {
  auto spans = RingOf(control.spans);
  ForEachBlock(params.problem, params.schedule, [&](const QueryBlock& block) {
    const SpanFinder<C> finder(params.problem, block);
    const Span span = finder.template Scan<kScanWarps>(
        finder.Candidates(), thread, control.scan_scratch[spans.slot],
        [] { SyncNamed(32 * kScanWarps, kScanBarrier); });
    if (thread == 0) {
      spans.AwaitEmpty();
      control.span[spans.slot] = span;
      spans.full().Arrive();
    }
    __syncwarp();
    spans.Advance();
  });
}

template <int kSlabs, int kRows, int kSlots>
__device__ void Load(const HeadMap& map, Ring<kSlots>& ring, char* first_slot, int sequence,
                     int head, int row) {
  constexpr int kSlabBytes = kRows * kLineBytes;
  ring.AwaitEmpty();
  ring.full().ArriveAndExpect(kSlabs * kSlabBytes);
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    TmaLoad(&map.tensor, ring.full(), CacheHint::kNormal,
            first_slot + (ring.slot * kSlabs + slab) * kSlabBytes, slab * kSlabColumns, row,
            head * map.head_step, sequence * map.sequence_step);
  }
  ring.Advance();
}

// The producer's loop, which the first lane of one warp runs.
template <typename C>
__device__ void LoadTiles(const Params<C>& params, char* shared, Control<C>& control) {
  using L = Layout<C>;
  auto queries = RingOf(control.queries);
  auto keys = RingOf(control.keys), values = RingOf(control.values);
  auto spans = RingOf(control.spans);
  ForEachBlock(params.problem, params.schedule, [&](const QueryBlock& block) {
    const Span span = NextSpan(params.problem, block, control, spans, 1);
    const int tiles = TileCount<C>(span), head = block.first_head / params.problem.group;
    if (!tiles) return;
    // The order is that of their use: K0, Q, K1, V0, K2, V1 and so on.
    for (int tile = 0, start = span.visited.end; tile <= tiles; ++tile, start -= C::kBlockN) {
      if (tile < tiles) {
        Load<L::kKeySlabs, C::kBlockN>(params.key, keys, shared + L::kKeyOffset, block.sequence,
                                       head, start - C::kBlockN);
      }
      if (tile == 0) {
        Load<L::kKeySlabs, C::kBlockM>(params.query, queries, shared, block.sequence,
                                       block.first_head, block.first_row);
      } else {
        Load<L::kValueSlabs, C::kBlockN>(params.value, values, shared + L::kValueOffset,
                                         block.sequence, head, start);
      }
    }
  });
}

}  // namespace relax_blas::attention::hopper
