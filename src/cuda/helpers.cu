#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>

#include "core/operators.h"
#include "cuda/helpers.h"

namespace relax_blas {
namespace {

constexpr int kThreads = 256, kMostBlocks = 1 << 20;
// Neighbouring columns per thread.
constexpr int kEpilogueWidth = 4, kVectorWidth = 8, kDequantizeWidth = 16;

struct Position {
  int64_t batch, row, column;
};

__host__ __device__ int64_t GroupsPerRow(Extent extent, int width) {
  return (extent.columns + width - 1) / width;
}

int Blocks(Extent extent, int width) {
  const int64_t groups = extent.batch * extent.rows * GroupsPerRow(extent, width);
  return static_cast<int>(std::min<int64_t>((groups + kThreads - 1) / kThreads, kMostBlocks));
}

template <typename Visit>
__device__ void ForEachGroup(Extent extent, int width, Visit visit) {
  const int64_t per_row = GroupsPerRow(extent, width);
  for (int64_t group = int64_t{kThreads} * blockIdx.x + threadIdx.x;
       group < extent.batch * extent.rows * per_row; group += int64_t{kThreads} * gridDim.x) {
    const int64_t row = group / per_row;
    visit(Position{row / extent.rows, row % extent.rows, group % per_row * width});
  }
}

__device__ int64_t Offset(const Strided& tensor, Position at) {
  return at.batch * tensor.batch_stride + at.row * tensor.row_stride +
         at.column * tensor.column_stride;
}

// Calls visit(element, i) for `count` neighbours of `at`.
template <typename Visit>
__device__ void ForEachElement(const Strided& tensor, Position at, int count, Visit visit) {
  auto each = [&](auto* elements) {
    elements += Offset(tensor, at);
#pragma unroll
    for (int i = 0; i < kEpilogueWidth; ++i) {
      if (i < count) visit(elements[i * tensor.column_stride], i);
    }
  };
  switch (tensor.dtype) {
    case DType::kFloat16:
      return each(reinterpret_cast<__half*>(tensor.data));
    case DType::kBFloat16:
      return each(reinterpret_cast<__nv_bfloat16*>(tensor.data));
    case DType::kE4M3:
      return each(reinterpret_cast<__nv_fp8_e4m3*>(tensor.data));
    case DType::kE5M2:
      return each(reinterpret_cast<__nv_fp8_e5m2*>(tensor.data));
    case DType::kInt8:
      return each(reinterpret_cast<int8_t*>(tensor.data));
    case DType::kInt32:
      return each(reinterpret_cast<int32_t*>(tensor.data));
    default:
      return each(reinterpret_cast<float*>(tensor.data));
  }
}

__global__ void Epilogue(Extent extent, Strided source,
                         const __grid_constant__ EpilogueProgram program, Strided destination) {
  ForEachGroup(extent, kEpilogueWidth, [&](Position at) {
    const int count = min(extent.columns - at.column, int64_t{kEpilogueWidth});
    float x[kEpilogueWidth] = {};
    ForEachElement(source, at, count, [&](auto element, int i) { x[i] = float(element); });
    for (int index = 0; index < program.count; ++index) {
      const EpilogueProgram::Link& link = program.links[index];
      float y[kEpilogueWidth] = {link.constant, link.constant, link.constant, link.constant};
      if (link.operand.data) {
        ForEachElement(link.operand, at, count,
                       [&](auto element, int i) { y[i] = float(element); });
      }
#pragma unroll
      for (int i = 0; i < kEpilogueWidth; ++i) x[i] = ApplyElementwise(link.op, x[i], y[i]);
    }
    ForEachElement(destination, at, count, [&](auto& element, int i) {
      element = std::remove_reference_t<decltype(element)>(x[i]);
    });
  });
}

template <typename T>
struct alignas(16) Vector {
  T values[kVectorWidth];
};

// The fast path for 16-bit results whose operands allow 16-byte accesses, as a convolution's do.
// An operand has the result's type or, like a batch norm's scale, is float32.
template <typename Half>
__global__ void VectorizedEpilogue(uint32_t vectors, uint32_t per_row, uint32_t rows,
                                   Strided source, const __grid_constant__ EpilogueProgram program,
                                   Strided destination) {
  const uint32_t vector = kThreads * blockIdx.x + threadIdx.x, row = vector / per_row;
  if (vector >= vectors) return;
  const Position at{row / rows, row % rows, vector % per_row * kVectorWidth};
  auto load = [&](const Strided& from, float* to) {
    auto widen = [&](auto element) {
      using Loaded = Vector<decltype(element)>;
      const Loaded bits = *reinterpret_cast<Loaded*>(from.data + Offset(from, at) * sizeof element);
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) to[i] = bits.values[i];
    };
    from.dtype == DType::kFloat32 ? widen(float{}) : widen(Half{});
  };
  float x[kVectorWidth];
  load(source, x);
  for (int index = 0; index < program.count; ++index) {
    const EpilogueProgram::Link& link = program.links[index];
    float y[kVectorWidth];
#pragma unroll
    for (float& each : y) each = link.constant;
    if (link.operand.data) load(link.operand, y);
    auto apply = [&](Op op) {
#pragma unroll
      for (int i = 0; i < kVectorWidth; ++i) x[i] = ApplyElementwise(op, x[i], y[i]);
    };
    link.op == Op::kAdd ? apply(Op::kAdd) : apply(link.op);
  }
  Vector<Half> bits;
#pragma unroll
  for (int i = 0; i < kVectorWidth; ++i) bits.values[i] = Half(x[i]);
  *reinterpret_cast<Vector<Half>*>(destination.data + Offset(destination, at) * 2) = bits;
}

bool IsVectorizable(const Strided& x, DType dtype) {
  const int64_t multiples = reinterpret_cast<uintptr_t>(x.data) / 2 | x.row_stride | x.batch_stride;
  return x.dtype == dtype && x.column_stride == 1 && multiples % kVectorWidth == 0;
}

template <typename Fp8x4>
__global__ void DequantizeMx(Extent extent, Strided values, Strided scales,
                             __nv_bfloat16* destination) {
  ForEachGroup(extent, kDequantizeWidth, [&](Position at) {
    const int64_t block = at.column / 32;
    const int64_t tile = Offset(scales, {at.batch, at.row / 128, block / 4});
    const uint8_t exponent =
        scales.data[tile + at.row % 32 * 16 + at.row % 128 / 32 * 4 + block % 4];
    const float scale =
        exponent == 255 ? NAN : __uint_as_float(exponent ? exponent << 23 : 1 << 22);
    struct alignas(16) Codes {
      Fp8x4 quads[4];
    };
    struct alignas(16) Dequantized {
      __nv_bfloat162 pairs[8];
    } dequantized;
    const Codes codes = *reinterpret_cast<const Codes*>(values.data + Offset(values, at));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 x = float4(codes.quads[i]);
      dequantized.pairs[2 * i] = __floats2bfloat162_rn(x.x * scale, x.y * scale);
      dequantized.pairs[2 * i + 1] = __floats2bfloat162_rn(x.z * scale, x.w * scale);
    }
    const int64_t offset = (at.batch * extent.rows + at.row) * extent.columns + at.column;
    *reinterpret_cast<Dequantized*>(destination + offset) = dequantized;
  });
}

template <typename... Parameters>
cudaError_t Launch(void (*kernel)(Parameters...), int blocks, cudaStream_t stream,
                   Parameters... arguments) {
  const cudaLaunchConfig_t config{dim3(blocks), dim3(kThreads), 0, stream, nullptr, 0};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace

cudaError_t LaunchEpilogue(Extent extent, Strided source, const EpilogueProgram& program,
                           Strided destination, cudaStream_t stream) {
  const DType dtype = source.dtype;
  const int64_t per_row = extent.columns / kVectorWidth,
                vectors = extent.batch * extent.rows * per_row;
  auto fits = [&](const EpilogueProgram::Link& link) {
    return !link.operand.data || IsVectorizable(link.operand, dtype) ||
           IsVectorizable(link.operand, DType::kFloat32);
  };
  if (ItemSize(dtype) == 2 && extent.columns % kVectorWidth == 0 && 0 < vectors &&
      vectors <= kThreads * kMostBlocks && IsVectorizable(source, dtype) &&
      IsVectorizable(destination, dtype) &&
      std::all_of(program.links, program.links + program.count, fits)) {
    const auto kernel =
        dtype == DType::kFloat16 ? VectorizedEpilogue<__half> : VectorizedEpilogue<__nv_bfloat16>;
    return Launch(kernel, Blocks(extent, kVectorWidth), stream, uint32_t(vectors),
                  uint32_t(per_row), uint32_t(extent.rows), source, program, destination);
  }
  return Launch(Epilogue, Blocks(extent, kEpilogueWidth), stream, extent, source, program,
                destination);
}

cudaError_t LaunchDequantizeMx(Extent extent, Strided values, Strided scales, char* destination,
                               cudaStream_t stream) {
  auto* kernel =
      values.dtype == DType::kE4M3 ? DequantizeMx<__nv_fp8x4_e4m3> : DequantizeMx<__nv_fp8x4_e5m2>;
  return Launch(kernel, Blocks(extent, kDequantizeWidth), stream, extent, values, scales,
                reinterpret_cast<__nv_bfloat16*>(destination));
}

}  // namespace relax_blas
