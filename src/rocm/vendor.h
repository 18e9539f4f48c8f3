// AMD's names for what src/gpu needs; src/cuda/vendor.h has NVIDIA's.
#pragma once

#include <hip/hip_runtime_api.h>
#include <hipblaslt/hipblaslt.h>

#include <cstdint>
#include <string>

#include "core/dtype.h"

#define GPU(name) hip##name
#define BLAS(name) hipblas##name
#define BLAS_ENUM(name) HIPBLAS_##name
#define LT(name) hipblasLt##name
#define LT_ENUM(name) HIPBLASLT_##name

// A hipBLASLt handle owns flags in device memory through which a kernel's workgroups wait for each
// other. So two streams cannot share one, a graph needs it alive, and none can be made in a
// capture.
#define LT_HANDLE_OWNS_MEMORY

namespace relax_blas::vendor {

constexpr char kLibrary[] = "hipBLASLt";
constexpr char kDriverRemedy[] =
    "Check that rocminfo lists an AMD GPU, and that HIP_VISIBLE_DEVICES does not hide it.";
constexpr bool kFp8OutputNeedsWideC = false;
constexpr int kSiluEpilogue = HIPBLASLT_EPILOGUE_SWISH_EXT;
constexpr int kSiluBiasEpilogue = HIPBLASLT_EPILOGUE_SWISH_BIAS_EXT;

inline hipDataType ToDataType(DType dtype) {
  switch (dtype) {
    case DType::kFloat16:
      return HIP_R_16F;
    case DType::kBFloat16:
      return HIP_R_16BF;
    case DType::kFloat32:
      return HIP_R_32F;
    case DType::kFloat64:
      return HIP_R_64F;
    case DType::kInt8:
      return HIP_R_8I;
    case DType::kInt32:
      return HIP_R_32I;
    case DType::kE4M3:
      return HIP_R_8F_E4M3;
    case DType::kE5M2:
      return HIP_R_8F_E5M2;
    case DType::kE4M3Fnuz:
      return HIP_R_8F_E4M3_FNUZ;
    case DType::kE5M2Fnuz:
      return HIP_R_8F_E5M2_FNUZ;
    case DType::kE8M0:  // Scales are described by their mode, not by a type.
    case DType::kInt64:
    case DType::kBool:
    case DType::kUInt8:
    case DType::kUInt4:
    case DType::kInt4:
    case DType::kE2M1:
      break;
  }
  return HIPBLASLT_DATATYPE_INVALID;
}

// HIP has one context for each device.
struct Context {
  int device = 0;
  uint64_t id = 0;

  bool exists() const { return true; }
};

inline hipError_t GetContext(Context* context) {
  const hipError_t error = hipGetDevice(&context->device);
  context->id = context->device;
  return error;
}

inline hipError_t SetContext(const Context& context) { return hipSetDevice(context.device); }

inline int64_t LibraryVersion(hipblasLtHandle_t handle) {
  int version = 0;
  return hipblasLtGetVersion(handle, &version) == HIPBLAS_STATUS_SUCCESS ? version : -1;
}

// hipblasStatusToString is in hipBLAS, which would be one more library to load.
inline std::string StatusText(hipblasStatus_t status) {
  switch (status) {
    case HIPBLAS_STATUS_ALLOC_FAILED:
      return "out of memory";
    case HIPBLAS_STATUS_INVALID_VALUE:
      return "a value is invalid";
    case HIPBLAS_STATUS_EXECUTION_FAILED:
      return "the GPU failed to run it";
    case HIPBLAS_STATUS_INTERNAL_ERROR:
      return "an internal error, which HIPBLASLT_LOG_LEVEL=1 explains";
    case HIPBLAS_STATUS_NOT_SUPPORTED:
    case HIPBLAS_STATUS_ARCH_MISMATCH:
      return "this GPU does not support it";
    default:
      return "hipblasStatus_t " + std::to_string(status);
  }
}

// Not every HIP has stream ids, so the address serves. hipStreamPerThread differs by thread.
inline hipError_t StreamId(hipStream_t stream, unsigned long long* id) {
  static thread_local char this_thread;
  const void* address = stream;
  *id = reinterpret_cast<uintptr_t>(stream == hipStreamPerThread ? &this_thread : address);
  return hipSuccess;
}

// The null stream cannot capture, and asking it is an error while another stream does.
inline hipError_t CaptureInfo(hipStream_t stream, hipStreamCaptureStatus* status,
                              unsigned long long* id, hipGraph_t* graph) {
  *status = hipStreamCaptureStatusNone;
  return stream ? hipStreamGetCaptureInfo_v2(stream, status, id, graph) : hipSuccess;
}

// AMD's matrix cores always accumulate in float32.
inline hipblasStatus_t AllowFastAccumulation(hipblasLtMatmulDesc_t) {
  return HIPBLAS_STATUS_SUCCESS;
}

// hipBLASLt has no preference for alignment, and sums split-K parts in the compute type.
inline hipblasStatus_t Restrict(hipblasLtMatmulPreference_t, uint32_t) {
  return HIPBLAS_STATUS_SUCCESS;
}

}  // namespace relax_blas::vendor
