// What a backend's shared library implements, and what it is given.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/signature.h"

namespace relax_blas {

// One offloaded function, as stored in a module.
struct Function : JsonRecord {
  int format;  // The payload's version.
  std::vector<std::string> binaries;
  std::string symbol = json.Get<std::string>("symbol");
  std::string backend = json.Get<std::string>("backend");
  std::string kind = json.Get<std::string>("kind");
  Signature signature{json.Get<Json>("signature")};
  // What error messages call each argument. Format 1 has none.
  std::vector<std::string> roles = json.Get("roles", std::vector<std::string>());
  // The names of the last inputs, which the module supplies from host memory, not the caller.
  std::vector<std::string> constants = json.List<std::string>("constants");
  // Only the backend reads these: the rest of the description, and its compile-time decisions.
  Json operation = json.Get<Json>("operation"), plan = json.Get<Json>("plan");

  int first_constant() const { return signature.input_count - static_cast<int>(constants.size()); }
};

struct Buffer {
  char* data;
  int64_t bytes;  // From the first element to the end of the last.
};

// A call's checked arguments, and the values of its symbols. At least one output is not empty.
struct BoundCall {
  DLDevice device;
  std::vector<int64_t> symbols;
  std::vector<Buffer> buffers;

  // Evaluates a size for this call.
  int64_t operator()(const Size& size) const {
    int64_t value = size.factor;
    for (int symbol : size.symbols) value *= symbols[symbol];
    return value;
  }
};

class Kernel {
 public:
  virtual ~Kernel() = default;
  // May be called from several threads at once.
  virtual void Run(BoundCall& call) = 0;
};

}  // namespace relax_blas

// The entry point of each backend library. `function` outlives the kernel.
extern "C" RELAX_BLAS_EXPORT relax_blas::Kernel* RelaxBlasCreateKernel(
    const relax_blas::Function& function);
