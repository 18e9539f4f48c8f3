// Finds the span of keys that a block of queries must visit, so that masked-out tiles are skipped.
//
// Causal masks and sliding windows on indices give the span in closed form. With `C::kScansMask`
// the block also scans the parts of the mask that are per-key tensors: key padding masks, and the
// positions of keys. Padding at either end then narrows the span, and positions that turn out to be
// the keys' indices act as a bound on indices. What cannot be reduced to a range of keys for each
// row is marked in `Span::per_score`, and scores.cuh evaluates it for every score.
#pragma once

#include <climits>
#include <initializer_list>

#include "kernels/attention/problem.h"

namespace relax_blas::attention {

constexpr uint32_t kAllLanes = ~0u;
// In `Span::per_score`, bit i is bound i, and bit `kFirstBoolMaskBit` + i is boolean mask i.
constexpr int kFirstBoolMaskBit = 8;
// float16's lowest. With this fill or less, a masked-out key has no weight beside an attended one.
constexpr float kNegligibleFill = -65504;

// The keys in [begin, end).
struct Range {
  int begin, end;

  __device__ bool empty() const { return end <= begin; }
  __device__ void Intersect(Range other) {
    begin = max(begin, other.begin);
    end = min(end, other.end);
  }
  // Keeps the keys up to `limit`, or from it on, inclusive.
  __device__ void Clip(bool is_upper, int64_t limit) {
    const int key = max(min(limit, int64_t{kMaxIndex}), int64_t{-1});
    Intersect(is_upper ? Range{0, key + 1} : Range{key, INT_MAX});
  }
};

struct Span {
  // No row attends to a key outside `attended`. The mainloop covers `visited`, which is wider only
  // where a finite fill may leave masked-out keys some weight.
  Range visited, attended;
  // The bounds and boolean masks that must be evaluated for each score.
  uint32_t per_score;
  // The bounds with key positions that, within `attended`, equal the keys' indices.
  uint32_t by_index;
  // With a paged cache: a query's position, less its index.
  int shift;
};

// The keys of a paged cache that a query at this position attends to, if they exist.
template <typename C>
__device__ Range KeysAt(const Problem<C>& problem, int position) {
  const PagedCache& cache = problem.cache;
  const int first = cache.chunk ? position / cache.chunk * cache.chunk : 0;
  return {max(max(position - cache.window + 1, first), 0), cache.causal ? position + 1 : INT_MAX};
}

// The rows of one tile of Q: `rows` of them from `first_row`, in a matrix that packs the queries of
// `heads` consecutive heads, with the head varying fastest. Rows past the end repeat the last one.
struct QueryBlock {
  int sequence, first_head, heads, first_row, rows;

  __device__ int Head(int row) const {
    return first_head + (first_row + min(row, rows - 1)) % heads;
  }
  __device__ int Query(int row) const { return (first_row + min(row, rows - 1)) / heads; }
};

__device__ inline int64_t ReadPosition(const Tensor& positions, const char* at) {
  return positions.element_bytes == 8 ? *reinterpret_cast<const int64_t*>(at)
                                      : *reinterpret_cast<const int*>(at);
}

// The first or last key position that `bound` lets a query attend to.
__device__ inline int64_t LimitOf(const Bound& bound, int sequence, int head, int query) {
  const Tensor& x = bound.query_positions;
  return bound.offset + (x.element_bytes ? ReadPosition(x, x.At(sequence, head, query)) : query);
}

// Shared memory for one warp's result of a scan.
using ScanScratch = int[8];

template <typename C>
class SpanFinder {
 public:
  // With `C::kScansMask`, a whole warp must call this.
  __device__ SpanFinder(const Problem<C>& problem, const QueryBlock& block)
      : problem_(problem), block_(block), any_row_{0, problem.keys}, every_row_(any_row_) {
#pragma unroll
    for (int i = 0; i < C::kBounds; ++i) {
      const Bound& bound = problem.bounds[i];
      int64_t low = bound.offset + block.Query(0), high = bound.offset + block.Query(block.rows);
      if (C::kScansMask && bound.query_positions.element_bytes) MinMaxLimit(bound, low, high);
      loosest_[i] = bound.is_upper ? high : low;
      tightest_[i] = bound.is_upper ? low : high;
      if (C::kScansMask && bound.key_positions.element_bytes) continue;
      any_row_.Clip(bound.is_upper, loosest_[i]);
      every_row_.Clip(bound.is_upper, tightest_[i]);
    }
  }

  // The keys that the block may have to visit, as far as is known without a scan. Split-KV divides
  // this range, and passes one split to `WithoutScan` or `Scan`.
  __device__ Range Candidates() const {
    // Boolean masks and key positions may mask out a whole row, which only a scan can rule out.
    bool is_exact = !C::kScansMask || !C::kBoolMasks;
#pragma unroll
    for (int i = 0; C::kScansMask && i < C::kBounds; ++i) {
      is_exact &= !problem_.bounds[i].key_positions.element_bytes;
    }
    const bool skips =
        C::kMaskMode == MaskMode::kExclude || (is_exact && IsFillNegligible(every_row_, 0));
    return skips ? any_row_ : Range{0, problem_.keys};
  }

  __device__ Span WithoutScan(Range split) const {
    Span span{split, split, 0, 0};
    span.attended.Intersect(any_row_);
#pragma unroll
    for (int i = 0; i < C::kBoolMasks; ++i) {
      if (problem_.bool_masks[i].values.strides[kColumn]) {
        span.per_score |= 1u << (kFirstBoolMaskBit + i);
      }
    }
    return span;
  }

  // `kWarps` whole warps call this together, with `thread` counting from 0, and all get the span.
  // `sync` is a barrier among them. `scratch` must stay untouched until their next barrier.
  template <int kWarps, typename Sync>
  __device__ Span Scan(Range split, int thread, ScanScratch* scratch, Sync sync) const {
    Span span = WithoutScan(split);
    KeySummary keys;
#pragma unroll 4
    for (int key = span.attended.begin + thread; key < span.attended.end; key += 32 * kWarps) {
      keys.Merge(Summarize(key));
    }
    keys.WarpReduce();
    if (thread % 32 == 0) *reinterpret_cast<KeySummary*>(scratch[thread / 32]) = keys;
    sync();
    keys = {};
    for (int warp = 0; warp < kWarps; ++warp) {
      keys.Merge(*reinterpret_cast<KeySummary*>(scratch[warp]));
    }

    span.attended = keys.attended.empty() ? Range{split.begin, split.begin} : keys.attended;
    Range every_row = every_row_;
    every_row.Intersect(span.attended);
#pragma unroll
    for (int i = 0; i < C::kBoolMasks; ++i) {
      const bool has_holes = keys.count != keys.unpadded.end - int64_t{keys.unpadded.begin};
      if (problem_.bool_masks[i].values.IsPerKey() && !has_holes) {
        span.per_score &= ~(1u << (kFirstBoolMaskBit + i));
      }
    }
#pragma unroll
    for (int i = 0; i < C::kBounds; ++i) {
      const Bound& bound = problem_.bounds[i];
      if (!bound.key_positions.element_bytes) continue;
      if (!bound.key_positions.IsPerKey()) {
        span.per_score |= 1u << i;
      } else if (keys.masking_bounds >> i & 1) {
        (keys.non_index_bounds >> i & 1 ? span.per_score : span.by_index) |= 1u << i;
        every_row.Clip(bound.is_upper, tightest_[i]);
      }
    }
    if (C::kMaskMode == MaskMode::kExclude || IsFillNegligible(every_row, span.per_score)) {
      span.visited = span.attended;
    }
    return span;
  }

 private:
  // A reduction over the unpadded keys, which are those that no per-key boolean mask masks out.
  struct KeySummary {
    // The smallest ranges that hold all of them, and all that some row attends to.
    Range unpadded{INT_MAX, 0}, attended{INT_MAX, 0};
    int count = 0;
    // A bit for each bound with per-key positions: whether it masks out any key for any row, and
    // whether any key's position differs from its index.
    uint32_t masking_bounds = 0, non_index_bounds = 0;

    __device__ void Merge(const KeySummary& other) {
      unpadded = {min(unpadded.begin, other.unpadded.begin), max(unpadded.end, other.unpadded.end)};
      attended = {min(attended.begin, other.attended.begin), max(attended.end, other.attended.end)};
      count += other.count;
      masking_bounds |= other.masking_bounds;
      non_index_bounds |= other.non_index_bounds;
    }

    __device__ void WarpReduce() {
      for (Range* range : {&unpadded, &attended}) {
        range->begin = __reduce_min_sync(kAllLanes, range->begin);
        range->end = __reduce_max_sync(kAllLanes, range->end);
      }
      count = __reduce_add_sync(kAllLanes, count);
      masking_bounds = __reduce_or_sync(kAllLanes, masking_bounds);
      non_index_bounds = __reduce_or_sync(kAllLanes, non_index_bounds);
    }
  };
  static_assert(sizeof(KeySummary) <= sizeof(ScanScratch));

  __device__ KeySummary Summarize(int key) const {
    bool unpadded = true, attended = true;
    KeySummary summary{{key, key + 1}, {key, key + 1}, 1};
#pragma unroll
    for (int i = 0; i < C::kBoolMasks; ++i) {
      const BoolMask& mask = problem_.bool_masks[i];
      if (!mask.values.IsPerKey()) continue;
      unpadded &= (*mask.values.At(block_.sequence, 0, 0, key) != 0) != mask.inverted;
    }
#pragma unroll
    for (int i = 0; i < C::kBounds; ++i) {
      const Bound& bound = problem_.bounds[i];
      const Tensor& positions = bound.key_positions;
      if (!positions.element_bytes || !positions.IsPerKey()) continue;
      const int64_t position = ReadPosition(positions, positions.At(block_.sequence, 0, 0, key));
      attended &= bound.is_upper ? position <= loosest_[i] : position >= loosest_[i];
      summary.masking_bounds |= (bound.is_upper ? position > tightest_[i] : position < tightest_[i])
                                << i;
      summary.non_index_bounds |= (position != key) << i;
    }
    if (!attended) summary.attended = KeySummary().attended;
    return unpadded ? summary : KeySummary();
  }

  // The least and the greatest `LimitOf` among the block's rows.
  __device__ void MinMaxLimit(const Bound& bound, int64_t& low, int64_t& high) const {
    low = LLONG_MAX, high = LLONG_MIN;
#pragma unroll 4
    for (int row = threadIdx.x % 32; row < block_.rows; row += 32) {
      const int64_t limit = LimitOf(bound, block_.sequence, block_.Head(row), block_.Query(row));
      low = min(low, limit), high = max(high, limit);
    }
    for (int lanes = 16; lanes; lanes /= 2) {
      low = min(low, __shfl_xor_sync(kAllLanes, low, lanes));
      high = max(high, __shfl_xor_sync(kAllLanes, high, lanes));
    }
  }

  // With a finite fill, a fully masked row takes a softmax over all its keys. So masked-out keys
  // can be skipped only if the fill is very low and every row is known to attend to some key.
  __device__ bool IsFillNegligible(Range every_row, uint32_t per_score) const {
    bool per_key = true;
#pragma unroll
    for (int i = 0; i < C::kBoolMasks; ++i) per_key &= problem_.bool_masks[i].values.IsPerKey();
    return !C::kBiases && problem_.fill <= kNegligibleFill && per_key && !per_score &&
           !every_row.empty();
  }

  const Problem<C>& problem_;
  const QueryBlock block_;
  // The keys that the bounds on indices leave to at least one row, and to every row.
  Range any_row_, every_row_;
  // For each bound, the extremes of its limit among the block's rows.
  int64_t loosest_[C::kBounds + !C::kBounds], tightest_[C::kBounds + !C::kBounds];
};

}  // namespace relax_blas::attention
