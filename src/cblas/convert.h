// Reads and writes every element type on the CPU.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#include "core/dtype.h"

// Compiles a function, and all that it calls, for each width of vectors. The loader picks one.
#if defined(__x86_64__) && __GNUC__ >= 12
#define RELAX_BLAS_FOR_EACH_CPU \
  __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default"), flatten))
#else
#define RELAX_BLAS_FOR_EACH_CPU
#endif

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

// A lookup table from a byte to its two 4-bit values.
template <typename T>
struct NibblePairs {
  explicit NibblePairs(DType dtype) {
    constexpr float kE2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    const int sign = dtype == DType::kInt4 ? 8 : 0;
    for (int i = 0; i < 512; ++i) {
      const int code = i / 2 >> i % 2 * 4 & 15;
      of[i / 2][i % 2] = static_cast<T>(dtype == DType::kE2M1 ? kE2M1[code] : (code ^ sign) - sign);
    }
  }

  T of[256][2];
};

template <typename T>
void LoadNibbles(DType dtype, const uint8_t* bytes, int64_t count, T* values) {
  static const NibblePairs<T> kTables[] = {
      NibblePairs<T>(DType::kUInt4), NibblePairs<T>(DType::kInt4), NibblePairs<T>(DType::kE2M1)};
  const auto& pairs = kTables[static_cast<int>(dtype) - static_cast<int>(DType::kUInt4)].of;
  for (int64_t i = 0; i < count / 2; ++i)
    std::memcpy(values + 2 * i, pairs[bytes[i]], 2 * sizeof(T));
  if (count % 2) values[count - 1] = pairs[bytes[count / 2]][0];
}

// The value of each code of an 8-bit float, which is quicker to look up than to compute.
template <typename Element>
const std::array<float, 256>& ValuesOf() {
  static const auto values = [] {
    std::array<float, 256> each;
    for (int code = 0; code < 256; ++code)
      each[code] = BitCast<Element>(static_cast<uint8_t>(code));
    return each;
  }();
  return values;
}

template <typename From, typename To>
RELAX_BLAS_FOR_EACH_CPU void Convert(const From* from, int64_t count, To* to) {
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<To>(from[i]);
}

// The conversions that are hot enough to compile for each width of vectors.
template <typename T, typename Element>
constexpr bool kIsCommon =
    std::is_same_v<T, float> && sizeof(Element) <= 4 && !std::is_same_v<Element, int32_t>;

// Converts `count` strided elements to T. 4-bit ones must start at a whole byte, with stride 1.
template <typename T>
[[gnu::noinline]] void Load(DType dtype, void* data, int64_t offset, int64_t stride, int64_t count,
                            T* values) {
  if (IsNibble(dtype)) {
    return LoadNibbles(dtype, static_cast<uint8_t*>(data) + offset / 2, count, values);
  }
  WithElements(dtype, data, [&](auto* elements) {
    using Element = std::remove_pointer_t<decltype(elements)>;
    if constexpr (sizeof(Element) == 1 && std::is_class_v<Element>) {
      const auto& table = ValuesOf<Element>();
      for (int64_t i = 0; i < count; ++i) values[i] = table[elements[offset + i * stride].bits];
    } else if (kIsCommon<T, Element> && stride == 1) {
      if constexpr (kIsCommon<T, Element>) Convert(elements + offset, count, values);
    } else {
      for (int64_t i = 0; i < count; ++i) values[i] = static_cast<T>(elements[offset + i * stride]);
    }
  });
}

template <typename T>
[[gnu::noinline]] void Store(DType dtype, void* data, int64_t offset, int64_t count,
                             const T* values, int64_t stride = 1) {
  WithElements(dtype, data, [&](auto* elements) {
    using Element = std::remove_pointer_t<decltype(elements)>;
    elements += offset;
    if constexpr (std::is_integral_v<Element>) {  // Wraps, as integer accumulation does.
      for (int64_t i = 0; i < count; ++i) {
        elements[i * stride] = static_cast<Element>(static_cast<int64_t>(values[i]));
      }
    } else if constexpr (!std::is_same_v<Element, PowerOfTwo>) {
      if constexpr (kIsCommon<T, Element> && sizeof(Element) > 1) {
        if (stride == 1) return Convert(values, count, elements);
      }
      for (int64_t i = 0; i < count; ++i) elements[i * stride] = static_cast<Element>(values[i]);
    }
  });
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
