// Paged attention on sm_90a, in f16 and bf16, for any mix of prompts and decoding sequences.
//
// The consumers are those of hopper/consumer.cuh. The producer warp takes its work from
// scheduler.cuh, passes it to them through a ring, and loads each tile as a few TMA boxes of one
// page each. Its loads run on from one item into the next, so short items keep the memory busy too.
#pragma once

#include "kernels/attention/hopper/consumer.cuh"
#include "kernels/attention/paged/hopper.h"
#include "kernels/attention/paged/scheduler.cuh"
#include "kernels/attention/paged/write.cuh"

namespace relax_blas::attention::hopper {

constexpr int kWorkSlots = 4, kMergeBarrier = 4;

template <typename C>
struct PagedControl : Control<C> {
  Barriers<kWorkSlots> works;
  paged::Work work[kWorkSlots];
  bool is_last;
};

template <typename C>
class PagedProducer {
 public:
  __device__ PagedProducer(const PagedParams<C>& params, char* shared, PagedControl<C>& control)
      : params_(params),
        shared_(shared),
        control_(control),
        queries_{control.queries},
        keys_{control.keys},
        values_{control.values} {}

  // A whole warp calls this.
  __device__ void Run() {
    paged::Scheduler<C, kBlockTokens<C> * C::kGroup, 0> scheduler;
    scheduler.Start(params_.problem);
    for (auto works = RingOf(control_.works);; works.Advance()) {
      const paged::Work work = scheduler.Next(params_.problem, params_.workspace);
      if (threadIdx.x == 0) {
        works.AwaitEmpty();
        control_.work[works.slot] = work;
        works.full().Arrive();
        Load(work);
      }
      __syncwarp();
      if (!work.rows) return;
    }
  }

 private:
  using L = Layout<C>;
  static constexpr int kBoxes = C::kBlockN / paged::kPageRows;

  // For each box of a tile, its first row among all pages, and how many of its rows hold keys.
  struct Tile {
    int rows[kBoxes], counts[kBoxes];
  };

  __device__ Tile Locate(const paged::Work& work, int start) const {
    const Problem<C>& problem = params_.problem;
    Tile tile;
#pragma unroll
    for (int i = 0; i < kBoxes; ++i, start += paged::kPageRows) {
      const int page = problem.PageOf(work.sequence, min(start, work.keys.end - 1));
      tile.rows[i] = problem.RowOf(page, work.kv_head, start);
      tile.counts[i] = max(min(work.keys.end - start, paged::kPageRows), 0);
    }
    return tile;
  }

  template <int kSlabs>
  __device__ void LoadTile(const CUtensorMap& map, Ring<L::kStages>& ring, int first_slot,
                           const Tile& tile, CacheHint hint) const {
    constexpr int kSlabBytes = C::kBlockN * kLineBytes;
    ring.AwaitEmpty();
    ring.full().ArriveAndExpect(kSlabs * kSlabBytes);
    char* slot = shared_ + first_slot + ring.slot * kSlabs * kSlabBytes;
#pragma unroll
    for (int i = 0; i < kBoxes * kSlabs; ++i) {
      const int box = i / kSlabs, slab = i % kSlabs, count = tile.counts[box];
      TmaLoad(&map, ring.full(), hint,
              slot + slab * kSlabBytes + box * paged::kPageRows * kLineBytes, slab * kSlabColumns,
              kRagged - count, tile.rows[box] + count, int{kRagged});
    }
    ring.Advance();
  }

  // The rows beyond the item's hold other tokens or what was there before, and are never stored.
  __device__ void LoadQueries(const paged::Work& work) {
    const bool is_single = work.rows == C::kGroup;
    const int rows = (is_single ? 1 : kBlockTokens<C>)*C::kGroup;
    queries_.AwaitEmpty();
    queries_.full().ArriveAndExpect(L::kKeySlabs * rows * kLineBytes);
#pragma unroll
    for (int slab = 0; slab < L::kKeySlabs; ++slab) {
      TmaLoad(is_single ? &params_.one_query : &params_.queries, queries_.full(),
              CacheHint::kNormal,
              shared_ + queries_.slot * L::kQueryBytes + slab * C::kBlockM * kLineBytes,
              slab * kSlabColumns, work.kv_head * C::kGroup, work.first_row / C::kGroup);
    }
    queries_.Advance();
  }

  __device__ void LoadValues() {
    LoadTile<L::kValueSlabs>(params_.values, values_, L::kValueOffset, pending_, hint_);
    is_pending_ = false;
  }

  // The order is that of their use: K0, Q, K1, V0, K2, V1 and so on. An item's last V is left
  // pending if it would wait for a slot, so that the next item is found meanwhile.
  __device__ void Load(const paged::Work& work) {
    const int tiles = TileCount<C>(work.ToSpan()), start = LastTileStart<C>(work.ToSpan());
#pragma unroll 1
    for (int i = 0; i < tiles; ++i) {
      const Tile tile = Locate(work, start - i * C::kBlockN);
      if (i == 0) {
        if (is_pending_) LoadValues();
        // A decoding sequence's keys are read once, and should not evict those of prompts.
        hint_ = work.rows == C::kGroup ? CacheHint::kEvictFirst : CacheHint::kNormal;
        AwaitPreviousKernel();
      }
      LoadTile<L::kKeySlabs>(params_.keys, keys_, L::kKeyOffset, tile, hint_);
      i ? LoadValues() : LoadQueries(work);
      pending_ = tile, is_pending_ = true;
    }
    if (is_pending_ && tiles <= L::kStages) LoadValues();
  }

  const PagedParams<C>& params_;
  char* const shared_;
  PagedControl<C>& control_;
  Ring<L::kQueryStages> queries_;
  Ring<L::kStages> keys_, values_;
  // The tile whose K has been loaded last, and whether its V has not.
  Tile pending_;
  bool is_pending_ = false;
  CacheHint hint_;
};

template <typename C>
__device__ void ConsumePaged(const PagedParams<C>& params, char* shared, PagedControl<C>& control,
                             int warpgroup) {
  constexpr int kThreads = 128 * Layout<C>::kConsumers;
  const Problem<C>& problem = params.problem;
  const int thread = threadIdx.x - 128;
  Consumer<C> consumer(problem, shared, control, warpgroup);
  AwaitPreviousKernel();
  for (auto works = RingOf(control.works);; works.Release()) {
    works.AwaitFull();
    const paged::Work& work = control.work[works.slot];
    if (!work.rows) return;
    consumer.Run(work.Block<C>(), work.ToSpan(), work.Partials<C>(params.workspace, blockIdx.x));
    if (work.splits > 1) {
      paged::MergeSplits<C, kThreads>(problem, params.workspace, work, thread, control.is_last,
                                      [] { SyncNamed(kThreads, kMergeBarrier); });
    }
    __syncwarp();
  }
}

template <typename C>
__device__ void RunPaged(const PagedParams<C>& params) {
  using L = Layout<C>;
  static_assert(L::kConsumers == 2 && C::kBlockN % paged::kPageRows == 0);
  static_assert(L::kControlOffset + sizeof(PagedControl<C>) <= L::kSharedBytes);
  constexpr int kProducerRegisters = 56;
  extern __shared__ __align__(1024) char shared[];
  auto& control = *reinterpret_cast<PagedControl<C>*>(shared + L::kControlOffset);
  // The shuffle tells the compiler that the index is uniform across the warp.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  AdmitNextKernel();
  if (threadIdx.x == 0) {
    control.works.Init(4 * L::kConsumers);
    control.Init();
  } else if (threadIdx.x == 32 && params.problem.keys) {
    for (auto* map : {&params.queries, &params.one_query, &params.keys, &params.values}) {
      PrefetchMap(map);
    }
  }
  __syncthreads();

  if (warp < 4) {
    ShrinkRegisters<kProducerRegisters>();
    if (warp == 0) {
      PagedProducer<C>(params, shared, control).Run();
    } else {
      AwaitPreviousKernel();
      paged::ClearFillers(params.problem, threadIdx.x - 32, 96);
    }
  } else {
    GrowRegisters<(512 - kProducerRegisters) / L::kConsumers / 8 * 8>();
    ConsumePaged(params, shared, control, warp / 4 - 1);
  }
}

}  // namespace relax_blas::attention::hopper
