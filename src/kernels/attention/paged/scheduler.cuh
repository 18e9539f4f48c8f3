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
// The blocks of prompts are dealt whole, through a counter, longest first. If there are any, only
// half of the CTAs stream, so that work bound by memory overlaps work bound by the tensor cores.
//
// No CTA waits for another. A split depends only on the lengths, so results are deterministic.
#pragma once

#include "kernels/attention/output.cuh"
#include "kernels/attention/paged/layout.h"
#include "kernels/attention/schedule.h"
#include "kernels/sm80/loads.cuh"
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
    const int ctas = dealt_ ? (gridDim.x + 1) / 2 : gridDim.x;
    // One CTA merges an item, in a time that grows with its splits and its rows. The square root
    // makes that about as long as a split takes.
    const int fewest = max(int(sqrtf(float(weight / C::kBlockN))), kFewestSplitKeys / C::kBlockN);
    share_ = max((units + ctas - 1) / ctas, max(fewest, 1));
    cursor_ = min(int(blockIdx.x), ctas) * share_, limit_ = min(cursor_ + share_, units);
    first_sequence_ = passed_ = 0, is_dealing_ = false;
  }

  __device__ Work Next(const Problem<C>& problem, const Workspace& workspace) {
    for (;;) {
      if (!is_dealing_ && cursor_ >= limit_) first_sequence_ = passed_ = 0, is_dealing_ = true;
      if (is_dealing_ && !TakeItem(workspace)) return {};
      int begin;
      const Sequence x = Seek(problem, begin);
      if (!x.rows) return {};
      const int units = is_dealing_ ? 1 : x.ItemUnits(), item = (cursor_ - begin) / units;
      Work work = ItemOf(problem, x, item);
      if (is_dealing_) return work;
      // An item's units are its cost of starting, and then its tiles.
      const int end = begin + (item + 1) * units, first = end - x.Tiles();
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

  // The sequence at the cursor, and where it begins among the streamed units or the dealt items.
  // The cursor only rises, so the search goes on from the last 32 sequences that it looked at.
  __device__ Sequence Seek(const Problem<C>& problem, int& begin) {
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
        begin = found(end - size);
        return {found(x.index), found(x.first_row), found(x.rows), found(x.shift),
                Range{found(x.keys.begin), found(x.keys.end)}};
      }
      passed_ = __shfl_sync(kAllLanes, end, 31);
    }
    return {};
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
  // The units or items before this sequence.
  int first_sequence_, passed_;
  bool streams_chunks_, is_dealing_;
};

// Starts to fetch a short item's keys and values into L2, which may precede the write of new ones.
template <typename C, int kThreads>
__device__ void PrefetchShortItem(const Problem<C>& problem, const Work& work, int thread) {
  if (work.keys.end - work.keys.begin > kMostUnsplitKeys) return;
  for (int key = work.keys.begin + thread; key < work.keys.end; key += kThreads) {
    const int64_t row = problem.RowOf(problem.PageOf(work.sequence, key), work.kv_head, key);
    auto prefetch = [&](const Tensor& pages, int bytes) {
#pragma unroll
      for (int i = 0; i < bytes; i += 64) relax_blas::sm80::Prefetch(pages.data + row * bytes + i);
    };
    prefetch(problem.key, C::kHeadDim * SizeOf(C::kCache));
    prefetch(problem.value, C::kHeadDimV * SizeOf(C::kCache));
  }
}

// `kThreads` threads call this after they have stored a split's partial results. `sync` is a
// barrier among them, and `is_last` is in shared memory.
template <typename C, int kThreads, typename Sync>
__device__ void MergeSplits(const Problem<C>& problem, const Workspace& workspace, const Work& work,
                            int thread, bool& is_last, Sync sync) {
  constexpr int kVectors = C::kHeadDimV / 4;
  sync();
  if (thread == 0) {
    __threadfence();
    is_last = atomicAdd(workspace.counters + 1 + work.first_cta, 1) == work.splits - 1;
    __threadfence();
  }
  sync();
  if (!is_last) return;
  const QueryBlock block = work.Block<C>();
  for (int index = thread; index < block.rows * kVectors; index += kThreads) {
    const int row = index / kVectors, column = index % kVectors * 4;
    Partial merged;
    merged.MergeRows<C, 16>(column, 0, 1, work.splits, [&](int split) {
      return work.Partials<C>(workspace, work.first_cta + split) + row * kPartialFloats<C>;
    });
    merged.StoreOutput(problem, block.sequence, block.Head(row), block.Query(row), column);
  }
}

// `threads` threads of each CTA store zeros for the tokens after the last sequence.
template <typename C>
__device__ void ClearFillers(const Problem<C>& problem, int thread, int threads) {
  const int64_t vectors = problem.heads * C::kHeadDimV * SizeOf(C::kOutput) / 16;
  int64_t i = problem.StartOf(problem.sequences) * vectors + blockIdx.x * threads + thread;
  for (; i < problem.queries * vectors; i += gridDim.x * threads) {
    reinterpret_cast<uint4*>(problem.output.data)[i] = {};
  }
}

}  // namespace relax_blas::attention::paged
