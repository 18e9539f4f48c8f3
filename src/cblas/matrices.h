// Reads blocks of strided and quantized matrices as float or double.
#pragma once

#include <numeric>

#include "cblas/convert.h"
#include "cblas/scratch.h"
#include "core/gemm.h"

namespace relax_blas {

struct Strided {
  DType dtype;
  char* data;
  int64_t row_stride, column_stride;

  Strided From(int64_t offset) const {
    return {dtype, data + ByteCount(dtype, offset), row_stride, column_stride};
  }
  Strided From(int64_t row, int64_t column) const {
    return From(row * row_stride + column * column_stride);
  }
  Strided Transposed() const { return {dtype, data, column_stride, row_stride}; }
};

// Converts the first `rows` x `columns` of a matrix, into rows that are `pitch` apart.
template <typename T>
void LoadMatrix(const Strided& x, int64_t rows, int64_t columns, T* values, int64_t pitch) {
  const bool is_dense = x.row_stride == columns * x.column_stride && pitch == columns;
  if (rows == 1 || is_dense)
    return Load(x.dtype, x.data, 0, x.column_stride, rows * columns, values);
  if (columns == 1 && pitch == 1) return Load(x.dtype, x.data, 0, x.row_stride, rows, values);
  if constexpr (std::is_same_v<T, float>) {
    Scratch scratch;
    if (x.column_stride == 1) {
      const int64_t* offsets = scratch.Multiples(rows, x.row_stride);
      if (Simd().load(x.dtype, x.data, offsets, rows, columns, values, pitch)) return;
    } else if (x.row_stride == 1 && x.dtype == DType::kFloat32) {
      return Simd().transpose(x.data, x.column_stride, columns, rows, values, pitch);
    } else if (x.row_stride == 1) {
      constexpr int64_t kAtOnce = 16;
      float* lines = scratch.Take<float>(kAtOnce * rows);
      for (int64_t column = 0; column < columns; column += kAtOnce) {
        const int64_t count = std::min(kAtOnce, columns - column);
        LoadMatrix(x.From(0, column).Transposed(), count, rows, lines, rows);
        Simd().transpose(lines, rows, count, rows, values + column, pitch);
      }
      return;
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    Load(x.dtype, x.data, row * x.row_stride, x.column_stride, columns, values + row * pitch);
  }
}

// A `BlockScale` bound to a call. Its data is null if there is none.
struct BoundBlocks : Strided {
  int64_t rows = 1, columns = 1;
  bool swizzled = false;

  bool varies_along_k() const { return data && (column_stride || swizzled); }

  // One value for each of these rows and `groups`, which are `group` wide.
  template <typename T>
  T* Read(Range own_rows, Range groups, int64_t group, Scratch& scratch) const {
    if (!data) return nullptr;
    T* values = scratch.Take<T>(own_rows.count * groups.count);
    const bool is_plain = !swizzled && (columns == group || !column_stride);
    if (is_plain && rows == 1) {
      LoadMatrix(From(own_rows.start, groups.start), own_rows.count, groups.count, values,
                 groups.count);
      return values;
    }
    T* next = values;
    for (int64_t row = own_rows.start; row < own_rows.end(); ++row, next += groups.count) {
      if (row > own_rows.start && row % rows) {
        std::copy_n(next - groups.count, groups.count, next);
      } else if (is_plain) {
        LoadMatrix(From(row / rows, groups.start), 1, groups.count, next, 0);
      } else {
        for (int64_t i = 0; i < groups.count; ++i) {
          Load(dtype, data, Offset(row, (groups.start + i) * group / columns), 0, 1, next + i);
        }
      }
    }
    return values;
  }

  int64_t Offset(int64_t row, int64_t block) const {
    if (!swizzled) return row / rows * row_stride + block * column_stride;
    return row / 128 * row_stride + block / 4 * column_stride + row % 32 * 16 + row % 128 / 32 * 4 +
           block % 4;
  }
};

// A `Matrix` bound to a call and to an index of the batch. Its columns run along K.
struct BoundMatrix : Strided {
  double origin = 0;
  BoundBlocks scale{}, zero{}, shift{};

  // The `group` of a matrix with at most one block in a row.
  static constexpr int64_t kWholeRow = int64_t{1} << 40;

  bool is_plain() const { return origin == 0 && !scale.data && !zero.data && !shift.data; }

  // How many neighbours along K share their scale, zero point and shift.
  int64_t group() const {
    int64_t width = 0;
    for (const BoundBlocks* each : {&scale, &zero, &shift}) {
      if (each->varies_along_k()) width = std::gcd(width, each->columns);
    }
    return width ? width : kWholeRow;
  }

  // The zero points with the origin, or null if there is neither.
  template <typename T>
  T* ReadZeros(Range rows, Range groups, int64_t width, Scratch& scratch) const {
    T* zeros = zero.Read<T>(rows, groups, width, scratch);
    if (origin == 0) return zeros;
    const int64_t count = rows.count * groups.count;
    if (!zeros) return scratch.Filled<T>(count, origin);
    for (int64_t i = 0; i < count; ++i) zeros[i] += static_cast<T>(origin);
    return zeros;
  }

  // Dequantizes a block, into rows that are `pitch` apart.
  template <typename T>
  void Read(Range rows, Range inner, T* values, int64_t pitch) const {
    if (inner.count == 0) return;
    LoadMatrix(From(rows.start, inner.start), rows.count, inner.count, values, pitch);
    if (is_plain()) return;
    Scratch scratch;
    const int64_t width = group(), skipped = inner.start % width;
    const Range groups{inner.start / width, CeilDiv(skipped + inner.count, width)};
    const T* factors[] = {ReadZeros<T>(rows, groups, width, scratch),
                          scale.Read<T>(rows, groups, width, scratch),
                          shift.Read<T>(rows, groups, width, scratch)};
    auto& [zeros, scales, shifts] = factors;
    for (int64_t row = 0; row < rows.count; ++row, values += pitch) {
      if constexpr (std::is_same_v<T, float>) {
        Simd().dequantize(values, inner.count, width - skipped, width, zeros, scales, shifts);
      } else {
        for (int64_t i = 0; i < inner.count; ++i) {
          const int64_t at = (skipped + i) / width;
          values[i] = (values[i] - (zeros ? zeros[at] : 0)) * (scales ? scales[at] : 1);
          if (shifts) values[i] += shifts[at];
        }
      }
      for (const T*& each : factors) each = each ? each + groups.count : nullptr;
    }
  }
};

// `address(operand)` gives an operand's first element in this index of the batch.
template <typename Address>
BoundMatrix BindMatrix(const Matrix& matrix, const BoundCall& call, Address address) {
  auto strided = [&](const Operand& x) {
    return Strided{x.dtype, address(x), call(x.row_stride()), call(x.column_stride())};
  };
  auto blocks = [&](const std::optional<BlockScale>& x) {
    return x ? BoundBlocks{strided(x->operand), x->rows, x->columns, x->swizzled} : BoundBlocks{};
  };
  return {strided(matrix.operand), matrix.origin, blocks(matrix.scale), blocks(matrix.zero),
          blocks(matrix.shift)};
}

// The right operand of a GEMM or a convolution. It has a row for each of the result's `n` columns.
// K runs over the taps, and within each over `channels`.
struct Weights {
  BoundMatrix matrix;
  int64_t n, channels;
  // Whether its data is already in panels, as relax_blas/descriptions/panels.py lays them out.
  bool is_packed = false;
  int64_t taps = 1;
  // Where each tap starts in the matrix. A GEMM needs none.
  const int64_t* tap_offsets = nullptr;
  bool has_reduced_range = false;

  const simd::IntegerKernels& integers() const { return IntegerSimd(has_reduced_range); }

  BoundMatrix AtTap(int64_t tap) const {
    BoundMatrix moved = matrix;
    if (tap_offsets) moved.data = matrix.From(tap_offsets[tap]).data;
    return moved;
  }
};

}  // namespace relax_blas
