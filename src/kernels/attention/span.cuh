// Finds the keys that a block of queries must visit, so that masked tiles cost nothing.
//
// Diagonals give a range at once. Positions and flags that the block's rows share are surveyed on
// the device: padding at either end, or positions that are the keys' indices, narrow the range too,
// and need no further thought. Only what is left "unsettled" is then tested for each score.
#pragma once

#include <climits>

#include "kernels/attention/problem.h"

namespace relax_blas::attention {

constexpr uint32_t kAllLanes = ~0u;
// A bit for each bound, then from here one for each flag.
constexpr int kFirstFlagBit = 8;
// With this fill or less, float16's lowest, a key counts for nothing beside one that is seen.
constexpr float kHidingFill = -65504;

struct Range {
  int begin, end;

  __device__ bool empty() const { return end <= begin; }
  __device__ void Intersect(Range other) {
    begin = max(begin, other.begin);
    end = min(end, other.end);
  }
  __device__ void Limit(bool is_last, int64_t key) {
    const int near = max(min(key, int64_t{1} << 30), int64_t{-1});
    Intersect(is_last ? Range{0, near + 1} : Range{near, INT_MAX});
  }
};

struct Span {
  // No other key is read. Some query sees each end of `seen`, and none sees anything outside it.
  Range visited, seen;
  uint32_t unsettled;
  // The bounds whose keys' positions are their indices.
  uint32_t by_index;
};

// Rows `first` to `first + count` of `heads` consecutive heads, with the heads varying fastest.
struct Block {
  int sequence, first_head, heads, first, count;

  __device__ int Head(int row) const { return first_head + (first + min(row, count - 1)) % heads; }
  __device__ int Query(int row) const { return (first + min(row, count - 1)) / heads; }
};

__device__ inline int64_t ReadInteger(const Tensor& tensor, const char* at) {
  return tensor.element_bytes == 8 ? *reinterpret_cast<const int64_t*>(at)
                                   : *reinterpret_cast<const int*>(at);
}

__device__ inline int64_t LimitOf(const Bound& bound, int sequence, int head, int query) {
  const Tensor& own = bound.positions;
  return bound.offset +
         (own.element_bytes ? ReadInteger(own, own.At(sequence, head, query)) : query);
}

template <typename C>
class Survey {
 public:
  // With `C::kSurveyed` a whole warp must call this.
  __device__ Survey(const Problem<C>& problem, const Block& block)
      : problem_(problem), block_(block), any_{0, problem.keys}, all_(any_) {
#pragma unroll
    for (int i = 0; i < C::kBounds; ++i) {
      const Bound& bound = problem.bounds[i];
      int64_t low = bound.offset + block.Query(0), high = bound.offset + block.Query(block.count);
      if (C::kSurveyed && bound.positions.element_bytes) Extremes(bound, low, high);
      widest_[i] = bound.is_last ? high : low;
      narrowest_[i] = bound.is_last ? low : high;
      if (C::kSurveyed && bound.key_positions.element_bytes) continue;
      any_.Limit(bound.is_last, widest_[i]);
      all_.Limit(bound.is_last, narrowest_[i]);
    }
  }

  // What the whole block may have to visit.
  __device__ Range Candidates() const {
    // Only a survey tells whether flags, or the keys' own positions, leave each row a key.
    bool is_known = !C::kSurveyed || !C::kFlags;
#pragma unroll
    for (int i = 0; C::kSurveyed && i < C::kBounds; ++i) {
      is_known &= !problem_.bounds[i].key_positions.element_bytes;
    }
    const bool drops = C::kHiding == Hiding::kLeftOut || (is_known && FillIsMoot(all_, 0));
    return drops ? any_ : Range{0, problem_.keys};
  }

  // The span within `part` of the candidates, where nothing needs a survey.
  __device__ Span Plain(Range part) const {
    Span span{part, part, 0, 0};
    span.seen.Intersect(any_);
#pragma unroll
    for (int i = 0; i < C::kFlags; ++i) {
      if (problem_.flags[i].set.strides[kColumn]) span.unsettled |= 1u << (kFirstFlagBit + i);
    }
    return span;
  }

  // For `kWarps` whole warps, of which `thread` is one. `sync` is a barrier among them, and
  // `scratch` is theirs until their next.
  template <int kWarps, typename Sync>
  __device__ Span Scan(Range part, int thread, int (*scratch)[8], Sync sync) const {
    Span span = Plain(part);
    Findings found;
#pragma unroll 4
    for (int key = span.seen.begin + thread; key < span.seen.end; key += 32 * kWarps) {
      found.Merge(Inspect(key));
    }
    found.MergeLanes();
    if (thread % 32 == 0) *reinterpret_cast<Findings*>(scratch[thread / 32]) = found;
    sync();
    found = {};
    for (int warp = 0; warp < kWarps; ++warp) {
      found.Merge(*reinterpret_cast<Findings*>(scratch[warp]));
    }

    span.seen = found.seen.empty() ? Range{part.begin, part.begin} : found.seen;
    Range all = all_;
    all.Intersect(span.seen);
#pragma unroll
    for (int i = 0; i < C::kFlags; ++i) {
      const bool has_holes = found.count != found.flagged.end - int64_t{found.flagged.begin};
      if (problem_.flags[i].set.IsSharedByRows() && !has_holes) {
        span.unsettled &= ~(1u << (kFirstFlagBit + i));
      }
    }
#pragma unroll
    for (int i = 0; i < C::kBounds; ++i) {
      const Bound& bound = problem_.bounds[i];
      if (!bound.key_positions.element_bytes) continue;
      if (!bound.key_positions.IsSharedByRows()) {
        span.unsettled |= 1u << i;
      } else if (found.hiding >> i & 1) {
        (found.displaced >> i & 1 ? span.unsettled : span.by_index) |= 1u << i;
        all.Limit(bound.is_last, narrowest_[i]);
      }
    }
    if (C::kHiding == Hiding::kLeftOut || FillIsMoot(all, span.unsettled)) span.visited = span.seen;
    return span;
  }

 private:
  // Of the keys that every shared flag lets through: their range and count, those that some row
  // sees, the bounds that hide one from some row, and those by which one is not at its index.
  struct Findings {
    Range flagged{INT_MAX, 0}, seen{INT_MAX, 0};
    int count = 0;
    uint32_t hiding = 0, displaced = 0;

    __device__ void Merge(const Findings& other) {
      flagged = {min(flagged.begin, other.flagged.begin), max(flagged.end, other.flagged.end)};
      seen = {min(seen.begin, other.seen.begin), max(seen.end, other.seen.end)};
      count += other.count;
      hiding |= other.hiding;
      displaced |= other.displaced;
    }

    __device__ void MergeLanes() {
      for (Range* range : {&flagged, &seen}) {
        range->begin = __reduce_min_sync(kAllLanes, range->begin);
        range->end = __reduce_max_sync(kAllLanes, range->end);
      }
      count = __reduce_add_sync(kAllLanes, count);
      hiding = __reduce_or_sync(kAllLanes, hiding);
      displaced = __reduce_or_sync(kAllLanes, displaced);
    }
  };

  __device__ Findings Inspect(int key) const {
    bool flagged = true, seen = true;
    Findings found{{key, key + 1}, {key, key + 1}, 1};
#pragma unroll
    for (int i = 0; i < C::kFlags; ++i) {
      const Flag& flag = problem_.flags[i];
      if (!flag.set.IsSharedByRows()) continue;
      flagged &= (*flag.set.At(block_.sequence, 0, 0, key) != 0) != flag.hides;
    }
#pragma unroll
    for (int i = 0; i < C::kBounds; ++i) {
      const Bound& bound = problem_.bounds[i];
      const Tensor& own = bound.key_positions;
      if (!own.element_bytes || !own.IsSharedByRows()) continue;
      const int64_t position = ReadInteger(own, own.At(block_.sequence, 0, 0, key));
      seen &= bound.is_last ? position <= widest_[i] : position >= widest_[i];
      found.hiding |= (bound.is_last ? position > narrowest_[i] : position < narrowest_[i]) << i;
      found.displaced |= (position != key) << i;
    }
    if (!seen) found.seen = Findings().seen;
    return flagged ? found : Findings();
  }

  __device__ void Extremes(const Bound& bound, int64_t& low, int64_t& high) const {
    low = LLONG_MAX, high = LLONG_MIN;
#pragma unroll 4
    for (int row = threadIdx.x % 32; row < block_.count; row += 32) {
      const int64_t limit = LimitOf(bound, block_.sequence, block_.Head(row), block_.Query(row));
      low = min(low, limit), high = max(high, limit);
    }
    for (int lanes = 16; lanes; lanes /= 2) {
      low = min(low, __shfl_xor_sync(kAllLanes, low, lanes));
      high = max(high, __shfl_xor_sync(kAllLanes, high, lanes));
    }
  }

  // Whether every row is known to see a key, beside which a filled score counts for nothing.
  __device__ bool FillIsMoot(Range all, uint32_t unsettled) const {
    bool shared = true;
#pragma unroll
    for (int i = 0; i < C::kFlags; ++i) shared &= problem_.flags[i].set.IsSharedByRows();
    return !C::kBiases && problem_.fill <= kHidingFill && shared && !unsettled && !all.empty();
  }

  const Problem<C>& problem_;
  const Block block_;
  // By the bounds on indices: the keys that any row sees, and those that all do.
  Range any_, all_;
  int64_t widest_[C::kBounds + !C::kBounds], narrowest_[C::kBounds + !C::kBounds];
};

}  // namespace relax_blas::attention
