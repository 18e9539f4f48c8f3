// Reads and writes every element type on the CPU.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cblas/instruction_sets.h"
#include "core/dtype.h"

namespace relax_blas {

template <typename To, typename From>
To BitCast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// A float of at most 16 bits. `kLargest` is the code of its largest finite value. FP8 types
// saturate, and the FNUZ ones (`kUnsignedZero`) use the code of -0 for NaN.
template <typename Bits, int kMantissa, int kBias, uint32_t kLargest, bool kInfinity,
          bool kUnsignedZero = false>
struct SmallFloat {
  static constexpr uint32_t kSign = 1u << (sizeof(Bits) * 8 - 1);
  static constexpr int kShift = 23 - kMantissa;
  static constexpr uint32_t kRebias = (127u - kBias) << 23;
  static constexpr uint32_t kSmallestNormal = kRebias + (1u << 23);
  // Adding this float to a subnormal value leaves its rounded code in the low bits.
  static constexpr uint32_t kSubnormalShifter = kSmallestNormal + (kShift << 23);

  Bits bits;

  SmallFloat() = default;
  explicit SmallFloat(float value) {
    const uint32_t magnitude = BitCast<uint32_t>(std::fabs(value));
    const uint32_t tie_to_even = (1u << (kShift - 1)) - 1 + (magnitude >> kShift & 1);
    uint32_t code = (magnitude - kRebias + tie_to_even) >> kShift;
    if (kBias != 127 && magnitude < kSmallestNormal) {
      code = BitCast<uint32_t>(std::fabs(value) + BitCast<float>(kSubnormalShifter)) -
             kSubnormalShifter;
    }
    code = std::min(code, kLargest + (sizeof(Bits) > 1));
    if (std::signbit(value) && !(kUnsignedZero && code == 0)) code |= kSign;
    bits = static_cast<Bits>(std::isnan(value) ? kSign - !kUnsignedZero : code);
  }

  operator float() const {
    if (kBias == 127) return BitCast<float>(uint32_t{bits} << 16);
    const uint32_t code = bits & (kSign - 1);
    float value = BitCast<float>((code << kShift) + kRebias);
    if (code < 1u << kMantissa) {
      value = BitCast<float>(kSubnormalShifter + code) - BitCast<float>(kSubnormalShifter);
    }
    if (code > kLargest || (kUnsignedZero && bits == kSign)) {
      value = kInfinity && code == kLargest + 1 ? INFINITY : NAN;
    }
    return bits & kSign ? -value : value;
  }
};

// UE8M0, the scale type of the MX formats.
struct PowerOfTwo {
  uint8_t bits;

  operator float() const {
    return bits == 255 ? NAN : BitCast<float>(bits ? uint32_t{bits} << 23 : 1u << 22);
  }
};

// Calls `visit` with `data` as a pointer to the C++ type of `dtype`.
template <typename Visit>
void WithElements(DType dtype, void* data, Visit visit) {
  switch (dtype) {
    case DType::kFloat16:
      return visit(static_cast<SmallFloat<uint16_t, 10, 15, 0x7bff, true>*>(data));
    case DType::kBFloat16:
      return visit(static_cast<SmallFloat<uint16_t, 7, 127, 0x7f7f, true>*>(data));
    case DType::kFloat32:
      return visit(static_cast<float*>(data));
    case DType::kFloat64:
      return visit(static_cast<double*>(data));
    case DType::kInt8:
      return visit(static_cast<int8_t*>(data));
    case DType::kInt32:
      return visit(static_cast<int32_t*>(data));
    case DType::kE4M3:
      return visit(static_cast<SmallFloat<uint8_t, 3, 7, 0x7e, false>*>(data));
    case DType::kE5M2:
      return visit(static_cast<SmallFloat<uint8_t, 2, 15, 0x7b, true>*>(data));
    case DType::kE4M3Fnuz:
      return visit(static_cast<SmallFloat<uint8_t, 3, 8, 0x7f, false, true>*>(data));
    case DType::kE5M2Fnuz:
      return visit(static_cast<SmallFloat<uint8_t, 2, 16, 0x7f, false, true>*>(data));
    case DType::kE8M0:
      return visit(static_cast<PowerOfTwo*>(data));
    case DType::kInt64:
      return visit(static_cast<int64_t*>(data));
    case DType::kBool:
    case DType::kUInt8:
      return visit(static_cast<uint8_t*>(data));
    case DType::kUInt4:
    case DType::kInt4:
    case DType::kE2M1:
      return;  // `Load` reads these by itself, and nothing stores them.
  }
}

inline float NibbleAt(DType dtype, const void* data, int64_t index) {
  constexpr float kE2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  const int code = static_cast<const uint8_t*>(data)[index / 2] >> index % 2 * 4 & 15;
  return dtype == DType::kE2M1 ? kE2M1[code] : dtype == DType::kInt4 ? (code ^ 8) - 8 : code;
}

// Converts `count` strided elements to T. 4-bit ones must start at a whole byte.
template <typename T>
[[gnu::noinline]] void Load(DType dtype, void* data, int64_t offset, int64_t stride, int64_t count,
                            T* values) {
  if (stride == 0 && count > 1) {
    Load(dtype, data, offset, 0, 1, values);
    return std::fill(values + 1, values + count, T(*values));
  }
  if constexpr (std::is_same_v<T, float>) {
    if (stride == 1 && Simd().load(dtype, data, &offset, 1, count, values, 0)) return;
  }
  if constexpr (std::is_same_v<T, uint8_t>) {
    if (stride == 1 && dtype == DType::kBool) {
      std::memcpy(values, static_cast<T*>(data) + offset, count);
      return;
    }
  }
  for (int64_t i = 0; IsNibble(dtype) && i < count; ++i) {
    values[i] = static_cast<T>(NibbleAt(dtype, data, offset + i * stride));
  }
  WithElements(dtype, data, [&](auto* elements) {
    for (int64_t i = 0; i < count; ++i) values[i] = static_cast<T>(elements[offset + i * stride]);
  });
}

template <typename T>
[[gnu::noinline]] void Store(DType dtype, void* data, int64_t offset, int64_t count,
                             const T* values, int64_t stride = 1) {
  if constexpr (std::is_same_v<T, float>) {
    if (stride == 1 && Simd().store(dtype, data, &offset, 1, count, values, 0)) return;
  }
  WithElements(dtype, data, [&](auto* elements) {
    using Element = std::remove_pointer_t<decltype(elements)>;
    elements += offset;
    if constexpr (std::is_integral_v<Element>) {  // Wraps, as integer accumulation does.
      for (int64_t i = 0; i < count; ++i) {
        elements[i * stride] = static_cast<Element>(static_cast<int64_t>(values[i]));
      }
    } else if constexpr (!std::is_same_v<Element, PowerOfTwo>) {
      for (int64_t i = 0; i < count; ++i) elements[i * stride] = static_cast<Element>(values[i]);
    }
  });
}

// Rounds `x` to f16 or bf16, and leaves it as T.
template <typename T>
void RoundRow(DType dtype, T* x, int64_t count) {
  constexpr int64_t kChunk = 1024;
  uint16_t halves[kChunk];
  for (int64_t i = 0; i < count; i += kChunk) {
    Store(dtype, halves, 0, std::min(kChunk, count - i), x + i);
    Load(dtype, halves, 0, 1, std::min(kChunk, count - i), x + i);
  }
}

// `WithElements` for the floats of 16 and 32 bits.
template <typename Visit>
void WithFloats(DType dtype, void* data, Visit visit) {
  WithElements(dtype, data, [&](auto* elements) {
    using Element = std::remove_pointer_t<decltype(elements)>;
    if constexpr (sizeof(Element) > 1 && sizeof(Element) < 8 && !std::is_integral_v<Element>)
      visit(elements);
  });
}

}  // namespace relax_blas
