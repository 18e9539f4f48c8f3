// The runtime's copy of relax_blas/descriptions/operands.py, for the backends that interpret a
// description.
#pragma once

#include "core/backend.h"
#include "core/dtype.h"

namespace relax_blas {

struct Operand {
  int argument;
  DType dtype;
  std::vector<Size> strides;
  Size offset;

  const Size& row_stride() const { return strides[strides.size() - 2]; }
  const Size& column_stride() const { return strides.back(); }

  // The address of its first element.
  char* Start(const BoundCall& call) const {
    return call.buffers[argument].data + ByteCount(dtype, call(offset));
  }
};

RELAX_BLAS_EXPORT DType ParseDType(const std::string& name);
RELAX_BLAS_EXPORT Operand ParseOperand(const Json& json);
RELAX_BLAS_EXPORT std::optional<Operand> OptionalOperand(const Json& json, const char* key);

}  // namespace relax_blas
