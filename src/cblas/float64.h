// Products in double, on OpenBLAS, with an interpreted epilogue.
#pragma once

#include <cblas.h>

#include <climits>

#include "cblas/epilogue.h"
#include "cblas/interpreter.h"

namespace relax_blas {

// The longest side of a block: enough to amortize OpenBLAS's packing, and a bound on the memory.
constexpr int64_t kDoubleBlock = 512;

// A block of a matrix as OpenBLAS can read it: where it lies, or else converted into `buffer`.
inline Strided AsDoubles(const BoundMatrix& x, Range rows, Range inner, double* buffer) {
  const bool is_k_major = x.column_stride == 1 && x.row_stride >= inner.count;
  const bool is_native = x.dtype == DType::kFloat64 && x.is_plain() &&
                         std::max(x.row_stride, x.column_stride) < INT_MAX &&
                         (is_k_major || (x.row_stride == 1 && x.column_stride > rows.count));
  if (is_native) return x.From(rows.start, inner.start);
  x.Read(rows, inner, buffer, inner.count);
  return {DType::kFloat64, reinterpret_cast<char*>(buffer), inner.count, 1};
}

// result = left @ b.T. `left(tap, channels, buffer)` gives a block of the rows, as `AsDoubles`
// does.
template <typename ReadLeft>
void MultiplyInDouble(const Weights& b, int64_t rows, Range columns, ReadLeft left,
                      double* result) {
  Scratch scratch;
  const Cut blocks = Cut::Evenly(b.channels, kDoubleBlock);
  double* buffers[] = {scratch.Take<double>(rows * blocks.length),
                       scratch.Take<double>(columns.count * blocks.length)};
  auto leading = [](const Strided& x) {
    return x.column_stride == 1 ? x.row_stride : x.column_stride;
  };
  std::fill_n(result, rows * columns.count, 0.0);
  for (int64_t tap = 0; tap < b.taps; ++tap) {
    for (int64_t i = 0; i < blocks.count(); ++i) {
      const Strided x = left(tap, blocks[i], buffers[0]);
      const Strided y = AsDoubles(b.AtTap(tap), columns, blocks[i], buffers[1]);
      scipy_cblas_dgemm(CblasRowMajor, x.column_stride == 1 ? CblasNoTrans : CblasTrans,
                        y.column_stride == 1 ? CblasTrans : CblasNoTrans, rows, columns.count,
                        blocks[i].count, 1, reinterpret_cast<double*>(x.data), leading(x),
                        reinterpret_cast<double*>(y.data), leading(y), 1, result, columns.count);
    }
  }
}

// Applies the epilogue to `values`, and stores them unless `output` is null. `locate` is as for
// `Epilogue::Bind`.
template <typename Locate>
void FinishInDouble(const Expression& epilogue, int64_t rows, Range columns, double* values,
                    const double* held, const Operand* output, Locate locate) {
  Scratch scratch;
  Access* loads = scratch.Take<Access>(epilogue.nodes.size());
  for (size_t i = 0; i < epilogue.nodes.size(); ++i) {
    const std::optional<Operand>& operand = epilogue.nodes[i].operand;
    if (operand) loads[i] = locate(*operand, scratch.Take<int64_t>(rows));
  }
  const Access to = output ? locate(*output, scratch.Take<int64_t>(rows)) : Access{};
  for (int64_t row = 0; row < rows; ++row) {
    auto start = [&](const Access& x) { return x.offsets[row] + columns.start * x.column_stride; };
    auto load = [&](int position, double* loaded) {
      const Access& x = loads[position];
      Load(x.dtype, x.data, start(x), x.column_stride, x.column_stride ? columns.count : 1, loaded);
      return RowValues<double>{loaded, x.column_stride == 0};
    };
    double* x = values + row * columns.count;
    Interpret(epilogue, columns.count, x, held ? held + row * columns.count : nullptr, load,
              [](auto&&...) { return RowValues<double>{}; });
    if (output) Store(to.dtype, to.data, start(to), columns.count, x, to.column_stride);
  }
}

}  // namespace relax_blas
