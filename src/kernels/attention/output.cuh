// Stores a warp's finished rows: as the output or, where their keys are split, as partial results.
//
// A partial result is a row's unnormalized accumulators, then its row_max and row_sum. Partial
// results are merged in a fixed order, so the output is deterministic.
#pragma once

#include "kernels/attention/encoder.cuh"
#include "kernels/attention/softmax.cuh"

namespace relax_blas::attention {

// Four columns of a partial result.
struct Partial {
  SoftmaxState state;
  float4 acc_o{};

  template <typename C>
  __device__ static Partial Read(const float* row, int column) {
    const float2 state = *reinterpret_cast<const float2*>(row + C::kHeadDimV);
    return {{state.x, state.y}, *reinterpret_cast<const float4*>(row + column)};
  }

  template <typename C>
  __device__ void Write(float* row, int column) const {
    *reinterpret_cast<float4*>(row + column) = acc_o;
    if (!column) *reinterpret_cast<float2*>(row + C::kHeadDimV) = {state.row_max, state.row_sum};
  }

  // The exponentials wait only for the common maximum, and not for one another.
  template <int kCount>
  __device__ void Merge(const Partial (&others)[kCount]) {
    float new_max = state.row_max;
#pragma unroll
    for (const Partial& other : others) new_max = fmaxf(new_max, other.state.row_max);
    const float base = new_max == -INFINITY ? 0 : new_max;
    Partial sum{{new_max, 0}};
    auto add = [&](const Partial& x) {
      const float f = Exp2((x.state.row_max - base) * kLog2E);
      sum.state.row_sum += x.state.row_sum * f;
      sum.acc_o = {sum.acc_o.x + x.acc_o.x * f, sum.acc_o.y + x.acc_o.y * f,
                   sum.acc_o.z + x.acc_o.z * f, sum.acc_o.w + x.acc_o.w * f};
    };
    add(*this);
#pragma unroll
    for (const Partial& other : others) add(other);
    *this = sum;
  }

  // Merges the rows `locate(i)` for i = first, first + step, ... below `count`.
  template <typename C, int kBatch, typename Locate>
  __device__ void MergeRows(int column, int first, int step, int count, Locate locate) {
    for (; first < count; first += kBatch * step) {
      Partial loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * step < count) loaded[i] = Read<C>(locate(first + i * step), column);
      }
      Merge(loaded);
    }
  }

  __device__ Partial ShuffleXor(int lane_mask) const {
    auto shuffle = [&](float x) { return __shfl_xor_sync(kAllLanes, x, lane_mask); };
    return {{shuffle(state.row_max), shuffle(state.row_sum)},
            {shuffle(acc_o.x), shuffle(acc_o.y), shuffle(acc_o.z), shuffle(acc_o.w)}};
  }

  template <typename C>
  __device__ void StoreOutput(const Problem<C>& problem, int sequence, int head, int query,
                              int column) const {
    const float f = OutputScale(problem, sequence, head, query, state);
    const float4 x = f == 0 ? float4{} : float4{acc_o.x * f, acc_o.y * f, acc_o.z * f, acc_o.w * f};
    char* output = problem.output.At(sequence, head, query, column);
    if constexpr (C::kOutput == Element::kF32) {
      *reinterpret_cast<float4*>(output) = x;
    } else {
      const Encoder<C> encoder(problem);
      *reinterpret_cast<typename Encoder<C>::Vector*>(output) =
          encoder.Join(encoder.Pair(x.x, x.y), encoder.Pair(x.z, x.w));
    }
  }
};

// The thread's part of its row `r`, of accumulators in the layout of fragment.cuh.
template <typename C>
__device__ void StorePartial(float* row, const float* acc_o, int r, SoftmaxState state) {
#pragma unroll
  for (int c = 0; c < (C::kHeadDimV + 7) / 8 * 2; c += 2) {
    const float* pair = acc_o + fragment::Register(r, c);
    const int column = fragment::Column(c);
    if (C::kHeadDimV % 8 == 0 || column < C::kHeadDimV) {
      *reinterpret_cast<float2*>(row + column) = {pair[0], pair[1]};
    }
  }
  if (threadIdx.x % 4 == 0) {
    *reinterpret_cast<float2*>(row + C::kHeadDimV) = {state.row_max, state.row_sum};
  }
}

// The same for the output, where `r` is the block's `row`. A whole warp calls this.
template <typename C>
__device__ void StoreOutput(const Problem<C>& problem, const QueryBlock& block, int row,
                            const float* acc_o, int r, SoftmaxState state) {
  const int lane = threadIdx.x % 4, head = block.Head(row), query = block.Query(row);
  const float scale = OutputScale(problem, block.sequence, head, query, state);
  char* output = problem.output.At(block.sequence, head, query);
  const bool in_bounds = row < block.rows;
  if constexpr (C::kOutput == Element::kF32) {
#pragma unroll
    for (int group = 0; group < (C::kHeadDimV + 7) / 8; ++group) {
      const float* pair = acc_o + fragment::Register(r, 2 * group);
      const float2 result = scale == 0 ? float2{} : float2{pair[0] * scale, pair[1] * scale};
      if (in_bounds && 8 * group + 2 * lane < C::kHeadDimV) {
        reinterpret_cast<float2*>(output)[4 * group + lane] = result;
      }
    }
  } else {
    using Vector = typename Encoder<C>::Vector;
    const Encoder<C> encoder(problem);
    const uint32_t zeros = encoder.Pair(0, 0);
    // Neighboring lanes swap a pair, so that a quad stores 16 columns: of 16 bits, a whole sector.
#pragma unroll
    for (int group = 0; group < C::kHeadDimV / 8; group += 2) {
      const float* x = acc_o + fragment::Register(r, 2 * group);
      const float* y = acc_o + fragment::Register(r, 2 * group + 2);
      const uint32_t low = encoder.Pair(x[0] * scale, x[1] * scale);
      const uint32_t high = encoder.Pair(y[0] * scale, y[1] * scale);
      const uint32_t swapped = __shfl_xor_sync(kAllLanes, lane % 2 ? low : high, 1);
      // nvcc would choose between whole vectors with divergent branches, but selects their halves.
      const uint32_t first = lane % 2 ? swapped : low, second = lane % 2 ? high : swapped;
      const Vector result = encoder.Join(scale == 0 ? zeros : first, scale == 0 ? zeros : second);

      const int own_group = group + lane % 2;
      if (in_bounds && own_group < C::kHeadDimV / 8) {
        reinterpret_cast<Vector*>(output)[2 * own_group + lane / 2] = result;
      }
    }
  }
}

// Stores the warp's 16 rows from `first_row` of the block on: as the output, or if they are
// `partial`, among the block's `partials`.
template <typename C>
__device__ void StoreRows(const Problem<C>& problem, const QueryBlock& block, int first_row,
                          const OnlineSoftmax<C>& softmax, const float* acc_o, float* partials,
                          bool partial) {
  const SoftmaxState states[] = {softmax.Finalize(0), softmax.Finalize(1)};
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = fragment::Row(first_row, r);
    if (!partial) {
      StoreOutput(problem, block, row, acc_o, r, states[r]);
    } else if (row < block.rows) {
      StorePartial<C>(partials + row * kPartialFloats<C>, acc_o, r, states[r]);
    }
  }
}

}  // namespace relax_blas::attention
