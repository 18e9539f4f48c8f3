// Products of a few rows, which read each weight once, where it lies, and decode it in registers.
//
// Weights of fewer than 32 bits are read as whole words, and each part of the words is one vector
// of floats, so that no element moves between lanes. Integers are masked where they stand, which
// leaves them a power of two too large. `Arrange` reorders and scales x to match.
#pragma once

#include "cblas/simd/elements.h"

namespace relax_blas::simd {
namespace {

constexpr int PartsOf(DType dtype) {
  return IsNibble(dtype) ? 8 : IsByte(dtype) ? 4 : dtype == DType::kBFloat16 ? 2 : 1;
}

// A part comes out 2 to this power too large.
constexpr int ExcessOf(DType dtype, int part) {
  if (dtype == DType::kUInt4 || dtype == DType::kInt4) return part < 7 ? 4 * part : 0;
  if (dtype == DType::kInt8) return part < 2 ? 8 * part : 24;
  return dtype == DType::kUInt8 && part < 3 ? 8 * part : 0;
}

// The codes of a step, which are at least a vector's worth of bytes.
constexpr int StepOf(DType dtype) { return (IsNibble(dtype) ? 8 : 4 / ItemSize(dtype)) * kLanes; }

int64_t DotStep(DType dtype) {
  return WithType(dtype, [](auto) {}) ? StepOf(dtype) : 0;
}

// With this exponent, the low 23 bits of a float are a whole number above 2^23. A subtraction then
// stands in for the conversion of an integer, for which CPUs have fewer pipelines.
constexpr uint32_t kWholeExponent = 0x4b000000;

// The low integers of each word, as unsigned, under that exponent.
template <DType kDType>
RELAX_BLAS_INLINE Words LowCodes(const char* chunk) {
  if (!IsByte(kDType) && kDType != DType::kUInt4 && kDType != DType::kInt4) return Words{};
  const uint32_t signs = kDType == DType::kInt8 ? 0x8080 : kDType == DType::kInt4 ? 0x88888 : 0;
  Words low = (Read<Words>(chunk) ^ signs) | kWholeExponent;
  KeepInRegister(low);
  return low;
}

// One of the vectors of a chunk. Signed integers of 4 bits come out 8 too large.
template <DType kDType>
RELAX_BLAS_INLINE Floats DecodePart(const char* chunk, Words low, int part) {
  if constexpr (PartsOf(kDType) == 1) return Decode<kDType>(chunk);
  constexpr int kBits = 32 / PartsOf(kDType);
  const Words words = Read<Words>(chunk) ^ (kDType == DType::kInt4 ? 0x88888888u : 0);
  const uint32_t mask = ~0u >> (32 - kBits) << kBits * part;
  if (kDType == DType::kBFloat16) return Floats(part ? words & mask : words << 16);
  if (kDType == DType::kE2M1) return FromE2M1(words << (28 - 4 * part));
  if (mask < 1u << 23) {
    const uint32_t sign = kDType == DType::kInt8 ? 0x8080 & mask : 0;
    return Floats(low & (mask | kWholeExponent)) - (0x1p23f + sign);
  }
  if (kDType == DType::kInt8) return ToFloats(Ints((part == 2 ? words << 8 : words) & 0xff000000u));
  return ToFloats(Ints(mask >> 31 ? words >> kBits * part : words & mask));
}

bool Arrange(DType dtype, float* x, int64_t k, int64_t group, float* sums) {
  Words largest{};
  WithType(dtype, [&](auto type) {
    constexpr int kParts = PartsOf(type.kDType), kChunk = kParts * kLanes;
    const int64_t run = group < kChunk ? kChunk : group;
    for (int64_t first = 0; first < k; first += run, sums += kLanes) {
      Floats sum{};
      for (int64_t i = first, end = Least(first + run, k); i < end; i += kChunk) {
        float parts[kParts][kLanes];
        if (kParts >= 4) Transpose(x + i, kParts, kLanes, kParts, parts, kLanes);
        for (int lane = 0; kParts < 4 && lane < kLanes; ++lane) {
          for (int part = 0; part < kParts; ++part) parts[part][lane] = x[i + lane * kParts + part];
        }
        RELAX_BLAS_UNROLL for (int part = 0; part < kParts; ++part) {
          const Floats values = Read(parts[part]);
          largest = Words(Abs(values)) > largest ? Words(Abs(values)) : largest;
          sum += values;
          Write(x + i + part * kLanes, values / float(1 << ExcessOf(type.kDType, part)));
        }
      }
      Write(sums, sum);
    }
  });
  // Scaling must not underflow, and a code's product must not overflow where its weight's does not.
  uint32_t top = 0;
  for (int lane = 0; lane < kLanes; ++lane) top = largest[lane] > top ? largest[lane] : top;
  return top == 0 || (top >> 23 > 127 - 64 && top >> 23 < 127 + 64);
}

void ToOffsets(float* zeros, int64_t count, float origin, const float* scales,
               const float* shifts) {
  for (int64_t i = 0; i < count; i += kLanes) {
    const Floats shift = shifts ? Read(shifts + i) : Floats{};
    Write(zeros + i, shift - (Read(zeros + i) + origin) * Read(scales + i));
  }
}

// A chunk that ends beyond the row is copied, since what follows it may be NaN or unmapped.
template <DType kDType>
[[gnu::noinline]] Floats DotOfRest(const float* x, const char* weights, int64_t count) {
  constexpr int kChunk = PartsOf(kDType) * kLanes;
  Floats sum{};
  for (; count > 0; count -= kChunk, weights += ByteCount(kDType, kChunk)) {
    char padded[sizeof(Floats)] = {};
    if (count < kChunk) CopyFew(padded, weights, ByteCount(kDType, count + IsNibble(kDType)));
    const char* chunk = count < kChunk ? padded : weights;
    const Words low = LowCodes<kDType>(chunk);
    Repeat<PartsOf(kDType)>([&](int part) RELAX_BLAS_INLINED {
      sum += DecodePart<kDType>(chunk, low, part) * Read(x + part * kLanes);
    });
    x += kChunk;
  }
  return sum;
}

template <DType kDType, int kRows, int kColumns>
struct DotTile {
  static constexpr int kParts = PartsOf(kDType), kChunk = kParts * kLanes;
  static constexpr int kChunkBytes = ByteCount(kDType, kChunk);
  static constexpr bool kMayHaveGroups = ItemSize(kDType) == 1;
  // The chunks between two prefetches.
  static constexpr int kAtOnce = kRows == 1 ? StepOf(kDType) / kChunk : 1;
  // How far ahead of its reads each stream of weights is fetched.
  static constexpr int kAhead = 768;
  // A long sum is one of short sums, which rounds less.
  static constexpr int kLongestRun = 4096;
  using Sums = Floats[kRows][kColumns];

  static RELAX_BLAS_INLINE void AddChunk(Sums& sums, const float* x, int64_t x_pitch,
                                         const char* const (&weights)[kColumns], int64_t at) {
    Words low[kColumns];
    RELAX_BLAS_UNROLL for (int c = 0; c < kColumns; ++c) low[c] = LowCodes<kDType>(weights[c] + at);
    Repeat<kParts>([&](int part) RELAX_BLAS_INLINED {
      RELAX_BLAS_UNROLL for (int c = 0; c < kColumns; ++c) {
        Floats w = DecodePart<kDType>(weights[c] + at, low[c], part);
        KeepInRegister(w);
        Repeat<kRows>([&](int r) RELAX_BLAS_INLINED {
          sums[r][c] += w * Read(x + r * x_pitch + part * kLanes);
          KeepInRegister(sums[r][c]);
        });
      }
    });
  }

  // Adds the sums of a run of chunks to the totals, with the scales and offsets at `group`.
  template <typename Spread>
  static RELAX_BLAS_INLINE void AddScaled(Sums& totals, const Sums& sums, const DotJob& job,
                                          const float* const (&scales)[kColumns], int64_t group,
                                          const float* x_sums, Spread spread) {
    const int64_t to_offset = job.offsets - job.scales + group;
    RELAX_BLAS_UNROLL for (int c = 0; c < kColumns; ++c) {
      const Floats scale = spread(scales[c] + group), offset = spread(scales[c] + to_offset);
      Repeat<kRows>([&](int r) RELAX_BLAS_INLINED {
        totals[r][c] += sums[r][c] * scale + Read(x_sums + r * job.sums_pitch) * offset;
      });
    }
  }

  // A run is the chunks that share their scales. With `kIsFine`, each chunk has several groups.
  template <bool kIsFine>
  static RELAX_BLAS_INLINE void Accumulate(Sums& totals, const DotJob& job,
                                           const char* const (&weights)[kColumns],
                                           const float* const (&scales)[kColumns], int64_t run,
                                           int64_t groups_in_run, Ints own) {
    constexpr int kStep = kAtOnce * kChunk;
    const float *x = job.x, *x_sums = job.sums, *const last = x + job.k / kStep * kStep;
    int64_t at = 0, group = 0;
    auto add = [&](const Sums& sums) RELAX_BLAS_INLINED {
      if (!kMayHaveGroups || (!IsNibble(kDType) && !job.scales)) {
        RELAX_BLAS_UNROLL for (int i = 0; i < kRows * kColumns; ++i) {
          totals[i / kColumns][i % kColumns] += sums[i / kColumns][i % kColumns];
        }
        return;
      }
      AddScaled(totals, sums, job, scales, group, x_sums,
                [&](const float* values) RELAX_BLAS_INLINED {
                  return kIsFine ? Permute(Read(values), own) : Splat(*values);
                });
    };
    for (; x < last; group += kIsFine ? groups_in_run : 1, x_sums += kLanes) {
      Sums sums = {};
      const float* const end = kIsFine ? x + kStep : x + run;
      do {
        RELAX_BLAS_UNROLL for (int c = 0; c < kColumns; ++c) {
          __builtin_prefetch(weights[c] + at + kAhead);
        }
        Repeat<kAtOnce>([&](int) RELAX_BLAS_INLINED {
          AddChunk(sums, x, job.x_pitch, weights, at);
          x += kChunk, at += kChunkBytes;
        });
      } while (!kIsFine && x < end && x < last);
      add(sums);
    }
    if (const int64_t done = last - job.x; done < job.k) {
      // It may end a run whose offset has been added already.
      static const float kNoSums[kLanes] = {};
      Floats rest[kRows * kColumns];
      for (int i = 0; i < kRows * kColumns; ++i) {
        const float* row = x + i / kColumns * job.x_pitch;
        rest[i] = DotOfRest<kDType>(row, weights[i % kColumns] + at, job.k - done);
      }
      const bool is_new = done % run == 0;
      // Lanes beyond the row's end must not get another row's scale, which may be infinite.
      const int32_t most = kIsFine ? job.groups - group - 1 : 0;
      own = own < most ? own : Ints{} + most;
      RELAX_BLAS_UNROLL for (int i = 0; i < kRows * kColumns; ++i) {
        Floats& total = totals[i / kColumns][i % kColumns];
        if (!kMayHaveGroups || !job.scales) {
          total += rest[i];
          continue;
        }
        const float* scale = scales[i % kColumns] + group - !is_new;
        const float* sums = is_new ? x_sums + i / kColumns * job.sums_pitch : kNoSums;
        total += rest[i] * Permute(Read(scale), own) +
                 Read(sums) * Permute(Read(scale + (job.offsets - job.scales)), own);
      }
    }
  }

  // Streams that are far apart get more of the memory's bandwidth than neighbouring rows do.
  template <bool kIsFine>
  [[gnu::noinline]] static void Run(const DotJob& given) {
    const DotJob job = given;
    const int64_t apart = (job.columns + kColumns - 1) / kColumns;
    const int64_t run = !job.scales ? kLongestRun : kIsFine ? kChunk : job.group;
    const int64_t groups_in_run = kIsFine ? kChunk / job.group : 1;
    const Ints own = LaneNumbers() * static_cast<int32_t>(groups_in_run) / kLanes;
    for (int64_t column = 0; column < apart; ++column) {
      const char* weights[kColumns];
      const float* scales[kColumns];
      RELAX_BLAS_UNROLL for (int c = 0; c < kColumns; ++c) {
        const int64_t index = Least(column + c * apart, job.columns - 1);
        weights[c] = job.weights + index * job.weight_pitch;
        scales[c] = job.scales + index * job.groups;
      }
      Sums totals = {};
      Accumulate<kIsFine>(totals, job, weights, scales, run, groups_in_run, own);
      RELAX_BLAS_UNROLL for (int i = 0; i < kRows * kColumns; ++i) {
        const int r = i / kColumns, c = i % kColumns;
        const int64_t index = Least(column + c * apart, job.columns - 1);
        if (r < job.stored_rows) job.output[r * job.output_pitch + index] = Sum(totals[r][c]);
      }
    }
  }

  static void Run(const DotJob& job) {
    if constexpr (IsNibble(kDType)) {
      if (job.group < kChunk) return Run<true>(job);
    }
    Run<false>(job);
  }
};

void Dot(const DotJob& job) {
  WithType(job.dtype, [&](auto type) {
    constexpr DType kDType = type.kDType;
    if (job.rows == 1) return DotTile<kDType, 1, 4>::Run(job);
    if (job.rows == 2) return DotTile<kDType, 2, 3>::Run(job);
    DotTile<kDType, kDotRows, 2>::Run(job);
  });
}

template <DType kDType, int kStreams>
RELAX_BLAS_INLINE void AddLines(const char* weights, int64_t pitch, int64_t n, const float* x,
                                float* output) {
  Floats factors[kStreams];
  RELAX_BLAS_UNROLL for (int s = 0; s < kStreams; ++s) factors[s] = Splat(x[s]);
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes, weights += OfType<kDType>::kBytes) {
    Floats sum = factors[0] * Decode<kDType>(weights);
    RELAX_BLAS_UNROLL for (int s = 1; s < kStreams; ++s) {
      sum += factors[s] * Decode<kDType>(weights + s * pitch);
    }
    Write(output + i, Read(output + i) + sum);
  }
  for (int s = 0; i < n && s < kStreams; ++s) {
    Write(output + i, Read(output + i) + x[s] * DecodeFew<kDType>(weights + s * pitch, n - i));
  }
}

void Axpy(DType dtype, const void* weights, int64_t pitch, int64_t k, int64_t n, const float* x,
          float* output) {
  WithType(dtype, [=](auto type) {
    constexpr DType kDType = type.kDType;
    if constexpr (!IsNibble(kDType)) {
      constexpr int kStreams = 8;
      const char* lines = static_cast<const char*>(weights);
      const int64_t bytes = ByteCount(kDType, pitch);
      int64_t i = 0;
      for (; i + kStreams <= k; i += kStreams) {
        AddLines<kDType, kStreams>(lines + i * bytes, bytes, n, x + i, output);
      }
      for (; i < k; ++i) AddLines<kDType, 1>(lines + i * bytes, bytes, n, x + i, output);
    }
  });
}

}  // namespace
}  // namespace relax_blas::simd
