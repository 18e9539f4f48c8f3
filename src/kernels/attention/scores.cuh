// Turns a warp's tile of Q K^T into scores, with the scale, the softcap, the biases and the mask.
//
// The tile is in the layout of fragment.cuh. A tile that lies within every row's range of keys
// skips masking, unless the span has masks to evaluate for each score.
#pragma once

#include <cmath>

#include "kernels/attention/bias.cuh"
#include "kernels/math/fast.cuh"

namespace relax_blas::attention {

constexpr float kLog2E = 1.44269504f;

template <Element kElement>
__device__ float Tanh(float x) {
  if constexpr (kElement == Element::kF32) return tanhf(x);
  return 1 - Logistic(2, 2 * kLog2E * x);
}

template <typename C, int kKeys>
class Scorer {
 public:
  using Tile = float[kKeys / 2];

  // A whole warp calls each method. Its 16 rows start at `first_row` of the block.
  __device__ Scorer(const Problem<C>& problem, const QueryBlock& block, const Span& span,
                    int first_row)
      : problem_(problem), sequence_(block.sequence), span_(span) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = fragment::Row(first_row, r);
      head_[r] = block.Head(row), query_[r] = block.Query(row), row_keys_[r] = span.attended;
      if constexpr (C::kPaged) {
        row_keys_[r].Intersect(KeysAt(problem, query_[r] + span.shift));
        if (problem.SlotOf(query_[r]) < 0) row_keys_[r].end = 0;
      }
#pragma unroll
      for (int i = 0; i < C::kBounds; ++i) {
        const Bound& bound = problem.bounds[i];
        if (C::kScansMask && bound.key_positions.element_bytes && !(span.by_index >> i & 1)) {
          continue;
        }
        row_keys_[r].Clip(bound.is_upper, C::kScansMask
                                              ? LimitOf(bound, sequence_, head_[r], query_[r])
                                              : bound.offset + query_[r]);
      }
#pragma unroll
      for (int i = 0; i < C::kBoolMasks; ++i) {
        // One that is broadcast along the keys masks out whole rows.
        const BoolMask& mask = problem.bool_masks[i];
        if (mask.values.strides[kColumn]) continue;
        if ((*mask.values.At(sequence_, head_[r], query_[r]) != 0) == mask.inverted) {
          row_keys_[r].end = 0;
        }
      }
    }
    interior_ = {__reduce_max_sync(kAllLanes, max(row_keys_[0].begin, row_keys_[1].begin)),
                 __reduce_min_sync(kAllLanes,
                                   PerScore() ? INT_MIN : min(row_keys_[0].end, row_keys_[1].end))};
  }

  // The tile's first column is key `start`, which may be negative.
  __device__ void Apply(Tile& x, int start) const {
    if constexpr (C::kHasSoftcap) {
      const float inner = problem_.scale / problem_.softcap;
#pragma unroll
      for (float& score : x) score = problem_.softcap * Tanh<C::kElement>(score * inner);
    } else if constexpr (!C::kScaleInSoftmax) {
#pragma unroll
      for (float& score : x) score *= problem_.scale;
    }
    AddBiases(x, start);
    if constexpr (C::kHasSlopes) AddAlibi(x, start);
    if (start < interior_.begin || start + kKeys > interior_.end) ApplyMask(x, start);
    if constexpr (C::kRounding != Element::kF32) {
#pragma unroll
      for (int i = 0; i < kKeys / 2; i += 2) {
        const uint32_t pair = Pack<C::kRounding>(x[i], x[i + 1]);
        x[i] = Upcast(C::kRounding, pair), x[i + 1] = Upcast(C::kRounding, pair >> 16);
      }
    }
  }

 private:
  // A set of the thread's columns, with bit c for `fragment::Column(c)`.
  using Columns = uint32_t;
  static constexpr int kThreadColumns = kKeys / 4;
  static_assert(kThreadColumns <= 32);

  __device__ static Columns ColumnsBefore(int column) {
    column = max(0, min(column, kKeys));
    const int count = column / 8 * 2 + max(0, min(column % 8 - int(threadIdx.x % 4) * 2, 2));
    return __funnelshift_lc(~0u, 0, count);  // The lowest `count` bits, up to all 32.
  }

  __device__ static Columns ColumnsIn(Range keys, int start) {
    return ColumnsBefore(keys.end - start) & ~ColumnsBefore(keys.begin - start);
  }

  __device__ uint32_t PerScore() const {
    return C::kScansMask || C::kBoolMasks ? span_.per_score : 0;
  }

  template <int kBias = 0>
  __device__ void AddBiases(Tile& x, int start) const {
    if constexpr (kBias < C::kBiases) {
      BiasTile<C, kKeys, kBias>(problem_, sequence_, head_, query_, start).AddTo(x);
      AddBiases<kBias + 1>(x, start);
    }
  }

  __device__ void AddAlibi(Tile& x, int start) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float slope = ReadFloat(C::kSlopes, problem_.cache.slopes.At(head_[r], 0, 0));
      const float age = query_[r] + span_.shift - start - fragment::Column(0);
#pragma unroll
      for (int c = 0; c < kThreadColumns; ++c) {
        x[fragment::Register(r, c)] -= slope * fabsf(age - fragment::ColumnOffset(c));
      }
    }
  }

  // Those of `columns` for whose key `attends(key)` holds. It is only given keys that exist.
  template <typename Attends>
  __device__ Columns Filter(Columns columns, int start, Attends attends) const {
    Columns kept = 0;
#pragma unroll 8
    for (int c = 0; c < kThreadColumns; ++c) {
      kept |= Columns{attends(max(0, min(start + fragment::Column(c), problem_.keys - 1)))} << c;
    }
    return columns & kept;
  }

  // Of a tile's row of booleans. Bytewise loads would be bound by L1's tags, so each lane of the
  // quad loads 16 of every 64 at once, and the lanes then exchange them as bits.
  __device__ static Columns TrueColumns(const char* row) {
    const int lane = threadIdx.x % 4;
    auto nibble = [](uint32_t x) {
      const uint32_t ones = (((x & 0x7f7f7f7f) + 0x7f7f7f7f) | x) >> 7 & 0x01010101;
      return ones * 0x01020408 >> 24;
    };
    uint32_t bits = 0;
#pragma unroll
    for (int i = 0; i < kKeys / 64; ++i) {
      const uint4 x = reinterpret_cast<const uint4*>(row)[4 * i + lane];
      bits |= (nibble(x.x) | nibble(x.y) << 4 | nibble(x.z) << 8 | nibble(x.w) << 12) << 16 * i;
    }
    Columns columns = 0;
#pragma unroll
    for (int source = 0; source < 4; ++source) {
      const uint32_t own = __shfl_sync(kAllLanes, bits, source, 4) >> 2 * lane;
      columns |= ((own & 0x00030003) | (own >> 6 & 0x000c000c)) << 4 * source;
    }
    return columns;
  }

  __device__ Columns AttendedColumns(int r, int start) const {
    Columns attended = ColumnsIn(row_keys_[r], start);
#pragma unroll
    for (int i = 0; i < C::kBoolMasks; ++i) {
      if (!(PerScore() >> (kFirstBoolMaskBit + i) & 1)) continue;
      const BoolMask& mask = problem_.bool_masks[i];
      const char* row = mask.values.At(sequence_, head_[r], query_[r]);
      if constexpr (kKeys % 64 == 0) {
        const bool is_whole = start >= 0 && start + kKeys <= problem_.keys;
        const bool is_dense = mask.values.strides[kColumn] == 1 && is_whole;
        if (__all_sync(kAllLanes, is_dense && uintptr_t(row + start) % 16 == 0)) {
          attended &= mask.inverted ? ~TrueColumns(row + start) : TrueColumns(row + start);
          continue;
        }
      }
      attended = Filter(attended, start, [&](int key) {
        return (row[key * mask.values.strides[kColumn]] != 0) != mask.inverted;
      });
    }
#pragma unroll 1
    for (int i = 0; C::kScansMask && i < C::kBounds; ++i) {
      if (!(PerScore() >> i & 1)) continue;
      const Bound& bound = problem_.bounds[i];
      const Tensor& positions = bound.key_positions;
      const char* row = positions.At(sequence_, head_[r], 0);
      const int64_t limit = LimitOf(bound, sequence_, head_[r], query_[r]);
      attended = Filter(attended, start, [&](int key) {
        const int64_t position = ReadPosition(positions, row + key * positions.strides[kColumn]);
        return bound.is_upper ? position <= limit : position >= limit;
      });
    }
    return attended;
  }

  // Columns outside the visited keys are padding of the tile, and get -inf whatever the fill.
  __device__ void ApplyMask(Tile& x, int start) const {
    const Columns visited = ColumnsIn(span_.visited, start);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Columns attended = AttendedColumns(r, start);
#pragma unroll
      for (int c = 0; c < kThreadColumns; ++c) {
        float& score = x[fragment::Register(r, c)];
        float masked = -INFINITY;
        if (C::kMaskMode != MaskMode::kExclude && visited >> c & 1) {
          masked = C::kMaskMode == MaskMode::kAddFill ? score + problem_.fill : problem_.fill;
        }
        score = attended >> c & 1 ? score : masked;
      }
    }
  }

  const Problem<C>& problem_;
  const int sequence_;
  const Span span_;
  // For each of the thread's two rows. It attends to no key outside `row_keys_`.
  int head_[2], query_[2];
  Range row_keys_[2];
  // Tiles within these keys need no mask, in any row of the warp.
  Range interior_;
};

}  // namespace relax_blas::attention
