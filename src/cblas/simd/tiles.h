// The micro-kernel: accumulates a tile of a `TileJob` in registers, and applies its steps there.
#pragma once

#include "cblas/simd/vector.h"

#define RELAX_BLAS_FOR_TILE                         \
  RELAX_BLAS_UNROLL for (int r = 0; r < kRows; ++r) \
      RELAX_BLAS_UNROLL for (int v = 0; v < kTileVectors; ++v)

namespace relax_blas::simd {
namespace {

enum class Product { kFloats, kIntegers, kDepthwise, kNone };

// Where a dot product takes several instructions, their operands leave room for fewer rows.
constexpr int RowsOf(Product product) {
  const bool is_short =
      product == Product::kIntegers && (kLanes == 8 || !kDotsBytes) && kLanes < 16;
  return is_short ? kTileRows * 2 / 3 : kTileRows;
}

template <int kRows>
struct Tile {
  const TileJob& job;
  const int64_t row, column;

  RELAX_BLAS_INLINE float* At(const Rows& rows, int r, int v) const {
    return rows.data + column + rows.offsets[row + r] + v * kLanes;
  }

  RELAX_BLAS_INLINE const char* Left(int r) const { return job.left + job.left_rows[row + r]; }

  // Where a vector of the tile lies from the start of a line of its first panel.
  RELAX_BLAS_INLINE int64_t InLine(int v) const {
    return v * kLanes / kPanelColumns * job.panels.stride + v * kLanes % kPanelColumns * 4;
  }

  // `add(sums, a, b)` gives the new sums from `kLines` words of a row and vectors of as many lines.
  template <int kLines, typename Vector, typename Add>
  RELAX_BLAS_INLINE void Accumulate(Vector (&x)[kRows][kTileVectors], int64_t number,
                                    Add add) const {
    const Prefetch& next = job.prefetch;
    const bool fetches = number < next.tiles;
    const char* ahead = fetches ? next.data + number * next.tile_step : job.panels.data;
    const int64_t ahead_step = fetches ? next.line_step : 0, line_step = job.panels.line_step;
    const char* left[kRows];
    RELAX_BLAS_UNROLL for (int r = 0; r < kRows; ++r) left[r] = Left(r);
    for (int64_t tap = 0; tap < job.tap_count; ++tap) {
      const char* line = job.panels.data + tap * job.panels.tap_step;
      int64_t at = job.taps[tap];
      const int64_t end = at + 4 * job.lines;
      auto multiply = [&](int64_t word) RELAX_BLAS_INLINED {
        Vector b[kTileVectors][kLines];
        RELAX_BLAS_UNROLL for (int i = 0; i < kLines; ++i, line += line_step) {
          RELAX_BLAS_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            b[v][i] = Read<Vector>(line + InLine(v));
            KeepInRegister(b[v][i]);
          }
        }
        RELAX_BLAS_FOR_TILE x[r][v] = add(x[r][v], left[r] + word, b[v]);
      };
      for (; at + 8 <= end; at += 8) {
        __builtin_prefetch(ahead, 0, 2);
        multiply(at);
        __builtin_prefetch(ahead + ahead_step, 0, 2);
        if (kLines == 1) multiply(at + 4);
        ahead += 2 * ahead_step;
      }
      if (kLines == 1 && at < end) multiply(at);
    }
  }

  RELAX_BLAS_INLINE void AccumulateIntegers(Words (&x)[kRows][kTileVectors], int64_t number) const {
    auto add = [](Words sums, const char* row, const Words* b) RELAX_BLAS_INLINED {
      auto a = [=](int i) RELAX_BLAS_INLINED { return Words{} + Read<uint32_t>(row + 4 * i); };
      sums = kDotsBytes ? AddDots(sums, a(0), b[0])
                        : AddDots(sums, Words(Shorts(a(0)) + Shorts(b[!kDotsBytes])),
                                  Words(Shorts(a(1)) + Shorts(b[0])));
      KeepInRegister(sums);
      return sums;
    };
    RELAX_BLAS_FOR_TILE x[r][v] = Words{};
    Accumulate<kDotsBytes ? 1 : 2>(x, number, add);
    if (!kDotsBytes && job.row_terms) {
      RELAX_BLAS_FOR_TILE x[r][v] -=
          Read<Words>(job.column_terms + v * kLanes) + job.row_terms[row + r];
    }
    if (job.initial.data) RELAX_BLAS_FOR_TILE x[r][v] += Read<Words>(At(job.initial, r, v));
  }

  RELAX_BLAS_INLINE void AccumulateByColumn(Floats (&x)[kRows][kTileVectors]) const {
    const char *left[kRows], *line = job.panels.data + column / kPanelColumns * job.panels.stride;
    RELAX_BLAS_UNROLL for (int r = 0; r < kRows; ++r) left[r] = Left(r) + 4 * column;
    for (int64_t tap = 0; tap < job.tap_count; ++tap, line += job.panels.tap_step) {
      const int64_t at = job.taps[tap];
      RELAX_BLAS_FOR_TILE x[r][v] += Read(left[r] + at + 4 * v * kLanes) * Read(line + InLine(v));
    }
  }

  RELAX_BLAS_INLINE void Finish(Floats (&x)[kRows][kTileVectors]) const {
    const Floats zero{}, one = Splat(1);
    for (const Step* step = job.steps; step != job.steps_end; ++step) {
      const Rows operand = job.operands[step->y];
#define RELAX_BLAS_STEP(code, result)                                         \
  case Step::code:                                                            \
    RELAX_BLAS_FOR_TILE {                                                     \
      [[maybe_unused]] const Floats a = x[r][v], y = Read(At(operand, r, v)); \
      x[r][v] = result;                                                       \
      KeepInRegister(x[r][v]);                                                \
    }                                                                         \
    break;
      switch (step->code) {
        RELAX_BLAS_STEP(kLoad, y)
        RELAX_BLAS_STEP(kAdd, a + y)
        RELAX_BLAS_STEP(kSubtract, a - y)
        RELAX_BLAS_STEP(kMultiply, a * y)
        RELAX_BLAS_STEP(kDivide, a / y)
        RELAX_BLAS_STEP(kMax, y != y ? y : AtLeast(a, y))
        RELAX_BLAS_STEP(kMin, y != y ? y : AtMost(a, y))
        RELAX_BLAS_STEP(kAtLeast, AtLeast(a, y))
        RELAX_BLAS_STEP(kAtMost, AtMost(a, y))
        RELAX_BLAS_STEP(kLess, a < y ? one : zero)
        RELAX_BLAS_STEP(kEqual, a == y ? one : zero)
        RELAX_BLAS_STEP(kSelect, a != zero ? y : Read(At(job.operands[step->z], r, v)))
        RELAX_BLAS_STEP(kRound, Round(a))
        case Step::kSave:
          Store(operand, x);
      }
#undef RELAX_BLAS_STEP
    }
    Store(job.output, x);
  }

  template <typename Vector>
  RELAX_BLAS_INLINE void Store(Rows rows, Vector (&x)[kRows][kTileVectors]) const {
    RELAX_BLAS_UNROLL for (int r = 0; r < kRows; ++r) {
      float* to = At(rows, r, 0);
      RELAX_BLAS_UNROLL for (int v = 0; v < kTileVectors; ++v) Write(to + v * kLanes, x[r][v]);
    }
  }

  // `number` counts the job's tiles.
  template <Product kProduct>
  RELAX_BLAS_INLINE void Compute([[maybe_unused]] int64_t number) const {
    Floats x[kRows][kTileVectors];
    if constexpr (kProduct == Product::kIntegers) {
      Words sums[kRows][kTileVectors];
      AccumulateIntegers(sums, number);
      if (job.keeps_integers) return Store(job.output, sums);
      RELAX_BLAS_FOR_TILE x[r][v] = ToFloats(Ints(sums[r][v]));
    } else if constexpr (kProduct == Product::kNone) {
      RELAX_BLAS_FOR_TILE x[r][v] = Read(At(job.initial, r, v));
    } else {
      RELAX_BLAS_FOR_TILE x[r][v] = Floats{};
      if constexpr (kProduct == Product::kDepthwise) {
        AccumulateByColumn(x);
      } else {
        Accumulate<1>(x, number, [](Floats sum, const char* a, const Floats* b) RELAX_BLAS_INLINED {
          return sum + Read<float>(a) * *b;
        });
        // Last, so that a long sum is one of short sums, which rounds less.
        if (job.initial.data) RELAX_BLAS_FOR_TILE x[r][v] += Read(At(job.initial, r, v));
      }
    }
    Finish(x);
  }
};

// Computes `count` rows of tiles from `row` on.
template <Product kProduct, int kRows>
[[gnu::noinline]] void ComputeTiles(const TileJob& job, int64_t row, int64_t count,
                                    int64_t number) {
  for (; count--; row += kRows, ++number) {
    for (int64_t column = 0; column < job.columns; column += kTileColumns) {
      Tile<kRows>{job, row, column}.template Compute<kProduct>(number);
    }
  }
}

// Without a product, the rest of a tile is as quick row by row.
template <Product kProduct, int kRows = RowsOf(kProduct)>
RELAX_BLAS_INLINE void ComputeRest(const TileJob& job, int64_t row, int64_t rows, int64_t number) {
  if constexpr (kProduct == Product::kNone || kProduct == Product::kDepthwise) {
    ComputeTiles<kProduct, 1>(job, row, rows, number);
  } else if (rows == kRows) {
    ComputeTiles<kProduct, kRows>(job, row, 1, number);
  } else if constexpr (kRows > 1) {
    ComputeRest<kProduct, kRows - 1>(job, row, rows, number);
  }
}

template <Product kProduct>
void RunTiles(const TileJob& job) {
  constexpr int kRows = RowsOf(kProduct);
  int64_t whole = job.rows / kRows, rest = job.rows % kRows;
  // Too few accumulators cannot hide the latency of a multiply-add, so the last two tiles share.
  const bool shares = kProduct == Product::kFloats && whole && rest && 2 * rest <= kRows;
  const int64_t first = shares ? (kRows + rest + 1) / 2 : 0;
  if (shares) --whole, rest += kRows - first;
  if (whole) ComputeTiles<kProduct, kRows>(job, 0, whole, 0);
  if (first) ComputeRest<kProduct>(job, whole * kRows, first, whole);
  if (rest) ComputeRest<kProduct>(job, job.rows - rest, rest, whole + shares);
}

}  // namespace
}  // namespace relax_blas::simd

#undef RELAX_BLAS_FOR_TILE
