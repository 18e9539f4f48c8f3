// Format 2 has lists of steps where format 3 has expressions, and calls `head_dim` "depth".
//
// The nodes come out exactly as today's finders order them, since the keys of older tuning records
// are translated here too.
#include <tvm/ffi/reflection/registry.h>

#include "core/formats/upgrade.h"

namespace relax_blas::formats {
namespace {

using Array = ffi::json::Array;

// Removes a field, and returns it or null.
ffi::Any Take(Object& object, const char* key) {
  const ffi::Any value = object.Get(key).value_or(nullptr);
  object.erase(key);
  return value;
}

class Nodes {
 public:
  // Returns the new node's position. Fields that are null are left out.
  int Add(const ffi::Any& op, const Array& args, const Object& fields = {}) {
    Object node{{"op", op}};
    if (!args.empty()) node.Set("args", args);
    for (const auto& [key, value] : fields) {
      if (value != nullptr) node.Set(key, value);
    }
    list.push_back(node);
    return last();
  }

  int Load(const ffi::Any& operand, const ffi::Any& pairing = nullptr) {
    return Add("load", {}, {{"operand", operand}, {"pairing", pairing}});
  }

  // Chains the steps onto the last node. A step with both an operand and a constant takes their
  // sum.
  void AddSteps(const ffi::Any& steps) {
    for (const ffi::Any& item : steps == nullptr ? Array() : steps.cast<Array>()) {
      const Json step(item);
      const std::string op = step.Get<std::string>("op");
      const int x = last();
      if (op == "gate") Add("input", {}, {{"value", 1}});
      if (step.Has("operand")) Load(step.At("operand"));
      if (step.Has("constant")) Add("constant", {}, {{"value", step.At("constant")}});
      if (step.Has("operand") && step.Has("constant")) Add("add", {last() - 1, last()});
      Add(ffi::String(op == "gate" ? "multiply" : op), last() == x ? Array{x} : Array{x, last()});
    }
  }

  int last() const { return static_cast<int>(list.size()) - 1; }

  Array list;
};

Object WithEpilogue(Object owner) {
  Nodes nodes;
  nodes.Add("input", {}, {{"value", 0}});
  nodes.AddSteps(Take(owner, "epilogue"));
  owner.Set("epilogue", nodes.list);
  return owner;
}

bool SpansRow(const Json& pairing, const Array& columns) {
  const auto outer = columns[0].try_cast<int64_t>(), inner = columns[1].try_cast<int64_t>();
  return outer && inner && *outer * *inner == pairing.Get<int64_t>("width");
}

Object WithExpression(Object branch, const ffi::Any& norm, const ffi::Any& epsilon,
                      const Array& columns) {
  Nodes nodes;
  auto apply = [&](const ffi::Any& op, const char* key, const ffi::Any& value) {
    if (value != nullptr) nodes.Add(op, {nodes.last()}, {{key, value}});
  };
  Object pairing = Take(branch, "rotation").as<Object>().value_or(Object());
  const ffi::Any cos = Take(pairing, "cos"), sin = Take(pairing, "sin");
  const bool is_partial = cos != nullptr && !SpansRow(Json(pairing), columns);
  if (is_partial) nodes.Add("is_paired", {}, {{"pairing", pairing}, {"dtype", "bool"}});
  nodes.Load(Take(branch, "source"));
  nodes.AddSteps(Take(branch, "before"));
  apply("cast", "dtype", Take(branch, "rounding"));
  apply("store", "operand", Take(branch, "kept"));
  if (norm != nullptr) nodes.Add(norm, {nodes.last()}, {{"value", epsilon}});
  nodes.AddSteps(Take(branch, "after"));
  if (cos != nullptr) {
    const int x = nodes.last(), straight = nodes.Add("multiply", {x, nodes.Load(cos, pairing)});
    const int partner = nodes.Add("partner", {x}, {{"pairing", pairing}});
    nodes.Add("add", {straight, nodes.Add("multiply", {partner, nodes.Load(sin, pairing)})});
    if (is_partial) nodes.Add("select", {0, nodes.last(), x});
  }
  apply("store", "operand", Take(branch, "output"));
  branch.Set("expression", nodes.list);
  return branch;
}

template <typename Change>
void ChangeEach(Object& owner, const char* key, Change change) {
  Array changed;
  for (const Object& item : Json(owner).List<Object>(key)) changed.push_back(change(item));
  owner.Set(key, changed);
}

Object UpgradedOperation(const std::string& kind, Object operation) {
  if (kind == "conv") return WithEpilogue(operation);
  if (kind == "gemm") ChangeEach(operation, "products", WithEpilogue);
  if (kind == "attention") {
    operation.Set("head_dim", Take(operation, "depth"));
    operation.Set("value_head_dim", Take(operation, "value_depth"));
    if (Json(operation).Has("biases")) {
      ChangeEach(operation, "biases", [](const Object& operand) {
        Nodes nodes;
        nodes.Load(operand);
        return nodes.list;
      });
    }
  }
  if (kind == "rows") {
    const ffi::Any norm = Take(operation, "reduction"), epsilon = Take(operation, "epsilon");
    const Array columns = Json(operation).Get<Array>("columns");
    ChangeEach(operation, "branches",
               [&](Object branch) { return WithExpression(branch, norm, epsilon, columns); });
  }
  return operation;
}

}  // namespace

Object FromFormat2(Object header) {
  const Json json(header);
  header.Set("operation",
             UpgradedOperation(json.Get<std::string>("kind"), json.Get<Object>("operation")));
  return header;
}

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def(
      "relax_blas.upgrade_operation", [](const std::string& kind, const ffi::String& json) {
        return ffi::json::Stringify(UpgradedOperation(kind, ffi::json::Parse(json).cast<Object>()));
      });
}

}  // namespace relax_blas::formats
