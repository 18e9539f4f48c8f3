// Converts between floats and the other element types, and transposes.
#pragma once

#include "cblas/simd/vector.h"

namespace relax_blas::simd {
namespace {

template <DType kValue>
struct OfType {
  static constexpr DType kDType = kValue;
  // The bytes of one element for each lane.
  static constexpr int kBytes = ByteCount(kValue, kLanes);
};

// Calls `visit(OfType<dtype>())` if `Decode` knows the dtype. Returns whether it does.
template <typename Visit>
RELAX_BLAS_INLINE bool WithType(DType dtype, Visit visit) {
#define RELAX_BLAS_CASE(name, is_known)         \
  case DType::name:                             \
    if (is_known) visit(OfType<DType::name>()); \
    return is_known;
  switch (dtype) {
    RELAX_BLAS_CASE(kFloat32, true)
    RELAX_BLAS_CASE(kBFloat16, true)
    RELAX_BLAS_CASE(kFloat16, kHasFloat16)
    RELAX_BLAS_CASE(kE4M3, kHasFloat16)
    RELAX_BLAS_CASE(kE5M2, kHasFloat16)
    RELAX_BLAS_CASE(kInt8, true)
    RELAX_BLAS_CASE(kUInt8, true)
    RELAX_BLAS_CASE(kUInt4, true)
    RELAX_BLAS_CASE(kInt4, true)
    RELAX_BLAS_CASE(kE2M1, true)
    default:
      return false;
  }
#undef RELAX_BLAS_CASE
}

// The value of the E2M1 code in the top four bits of each lane. Read as a normal float, the codes 0
// and 1 would be 0.5 and 0.75.
RELAX_BLAS_INLINE Floats FromE2M1(Words top) {
  const Floats normal = Floats((top >> 6 & 0x01c00000u) + 0x3f000000u);
  return Floats(Words(AtMost(normal, normal + normal - 1)) | (top & 0x80000000u));
}

// One element for each lane.
template <DType kDType>
RELAX_BLAS_INLINE Floats Decode(const char* from) {
  if constexpr (kDType == DType::kFloat32) {
    return Read(from);
  } else if constexpr (kDType == DType::kBFloat16) {
    return Floats(ReadHalves(from) << 16);
  } else if constexpr (kDType == DType::kFloat16) {
    return FromFloat16(Read<Halves>(from));
  } else if constexpr (kDType == DType::kE5M2) {
    return FromFloat16(ReadBytesAsHalves(from) << 8);
  } else if constexpr (kDType == DType::kE4M3) {
    // Read as a float16 it is 256 times too small, denormals included. Bit 14 is a copy of the
    // sign, and must be set only for NaN, which is the one code that carries into it.
    const Halves shifted = ReadBytesAsHalves(from) << 7;
    return FromFloat16(shifted ^ ((shifted + 0x80) & 0x4000)) * 256;
  } else if constexpr (IsNibble(kDType)) {
    uint32_t words[2] = {};
    __builtin_memcpy(words, from, kLanes / 2);
    const Ints lane = LaneNumbers();
    const Words own =
        kLanes > 8 ? lane < 8 ? Words{} + words[0] : Words{} + words[1] : Words{} + words[0];
    const Words top = own << Words(28 - lane % 8 * 4);
    if (kDType == DType::kE2M1) return FromE2M1(top);
    return ToFloats(kDType == DType::kInt4 ? Ints(top) >> 28 : Ints(top >> 28));
  } else {
    return ToFloats(ReadBytes<kDType == DType::kInt8>(from));
  }
}

// Integers are truncated, and must be within the range of int32.
template <DType kDType>
RELAX_BLAS_INLINE void Encode(Floats x, char* to) {
  if constexpr (kDType == DType::kFloat32) {
    Write(to, x);
  } else if constexpr (kDType == DType::kBFloat16) {
    const Words bits = Words(x), rounded = (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
    Write(to, ToHalves(x == x ? rounded : Words{} + 0x7fffu));
  } else if constexpr (kDType == DType::kFloat16) {
    Write(to, ToFloat16(x));
  } else if constexpr (kDType == DType::kInt32) {
    Write(to, __builtin_convertvector(x, Ints));
  } else {
    Write(to, ToBytes(Words(__builtin_convertvector(x, Ints))));
  }
}

// `bytes` is less than a vector's. A call of memcpy would take longer than the rest of a short row.
RELAX_BLAS_INLINE void CopyFew(void* to, const void* from, int64_t bytes) {
  int64_t done = 0;
  RELAX_BLAS_UNROLL for (int part = 2 * kLanes; part; part /= 2) {
    if (bytes & part) {
      __builtin_memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, part);
      done += part;
    }
  }
}

template <DType kDType>
[[gnu::noinline]] Floats DecodeFew(const char* from, int64_t count) {
  char padded[sizeof(Floats)] = {};
  CopyFew(padded, from, ByteCount(kDType, count + IsNibble(kDType)));
  return Decode<kDType>(padded);
}

bool LoadRows(DType dtype, const void* data, const int64_t* offsets, int64_t rows, int64_t count,
              float* values, int64_t pitch) {
  return WithType(dtype, [=](auto type) {
    constexpr DType kDType = type.kDType;
    for (int64_t row = 0; row < rows; ++row) {
      const char* from = static_cast<const char*>(data) + ByteCount(kDType, offsets[row]);
      float* to = values + row * pitch;
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes, from += type.kBytes) {
        Write(to + i, Decode<kDType>(from));
      }
      if (i == count) continue;
      const Floats last = DecodeFew<kDType>(from, count - i);
      CopyFew(to + i, &last, 4 * (count - i));
    }
  });
}

bool StoreRows(DType dtype, void* data, const int64_t* offsets, int64_t rows, int64_t count,
               const float* values, int64_t pitch) {
  auto store = [=](auto type) {
    constexpr DType kDType = type.kDType;
    if constexpr (kDType <= DType::kInt32 || kDType == DType::kUInt8) {
      for (int64_t row = 0; row < rows; ++row) {
        char* to = static_cast<char*>(data) + ByteCount(kDType, offsets[row]);
        const float* from = values + row * pitch;
        int64_t i = 0;
        for (; i + kLanes <= count; i += kLanes, to += type.kBytes) {
          Encode<kDType>(Read(from + i), to);
        }
        if (i == count) continue;
        Floats last{};
        CopyFew(&last, from + i, 4 * (count - i));
        char encoded[sizeof(Floats)];
        Encode<kDType>(last, encoded);
        CopyFew(to, encoded, ByteCount(kDType, count - i));
      }
    }
  };
  if (dtype == DType::kInt32) return store(OfType<DType::kInt32>()), true;
  return (dtype < DType::kInt32 || dtype == DType::kUInt8) && WithType(dtype, store);
}

void Transpose(const void* source, int64_t from_pitch, int64_t rows, int64_t columns,
               void* destination, int64_t to_pitch) {
  const float* from = static_cast<const float*>(source);
  float* to = static_cast<float*>(destination);
  const int64_t whole_rows = rows / kLanes * kLanes, whole_columns = columns / 4 * 4;
  // A block is a cache line wide, so that a pitch that is a power of two evicts nothing in use.
  for (int64_t first = 0; first < whole_columns; first += 16) {
    const int64_t end = Least(first + 16, whole_columns);
    for (int64_t row = 0; row < whole_rows; row += kLanes) {
      for (int64_t column = first; column < end; column += 4) {
        Floats x[4];
        RELAX_BLAS_UNROLL for (int i = 0; i < 4; ++i) {
          x[i] = ReadQuads(from + (row + i) * from_pitch + column, from_pitch);
        }
        TransposeQuads(x);
        RELAX_BLAS_UNROLL for (int i = 0; i < 4; ++i)
            Write(to + (column + i) * to_pitch + row, x[i]);
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = row < whole_rows ? whole_columns : 0; column < columns; ++column) {
      Write(to + column * to_pitch + row, Read<uint32_t>(from + row * from_pitch + column));
    }
  }
}

void Dequantize(float* x, int64_t count, int64_t first, int64_t group, const float* zeros,
                const float* scales, const float* shifts) {
  for (int64_t i = 0, index = 0, end = first; i < count; ++index, end += group) {
    const float zero = zeros ? zeros[index] : 0, scale = scales ? scales[index] : 1;
    const float shift = shifts ? shifts[index] : -0.f;
    end = Least(end, count);
    for (; i + kLanes <= end; i += kLanes) Write(x + i, (Read(x + i) - zero) * scale + shift);
    for (; i < end; ++i) x[i] = (x[i] - zero) * scale + shift;
  }
}

}  // namespace
}  // namespace relax_blas::simd
