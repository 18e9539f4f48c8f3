// The thread's current CUDA context, which need not be its device's primary one.
//
// cudaSetDevice would replace such a context, to which the caller's streams and memory belong.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

#include "core/export.h"

namespace relax_blas::vendor {

struct Context {
  int device = 0;
  uint64_t id = 0;  // Unlike a handle, never reused.
  CUcontext handle = nullptr;

  // False on a thread that has not used a GPU.
  bool exists() const { return handle; }
};

RELAX_BLAS_EXPORT cudaError_t GetContext(Context* context);
// Fails for a context that has been destroyed.
RELAX_BLAS_EXPORT cudaError_t SetContext(const Context& context);

}  // namespace relax_blas::vendor
