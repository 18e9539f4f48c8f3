// The faults in cuBLAS's release notes that our calls could meet, by NVIDIA's numbers for them.
//
// These are plain functions of numbers, so that they can be tested without the GPUs concerned.
#pragma once

#include <cstdint>

namespace relax_blas::faults {

struct Platform {
  int64_t version;  // As cublasLtGetVersion gives it: 130101 for 13.1.1.
  int capability;   // 90 for sm_90.

  bool has_tensor_memory() const { return capability / 10 == 10 || capability / 10 == 11; }
  bool is_sm12x() const { return capability / 10 == 12; }
  // 13.3 has the fixes of the patches 13.1.1 and 13.2.2.
  bool lacks_first_patches() const {
    return version < 130101 || (version >= 130200 && version < 130202);
  }
};

struct Algorithm {
  int id, split_k;
};

// `leading_bytes` is the largest leading dimension of the matrices.
inline bool IsSound(Platform on, Algorithm algorithm, int64_t k, int64_t leading_bytes) {
  if (algorithm.id != 66 || (on.capability != 90 && !on.has_tensor_memory())) return true;
  // 6580689: split-K drops the remainder of K if each split is whole stages, so a multiple of 8.
  const int parts = algorithm.split_k;
  if (on.version < 130800 && parts > 1 && k % parts != 0 && k / parts % 8 == 0) return false;
  // CUB-9572, and 5807900: the algorithm is wrong beside other kernels that use tensor memory.
  return !on.lacks_first_patches() || (leading_bytes <= INT32_MAX && !on.has_tensor_memory());
}

// 6040940: a batch whose matrices overlap or are broadcast is read out of bounds.
inline bool OverreadsSharedMatrices(Platform on) { return on.is_sm12x() && on.version < 130601; }

// 5541380: int8 is refused for a batch, or for more rows than this.
constexpr int64_t kMaxInt8Rows = 65536;

// 5846563 and CUB-9487: illegal accesses and failed launches, for operands of this many bytes.
inline bool CrashesOnFloats(Platform on, int bytes) {
  return on.version < 130300 &&
         ((on.capability == 120 && bytes == 1) || (on.capability == 121 && bytes == 2));
}

// 6288786: choosing an algorithm invalidates the capture of a blocking stream.
inline bool BreaksBlockingCapture(Platform on) {
  return on.version == 130501 || on.version == 130600;
}

// Why the workarounds slow down a matmul whose floats have this many bytes, or null.
inline const char* Slowdown(Platform on, int bytes) {
  if (on.has_tensor_memory() && on.lacks_first_patches()) {
    return "its fastest kernels are faulty on this GPU (5807900), so they are not used. Install "
           "cuBLAS 13.1.1, 13.2.2, or 13.3 or later";
  }
  if (CrashesOnFloats(on, bytes)) {
    return "its kernels for this type are faulty on this GPU (5846563), so the operands are "
           "upcast. Install cuBLAS 13.3 or later";
  }
  return nullptr;
}

}  // namespace relax_blas::faults
