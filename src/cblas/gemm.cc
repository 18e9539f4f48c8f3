// GEMMs of any dtype and scaling on OpenBLAS, by dequantizing each panel to float or double.
#include "core/gemm.h"

#include <climits>
#include <functional>

#include "cblas/convert.h"
#include "cblas/groups.h"
#include "cblas/interpreter.h"
#include "cblas/kernels.h"
#include "cblas/panels.h"

namespace relax_blas {
namespace {

// A panel's side: large enough to amortize the conversion, and small enough to bound the memory.
constexpr int64_t kPanel = 1024;
// The step along K where A has few rows.
constexpr int64_t kLongestRow = 4096;
// OpenBLAS takes sizes as ints.
constexpr int64_t kLongestSide = 1 << 30;

// A stride known at compile time lets the compiler vectorize.
using UnitStride = std::integral_constant<int64_t, 1>;

// T is the type that OpenBLAS computes in.
template <typename T>
class GemmRunner {
 public:
  GemmRunner(const Gemm& gemm, const BoundCall& call)
      : gemm_(gemm), call_(call), loop_(gemm, call, /*stride_longest_axis=*/false) {}

  void Run() {
    const int64_t m = call_(gemm_.m);
    const std::optional<ExpertGroups> groups =
        gemm_.routing ? std::optional(ExpertGroups(gemm_, call_)) : std::nullopt;
    order_ = groups ? groups->order() : nullptr;
    const Product* held = nullptr;
    for (const Product& product : gemm_.products) {
      if (const int64_t n = product.output ? call_(product.n) : 0) {
        const bool in_place =
            !held && IsNative(gemm_.a) && IsNative(product.b) && AccumulatesInOutput(product);
        auto fill = [&](const auto& tiling) {
          auto compute = [&](int64_t index) {
            GemmRunner(*this).Fill(tiling[index], product, held, in_place);
          };
          ParallelFor(tiling.count(), tiling.threads(), std::cref(compute));
        };
        const int64_t k = call_(gemm_.k);
        groups ? fill(GroupTiling(*groups, n, k, kPanel))
               : fill(Tiling(loop_.count(), m, n, k, in_place ? kLongestSide : kPanel));
      }
      held = product.output ? nullptr : &product;
    }
  }

 private:
  static constexpr DType kDType = sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;

  enum Slot { kA, kB, kResult, kHeld, kOperand };

  bool IsRouted(const Matrix& matrix) const { return order_ && &matrix == &gemm_.a; }

  // With experts, a tile's rows count in sorted order. These map them to the output's and to A's.
  int64_t Row(int64_t sorted_row) const { return order_ ? order_[sorted_row] : sorted_row; }
  int64_t RowOf(const Matrix& matrix, int64_t sorted_row) const {
    return IsRouted(matrix) ? order_[sorted_row] / gemm_.routing->repeats : sorted_row;
  }

  // Whether OpenBLAS can read the matrix where it lies.
  bool IsNative(const Matrix& matrix) const {
    const Operand& operand = matrix.operand;
    return operand.dtype == kDType && !matrix.scale && !IsRouted(matrix) &&
           call_(operand.row_stride()) < INT_MAX && call_(operand.column_stride()) < INT_MAX;
  }

  // Whether the output can hold the accumulators until the epilogue is applied to them.
  bool AccumulatesInOutput(const Product& product) const {
    const Operand& output = *product.output;
    auto reads_output = [&](const Operand& x) { return x.argument == output.argument; };
    const int64_t n = call_(product.n);
    return output.dtype == kDType && n < INT_MAX && call_(output.row_stride()) == n &&
           !product.epilogue.AnyOperand(reads_output);
  }

  void Fill(const Tile& tile, const Product& product, const Product* held, bool in_place) {
    const Range rows = tile.rows, columns = tile.columns;
    batch_ = tile.batch;
    const int64_t leading = call_(product.output->row_stride()), area = rows.count * columns.count;
    char* output = loop_.Address(*product.output, batch_);
    T* gate = held ? Scratch<T>(kHeld, area) : nullptr;
    if (held) Compute(*held, rows, columns, gate, columns.count, nullptr);
    T* result = in_place ? reinterpret_cast<T*>(output) + rows.start * leading + columns.start
                         : Scratch<T>(kResult, area);
    Compute(product, rows, columns, result, in_place ? leading : columns.count, gate);
    for (int64_t row = 0; !in_place && row < rows.count; ++row) {
      Store(product.output->dtype, output, Row(rows.start + row) * leading + columns.start,
            columns.count, result + row * columns.count);
    }
  }

  void Compute(const Product& product, Range rows, Range columns, T* result, int64_t leading,
               const T* gate) {
    const int64_t k = call_(gemm_.k);
    const int64_t step = IsNative(gemm_.a) && IsNative(product.b) ? INT_MAX : kPanel;
    const bool has_few_rows = sizeof(T) == 4 && rows.count <= kFewRows && gemm_.a.k_major();
    for (int64_t row = 0; (k == 0 || has_few_rows) && row < rows.count; ++row) {
      std::fill_n(result + row * leading, columns.count, T(0));
    }
    const int64_t depth = has_few_rows ? kLongestRow : step;
    for (int64_t start = 0; start < k; start += depth) {
      const Range inner{start, std::min(depth, k - start)};
      const Panel<T> a = LoadPanel(gemm_.a, rows, inner, kA);
      if (has_few_rows) {
        if constexpr (sizeof(T) == 4)
          AddWithoutPacking(a, rows.count, product.b, columns, inner, result, leading);
      } else {
        Multiply(a, LoadPanel(product.b, columns, inner, kB), rows.count, columns.count,
                 inner.count, start > 0, result, leading);
      }
    }
    for (int64_t row = 0; row < rows.count; ++row) {
      auto load = [&](int position, T* values) {
        const Operand& operand = *product.epilogue.nodes[position].operand;
        const int64_t stride = call_(operand.column_stride());
        Load(operand.dtype, loop_.Address(operand, batch_),
             Row(rows.start + row) * call_(operand.row_stride()) + columns.start * stride, stride,
             stride ? columns.count : 1, values);
        return stride == 0;
      };
      ApplyEpilogue(product.epilogue, columns.count, result + row * leading,
                    gate ? gate + row * columns.count : nullptr, load);
    }
  }

  // A float B is read in sorted_row. A quantized one is dequantized a few rows at a time, in the
  // cache.
  void AddWithoutPacking(Panel<T> a, int64_t m, const Matrix& b, Range columns, Range inner,
                         T* result, int64_t leading) {
    const Operand& operand = b.operand;
    if (!b.scale && !b.zero && !b.shift && b.origin == 0 && operand.dtype <= DType::kFloat32) {
      const int64_t by_row = call_(operand.row_stride()), by_k = call_(operand.column_stride());
      return WithFloats(operand.dtype, loop_.Address(operand, batch_), [&](const auto* elements) {
        using Element = std::decay_t<decltype(*elements)>;
        const Panel<Element> panel{elements + columns.start * by_row + inner.start * by_k,
                                   b.k_major() ? by_row : by_k, b.k_major()};
        AddFewRows(a, panel, m, columns.count, inner.count, result, leading);
      });
    }
    const int64_t height = b.k_major() ? 4 : 64;
    for (int64_t i = 0; i < columns.count; i += height) {
      const Range few{columns.start + i, std::min(height, columns.count - i)};
      AddFewRows(a, LoadPanel(b, few, inner, kB), m, few.count, inner.count, result + i, leading);
    }
  }

  // A panel of the matrix as T: the matrix itself if it is native, else a dequantized copy.
  Panel<T> LoadPanel(const Matrix& matrix, Range rows, Range inner, Slot slot) {
    const Operand& operand = matrix.operand;
    const int64_t row_stride = call_(operand.row_stride()),
                  k_stride = call_(operand.column_stride());
    const int64_t first = rows.start * row_stride + inner.start * k_stride;
    char* source = loop_.Address(operand, batch_);
    const bool k_major = matrix.k_major();
    const int64_t leading = k_major ? row_stride : k_stride;
    if (IsNative(matrix)) return {reinterpret_cast<T*>(source) + first, leading, k_major};

    const int64_t lines = k_major ? rows.count : inner.count;
    const int64_t length = k_major ? inner.count : rows.count;
    T* panel = Scratch<T>(slot, lines * length);
    for (int64_t line = 0; line < lines; ++line) {
      const int64_t start = k_major ? RowOf(matrix, rows.start + line) * leading + inner.start
                                    : first + line * leading;
      Load(operand.dtype, source, start, 1, length, panel + line * length);
      // At once, while the row is in the nearest cache.
      if (k_major)
        Dequantize(matrix, rows.start + line, inner, panel + line * length, UnitStride());
    }
    for (int64_t row = 0; !k_major && row < rows.count; ++row) {
      Dequantize(matrix, rows.start + row, inner, panel + row, length);
    }
    return {panel, length, k_major};
  }

  template <typename Stride>
  void Dequantize(const Matrix& matrix, int64_t sorted_row, Range inner, T* values, Stride stride) {
    const T origin = matrix.origin;
    const int64_t row = RowOf(matrix, sorted_row);
    for (int64_t i = 0; origin != 0 && i < inner.count; ++i) values[i * stride] -= origin;
    if (matrix.zero) ByBlock(*matrix.zero, row, inner, values, stride, std::minus<T>());
    if (matrix.scale) ByBlock(*matrix.scale, row, inner, values, stride, std::multiplies<T>());
    if (matrix.shift) ByBlock(*matrix.shift, row, inner, values, stride, std::plus<T>());
  }

  // Applies the scale, zero point or shift of each block to the values of one row.
  template <typename Stride, typename Combine>
  RELAX_BLAS_FOR_EACH_CPU void ByBlock(const BlockScale& scale, int64_t row, Range inner, T* values,
                                       Stride stride, Combine combine) {
    const int64_t row_stride = call_(scale.operand.row_stride());
    const int64_t k_stride = call_(scale.operand.column_stride());
    char* source = loop_.Address(scale.operand, batch_);
    const int64_t first = inner.start / scale.columns;
    const int64_t count = (inner.start + inner.count - 1) / scale.columns + 1 - first;
    T* factors = Scratch<T>(kOperand, count);
    if (scale.swizzled) {
      for (int64_t block = first; block < first + count; ++block) {
        const int64_t offset = row / 128 * row_stride + block / 4 * k_stride + row % 32 * 16 +
                               row % 128 / 32 * 4 + block % 4;
        Load(scale.operand.dtype, source, offset, 0, 1, factors + block - first);
      }
    } else {
      Load(scale.operand.dtype, source, row / scale.rows * row_stride + first * k_stride, k_stride,
           count, factors);
    }
    for (int64_t block = 0, i = 0; block < count; ++block) {
      const int64_t end = std::min(inner.count, (first + block + 1) * scale.columns - inner.start);
      const T factor = factors[block];
      for (; i < end; ++i) values[i * stride] = combine(values[i * stride], factor);
    }
  }

  const Gemm& gemm_;
  const BoundCall& call_;
  const BatchLoop loop_;
  const int64_t* order_ = nullptr;
  int64_t batch_ = 0;
};

class CblasGemm final : public Kernel {
 public:
  explicit CblasGemm(const Function& function) : gemm_(ParseGemm(function)) {}

  void Run(BoundCall& call) final {
    // int32 accumulation is exact in double.
    if (gemm_.accumulator == DType::kFloat32) {
      GemmRunner<float>(gemm_, call).Run();
    } else {
      GemmRunner<double>(gemm_, call).Run();
    }
  }

 private:
  const Gemm gemm_;
};

}  // namespace

Kernel* CreateCblasGemm(const Function& function) { return new CblasGemm(function); }

}  // namespace relax_blas
