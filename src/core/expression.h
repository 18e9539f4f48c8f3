// The runtime's copy of relax_blas/descriptions/expressions.py, which documents each operator.
#pragma once

#include "core/operand.h"
#include "core/operators.h"

namespace relax_blas {

struct Pairing {
  int64_t width;
  bool interleaved;
  float signs[2];
};

struct Node {
  Op op;
  std::vector<int> args;  // Positions of earlier nodes.
  std::optional<Operand> operand;
  double value;
  std::optional<Pairing> pairing;
  DType dtype;
  // Where an interpreter keeps its row. That is its first argument's, if nothing else reads that.
  int buffer;
};

struct Expression {
  // Inputs 0 and 1 are in the buffers of those numbers.
  static constexpr int kInputs = 2, kMaxBuffers = 64;

  // One link of a chain: `op(value so far, other)`. An activation is its own `other`.
  struct Link {
    Op op;
    const Node& other;
  };

  std::vector<Node> nodes;  // The last is the result.
  int buffers;

  bool is_identity() const { return nodes.size() == 1; }

  template <typename Predicate>
  bool AnyOperand(Predicate predicate) const {
    return std::any_of(nodes.begin(), nodes.end(),
                       [&](const Node& node) { return node.operand && predicate(*node.operand); });
  }

  // For an expression that the compiler found to be a chain.
  std::vector<Link> Chain() const {
    std::vector<Link> links;
    for (const Node& node : nodes) {
      if (node.args.empty()) continue;
      links.push_back({node.op, node.args.size() > 1 ? nodes[node.args[1]] : node});
    }
    return links;
  }
};

RELAX_BLAS_EXPORT Op ParseOp(const std::string& name);
RELAX_BLAS_EXPORT Expression ParseExpression(const ffi::json::Array& json);

}  // namespace relax_blas
