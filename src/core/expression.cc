#include "core/expression.h"

namespace relax_blas {

// Assigns buffers by linear scan, as for registers. Input 1 is read-only, so it is never reused.
Expression::Expression(std::vector<Node> parsed) : nodes(std::move(parsed)) {
  std::vector<size_t> last_use(nodes.size());
  for (size_t index = 0; index < nodes.size(); ++index) {
    for (int arg : nodes[index].args) last_use.at(arg) = index;
  }
  std::vector<int> free;
  for (size_t index = 0; index < nodes.size(); ++index) {
    Node& node = nodes[index];
    auto dies = [&](int arg) { return last_use[arg] == index && nodes[arg].buffer != 1; };
    if (node.op == Op::kInput) {
      node.buffer = static_cast<int>(node.value);
    } else if (!node.args.empty() && dies(node.args[0])) {
      node.buffer = nodes[node.args[0]].buffer;
    } else if (free.empty()) {
      node.buffer = buffers++;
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
}

}  // namespace relax_blas
