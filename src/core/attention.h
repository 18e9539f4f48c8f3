// The runtime's copy of relax_blas/descriptions/attention.py, which documents each field. Only the
// backends that interpret attention read it.
#pragma once

#include "core/expression.h"

namespace relax_blas {

struct Bound : JsonRecord {
  std::vector<Size> offset = json.Get("offset", std::vector<Size>());
  std::optional<Operand> positions = json.Optional<Operand>("positions");
  std::optional<Operand> key_positions = json.Optional<Operand>("key_positions");

  bool is_diagonal() const { return !positions && !key_positions; }

  int64_t Offset(const BoundCall& call) const {
    int64_t sum = 0;
    for (const Size& term : offset) sum += call(term);
    return sum;
  }
};

struct Flag : JsonRecord {
  Operand operand = json.Get<Operand>("operand");
  bool hides = json.Get("hides", false);
};

struct Mask : JsonRecord {
  std::vector<Bound> first = json.Get("first", std::vector<Bound>());
  std::vector<Bound> last = json.Get("last", std::vector<Bound>());
  std::vector<Flag> flags = json.Get("flags", std::vector<Flag>());
  std::optional<double> fill = json.Optional<double>("fill");
  bool replaces = json.Get("replaces", false);
};

struct Attention : JsonRecord {
  using NodeLists = std::vector<std::vector<Node>>;
  static std::vector<Expression> Expressions(const NodeLists& lists) {
    return {lists.begin(), lists.end()};
  }

  Size sequences = json.List<Size>("batch").at(0), heads = json.List<Size>("batch").at(1);
  Size queries = json.Get<Size>("m"), keys = json.Get<Size>("keys");
  int64_t group = json.Get<int64_t>("group");
  int64_t head_dim = json.Get<int64_t>("head_dim");
  int64_t value_head_dim = json.Get<int64_t>("value_head_dim");
  Operand query = json.Get<Operand>("query"), key = json.Get<Operand>("key");
  Operand value = json.Get<Operand>("value"), output = json.Get<Operand>("output");
  double scale = json.Get<double>("scale");
  std::optional<double> cap = json.Optional<double>("cap");
  std::vector<Expression> biases = Expressions(json.Get("biases", NodeLists()));
  Mask mask = json.Get("mask", Mask());
  std::optional<DType> rounding = json.Optional<DType>("rounding");
  std::optional<Operand> sinks = json.Optional<Operand>("sinks");
  bool zeroes_empty_rows = json.Get("zeroes_empty_rows", false);
  bool zeroes_nan_rows = json.Get("zeroes_nan_rows", false);
  std::vector<int64_t> splits = json.Get("splits", std::vector<int64_t>(4));
};

}  // namespace relax_blas
