#include "gpu/lt_kernel.h"

#include <algorithm>

namespace relax_blas {

LtKernel::LtKernel(const Function& function)
    : GpuKernel(function),
      gemm_(ParseGemm(function)),
      product_(gemm_.products.front()),
      fused_(function.plan.Optional<Fused>("fused")),
      ranks_(function.plan.List<Json>("ranks")),
      tuned_version_(function.plan.Get<int64_t>("library_version")) {}

void LtKernel::Launch(const GpuCall& call) {
  if (kHandleOwnsMemory && !call.shared.has_lt() && call.scratch.capturing()) {
    TVM_FFI_THROW(RuntimeError)
        << function_.symbol << ": " << vendor::kLibrary
        << " cannot start during a graph capture. Run the model once first.";
  }
  const BatchLoop loop(gemm_, call.arguments, StridesBatch(call));
  for (int64_t index = 0; index < loop.count(); ++index) {
    const Slice slice{call, loop, index};
    const LtProblem product = BareProduct(slice);
    if (!Multiply(slice, product)) {
      TVM_FFI_THROW(RuntimeError) << function_.symbol << ": " << vendor::kLibrary
                                  << " has no algorithm on this GPU for batch " << product.batch
                                  << ", M " << product.m << ", N " << product.n << ", K "
                                  << product.k << ". Compile the model for this architecture.";
    }
  }
}

LtProblem LtKernel::BareProduct(const Slice& slice) const {
  const BoundCall& arguments = slice.call.arguments;
  LtProblem p{slice.loop.strided_count(),
              arguments(gemm_.m),
              arguments(product_.n),
              arguments(gemm_.k),
              slice.Matrix(gemm_.a.operand),
              slice.Matrix(product_.b.operand),
              slice.Matrix(*product_.output),
              gemm_.accumulator,
              gemm_.tf32,
              gemm_.fast_accumulation};
  // A tuned rank holds only for the library version that was tuned: others order differently.
  if (slice.call.shared.lt().version() == tuned_version_) p.rank = ranks_.For(p.m);
  if (p.k == 0) {
    // The libraries may skip the epilogue if K is 0, so they get operands of zeros instead.
    p.k = 16;
    const int64_t bytes = std::max(p.m, p.n) * p.k * ItemSize(p.a.dtype);
    char* zeros = slice.call.scratch.Get(Scratch::kZeros, bytes);
    Check(GPU(MemsetAsync)(zeros, 0, bytes, slice.call.stream), "clear memory");
    p.a = {p.a.dtype, zeros, p.k, 1, 0};
    p.b = {p.b.dtype, zeros, p.k, 1, 0};
  } else if (gemm_.a.scale) {
    p.scaling = gemm_.a.scale->columns == 32 ? LtScaling::kMx : LtScaling::kBlock;
    p.a_scale = slice.Matrix(gemm_.a.scale->operand).data;
    p.b_scale = slice.Matrix(product_.b.scale->operand).data;
  }
  return p;
}

bool LtKernel::RunFused(const Slice& slice, LtProblem p) const {
  if (!fused_) return false;
  p.alpha = fused_->alpha;
  p.activation = fused_->activation;
  if (fused_->vector_scales) p.scaling = LtScaling::kVector;
  if (fused_->a_scale) p.a_scale = slice.Matrix(*fused_->a_scale).data;
  if (fused_->b_scale) p.b_scale = slice.Matrix(*fused_->b_scale).data;
  if (fused_->d_scale) p.d_scale = slice.Matrix(*fused_->d_scale).data;
  if (fused_->bias) {
    p.bias = slice.Matrix(*fused_->bias).data;
    p.bias_dtype = fused_->bias->dtype;
  }
  if (fused_->residual) p.residual = slice.Matrix(*fused_->residual);
  return slice.call.shared.lt().Run(p, slice.call.stream, slice.call.scratch);
}

}  // namespace relax_blas
