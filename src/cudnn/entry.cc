#include "cudnn/kernels.h"

relax_blas::Kernel* RelaxBlasCreateKernel(const relax_blas::Function& function) {
  if (function.kind == "attention") return relax_blas::cudnn::CreateAttentionKernel(function);
  if (function.kind == "conv") return relax_blas::cudnn::CreateConvKernel(function);
  TVM_FFI_THROW(ValueError) << "This release's cudnn backend has no " << function.kind
                            << ". Upgrade relax_blas.";
  TVM_FFI_UNREACHABLE();
}
