// The runtime's copy of relax_blas/descriptions/expressions.py, which documents each operator.
#pragma once

#include "core/operand.h"
#include "core/operators.h"

namespace relax_blas {

template <>
inline Op FromJson(const ffi::Any& value) {
#define NAME(Type, name) name,
  return ParseEnum<Op>(value, {RELAX_BLAS_ELEMENTWISE(NAME) RELAX_BLAS_OTHER_OPERATORS(NAME)});
#undef NAME
}

struct Pairing : JsonRecord {
  int64_t width = json.Get<int64_t>("width");
  bool interleaved = json.Get<bool>("interleaved");
  std::vector<float> signs = json.List<float>("signs");
};

struct Node : JsonRecord {
  Op op = json.Get<Op>("op");
  std::vector<int> args = json.Get("args", std::vector<int>());  // Positions of earlier nodes.
  std::optional<Operand> operand = json.Optional<Operand>("operand");
  double value = json.Get("value", 0.0);
  std::optional<Pairing> pairing = json.Optional<Pairing>("pairing");
  DType dtype = json.Get("dtype", DType::kFloat32);
  // The interpreter's row buffer for its result: its first argument's, if this is the last use.
  int buffer = 0;
};

struct Expression {
  // Inputs 0 and 1 are in the buffers of those numbers.
  static constexpr int kInputs = 2;

  // One link of a chain: `op(value so far, other)`. An activation is its own `other`.
  struct Link {
    Op op;
    const Node& other;
  };

  RELAX_BLAS_EXPORT explicit Expression(std::vector<Node> parsed);

  std::vector<Node> nodes;  // The last is the result.
  int buffers = kInputs;

  bool is_identity() const { return nodes.size() == 1; }

  template <typename Predicate>
  bool AnyOperand(Predicate predicate) const {
    return std::any_of(nodes.begin(), nodes.end(),
                       [&](const Node& node) { return node.operand && predicate(*node.operand); });
  }

  // Valid only if the compiler has checked `Expr.is_chain`.
  std::vector<Link> Chain() const {
    std::vector<Link> links;
    for (const Node& node : nodes) {
      if (node.args.empty()) continue;
      links.push_back({node.op, node.args.size() > 1 ? nodes[node.args[1]] : node});
    }
    return links;
  }
};

}  // namespace relax_blas
