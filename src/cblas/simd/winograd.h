// The three transforms of Winograd's F(2x2, 3x3), on integers, where they are exact.
//
// A tile of 2 x 2 outputs is A'[(G g G') * (B' d B)]A for its 4 x 4 pixels d and a filter g. That
// takes 16 products for each channel instead of 36. G is doubled to make it whole, so the result is
// four times too large. The transformed operands are within 2295 of zero, and so fit in int16.
#pragma once

#include "cblas/simd/upcasting.h"

namespace relax_blas::simd {
namespace {

// Row `i` of B', times the four values `x(0)` to `x(3)`.
template <typename Get>
RELAX_BLAS_INLINE Shorts TimesB(int i, Get x) {
  return i == 0 ? x(0) - x(2) : i == 1 ? x(1) + x(2) : i == 2 ? x(2) - x(1) : x(1) - x(3);
}

// Row `i` of 2G, times three values.
template <typename Get>
RELAX_BLAS_INLINE Shorts TimesG(int i, Get x) {
  return i == 0 ? x(0) + x(0) : i == 3 ? x(2) + x(2) : x(0) + x(2) + (i == 1 ? x(1) : -x(1));
}

void TransformPixels(const char* pixels, int64_t row_step, int64_t pixel_bytes, char* to,
                     int64_t to_step) {
  for (int64_t at = 0; at < pixel_bytes; at += sizeof(Shorts)) {
    RELAX_BLAS_UNROLL for (int i = 0; i < 4; ++i) {
      Shorts row[4];
      RELAX_BLAS_UNROLL for (int j = 0; j < 4; ++j) {
        row[j] = TimesB(i, [&](int y) RELAX_BLAS_INLINED {
          return Read<Shorts>(pixels + y * row_step + j * pixel_bytes + at);
        });
      }
      RELAX_BLAS_UNROLL for (int j = 0; j < 4; ++j) {
        Write(to + (4 * i + j) * to_step + at, TimesB(j, [&](int x) { return row[x]; }));
      }
    }
  }
}

template <int kRow>
void TransformFilterRow(const FilterJob& given) {
  const FilterJob job = given;
  for (int column = 0; column < kPanelColumns; column += kLanes) {
    const Shorts zero = ReadZeros(job.zeros + column);
    Words terms[4] = {};
    for (int64_t line = 0; line < job.lines; ++line) {
      Shorts row[2][3];
      RELAX_BLAS_UNROLL for (int j = 0; j < 3; ++j) {
        Shorts taps[3][2];
        RELAX_BLAS_UNROLL for (int y = 0; y < 3; ++y) {
          const char* codes = job.taps[3 * y + j] + line * kLineBytes + 4 * column;
          Upcast(Read<Words>(codes), job.is_unsigned, zero, taps[y]);
        }
        RELAX_BLAS_UNROLL for (int half = 0; half < 2; ++half) {
          row[half][j] = TimesG(kRow, [&](int y) { return taps[y][half]; });
        }
      }
      RELAX_BLAS_UNROLL for (int j = 0; j < 4; ++j) {
        const Shorts even = TimesG(j, [&](int x) { return row[0][x]; });
        const Shorts odd = TimesG(j, [&](int x) { return row[1][x]; });
        char* to = job.panels + j * job.panel_step + 2 * line * kLineBytes + 4 * column;
        Write(to, even), Write(to + kLineBytes, odd);
        terms[j] = AddDots(terms[j], Words(even), Words(odd));
      }
    }
    RELAX_BLAS_UNROLL for (int j = 0; j < 4; ++j) {
      Write(job.column_terms + j * kTileColumns + column, terms[j]);
    }
  }
}

void TransformFilters(const FilterJob& job, int row) {
  constexpr void (*kRows[])(const FilterJob&) = {TransformFilterRow<0>, TransformFilterRow<1>,
                                                 TransformFilterRow<2>, TransformFilterRow<3>};
  kRows[row](job);
}

void TransformProducts(const uint32_t* products, int64_t tiles, int32_t* outputs) {
  const int64_t step = tiles * kTileColumns;
  for (; tiles--; products += kTileColumns, outputs += 4 * kTileColumns) {
    RELAX_BLAS_UNROLL for (int column = 0; column < kTileColumns; column += kLanes) {
      Words rows[2][4];
      RELAX_BLAS_UNROLL for (int j = 0; j < 4; ++j) {
        auto x = [&](int i) { return Read<Words>(products + (4 * i + j) * step + column); };
        rows[0][j] = x(0) + x(1) + x(2), rows[1][j] = x(1) - x(2) - x(3);
      }
      RELAX_BLAS_UNROLL for (int i = 0; i < 2; ++i) {
        const Words* x = rows[i];
        Write(outputs + 2 * i * kTileColumns + column, Ints(x[0] + x[1] + x[2]) >> 2);
        Write(outputs + (2 * i + 1) * kTileColumns + column, Ints(x[1] - x[2] - x[3]) >> 2);
      }
    }
  }
}

}  // namespace
}  // namespace relax_blas::simd
