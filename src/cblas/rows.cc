// Interprets a `Rows`, which relax_blas/descriptions/rows.py documents. Each row is upcast to
// float32, and its sums are taken in float64.
#include <utility>

#include "cblas/convert.h"
#include "cblas/interpreter.h"
#include "cblas/kernels.h"
#include "cblas/threads.h"

namespace relax_blas {
namespace rows {
namespace {

// Fewer elements are not worth another thread.
constexpr int64_t kElementsPerTask = 1 << 12;

struct Branch : JsonRecord {
  std::vector<Size> rows = json.List<Size>("rows");
  Expression expression{json.List<Node>("expression")};
};

void Softmax(float* x, int64_t count, bool is_safe) {
  if (is_safe && std::all_of(x, x + count, [](float value) { return value == -INFINITY; })) {
    return std::fill(x, x + count, 0);
  }
  // A NaN is not the maximum, but still propagates through the sum.
  const float factor = 1 / Simd().exp_and_sum(x, count, Simd().row_max(x, count));
  Simd().apply(Op::kMultiply, x, count, &factor, false);
}

void SwapPartners(float* x, const Pairing& pairing) {
  const float first_sign = pairing.signs[0], second_sign = pairing.signs[1];
  const int64_t half = pairing.width / 2;
  auto swap = [&](float& a, float& b) { b = second_sign * std::exchange(a, first_sign * b); };
  for (int64_t i = 0; pairing.interleaved && i < half; ++i) swap(x[2 * i], x[2 * i + 1]);
  for (int64_t i = 0; !pairing.interleaved && i < half; ++i) swap(x[i], x[i + half]);
}

// Computes the rows of a branch that one thread takes.
class RowInterpreter {
 public:
  RowInterpreter(const BoundCall& call, const Branch& branch, int64_t outer, int64_t inner)
      : call_(call), branch_(branch), outer_(outer), inner_(inner) {}

  void Run(int64_t row) {
    for (size_t axis = branch_.rows.size(); axis--;) {
      const int64_t size = call_(branch_.rows[axis]);
      index_[axis] = row % size, row /= size;
    }
    Interpret<float>(
        branch_.expression, outer_ * inner_, nullptr, nullptr,
        [&](int position, float* values) {
          Read(branch_.expression.nodes[position], values);
          return false;
        },
        [&](const Node& node, float* x) { Compute(node, x); });
  }

 private:
  void Compute(const Node& node, float* x) {
    const int64_t count = outer_ * inner_;
    switch (node.op) {
      case Op::kStore:
        return Write(*node.operand, x);
      case Op::kPartner:
        return SwapPartners(x, *node.pairing);
      case Op::kIsPaired:
        return std::fill(std::fill_n(x, node.pairing->width, 1), x + count, 0);
      case Op::kLayerNorm:
      case Op::kRmsNorm:
        return Simd().normalize(x, count, node.op == Op::kLayerNorm, node.value);
      default:
        return Softmax(x, count, node.op == Op::kSafeSoftmax);
    }
  }

  int64_t RowOffset(const Operand& operand) const {
    int64_t offset = 0;
    for (size_t axis = 0; axis < branch_.rows.size(); ++axis) {
      offset += index_[axis] * call_(operand.strides[axis]);
    }
    return offset;
  }

  void Read(const Node& load, float* values) const {
    const Operand& operand = *load.operand;
    int64_t outer = outer_, inner = inner_;
    if (load.pairing) {
      outer = 2, inner = load.pairing->width / 2;
      if (load.pairing->interleaved) std::swap(outer, inner);
    }
    const int64_t start = RowOffset(operand);
    const int64_t step = call_(operand.row_stride()), stride = call_(operand.column_stride());
    if (step == inner * stride) inner *= std::exchange(outer, 1);
    for (int64_t i = 0; i < outer; ++i) {
      Load(operand.dtype, operand.Start(call_), start + i * step, stride, inner,
           values + i * inner);
    }
  }

  void Write(const Operand& operand, const float* x) const {
    const int64_t start = RowOffset(operand), size = outer_ * inner_;
    const int64_t step = call_(operand.row_stride()), stride = call_(operand.column_stride());
    const int64_t run = step == inner_ * stride ? size : inner_;
    for (int64_t i = 0; i < size / run; ++i) {
      Store(operand.dtype, operand.Start(call_), start + i * step, run, x + i * run, stride);
    }
  }

  const BoundCall& call_;
  const Branch& branch_;
  const int64_t outer_, inner_;
  Scratch scratch_;
  int64_t* const index_ = scratch_.Take<int64_t>(branch_.rows.size());
};

class RowsKernel final : public Kernel {
 public:
  explicit RowsKernel(const Json& json)
      : columns_(json.List<Size>("columns")), branches_(json.List<Branch>("branches")) {}

  void Run(BoundCall& call) final {
    const int64_t outer = call(columns_.at(0)), inner = call(columns_.at(1));
    const int64_t per_task = std::max<int64_t>(1, kElementsPerTask / (outer * inner));
    for (const Branch& branch : branches_) {
      int64_t rows = 1;
      for (const Size& size : branch.rows) rows *= call(size);
      auto task = [&](int64_t index) {
        RowInterpreter interpreter(call, branch, outer, inner);
        const int64_t end = std::min(rows, (index + 1) * per_task);
        for (int64_t row = index * per_task; row < end; ++row) interpreter.Run(row);
      };
      ParallelFor(CeilDiv(rows, per_task), AllowedThreads(), task);
    }
  }

 private:
  const std::vector<Size> columns_;
  const std::vector<Branch> branches_;
};

}  // namespace
}  // namespace rows

Kernel* CreateCblasRows(const Function& function) {
  return new rows::RowsKernel(function.operation);
}

}  // namespace relax_blas
