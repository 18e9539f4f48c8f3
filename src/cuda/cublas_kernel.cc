// cuBLASLt, with helper kernels around it wherever it cannot take a description whole.
#include <tvm/ffi/reflection/registry.h>

#include <cstdio>
#include <mutex>

#include "cuda/cublas_faults.h"
#include "cuda/helpers.h"
#include "cuda/kernels.h"
#include "gpu/lt_kernel.h"

namespace relax_blas {
namespace {

int64_t CeilDiv(int64_t x, int64_t y) { return (x + y - 1) / y; }

// Set by tests, to exercise the workarounds for another platform. A version of 0 is unset.
faults::Platform assumed_platform{};

faults::Platform PlatformOf(int device) {
  if (assumed_platform.version) return assumed_platform;
  return {static_cast<int64_t>(cublasLtGetVersion()), Capability(device)};
}

faults::Platform CurrentPlatform() {
  int device = 0;
  Check(cudaGetDevice(&device), "find a GPU");
  return PlatformOf(device);
}

// The bytes of a floating-point type, and 0 for int8.
int FloatBytes(DType dtype) { return dtype == DType::kInt8 ? 0 : ItemSize(dtype); }

TVM_FFI_STATIC_INIT_BLOCK() {
  ffi::reflection::GlobalDef().def("relax_blas.cublas.assume_platform",
                                   [](int version, int sm) { assumed_platform = {version, sm}; });
}

class CublasKernel final : public LtKernel {
 public:
  using LtKernel::LtKernel;

 private:
  // Unless K fills the tiles of scales, the library would read their padding, which may be NaN.
  bool HasNativeMx(const GpuCall& call) const {
    return Capability(call.device()) >= 100 && call.arguments(gemm_.k) % 128 == 0 &&
           !faults::CrashesOnFloats(PlatformOf(call.device()), 1);
  }

  // The layout of block scales in a strided batch is undocumented; dequantized MXFP8 has none.
  bool StridesBatch(const GpuCall& call) const final {
    if (!gemm_.batch.empty() && faults::OverreadsSharedMatrices(PlatformOf(call.device())) &&
        SharesMatrices(call))
      return false;
    return !gemm_.a.scale || (gemm_.a.scale->swizzled && !HasNativeMx(call));
  }

  // Whether the batch's matrices overlap in either operand.
  bool SharesMatrices(const GpuCall& call) const {
    const BoundCall& sizes = call.arguments;
    const BatchLoop loop(gemm_, sizes, /*stride_longest_axis=*/true);
    auto overlaps = [&](const Operand& operand, const Size& rows) {
      return loop.Stride(operand) <= (sizes(rows) - 1) * sizes(operand.row_stride()) +
                                         (sizes(gemm_.k) - 1) * sizes(operand.column_stride());
    };
    return overlaps(gemm_.a.operand, gemm_.m) || overlaps(product_.b.operand, product_.n);
  }

  void WarnIfSlow(const GpuCall& call) const {
    const char* cause =
        faults::Slowdown(PlatformOf(call.device()), FloatBytes(gemm_.a.operand.dtype));
    static std::atomic<const char*> given{nullptr};
    if (cause && given.exchange(cause) != cause) {
      std::fprintf(stderr, "relax_blas: this cuBLAS will be slow: %s.\n", cause);
    }
  }

  bool Multiply(const Slice& slice, LtProblem p) final {
    std::call_once(warned_, [&] { WarnIfSlow(slice.call); });
    if (p.scaling == LtScaling::kBlock) {
      RepackBlockScales(slice, p);
      if (p.m % 4) return RunPadded(slice, p);
    } else if (p.scaling == LtScaling::kMx) {
      if (HasNativeMx(slice.call) && (RunFused(slice, p) || RunStaged(slice, p))) return true;
      p.a = DequantizeMx(slice, gemm_.a, {p.batch, p.m, p.k}, Scratch::kA);
      p.b = DequantizeMx(slice, product_.b, {p.batch, p.n, p.k}, Scratch::kB);
      p.scaling = LtScaling::kScalar;
      p.a_scale = p.b_scale = nullptr;
      p.fast_accumulation = false;
    } else if (p.a.dtype == DType::kInt8) {
      // Only K-major operands, with N a multiple of 4, are sure to have an algorithm.
      if (p.n % 4 == 0 && RunFused(slice, p)) return true;
      p.a = KMajor(slice.call, p.a, p.a.dtype, {p.batch, p.m, p.k}, p.m, Scratch::kA);
      p.b =
          KMajor(slice.call, p.b, p.b.dtype, {p.batch, p.n, p.k}, CeilDiv(p.n, 4) * 4, Scratch::kB);
      if (p.n % 4 || !chain_.empty() || p.d.dtype != DType::kInt32) return RunStaged(slice, p);
      return RunBare(slice.call, p);
    }
    const faults::Platform on = PlatformOf(slice.call.device());
    if (faults::CrashesOnFloats(on, FloatBytes(p.a.dtype))) return RunUpcast(slice, p);
    if (RunFused(slice, p) || RunStaged(slice, p)) return true;
    // Every algorithm for this type may be a faulty one.
    return faults::Slowdown(on, FloatBytes(p.a.dtype)) && RunUpcast(slice, p);
  }

  // Multiplies FP8 as bf16, and f16 or bf16 as TF32. Both upcasts are exact.
  bool RunUpcast(const Slice& slice, LtProblem p) const {
    const int bytes = FloatBytes(p.a.dtype);
    if (bytes > 2 || p.scaling != LtScaling::kScalar) return false;
    const DType wide = bytes == 1 ? DType::kBFloat16 : DType::kFloat32;
    p.a = KMajor(slice.call, p.a, wide, {p.batch, p.m, p.k}, p.m, Scratch::kUpcastA);
    p.b = KMajor(slice.call, p.b, wide, {p.batch, p.n, p.k}, p.n, Scratch::kUpcastB);
    p.tf32 = bytes == 2;
    p.fast_accumulation = false;
    return RunStaged(slice, p);
  }

  // Runs a GEMM with no epilogue. If the library refuses int8, splits it by batch and by rows.
  static bool RunBare(const GpuCall& call, const LtProblem& whole) {
    if (call.shared.lt().Run(whole, call.stream, call.scratch)) return true;
    if (whole.a.dtype != DType::kInt8) return false;
    for (int64_t batch = 0; batch < whole.batch; ++batch) {
      for (int64_t row = 0; row < whole.m; row += faults::kMaxInt8Rows) {
        LtProblem part = whole;
        part.batch = 1;
        part.m = std::min(faults::kMaxInt8Rows, whole.m - row);
        part.a.data += batch * whole.a.batch_stride + row * whole.a.row_stride;
        part.b.data += batch * whole.b.batch_stride;
        part.d.data += (batch * whole.d.batch_stride + row * whole.d.row_stride) * 4;
        if (!call.shared.lt().Run(part, call.stream, call.scratch)) return false;
      }
    }
    return true;
  }

  // Writes the accumulators to scratch memory, then applies the whole epilogue in a second kernel.
  bool RunStaged(const Slice& slice, LtProblem p) const {
    // The epilogue computes in float32.
    if (p.accumulator == DType::kFloat64) return false;
    const GpuCall& call = slice.call;
    Strided output = p.d;
    const int64_t leading = CeilDiv(p.n, 4) * 4;
    p.d = {p.accumulator, call.scratch.Get(Scratch::kProduct, p.batch * p.m * leading * 4), leading,
           1, p.m * leading};
    const Extent extent{p.batch, call.arguments(gemm_.m), p.n};
    if (p.a.dtype == DType::kInt8) p.n = leading;  // `b` has that many rows.
    if (!RunBare(call, p)) return false;
    if (output.dtype == DType::kInt32) {  // It has no epilogue, and a float32 copy keeps its bits.
      p.d.dtype = output.dtype = DType::kFloat32;
    }
    const auto program = EpilogueProgram::Of(chain_, 0, [&](auto& x) { return slice.Matrix(x); });
    Check(LaunchEpilogue(extent, p.d, program, output, call.stream), "launch an epilogue");
    return true;
  }

  // Block scaling needs M to be a multiple of 4. The extra rows hold garbage, and are not stored.
  bool RunPadded(const Slice& slice, LtProblem p) const {
    const int64_t rows = CeilDiv(p.m, 4) * 4;
    char* padded = slice.call.scratch.Get(Scratch::kA, rows * p.k);
    Check(cudaMemcpy2DAsync(padded, p.k, p.a.data, p.a.row_stride, p.k, p.m,
                            cudaMemcpyDeviceToDevice, slice.call.stream),
          "pad an operand");
    p.a = {p.a.dtype, padded, p.k, 1, 0};
    p.m = rows;
    return RunStaged(slice, p);
  }

  // cuBLASLt reads A's scales M-major and B's K-major, with leading dimensions padded to 4.
  void RepackBlockScales(const Slice& slice, LtProblem& p) const {
    const int64_t blocks = CeilDiv(p.k, 128), b_rows = CeilDiv(p.n, 128);
    auto repack = [&](const Matrix& matrix, int64_t rows, int64_t row_stride, int64_t column_stride,
                      int64_t count, Scratch::Slot slot) {
      const Strided given = slice.Matrix(matrix.scale->operand);
      if (given.row_stride == row_stride && given.column_stride == column_stride &&
          count == rows * blocks && reinterpret_cast<uintptr_t>(given.data) % 16 == 0) {
        return given.data;
      }
      const Strided packed{DType::kFloat32, slice.call.scratch.Get(slot, count * 4), row_stride,
                           column_stride, 0};
      Check(LaunchEpilogue({1, rows, blocks}, given, {}, packed, slice.call.stream), "pack scales");
      return packed.data;
    };
    const int64_t a_leading = CeilDiv(p.m, 4) * 4, b_leading = CeilDiv(blocks, 4) * 4;
    p.a_scale = repack(gemm_.a, p.m, 1, a_leading, a_leading * blocks, Scratch::kAScale);
    p.b_scale = repack(product_.b, b_rows, b_leading, 1, b_rows * b_leading, Scratch::kBScale);
  }

  // `x` as a K-major matrix of `dtype`, with room for `rows` rows. The extra rows hold garbage.
  static Strided KMajor(const GpuCall& call, const Strided& x, DType dtype, Extent extent,
                        int64_t rows, Scratch::Slot slot) {
    if (x.dtype == dtype && x.column_stride == 1 && rows == extent.rows) return x;
    if (x.batch_stride == 0) extent.batch = 1;
    const int64_t area = rows * extent.columns;
    const Strided copy{dtype, call.scratch.Get(slot, extent.batch * area * ItemSize(dtype)),
                       extent.columns, 1, extent.batch > 1 ? area : 0};
    Check(LaunchEpilogue(extent, x, {}, copy, call.stream), "copy an operand");
    return copy;
  }

  static Strided DequantizeMx(const Slice& slice, const Matrix& matrix, Extent extent,
                              Scratch::Slot slot) {
    const Strided values = slice.Matrix(matrix.operand),
                  scales = slice.Matrix(matrix.scale->operand);
    if (values.batch_stride == 0 && scales.batch_stride == 0) extent.batch = 1;
    const int64_t area = extent.rows * extent.columns;
    char* dequantized = slice.call.scratch.Get(slot, extent.batch * area * 2);
    Check(LaunchDequantizeMx(extent, values, scales, dequantized, slice.call.stream),
          "dequantize MXFP8");
    return {DType::kBFloat16, dequantized, extent.columns, 1, extent.batch > 1 ? area : 0};
  }

  const std::vector<Expression::Link> chain_ = product_.epilogue.Chain();
  std::once_flag warned_;
};

}  // namespace

bool vendor::IsSound(const cublasLtMatmulAlgo_t& algorithm, const LtProblem& p) {
  auto setting = [&](cublasLtMatmulAlgoConfigAttributes_t name) {
    int32_t value = 0;
    size_t written = 0;
    if (cublasLtMatmulAlgoConfigGetAttribute(&algorithm, name, &value, sizeof(value), &written)) {
      TVM_FFI_THROW(RuntimeError) << "cuBLASLt could not describe an algorithm";
    }
    return value;
  };
  int64_t leading_bytes = 0;
  for (const Strided& matrix : {p.a, p.b, p.d, p.residual.value_or(p.d)}) {
    const int64_t leading = std::max(matrix.row_stride, matrix.column_stride);
    leading_bytes = std::max(leading_bytes, leading * ItemSize(matrix.dtype));
  }
  return faults::IsSound(
      CurrentPlatform(),
      {setting(CUBLASLT_ALGO_CONFIG_ID), setting(CUBLASLT_ALGO_CONFIG_SPLITK_NUM)}, p.k,
      leading_bytes);
}

void vendor::CheckCanPlan() {
  if (!faults::BreaksBlockingCapture(CurrentPlatform())) return;
  // This query fails, and harms nothing, while any blocking stream is being captured.
  cudaStreamCaptureStatus status;
  if (cudaStreamIsCapturing(cudaStreamLegacy, &status) != cudaErrorStreamCaptureImplicit) return;
  static_cast<void>(cudaGetLastError());
  TVM_FFI_THROW(RuntimeError) << "This cuBLAS cannot take a new shape while a blocking stream is "
                                 "captured (6288786). Run each shape once before capturing it, or "
                                 "install cuBLAS 13.6.1 or later.";
}

Kernel* CreateCublasKernel(const Function& function) { return new CublasKernel(function); }

}  // namespace relax_blas
