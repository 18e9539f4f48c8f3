// Interprets an expression a row at a time, so that each node is one vectorized loop.
#pragma once

#include "cblas/convert.h"
#include "cblas/scratch.h"
#include "core/expression.h"

namespace relax_blas {

// A node's values for one row. A constant, or a load that is broadcast, has only the first.
template <typename T>
struct RowValues {
  T* data;
  bool is_uniform;

  T operator[](int64_t column) const { return data[is_uniform ? 0 : column]; }
};

// A bool is 0 or 1.
inline double ApplyInDouble(Op op, double x, double y) {
  if (op == Op::kAbs) return std::fabs(x);
  if (op == Op::kRound) return std::nearbyint(x);
  if (op == Op::kExp) return std::exp(x);
  if (op == Op::kLog) return std::log(x);
  if (op == Op::kLog1p) return std::log1p(x);
  if (op == Op::kTanh) return std::tanh(x);
  if (op == Op::kErf) return std::erf(x);
  if (op == Op::kSigmoid) return 1 / (1 + std::exp(-x));
  if (op == Op::kSqrt) return std::sqrt(x);
  if (op == Op::kRsqrt) return 1 / std::sqrt(x);
  if (op == Op::kLess) return x < y;
  if (op == Op::kEqual) return x == y;
  if (op == Op::kAnd) return x * y;
  if (op == Op::kOr) return std::max(x, y);
  if (op == Op::kNot) return 1 - x;
  return ApplyElementwise(op, x, y);
}

inline void ApplyToRow(Op op, float* x, int64_t count, RowValues<float> y) {
  Simd().apply(op, x, count, y.data, !y.is_uniform);
}

inline void ApplyToRow(Op op, double* x, int64_t count, RowValues<double> y) {
  for (int64_t i = 0; i < count; ++i) x[i] = ApplyInDouble(op, x[i], y[i]);
}

inline void SelectInRow(float* x, int64_t count, RowValues<float> yes, RowValues<float> no) {
  Simd().select(x, count, yes.data, !yes.is_uniform, no.data, !no.is_uniform);
}

inline void SelectInRow(double* x, int64_t count, RowValues<double> yes, RowValues<double> no) {
  for (int64_t i = 0; i < count; ++i) x[i] = x[i] != 0 ? yes[i] : no[i];
}

// `x` holds input 0 and receives the result, unless it is null. `held` is input 1. Rows of floats
// must be padded to whole vectors.
//
// `load(position, row)` reads the load at that position among the nodes, and returns whether it is
// uniform. `other(node, row)` computes what is not elementwise: `row` holds the node's first
// argument and receives its result.
template <typename T, typename Load, typename Other>
void Interpret(const Expression& expression, int64_t columns, T* x, const T* held, Load load,
               Other other) {
  if (expression.is_identity()) return;
  Scratch scratch;
  const int64_t pitch = Padded(std::max<int64_t>(columns, 1));
  T* rows = scratch.Take<T>(expression.buffers * pitch);
  bool* uniform = scratch.Filled(expression.buffers, false);
  auto values = [&](int position) {
    const int buffer = expression.nodes[position].buffer;
    T* data = buffer == 0 && x ? x : buffer == 1 ? const_cast<T*>(held) : rows + buffer * pitch;
    return RowValues<T>{data, uniform[buffer]};
  };
  auto spread = [&](RowValues<T> from, T* row) {
    if (from.is_uniform) {
      std::fill_n(row, columns, T(*from.data));
    } else if (from.data != row) {
      std::copy_n(from.data, columns, row);
    }
  };
  const int count = expression.nodes.size();
  for (int position = 0; position < count; ++position) {
    const Node& node = expression.nodes[position];
    T* row = values(position).data;
    bool is_uniform = false;
    if (!node.args.empty()) spread(values(node.args[0]), row);
    if (IsElementwise(node.op)) {
      const RowValues<T> y = node.args.size() > 1 ? values(node.args[1]) : RowValues<T>{row, true};
      ApplyToRow(node.op, row, columns, y);
    } else if (node.op == Op::kSelect) {
      SelectInRow(row, columns, values(node.args[1]), values(node.args[2]));
    } else if (node.op == Op::kCast) {
      RoundRow(node.dtype, row, columns);
    } else if (node.op == Op::kLoad) {
      is_uniform = load(position, row);
    } else if (node.op == Op::kConstant) {
      row[0] = node.value, is_uniform = true;
    } else if (node.op != Op::kInput) {
      other(node, row);
    }
    uniform[node.buffer] = is_uniform;
  }
  if (x) spread(values(count - 1), x);
}

}  // namespace relax_blas
