// Format 1 knows only GEMMs, and keeps the signature's fields among the operation's.
//
// Its generated kernels have an entry of their own, which src/cuda/format_1_kernel.cc calls.
#include "core/formats/upgrade.h"

namespace relax_blas::formats {

Object FromFormat1(Object header) {
  const ffi::Any gemm = Json(header).At("gemm");
  header.Set("kind", "gemm");
  header.Set("signature", gemm);
  header.Set("operation", gemm);
  return header;
}

}  // namespace relax_blas::formats
