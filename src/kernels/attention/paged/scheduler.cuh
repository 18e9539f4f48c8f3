// Divides paged attention among persistent CTAs, by the lengths that are on the device.
//
// An item is a block of one sequence's rows, which pack the query heads of one KV head. Each item
// is either streamed or dealt.
//
// Streamed items are those of decoding sequences, and of chunks that are too few to fill the GPU.
// As in Stream-K, their tiles of keys are laid end to end and each CTA takes an equal share, so any
// mix of lengths is balanced. An item that straddles shares is split, and the CTA that finishes its
// split last merges them all.
//
// The blocks of prompts are dealt whole, through a counter and longest first, to the CTAs that have
// finished their shares.
//
// No CTA waits for another. A split depends only on the lengths, so results are deterministic.
#pragma once

#include "kernels/attention/output.cuh"
#include "kernels/attention/paged/layout.h"
#include "kernels/attention/schedule.h"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::attention::paged {

// With no more keys than this, merging costs more than splitting saves.
constexpr int kMostUnsplitKeys = 384, kFewestSplitKeys = 128;

// One split of an item. With no rows it marks the end of a CTA's work.
struct Work {
  int sequence, kv_head, first_row, rows;
  int shift;  // A token's position, less its index.
  Range keys;
  int splits, first_cta;

  template <typename C>
  __device__ QueryBlock Block() const {
    return {sequence, kv_head * C::kGroup, C::kGroup, first_row, rows};
  }
  __device__ Span ToSpan() const { return {keys, keys, 0, 0, shift}; }

  // Of a CTA's items, only the first can go on from an earlier CTA, and only the last to a later.
  template <typename C>
  __device__ float* Partials(const Workspace& workspace, int cta) const {
    const int block = 2 * cta + (cta == first_cta);
    return splits > 1 ? workspace.partials + block * workspace.rows * kPartialFloats<C> : nullptr;
  }
};

// A whole warp calls each method, and all its lanes hold the same state. An item has `kItemRows`
// rows at most, and takes as long to start as `kItemCost` tiles take.
template <typename C, int kItemRows, int kItemCost>
class Scheduler {
 public:
  __device__ void Start(const Problem<C>& problem) {
    // The units of single blocks and of long chunks; the items of all chunks, and of long ones.
    int totals[4] = {}, heaviest[2] = {};
#pragma unroll 4
    for (int index = threadIdx.x % 32; index < problem.sequences; index += 32) {
      const Sequence x = Read(problem, index);
      const int items = x.Blocks() * KvHeads(problem), units = items * x.ItemUnits();
      const int weight = min(x.Tiles(), 1 << 20) * min(x.rows, kItemRows);
      if (x.Blocks() <= 1) {
        totals[0] += units, heaviest[0] = max(heaviest[0], weight);
        continue;
      }
      totals[2] += items;
      if (x.IsLong())
        totals[1] += units, totals[3] += items, heaviest[1] = max(heaviest[1], weight);
    }
#pragma unroll
    for (int& total : totals) total = __reduce_add_sync(kAllLanes, total);
    streams_chunks_ = totals[2] < int(gridDim.x) * 3 / 4;
    dealt_ = totals[2] - (streams_chunks_ ? totals[3] : 0);
    const int units = totals[0] + (streams_chunks_ ? totals[1] : 0);
    const int weight =
        __reduce_max_sync(kAllLanes, max(heaviest[0], streams_chunks_ ? heaviest[1] : 0));
    // One CTA merges an item, in a time that grows with its splits and its rows. The square root
    // makes that about as long as a split takes.
    const int fewest = max(int(sqrtf(float(weight / C::kBlockN))), kFewestSplitKeys / C::kBlockN);
    share_ = max(int((units + gridDim.x - 1) / gridDim.x), max(fewest, 1));
    cursor_ = blockIdx.x * share_, limit_ = min(cursor_ + share_, units);
    first_sequence_ = passed_ = end_ = 0, is_dealing_ = false;
  }

  __device__ Work Next(const Problem<C>& problem, const Workspace& workspace) {
    for (;;) {
      if (!is_dealing_ && cursor_ >= limit_)
        first_sequence_ = passed_ = end_ = 0, is_dealing_ = true;
      if (is_dealing_ && !TakeItem(workspace)) return {};
      if (cursor_ >= end_ && !Seek(problem)) return {};
      const Sequence& x = sequence_;
      const int units = is_dealing_ ? 1 : x.ItemUnits(), item = (cursor_ - begin_) / units;
      Work work = ItemOf(problem, x, item);
      if (is_dealing_) return work;
      // An item's units are its cost of starting, and then its tiles.
      const int end = begin_ + (item + 1) * units, first = end - x.Tiles();
      const bool is_whole = x.keys.end - x.keys.begin <= kMostUnsplitKeys;
      const int from = max(cursor_, first), to = min(limit_, end);
      cursor_ = end;
      if (from >= to || (is_whole && from > first)) continue;
      if (!is_whole) {
        work.keys.Intersect(
            {x.keys.begin + (from - first) * C::kBlockN, x.keys.begin + (to - first) * C::kBlockN});
        work.first_cta = first / share_, work.splits = (end - 1) / share_ - work.first_cta + 1;
      }
      return work;
    }
  }

 private:
  struct Sequence {
    int index, first_row, rows, shift;
    Range keys;  // Those of all its queries.

    __device__ int Blocks() const { return (rows + kItemRows - 1) / kItemRows; }
    // A sequence without keys has one empty tile, since it still stores zeros.
    __device__ int Tiles() const { return max(keys.end - keys.begin - 1, 0) / C::kBlockN + 1; }
    __device__ int ItemUnits() const { return kItemCost + Tiles(); }
    // Whether all its blocks have about the same keys.
    __device__ bool IsLong() const { return (keys.end - keys.begin) / 4 >= rows / C::kGroup; }
  };

  __device__ static int KvHeads(const Problem<C>& problem) { return problem.heads / C::kGroup; }

  __device__ static int FirstKey(const Problem<C>& problem, int position) {
    return KeysAt(problem, position).begin / kPageRows * kPageRows;
  }

  __device__ static Sequence Read(const Problem<C>& problem, int index) {
    const int first = problem.StartOf(index), last = max(problem.StartOf(index + 1), first);
    const int length = problem.LengthOf(index), shift = length - last;
    const Range keys{FirstKey(problem, first + shift), length};
    return {index, first * C::kGroup, (last - first) * C::kGroup, shift, keys};
  }

  __device__ bool TakeItem(const Workspace& workspace) {
    if (!dealt_) return false;
    AwaitPreviousKernel();
    if (threadIdx.x % 32 == 0) cursor_ = atomicAdd(workspace.counters, 1);
    cursor_ = __shfl_sync(kAllLanes, cursor_, 0);
    return cursor_ < dealt_;
  }

  // Finds the sequence at the cursor. That only rises, so the search goes on from the last 32
  // sequences that it looked at.
  __device__ bool Seek(const Problem<C>& problem) {
    const int lane = threadIdx.x % 32;
    for (; first_sequence_ < problem.sequences; first_sequence_ += 32) {
      const Sequence x = Read(problem, min(first_sequence_ + lane, problem.sequences - 1));
      const bool is_streamed = x.Blocks() <= 1 || (streams_chunks_ && x.IsLong());
      const bool counts = first_sequence_ + lane < problem.sequences && is_streamed != is_dealing_;
      const int items = x.Blocks() * KvHeads(problem);
      const int size = !counts ? 0 : is_dealing_ ? items : items * x.ItemUnits();
      int end = size;
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        const int earlier = __shfl_up_sync(kAllLanes, end, step);
        if (lane >= step) end += earlier;
      }
      end += passed_;
      if (const uint32_t beyond = __ballot_sync(kAllLanes, end > cursor_)) {
        auto found = [&](int own) { return __shfl_sync(kAllLanes, own, __ffs(beyond) - 1); };
        begin_ = found(end - size), end_ = found(end);
        sequence_ = {found(x.index), found(x.first_row), found(x.rows), found(x.shift),
                     Range{found(x.keys.begin), found(x.keys.end)}};
        return true;
      }
      passed_ = __shfl_sync(kAllLanes, end, 31);
    }
    return false;
  }

  // A sequence's items are in the order of schedule.h, and have all their keys.
  __device__ static Work ItemOf(const Problem<C>& problem, const Sequence& x, int index) {
    Schedule::Item item{uint32_t(index), 0};
    if (x.Blocks() > 1) {
      const int fitting = int(kSectionBytes / kCachedBytes<C>) / (x.Tiles() * C::kBlockN);
      const int heads = KvHeads(problem), section_heads = max(min(fitting, heads), 1);
      item = Schedule{heads, x.Blocks(), 0, 0, section_heads}.At(index, false);
    }
    const int first_row = x.first_row + item.block * kItemRows;
    const int rows = min(x.first_row + x.rows - first_row, kItemRows);
    const int end = KeysAt(problem, (first_row + rows - 1) / C::kGroup + x.shift).end;
    const Range keys{FirstKey(problem, first_row / C::kGroup + x.shift), min(end, x.keys.end)};
    return {x.index, int(item.head), first_row, rows, x.shift, keys, 1, 0};
  }

  // The CTA streams the units [cursor_, limit_), and then takes the dealt item `cursor_`.
  int share_, cursor_, limit_, dealt_;
  // The sequence at the cursor has the units or items [begin_, end_).
  Sequence sequence_;
  int begin_, end_;
  // The units or items before this sequence.
  int first_sequence_, passed_;
  bool streams_chunks_, is_dealing_;
};

// Each thread merges `kAtOnce` vectors at a time, with the loads of `kBatch` splits in flight.
template <typename C, int kThreads, int kAtOnce, int kBatch>
__device__ void MergeVectors(const Problem<C>& problem, const Workspace& workspace,
                             const Work& work, int thread) {
  constexpr int kVectors = C::kHeadDimV / 4;
  const QueryBlock block = work.Block<C>();
  const int count = block.rows * kVectors;
  for (int first = thread; first < count; first += kAtOnce * kThreads) {
    Partial merged[kAtOnce];
    for (int split = 0; split < work.splits; split += kBatch) {
      Partial loaded[kAtOnce][kBatch];
#pragma unroll
      for (int i = 0; i < kAtOnce * kBatch; ++i) {
        const int index = min(first + i / kBatch * kThreads, count - 1), own = split + i % kBatch;
        if (own >= work.splits) continue;
        const float* rows = work.Partials<C>(workspace, work.first_cta + own);
        loaded[i / kBatch][i % kBatch] =
            Partial::Read<C>(rows + index / kVectors * kPartialFloats<C>, index % kVectors * 4);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) merged[i].Merge(loaded[i]);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int index = first + i * kThreads, row = index / kVectors;
      if (index >= count) break;
      merged[i].StoreOutput(problem, block.sequence, block.Head(row), block.Query(row),
                            index % kVectors * 4);
    }
  }
}

// `kThreads` threads call this after they have stored a split's partial results. `sync` is a
// barrier among them, and `is_last` is in shared memory.
template <typename C, int kThreads, typename Sync>
__device__ void MergeSplits(const Problem<C>& problem, const Workspace& workspace, const Work& work,
                            int thread, bool& is_last, Sync sync) {
  sync();
  if (thread == 0) {
    __threadfence();
    is_last = atomicAdd(workspace.counters + 1 + work.first_cta, 1) == work.splits - 1;
    __threadfence();
  }
  sync();
  if (!is_last) return;
  work.rows* C::kHeadDimV / 4 > 2 * kThreads
      ? MergeVectors<C, kThreads, 4, 4>(problem, workspace, work, thread)
      : MergeVectors<C, kThreads, 1, 16>(problem, workspace, work, thread);
}

// `threads` threads of each CTA store zeros for the tokens after the last sequence.
template <typename C>
__device__ void ClearFillers(const Problem<C>& problem, int thread, int threads) {
  const int64_t vectors = problem.heads * C::kHeadDimV * SizeOf(C::kOutput) / 16;
  int64_t i = problem.StartOf(problem.sequences) * vectors + blockIdx.x * threads + thread;
  uint32_t zeros = 0;
  if constexpr (Encoder<C>::kQuantizes) zeros = Encoder<C>(problem).Zeros();
  for (; i < problem.queries * vectors; i += gridDim.x * threads) {
    reinterpret_cast<uint4*>(problem.output.data)[i] = {zeros, zeros, zeros, zeros};
  }
}

}  // namespace relax_blas::attention::paged
