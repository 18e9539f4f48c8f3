// Interprets an expression a row at a time, so that each node is one vectorized loop.
#pragma once

#include "cblas/convert.h"
#include "cblas/scratch.h"
#include "core/expression.h"

namespace relax_blas {

// A node's values for one row. A constant, or a load that is broadcast, has only the first.
template <typename T>
struct RowValues {
  const T* data;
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

inline void ApplyToRow(Op op, const float* x, int64_t count, RowValues<float> y, float* result) {
  Simd().apply(op, x, count, y.data, !y.is_uniform, result);
}

inline void ApplyToRow(Op op, const double* x, int64_t count, RowValues<double> y, double* result) {
  for (int64_t i = 0; i < count; ++i) result[i] = ApplyInDouble(op, x[i], y[i]);
}

// x = op(x, y), for one number y.
inline void ApplyInPlace(Op op, float* x, int64_t count, float y) {
  Simd().apply(op, x, count, &y, false, x);
}

// Brings values into `row`, unless they are there.
template <typename T>
T* Spread(RowValues<T> from, int64_t count, T* row) {
  if (from.is_uniform) {
    std::fill_n(row, count, T(*from.data));
  } else if (from.data != row) {
    std::copy_n(from.data, count, row);
  }
  return row;
}

inline void SelectInRow(float* x, int64_t count, RowValues<float> yes, RowValues<float> no) {
  Simd().select(x, count, yes.data, !yes.is_uniform, no.data, !no.is_uniform);
}

inline void SelectInRow(double* x, int64_t count, RowValues<double> yes, RowValues<double> no) {
  for (int64_t i = 0; i < count; ++i) x[i] = x[i] != 0 ? yes[i] : no[i];
}

struct NoDestination {
  std::nullptr_t operator()(int) const { return nullptr; }
};

// `x` holds input 0 and receives the result, unless it is null. `held` is input 1. Rows of floats
// must be padded to whole vectors.
//
// `load(position, row)` gives the `RowValues` of the load at that position among the nodes.
// `other(node, earlier, row)` gives those of a node that is not elementwise, from those of the
// earlier nodes. Both put them in `row`, unless they lie in a tensor. `destination(position)` is
// where a store is about to put a node's result, if it can be computed there, and otherwise null.
template <typename T, typename Load, typename Other, typename Destination = NoDestination>
void Interpret(const Expression& expression, int64_t columns, T* x, const T* held, Load load,
               Other other, Destination destination = {}) {
  if (expression.is_identity()) return;
  Scratch scratch;
  const int64_t pitch = Padded(std::max<int64_t>(columns, 1));
  const int count = expression.nodes.size();
  T* rows = scratch.Take<T>(expression.buffers * pitch);
  RowValues<T>* values = scratch.Take<RowValues<T>>(count);
  for (int position = 0; position < count; ++position) {
    const Node& node = expression.nodes[position];
    T* row = destination(position);
    if (!row) row = node.buffer == 0 && x ? x : rows + node.buffer * pitch;
    auto argument = [&](int i) { return values[node.args[i]]; };
    values[position] = {row, node.op == Op::kConstant};
    if (IsElementwise(node.op)) {
      const T* first = argument(0).data;
      if (argument(0).is_uniform) first = Spread(argument(0), columns, row);
      const bool has_other = node.args.back() != node.args[0];
      ApplyToRow(node.op, first, columns, has_other ? argument(1) : RowValues<T>{first, false},
                 row);
    } else if (node.op == Op::kSelect) {
      SelectInRow(Spread(argument(0), columns, row), columns, argument(1), argument(2));
    } else if (node.op == Op::kCast) {
      RoundRow(node.dtype, Spread(argument(0), columns, row), columns);
    } else if (node.op == Op::kLoad) {
      values[position] = load(position, row);
    } else if (node.op == Op::kConstant) {
      row[0] = node.value;
    } else if (node.op == Op::kInput) {
      values[position].data = node.value ? held : x;
    } else {
      values[position] = other(node, values, row);
    }
  }
  if (x) Spread(values[count - 1], columns, x);
}

}  // namespace relax_blas
