#include <cblas.h>

#include <mutex>

#include "cblas/kernels.h"

relax_blas::Kernel* RelaxBlasCreateKernel(const relax_blas::Function& function) {
  // OpenBLAS's own threads wait for each other by spinning, so they get no work. This library is
  // not the copy that numpy or scipy brings.
  static std::once_flag once;
  std::call_once(once, scipy_openblas_set_num_threads, 1);
  if (function.kind == "attention") return relax_blas::CreateCblasAttention(function);
  if (function.kind == "conv") return relax_blas::CreateCblasConv(function);
  if (function.kind == "rows") return relax_blas::CreateCblasRows(function);
  return relax_blas::CreateCblasGemm(function);
}
