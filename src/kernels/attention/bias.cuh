// Adds one of the biases to a warp's tile of scores, in the layout of fragment.cuh.
//
// A bias is `C::Bias<kBias>`, a function of one element of each of its tensors. Each is read only
// within its bounds, and what is added to a column outside the keys is arbitrary.
//
// Where it can, a thread loads a pair of columns at once, and locates only the first key of each
// run of columns that lie a constant stride apart. Strides of zero and one are compiled in, so the
// compiler loads a value that repeats along a row only once.
#pragma once

#include "kernels/attention/fragment.cuh"
#include "kernels/attention/span.cuh"

namespace relax_blas::attention {

__device__ inline uint32_t ReadBits(int bytes, const char* at) {
  return bytes == 4   ? *reinterpret_cast<const uint32_t*>(at)
         : bytes == 2 ? *reinterpret_cast<const uint16_t*>(at)
                      : *reinterpret_cast<const uint8_t*>(at);
}

// Two neighbors. The first of two 16-bit elements keeps the second in its upper bits.
__device__ inline uint2 ReadPair(int bytes, const char* at) {
  if (bytes == 4) return *reinterpret_cast<const uint2*>(at);
  const uint32_t both = ReadBits(2 * bytes, at);
  return {bytes == 1 ? both & 255 : both, both >> 8 * bytes};
}

__device__ inline float ReadFloat(Element element, const char* at) {
  return Decode(element, ReadBits(SizeOf(element), at));
}

template <typename C, int kKeys, int kBias>
class BiasTile {
 public:
  using Tile = float[kKeys / 2];

  // For the thread's two rows. The tile's first column is key `start`, which may be negative.
  __device__ BiasTile(const Problem<C>& problem, int sequence, const int (&heads)[2],
                      const int (&queries)[2], int start)
      : tensors_(problem.biases + kFirst), keys_(problem.keys), start_(start) {
#pragma unroll
    for (int t = 0; t < kTensors; ++t) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        rows_[t][r] = tensors_[t].data + Offset(t, kSequence, sequence) +
                      Offset(t, kHead, heads[r]) + Offset(t, kRow, queries[r]);
      }
    }
  }

  // A whole warp calls this.
  __device__ void AddTo(Tile& x) const {
    if constexpr (kLongestRun > 1) {
      if (__all_sync(kAllLanes, HasPairs())) return Add<kLongestRun, 2, false>(x);
    }
    // A lone load is predicated. Around more, the compiler would branch and await each in turn.
    constexpr bool kSkips = kTensors == 1 && !kSplit;
    Add<(kSkips ? kKeys : 1), 1, kSkips>(x);
  }

 private:
  static constexpr int kFirst = C::FirstTensor(kBias);
  static constexpr int kTensors = C::FirstTensor(kBias + 1) - kFirst;
  static constexpr int kSplit = C::Split(kColumn);
  // With split keys, the largest power of two that divides both the split and the tile.
  static constexpr int kLongestRun = kSplit ? (kSplit | kKeys) & -(kSplit | kKeys) : kKeys;

  // A key's quotient and remainder by `kSplit`.
  struct Key {
    int outer, inner;
  };

  __device__ int64_t Offset(int t, Axis axis, int index) const {
    const unsigned split = C::Split(axis);
    if (!split) return index * tensors_[t].inner[axis];
    return index / split * tensors_[t].outer[axis] + index % split * tensors_[t].inner[axis];
  }

  // The run of `kRun` columns from `key` on, or some other run if that one is outside the keys.
  template <int kRun>
  __device__ Key Locate(unsigned key) const {
    if constexpr (kSplit) return {int(min(key / kSplit, keys_ / kSplit - 1)), int(key % kSplit)};
    return {0, int(kRun == 1 ? min(key, keys_ - 1) : key)};
  }

  // Of the key that is `ahead` columns further on in the same run.
  __device__ const char* Address(int t, int r, Key key, int ahead) const {
    const BiasSlot slot = C::GetSlot(kFirst + t);
    const int64_t stride = slot.step == Step::kZero  ? 0
                           : slot.step == Step::kOne ? SizeOf(slot.element)
                                                     : tensors_[t].inner[kColumn];
    const int64_t outer = slot.has_outer_step ? key.outer * tensors_[t].outer[kColumn] : 0;
    return rows_[t][r] + outer + key.inner * stride + ahead * stride;
  }

  __device__ static bool LoadsPairs(BiasSlot slot) {
    return slot.step == Step::kOne && !slot.table_length;
  }

  // Whether each run is wholly inside or outside the keys, and each pair of it is aligned.
  __device__ bool HasPairs() const {
    uintptr_t misalignment = 0;
#pragma unroll
    for (int t = 0; t < kTensors; ++t) {
      const BiasSlot slot = C::GetSlot(kFirst + t);
      if (!LoadsPairs(slot)) continue;
      const Key first{0, kSplit ? 0 : start_ + fragment::Column(0)};
      const uintptr_t bits = uintptr_t(Address(t, 0, first, 0)) |
                             uintptr_t(Address(t, 1, first, 0)) |
                             (slot.has_outer_step ? tensors_[t].outer[kColumn] : 0);
      misalignment |= bits % (2 * SizeOf(slot.element));
    }
    const bool is_whole = start_ >= 0 && start_ + kKeys <= int(keys_);
    return (kSplit ? start_ % kLongestRun == 0 : is_whole) && !misalignment;
  }

  // The bias's inputs for `kWidth` columns. A table is read at the indices that come before it.
  template <int kWidth>
  __device__ void Load(int r, Key key, int ahead, float (&inputs)[kWidth][kTensors]) const {
    uint32_t bits[2] = {};
    int count = 0;
#pragma unroll
    for (int t = 0; t < kTensors; ++t) {
      const BiasSlot slot = C::GetSlot(kFirst + t);
      if (kWidth == 2 && LoadsPairs(slot)) {
        const uint2 pair = ReadPair(SizeOf(slot.element), Address(t, r, key, ahead));
        bits[0] = pair.x, bits[1] = pair.y;
      } else {
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          const char* at = Address(t, r, key, ahead + j);
          if (slot.table_length) {
            const unsigned index = max(min(int(bits[j]), slot.table_length - 1), 0);
            at += index * (slot.is_dense_table ? SizeOf(slot.element) : tensors_[t].entry_stride);
          }
          bits[j] = ReadBits(SizeOf(slot.element), at);
        }
      }
      if (slot.element == Element::kI32) continue;
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        inputs[j][count] =
            slot.element == Element::kU8 ? float(bits[j] != 0) : Decode(slot.element, bits[j]);
      }
      ++count;
    }
  }

  template <int kRun, int kWidth, bool kSkips>
  __device__ void Add(Tile& x) const {
#pragma unroll
    for (int c = 0; c < kKeys / 4; c += kWidth) {
      if (kSkips && unsigned(start_ + fragment::Column(c)) >= keys_) continue;
      // Only a run of 8 or more has the columns of a whole quad.
      const int ahead = kRun < 8 ? 0 : fragment::ColumnOffset(c) % kRun;
      const int first = kRun < 8 ? fragment::Column(c) : fragment::ColumnOffset(c) - ahead;
      Key key = Locate<kRun>(start_ + first);
      if (kRun >= 8) key.inner += fragment::Column(0);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float inputs[kWidth][kTensors];
        Load<kWidth>(r, key, ahead, inputs);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          x[fragment::Register(r, c + j)] += C::template Bias<kBias>(inputs[j]);
        }
      }
    }
  }

  const BiasTensor* const tensors_;
  const unsigned keys_;
  const int start_;
  const char* rows_[kTensors][2];
};

}  // namespace relax_blas::attention
