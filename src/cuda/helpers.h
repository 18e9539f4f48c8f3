// Small kernels for what cuBLASLt leaves undone. Each covers a strided batch.
#pragma once

#include <cuda_runtime_api.h>

#include "core/export.h"
#include "core/operators.h"
#include "gpu/strided.h"

namespace relax_blas {

struct Extent {
  int64_t batch, rows, columns;
};

// An expression that is a chain, in the form of a kernel's parameter.
struct EpilogueProgram {
  static constexpr int kMaxLinks = 24;
  struct Link {
    Op op;
    float constant;
    Strided operand;  // Null for a constant.
  };
  int count;
  Link links[kMaxLinks];

  // `bind` makes a `Strided` of an operand.
  template <typename Chain, typename Bind>
  static EpilogueProgram Of(const Chain& chain, size_t first, Bind bind) {
    EpilogueProgram program{};
    for (size_t index = first; index < chain.size(); ++index) {
      const auto& other = chain[index].other;
      program.links[program.count++] = {chain[index].op, static_cast<float>(other.value),
                                        other.operand ? bind(*other.operand) : Strided{}};
    }
    return program;
  }
};

// destination = program(source), in float32. An empty program copies.
RELAX_BLAS_EXPORT cudaError_t LaunchEpilogue(Extent extent, Strided source,
                                             const EpilogueProgram& program, Strided destination,
                                             cudaStream_t stream);

// Multiplies K-major MXFP8 by its swizzled scales into dense bf16, which is exact.
cudaError_t LaunchDequantizeMx(Extent extent, Strided values, Strided scales, char* destination,
                               cudaStream_t stream);

}  // namespace relax_blas
