// Embeds the file "kernel.cubin" in the host code of a generated kernel, and loads it.
//
// Such a source is compiled twice: into the cubin, and then as plain C++. nvcc's own host pass
// would read the device code a second time, and double the compile time. Each kernel of a shared
// object has its own type of parameters.
#pragma once

#include <cuda_runtime_api.h>
#include <pthread.h>

#include <cstdint>

asm(".pushsection .rodata; .balign 16; relax_blas_cubin: .incbin \"kernel.cubin\"; .popsection");
extern "C" __attribute__((visibility("hidden"))) const char relax_blas_cubin[];

namespace relax_blas::abi {

// Loads the kernel on first use, and grants it its shared memory on each device.
template <typename Params>
cudaError_t Prepare(const char* name, int device, int shared_bytes, cudaKernel_t& kernel) {
  // <mutex> would take a tenth of a kernel's compile time.
  static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  static cudaKernel_t loaded = nullptr;
  static uint64_t prepared_devices = 0;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  pthread_mutex_lock(&mutex);
  cudaError_t error = cudaSuccess;
  if (!loaded) {
    cudaLibrary_t library;
    error = cudaLibraryLoadData(&library, relax_blas_cubin, {}, {}, 0, {}, {}, 0);
    if (!error) error = cudaLibraryGetKernel(&loaded, library, name);
  }
  if (!error && !(prepared_devices & bit)) {
    error = cudaKernelSetAttributeForDevice(loaded, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                            shared_bytes, device);
    if (!error) prepared_devices |= bit;
  }
  kernel = loaded;
  pthread_mutex_unlock(&mutex);
  return error;
}

}  // namespace relax_blas::abi
