#include <cblas.h>

#include <mutex>

#include "cblas/instruction_sets.h"
#include "cblas/kernels.h"

relax_blas::Kernel* RelaxBlasCreateKernel(const relax_blas::Function& function) {
  // OpenBLAS's threads spin while they wait, so we run it single-threaded on a pool of our own.
  // numpy and scipy are unaffected: they bring other copies of OpenBLAS.
  static std::once_flag once;
  std::call_once(once, scipy_openblas_set_num_threads, 1);
  relax_blas::ChosenInstructionSet();  // A bad setting is reported here, and not inside a kernel.
  if (function.kind == "attention") return relax_blas::CreateCblasAttention(function);
  if (function.kind == "conv") return relax_blas::CreateCblasConv(function);
  if (function.kind == "paged_attention") return relax_blas::CreateCblasPagedAttention(function);
  if (function.kind == "rows") return relax_blas::CreateCblasRows(function);
  return relax_blas::CreateCblasGemm(function);
}
