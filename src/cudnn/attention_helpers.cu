#include <algorithm>

#include "cudnn/attention_helpers.h"
#include "kernels/math/conversions.cuh"

namespace relax_blas::cudnn {
namespace {

constexpr int kThreads = 256;
// Each thread takes this many neighbouring columns. Both kernels' rows are multiples of it.
constexpr int kWidth = 8;
using Run = float[kWidth];

int Blocks(Axes extents) {
  const int64_t runs = extents.sequence * extents.head * extents.row * extents.column / kWidth;
  return static_cast<int>(std::min<int64_t>((runs + kThreads - 1) / kThreads, 1 << 20));
}

template <typename Visit>
__device__ void ForEachRun(Axes extents, Visit visit) {
  const int64_t per_row = extents.column / kWidth;
  for (int64_t run = int64_t{kThreads} * blockIdx.x + threadIdx.x;
       run < extents.sequence * extents.head * extents.row * per_row;
       run += int64_t{kThreads} * gridDim.x) {
    const int64_t row = run / per_row, head = row / extents.row;
    visit(
        Axes{head / extents.head, head % extents.head, row % extents.row, run % per_row * kWidth});
  }
}

template <typename T>
__device__ T& At(const View& view, Axes at) {
  const Axes& s = view.strides;
  return reinterpret_cast<T*>(view.data)[at.sequence * s.sequence + at.head * s.head +
                                         at.row * s.row + at.column * s.column];
}

__device__ float Number(const View& view, Axes at) {
  if (view.dtype == DType::kFloat32) return At<float>(view, at);
  return Upcast(view.dtype == DType::kFloat16 ? Element::kF16 : Element::kBF16,
                At<uint16_t>(view, at));
}

__device__ int64_t Position(const View& view, Axes at, int64_t index) {
  if (!view.data) return index;
  return view.dtype == DType::kInt64 ? At<int64_t>(view, at) : At<int32_t>(view, at);
}

__device__ void Store(const View& view, Axes at, const Run& x) {
  if (view.dtype == DType::kFloat32) {
    auto* halves = reinterpret_cast<float4*>(&At<float>(view, at));
    halves[0] = {x[0], x[1], x[2], x[3]};
    halves[1] = {x[4], x[5], x[6], x[7]};
    return;
  }
  auto pair = [&](int i) {
    return view.dtype == DType::kFloat16 ? Pack<Element::kF16>(x[i], x[i + 1])
                                         : Pack<Element::kBF16>(x[i], x[i + 1]);
  };
  reinterpret_cast<uint4&>(At<uint16_t>(view, at)) = {pair(0), pair(2), pair(4), pair(6)};
}

__device__ bool IsAttended(const ScoreTerms& terms, Axes at) {
  bool attended = true;
  for (int i = 0; i < terms.flag_count; ++i) {
    attended &= (At<uint8_t>(terms.flags[i].view, at) != 0) != terms.flags[i].hides;
  }
  for (int i = 0; i < terms.bound_count; ++i) {
    const ScoreTerms::Bound& bound = terms.bounds[i];
    const int64_t edge = Position(bound.positions, at, at.row) + bound.offset;
    const int64_t key = Position(bound.key_positions, at, at.column);
    attended &= bound.is_last ? key <= edge : key >= edge;
  }
  return attended;
}

__device__ float Term(const ScoreTerms& terms, Axes at) {
  float term = 0;
  for (int i = 0; i < terms.bias_count; ++i) term += Number(terms.biases[i], at);
  if (!IsAttended(terms, at))
    term = terms.replaces || isinf(terms.fill) ? terms.fill : term + terms.fill;
  if (!(term <= terms.swallowing) || isinf(term)) return term;
  return -ldexpf(1, min(ilogbf(term) + 24, 127));
}

__global__ void WriteBias(Axes padded, int64_t keys, const __grid_constant__ ScoreTerms terms,
                          View bias) {
  ForEachRun(padded, [&](Axes at) {
    Run x;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      x[i] = at.column + i < keys ? Term(terms, {at.sequence, at.head, at.row, at.column + i}) : 0;
    }
    Store(bias, at, x);
  });
}

__global__ void FixUpRows(Axes extents, const __grid_constant__ RowFixup finish) {
  ForEachRun(extents, [&](Axes at) {
    float lse = -INFINITY;
    if (finish.first_row <= at.row && at.row < finish.end_row) {
      if (!finish.lse) return;
      const int64_t head = at.sequence * extents.head + at.head;
      lse = finish.lse[head * (finish.end_row - finish.first_row) + at.row - finish.first_row];
    }
    const bool empty = lse == -INFINITY;
    if (!empty && !isnan(lse)) return;
    const bool zero = finish.zeroes_nan_rows || (empty && finish.zeroes_empty_rows);
    Run x;
    for (float& element : x) element = zero ? 0 : NAN;
    Store(finish.output, at, x);
  });
}

}  // namespace

cudaError_t LaunchBias(Axes extents, const ScoreTerms& terms, View bias, cudaStream_t stream) {
  const Axes padded = {extents.sequence, extents.head, extents.row, bias.strides.row};
  WriteBias<<<Blocks(padded), kThreads, 0, stream>>>(padded, extents.column, terms, bias);
  return cudaGetLastError();
}

cudaError_t LaunchRowFixup(Axes extents, const RowFixup& finish, cudaStream_t stream) {
  FixUpRows<<<Blocks(extents), kThreads, 0, stream>>>(extents, finish);
  return cudaGetLastError();
}

}  // namespace relax_blas::cudnn
