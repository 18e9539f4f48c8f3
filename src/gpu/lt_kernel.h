// Runs a `Gemm` whose epilogue the compiler mapped onto the library's own;
// relax_blas/backends/vendor/lt.py documents the plan.
#pragma once

#include "core/gemm.h"
#include "gpu/gpu_kernel.h"

namespace relax_blas {

class LtKernel : public GpuKernel {
 public:
  explicit LtKernel(const Function& function);

 protected:
  // One step of the loop over the batch.
  struct Slice {
    const GpuCall& call;
    const BatchLoop& loop;
    int64_t index;

    Strided Matrix(const Operand& operand) const {
      return {operand.dtype, loop.Address(operand, index), call.arguments(operand.row_stride()),
              call.arguments(operand.column_stride()), loop.Stride(operand)};
    }
  };

  // Whether the library may stride along a batch axis.
  virtual bool StridesBatch(const GpuCall&) const { return !gemm_.a.scale; }
  // Runs one slice. `product` has no epilogue yet. False if the library has no algorithm.
  virtual bool Multiply(const Slice& slice, LtProblem product) { return RunFused(slice, product); }
  // False if there is no mapping for the epilogue, or no algorithm.
  bool RunFused(const Slice& slice, LtProblem problem) const;

  const Gemm gemm_;
  const Product& product_;

 private:
  struct Fused : JsonRecord {
    double alpha = json.Get("alpha", 1.0);
    bool vector_scales = json.Get("vector_scales", false);
    std::optional<Operand> a_scale = json.Optional<Operand>("a_scale");
    std::optional<Operand> b_scale = json.Optional<Operand>("b_scale");
    std::optional<Operand> d_scale = json.Optional<Operand>("d_scale");
    std::optional<Operand> bias = json.Optional<Operand>("bias");
    std::optional<Operand> residual = json.Optional<Operand>("residual");
    std::optional<Op> activation = json.Optional<Op>("activation");
  };

  void Launch(const GpuCall& call) final;
  LtProblem BareProduct(const Slice& slice) const;

  std::optional<Fused> fused_;
  Buckets ranks_;
  int64_t tuned_version_;
};

}  // namespace relax_blas
