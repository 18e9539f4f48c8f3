#include "core/expression.h"

namespace relax_blas {
namespace {

Node ParseNode(const Json& json) {
  Node node{ParseOp(json.Get<std::string>("op")),
            {},
            OptionalOperand(json, "operand"),
            json.Get("value", 0.0),
            std::nullopt,
            ParseDType(json.Get<std::string>("dtype", "float32")),
            0};
  for (const ffi::Any& arg : json.Get("args", ffi::json::Array())) {
    node.args.push_back(arg.cast<int>());
  }
  if (json.Has("pairing")) {
    const Json pairing(json.At("pairing"));
    const ffi::json::Array signs = pairing.List("signs");
    node.pairing = {pairing.Get<int64_t>("width"),
                    pairing.Get<bool>("interleaved"),
                    {signs[0].cast<float>(), signs[1].cast<float>()}};
  }
  return node;
}

// Linear scan. Input 1 is read-only, so its buffer is never handed on.
int AssignBuffers(std::vector<Node>& nodes) {
  std::vector<size_t> last_use(nodes.size());
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (int arg : nodes[index].args) last_use.at(arg) = index;
  }
  int count = Expression::kInputs;
  std::vector<int> free;
  for (size_t index = 0; index < nodes.size(); ++index) {
    Node& node = nodes[index];
    auto dies = [&](int arg) { return last_use[arg] == index && nodes[arg].buffer != 1; };
    if (node.op == Op::kInput) {
      node.buffer = static_cast<int>(node.value);
    } else if (!node.args.empty() && dies(node.args[0])) {
      node.buffer = nodes[node.args[0]].buffer;
    } else if (free.empty()) {
      node.buffer = count++;
    } else {
      node.buffer = free.back();
      free.pop_back();
    }
    for (int arg : node.args) {
      const int buffer = nodes[arg].buffer;
      const bool is_listed = std::find(free.begin(), free.end(), buffer) != free.end();
      if (dies(arg) && buffer != node.buffer && !is_listed) free.push_back(buffer);
    }
  }
  if (count > Expression::kMaxBuffers) {
    TVM_FFI_THROW(ValueError) << "an expression has too many values that are live at once";
  }
  return count;
}

}  // namespace

Op ParseOp(const std::string& name) {
#define NAME(Type, name) name,
  return ParseEnum<Op>(name, {RELAX_BLAS_ELEMENTWISE(NAME) RELAX_BLAS_OTHER_OPERATORS(NAME)});
#undef NAME
}

Expression ParseExpression(const ffi::json::Array& json) {
  Expression expression{};
  for (const ffi::Any& item : json) expression.nodes.push_back(ParseNode(Json(item)));
  expression.buffers = AssignBuffers(expression.nodes);
  return expression;
}

}  // namespace relax_blas
