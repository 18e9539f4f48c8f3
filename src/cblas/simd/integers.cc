// The integer kernels of one instruction set. The build names the table.
#include "cblas/simd/tiles.h"
#include "cblas/simd/winograd.h"

namespace relax_blas::simd {
namespace {

constexpr int kVectors = kPanelColumns / kLanes;

void Stage(const uint8_t* __restrict codes, int64_t count, bool is_unsigned, int zero,
           void* __restrict staged) {
  if constexpr (kDotsBytes) {
    const uint8_t flip = is_unsigned == kIsLeftUnsigned ? 0 : 128;
    for (int64_t i = 0; i < count; ++i) static_cast<uint8_t*>(staged)[i] = codes[i] ^ flip;
  } else {
    // Each half of a word is upcast by itself, with a bias that keeps it from borrowing.
    const uint32_t flip = is_unsigned ? 0 : 0x80808080u;
    const uint32_t offset = (0x8000u - (is_unsigned ? zero : zero + 128)) * 0x10001u;
    for (int64_t i = 0; i < count / 4; ++i) {
      const uint32_t word = Read<uint32_t>(codes + 4 * i) ^ flip;
      static_cast<uint32_t*>(staged)[2 * i] = ((word & 0xff00ffu) + offset) ^ 0x80008000u;
      static_cast<uint32_t*>(staged)[2 * i + 1] = ((word >> 8 & 0xff00ffu) + offset) ^ 0x80008000u;
    }
  }
}

void Prepare(const void* panel, int64_t lines, bool is_unsigned, const int32_t* zeros,
             void* prepared, uint32_t* column_terms) {
  const char* from = static_cast<const char*>(panel);
  char* to = static_cast<char*>(prepared);
  Shorts pairs[kVectors];
  Words terms[kVectors] = {};
  RELAX_BLAS_UNROLL for (int v = 0; v < kVectors; ++v) pairs[v] = ReadZeros(zeros + v * kLanes);
  for (; lines--; from += kLineBytes, to += kDotsBytes ? kLineBytes : 2 * kLineBytes) {
    RELAX_BLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words codes = Read<Words>(from + v * sizeof(Words));
      if (kDotsBytes) {
        Write(to + v * sizeof(Words), is_unsigned ? codes ^ 0x80808080u : codes);
      } else {
        Shorts halves[2];
        Upcast(codes, is_unsigned, pairs[v], halves);
        Write(to + v * sizeof(Words), halves[0]);
        Write(to + kLineBytes + v * sizeof(Words), halves[1]);
        terms[v] = AddDots(terms[v], Words(halves[0]), Words(halves[1]));
      }
    }
  }
  RELAX_BLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
    Write(column_terms + v * kLanes, Read<Words>(column_terms + v * kLanes) + terms[v]);
  }
}

RELAX_BLAS_INLINE uint32_t SumOfWords(Words x) {
  uint32_t sum = 0;
  RELAX_BLAS_UNROLL for (int lane = 0; lane < kLanes; ++lane) sum += x[lane];
  return sum;
}

// The words of a staged row that are within its `count`, from `first` on.
RELAX_BLAS_INLINE Words ReadStaged(const char* row, int64_t first, int64_t count) {
  const Words words = Read<Words>(row + 4 * first);
  if (first + kLanes <= count) return words;
  return LaneNumbers() < static_cast<int32_t>(count - first) ? words : Words{};
}

void RowTerms(const TileJob& job, uint32_t* terms) {
  using Pairs = VectorOf<uint64_t, kLanes / 2>::Type;
  for (int64_t row = 0; row < job.rows; ++row) {
    Words sums{};
    for (int64_t tap = 0; tap < job.tap_count; ++tap) {
      const char* left = job.left + job.left_rows[row] + job.taps[tap];
      for (int64_t i = 0; i < job.lines; i += kLanes) {
        const Words words = ReadStaged(left, i, job.lines);
        sums = AddDots(sums, words, Words(Pairs(words) >> 32));
      }
    }
    terms[row] = SumOfWords(sums);
  }
}

// It multiplies the codes as unsigned, and then takes off the row's sum times each zero point.
void Dot(const void* staged, const void* panel, int64_t lines, bool is_unsigned,
         const int32_t* zeros, uint32_t* output) {
  constexpr int kAhead = 2048;
  const char *row = static_cast<const char*>(staged), *line = static_cast<const char*>(panel);
  const uint32_t flip = is_unsigned ? 0 : 0x80808080u;
  Words row_sums{}, sums[kVectors] = {};
  for (int64_t i = 0; i < 2 * lines; i += kLanes) {
    row_sums = AddDots(row_sums, ReadStaged(row, i, 2 * lines), Words{} + 0x10001u);
  }
  for (; lines--; row += 8, line += kLineBytes) {
    __builtin_prefetch(line + kAhead);
    const Words even = Words{} + Read<uint32_t>(row), odd = Words{} + Read<uint32_t>(row + 4);
    RELAX_BLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
      const UnsignedShorts codes = UnsignedShorts(Read<Words>(line + v * sizeof(Words)) ^ flip);
      sums[v] = AddDots(AddDots(sums[v], even, Words(codes & 255)), odd, Words(codes >> 8));
    }
  }
  const uint32_t row_sum = SumOfWords(row_sums);
  RELAX_BLAS_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Words zero = Read<Words>(zeros + v * kLanes) + (flip & 128);
    Write(output + v * kLanes, Read<Words>(output + v * kLanes) + sums[v] - zero * row_sum);
  }
}

void Interleave(const uint8_t* codes, int64_t pitch, int64_t lines, void* panel) {
  for (uint32_t* to = static_cast<uint32_t*>(panel); lines--; codes += 4 * pitch) {
    RELAX_BLAS_UNROLL for (int column = 0; column < kPanelColumns; column += kLanes) {
      Words words{};
      RELAX_BLAS_UNROLL for (int i = 0; i < 4; ++i) {
        words |= Words(ReadBytes<false>(codes + i * pitch + column)) << 8 * i;
      }
      Write(to, words);
      to += kLanes;
    }
  }
}

}  // namespace

extern const IntegerKernels RELAX_BLAS_TABLE = {
    !kDotsBytes,
    kIsLeftUnsigned,
    RowsOf(Product::kIntegers),
    RunTiles<Product::kIntegers>,
    Stage,
    Prepare,
    Interleave,
    RowTerms,
    Dot,
    kDotsBytes ? nullptr : TransformPixels,
    kDotsBytes ? nullptr : TransformFilters,
    kDotsBytes ? nullptr : TransformProducts,
};

}  // namespace relax_blas::simd
