// The runtime's copy of relax_blas/descriptions/attention.py, which documents each field. Only the
// backends that interpret attention read it.
#pragma once

#include "core/operand.h"

namespace relax_blas {

struct Bound {
  std::vector<Size> offset;
  std::optional<Operand> positions, key_positions;

  int64_t Offset(const BoundCall& call) const {
    int64_t sum = 0;
    for (const Size& term : offset) sum += call(term);
    return sum;
  }
};

struct Flag {
  Operand operand;
  bool hides;
};

struct Mask {
  std::vector<Bound> first, last;
  std::vector<Flag> flags;
  std::optional<double> fill;
  bool replaces = false;
};

struct Attention {
  Size sequences, heads, queries, keys;
  int64_t group, head_dim, value_head_dim;
  Operand query, key, value, output;
  double scale;
  std::optional<double> cap;
  std::vector<Operand> biases;
  Mask mask;
  std::optional<DType> rounding;
  std::optional<Operand> sinks;
  bool zeroes_empty_rows, zeroes_nan_rows;
};

RELAX_BLAS_EXPORT Attention ParseAttention(const Function& function);

}  // namespace relax_blas
