// Split-KV attention for sm_80 and later, as in Flash-Decoding. It is tuned for few queries on many
// keys, but takes any lengths, in f16, bf16 or f32.
//
// A block's rows pack the queries of all the heads that share a KV head, so K and V are read once.
// A CTA takes one block and one split of its keys, and its warps divide both the rows and each
// tile's keys. Partial results are combined in a fixed order, so results are deterministic: the
// warps' in shared memory, and the splits' by a second launch. No key outside the span is read.
#pragma once

#include "kernels/attention/sm80/gemms.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/sm80/async_copy.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::attention::sm80 {

// Four columns of a row's unnormalized output, over some of its keys.
struct Partial {
  SoftmaxState state;
  float4 acc_o{};

  template <typename C>
  __device__ static Partial Read(const float* row, int column) {
    const float2 state = *reinterpret_cast<const float2*>(row + C::kHeadDimV);
    return {{state.x, state.y}, *reinterpret_cast<const float4*>(row + column)};
  }

  __device__ void Merge(const Partial& other) {
    const float2 f = state.Merge(other.state);
    acc_o = {acc_o.x * f.x + other.acc_o.x * f.y, acc_o.y * f.x + other.acc_o.y * f.y,
             acc_o.z * f.x + other.acc_o.z * f.y, acc_o.w * f.x + other.acc_o.w * f.y};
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
      *reinterpret_cast<uint2*>(output) = {Pack<C::kOutput>(x.x, x.y), Pack<C::kOutput>(x.z, x.w)};
    }
  }
};

// Starts copying `count` rows of `kBytes`, from `locate(row)`, and zero-fills the rest of the tile.
template <int kThreads, int kRows, int kBytes, int kPitch, typename Locate>
__device__ void CopyTile(char* tile, int count, Locate locate) {
  constexpr int kChunks = kPitch / 16 - 1;
#pragma unroll
  for (int first = 0; first < kRows * kChunks; first += kThreads) {
    const uint32_t index = first + threadIdx.x;
    if (kRows * kChunks % kThreads && index >= kRows * kChunks) break;
    const int row = index / kChunks, offset = index % kChunks * 16;
    const bool in_bounds = row < count && offset < kBytes;
    CopyAsync(tile + row * kPitch + offset, in_bounds ? locate(row) + offset : locate(0),
              in_bounds);
  }
}

// Splits are equal multiples of 16 keys, so the last ones may be short or empty.
template <typename C>
__device__ Span SpanOfSplit(const Params<C>& params, const QueryBlock& block, int split) {
  const SpanFinder<C> finder(params.problem, block);
  const Range all = finder.Candidates();
  const int steps = (max(all.end - all.begin, 0) + 15) / 16;
  const int split_keys = (steps + params.splits - 1) / params.splits * 16;
  Range keys{min(all.begin, all.end) + split * split_keys, all.end};
  keys.end = min(keys.end, keys.begin + split_keys);
  if constexpr (C::kScansMask) {
    __shared__ ScanScratch scratch[Layout<C>::kWarps];
    return finder.template Scan<Layout<C>::kWarps>(keys, threadIdx.x, scratch,
                                                   [] { __syncthreads(); });
  } else {
    return finder.WithoutScan(keys);
  }
}

// A multistage cp.async loop over the span. Leaves each warp's partial results in `shared`.
template <typename C>
__device__ void Mainloop(const Problem<C>& problem, const QueryBlock& block, const Span& span,
                         char* shared) {
  using L = Layout<C>;
  constexpr int kBytes = SizeOf(C::kElement);
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int first_row = warp % L::kRowWarps * 16, first_key = warp / L::kRowWarps * L::kWarpKeys;
  const int head = block.first_head / problem.group, end = span.visited.end;
  auto load = [&](int stage, int start) {
    if (start < end) {
      char* tile = shared + L::kQueryBytes + stage * L::kStageBytes;
      const char* keys = problem.key.At(block.sequence, head, start);
      const char* values = problem.value.At(block.sequence, head, start);
      CopyTile<L::kThreads, C::kBlockN, C::kHeadDim * kBytes, L::kKeyPitch>(
          tile, end - start, [&](int row) { return keys + row * problem.key.strides[kRow]; });
      CopyTile<L::kThreads, C::kBlockN, C::kHeadDimV * kBytes, L::kValuePitch>(
          tile + L::kKeyBytes, end - start,
          [&](int row) { return values + row * problem.value.strides[kRow]; });
    }
    CommitCopies();
  };
  CopyTile<L::kThreads, C::kBlockM, C::kHeadDim * kBytes, L::kKeyPitch>(
      shared, block.rows,
      [&](int row) { return problem.query.At(block.sequence, block.Head(row), block.Query(row)); });
#pragma unroll 1
  for (int stage = 0; stage < C::kStages - 1; ++stage) {
    load(stage, span.visited.begin + stage * C::kBlockN);
  }

  const Scorer<C, L::kWarpKeys> scorer(problem, block, span, first_row);
  OnlineSoftmax<C> softmax(problem.scale);
  float acc_o[L::kPaddedHeadDimV / 2] = {};
  for (int start = span.visited.begin, stage = 0; start < end; start += C::kBlockN) {
    AwaitCopies<C::kStages - 2>();
    __syncthreads();
    load(stage ? stage - 1 : C::kStages - 1, start + (C::kStages - 1) * C::kBlockN);
    const char* tile = shared + L::kQueryBytes + stage * L::kStageBytes;
    stage = stage + 1 == C::kStages ? 0 : stage + 1;
    if (first_row >= block.rows || start + first_key >= end) continue;
    float scores[L::kWarpKeys / 2] = {};
    GemmQK<C>(shared + first_row * L::kKeyPitch, tile + first_key * L::kKeyPitch, scores);
    scorer.Apply(scores, start + first_key);
    softmax.Update(scores);
    softmax.Rescale(acc_o);
    GemmPV<C>(scores, tile + L::kKeyBytes + first_key * L::kValuePitch, acc_o);
  }
  AwaitCopies<0>();
  __syncthreads();

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float* row =
        reinterpret_cast<float*>(shared) + (16 * warp + 8 * r + lane / 4) * L::kPartialFloats;
#pragma unroll
    for (int group = 0; group < L::kPaddedHeadDimV / 8; ++group) {
      const int column = 8 * group + lane % 4 * 2, at = fragment::Register(r, 2 * group);
      if (column < C::kHeadDimV)
        *reinterpret_cast<float2*>(row + column) = {acc_o[at], acc_o[at + 1]};
    }
    const SoftmaxState state = softmax.Finalize(r);
    if (lane % 4 == 0)
      *reinterpret_cast<float2*>(row + C::kHeadDimV) = {state.row_max, state.row_sum};
  }
  __syncthreads();
}

// Stores the block's output or, if there are several splits, its partial results.
template <typename C>
__device__ void CombineWarps(const Params<C>& params, const QueryBlock& block, int split,
                             const float* shared) {
  using L = Layout<C>;
  constexpr int kVectors = C::kHeadDimV / 4;
  const Problem<C>& problem = params.problem;
  for (int index = threadIdx.x; index < block.rows * kVectors; index += L::kThreads) {
    const int row = index / kVectors, column = index % kVectors * 4;
    Partial merged = Partial::Read<C>(shared + row * L::kPartialFloats, column);
#pragma unroll
    for (int warp = 1; warp < C::kKeyWarps; ++warp) {
      merged.Merge(
          Partial::Read<C>(shared + (warp * C::kBlockM + row) * L::kPartialFloats, column));
    }
    const int head = block.Head(row), query = block.Query(row);
    if (params.splits == 1) {
      merged.StoreOutput(problem, block.sequence, head, query, column);
      continue;
    }
    const int64_t at = (int64_t{block.sequence} * problem.heads + head) * problem.queries + query;
    float* partial = params.partials + (at * params.splits + split) * L::kPartialFloats;
    *reinterpret_cast<float4*>(partial + column) = merged.acc_o;
    if (column == 0) {
      *reinterpret_cast<float2*>(partial + C::kHeadDimV) = {merged.state.row_max,
                                                            merged.state.row_sum};
    }
  }
}

template <typename C>
__device__ void CombineSplits(const Params<C>& params) {
  constexpr int kVectors = C::kHeadDimV / 4, kBatch = 4;
  const Problem<C>& problem = params.problem;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, lane = thread % kCombineLanes;
  const int row = thread / kCombineLanes / kVectors, column = thread / kCombineLanes % kVectors * 4;
  const bool in_bounds = row < problem.sequences * problem.heads * problem.queries;
  Partial merged;
  for (int first = lane; in_bounds && first < params.splits; first += kBatch * kCombineLanes) {
    Partial loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int split = first + i * kCombineLanes;
      const int64_t at = (int64_t{row} * params.splits + split) * Layout<C>::kPartialFloats;
      if (split < params.splits) loaded[i] = Partial::Read<C>(params.partials + at, column);
    }
#pragma unroll
    for (const Partial& each : loaded) merged.Merge(each);
  }
#pragma unroll
  for (int lane_mask = 1; lane_mask < kCombineLanes; lane_mask *= 2)
    merged.Merge(merged.ShuffleXor(lane_mask));
  const int head = row / problem.queries;
  if (in_bounds && lane == 0) {
    merged.StoreOutput(problem, head / problem.heads, head % problem.heads, row % problem.queries,
                       column);
  }
}

template <typename C>
__device__ void Run(const Params<C>& params) {
  extern __shared__ __align__(16) char shared[];
  const Problem<C>& problem = params.problem;
  const int split = blockIdx.x % params.splits, item = blockIdx.x / params.splits;
  const int head = item / params.blocks * problem.group;
  // Under a causal mask the last blocks take longest, so they start first.
  const int first = (params.blocks - 1 - item % params.blocks) * C::kBlockM;
  const QueryBlock block{head / problem.heads, head % problem.heads, problem.group, first,
                         min(C::kBlockM, problem.queries * problem.group - first)};
  AdmitNextKernel();
  AwaitPreviousKernel();
  if (params.combines) return CombineSplits(params);
  Mainloop(problem, block, SpanOfSplit(params, block, split), shared);
  CombineWarps(params, block, split, reinterpret_cast<const float*>(shared));
}

}  // namespace relax_blas::attention::sm80
