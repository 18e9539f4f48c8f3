// Interprets an expression a row at a time, so that each node is one vectorized loop.
#pragma once

#include "cblas/panels.h"
#include "cblas/vectors.h"
#include "core/expression.h"

namespace relax_blas {

// A node's values for one row. A constant, or a load that is broadcast, has only the first.
template <typename T>
struct RowValues {
  T* data;
  bool is_uniform;
};

// `x` holds input 0 and receives the result, unless it is null. `held` is input 1.
//
// `load(position, row)` reads the load at that position among the nodes, and returns whether it is
// uniform. `other(node, row)` computes what is not elementwise: `row` holds the node's first
// argument and receives its result.
template <typename T, typename Load, typename Other>
void Interpret(const Expression& expression, int64_t columns, T* x, const T* held, Load load,
               Other other) {
  if (expression.is_identity()) return;
  const int64_t pitch = std::max<int64_t>(columns, 1);
  T* scratch = Scratch<T>(kInterpreterSlot, expression.buffers * pitch);
  char* uniform = Scratch<char>(kInterpreterSlot, expression.buffers);
  auto values = [&](int position) {
    const int buffer = expression.nodes[position].buffer;
    T* data = buffer == 0 && x ? x : buffer == 1 ? const_cast<T*>(held) : scratch + buffer * pitch;
    return RowValues<T>{data, bool(uniform[buffer])};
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
      ApplyToRow<T>(node.op, row, columns, y.is_uniform ? nullptr : y.data, *y.data);
    } else if (node.op == Op::kSelect) {
      const RowValues<T> yes = values(node.args[1]), no = values(node.args[2]);
      SelectInRow<T>(row, columns, yes.data, !yes.is_uniform, no.data, !no.is_uniform);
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

template <typename T, typename Load>
void ApplyEpilogue(const Expression& epilogue, int64_t columns, T* x, const T* held, Load load) {
  Interpret(epilogue, columns, x, held, load, [](auto&&...) {});
}

}  // namespace relax_blas
