// Small kernels for what cuBLASLt leaves undone. Each covers a strided batch.
#pragma once

#include <cuda_runtime_api.h>

#include "core/epilogue.h"
#include "core/export.h"
#include "gpu/strided.h"

namespace relax_blas {

struct Extent {
  int64_t batch, rows, columns;
};

struct EpilogueProgram {
  static constexpr int kMaxSteps = 24;
  struct Step {
    Op op;
    float constant;
    Strided operand;  // Null for a constant.
  };
  int count;
  Step steps[kMaxSteps];
};

// destination = program(source), in float32. An empty program copies.
RELAX_BLAS_EXPORT cudaError_t LaunchEpilogue(Extent extent, Strided source,
                                             const EpilogueProgram& program, Strided destination,
                                             cudaStream_t stream);

// Multiplies K-major MXFP8 by its swizzled scales into dense bf16, which is exact.
cudaError_t LaunchWidenMx(Extent extent, Strided values, Strided scales, char* destination,
                          cudaStream_t stream);

}  // namespace relax_blas
