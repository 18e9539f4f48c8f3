// The Hopper attention kernel's shared memory and parameters.
//
// A tile of Q, K or V is stored as slabs of 64 columns, in TMA's 128-byte swizzle. TMA fills
// columns beyond head_dim, and rows outside the sequence, with zeros.
#pragma once

#include "kernels/attention/schedule.h"
#include "kernels/sm90/tensor_map.h"

namespace relax_blas::attention::hopper {

constexpr int kSlabColumns = 64, kLineBytes = 128;

template <typename C>
struct Layout {
  static constexpr int kConsumers = C::kBlockM / 64;  // Warpgroups. One more is the producer.
  static constexpr int kThreads = 128 * (kConsumers + 1);
  static constexpr int kKeySlabs = (C::kHeadDim + 63) / 64, kValueSlabs = (C::kHeadDimV + 63) / 64;
  static constexpr int kQueryBytes = kKeySlabs * C::kBlockM * kLineBytes;
  static constexpr int kKeyBytes = kKeySlabs * C::kBlockN * kLineBytes;
  static constexpr int kValueBytes = kValueSlabs * C::kBlockN * kLineBytes;

  static constexpr int kCapacity = 226 * 1024, kPairBytes = kKeyBytes + kValueBytes;
  static constexpr int kQueryStages = 2 * kQueryBytes + 2 * kPairBytes <= kCapacity ? 2 : 1;
  static constexpr int kMaxStages = (kCapacity - kQueryStages * kQueryBytes) / kPairBytes;
  static constexpr int kStages = kMaxStages < 4 ? kMaxStages : 4;
  static_assert(kStages >= 2);

  static constexpr int kKeyOffset = kQueryStages * kQueryBytes;
  static constexpr int kValueOffset = kKeyOffset + kStages * kKeyBytes;
  static constexpr int kControlOffset = kValueOffset + kStages * kValueBytes;
  static constexpr int kSharedBytes = kControlOffset + 1024;
};

// TMA allows no stride of zero. So a broadcast axis has size 1, and its index is multiplied by a
// `step` of 0.
struct HeadMap {
  CUtensorMap tensor;
  int head_step, sequence_step;
};

template <typename C>
struct Params {
  HeadMap query, key, value;
  Problem<C> problem;
  Schedule schedule;
};

}  // namespace relax_blas::attention::hopper
