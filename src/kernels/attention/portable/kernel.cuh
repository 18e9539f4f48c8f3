// Attention for sm_80 and later, made for few queries on many keys, and right for any.
//
// The rows of a block are the queries of all the heads that share one KV head, so keys and values
// are read once. A block takes one part of the keys, and its warps divide both the rows and each
// tile's keys. Their partial results are merged in a fixed order: the warps' in shared memory, and
// the parts' by a second launch. No key outside the span is read.
#pragma once

#include "kernels/attention/portable/products.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/sm80/async_copy.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::attention::portable {

// Four columns of a row, over some of the keys.
struct Partial {
  Tally tally;
  float4 sums{};

  template <typename C>
  __device__ static Partial Read(const float* row, int column) {
    const float2 tally = *reinterpret_cast<const float2*>(row + C::kValueDepth);
    return {{tally.x, tally.y}, *reinterpret_cast<const float4*>(row + column)};
  }

  __device__ void Merge(const Partial& other) {
    const float2 f = tally.Merge(other.tally);
    sums = {sums.x * f.x + other.sums.x * f.y, sums.y * f.x + other.sums.y * f.y,
            sums.z * f.x + other.sums.z * f.y, sums.w * f.x + other.sums.w * f.y};
  }

  __device__ Partial OfLane(int flipped) const {
    auto theirs = [&](float x) { return __shfl_xor_sync(kAllLanes, x, flipped); };
    return {{theirs(tally.top), theirs(tally.total)},
            {theirs(sums.x), theirs(sums.y), theirs(sums.z), theirs(sums.w)}};
  }

  template <typename C>
  __device__ void Finish(const Problem<C>& problem, int sequence, int head, int query,
                         int column) const {
    const float f = FinalFactor(problem, sequence, head, query, tally);
    const float4 x = f == 0 ? float4{} : float4{sums.x * f, sums.y * f, sums.z * f, sums.w * f};
    char* output = problem.output.At(sequence, head, query, column);
    if constexpr (C::kOutput == Element::kF32) {
      *reinterpret_cast<float4*>(output) = x;
    } else {
      *reinterpret_cast<uint2*>(output) = {Pack<C::kOutput>(x.x, x.y), Pack<C::kOutput>(x.z, x.w)};
    }
  }
};

// Copies `count` rows of `kBytes`, and fills the rest of the tile with zeros.
template <int kThreads, int kRows, int kBytes, int kPitch, typename Locate>
__device__ void CopyTile(char* tile, int count, Locate locate) {
  constexpr int kChunks = kPitch / 16 - 1;
#pragma unroll
  for (int first = 0; first < kRows * kChunks; first += kThreads) {
    const uint32_t index = first + threadIdx.x;
    if (kRows * kChunks % kThreads && index >= kRows * kChunks) break;
    const int row = index / kChunks, offset = index % kChunks * 16;
    const bool exists = row < count && offset < kBytes;
    sm80::CopyAsync(tile + row * kPitch + offset, exists ? locate(row) + offset : locate(0),
                    exists);
  }
}

template <typename C>
__device__ Span SpanOfPart(const Params<C>& params, const Block& block, int part) {
  const Survey<C> survey(params.problem, block);
  const Range all = survey.Candidates();
  const int steps = (max(all.end - all.begin, 0) + 15) / 16;
  const int each = (steps + params.parts - 1) / params.parts * 16;
  Range own{min(all.begin, all.end) + part * each, all.end};
  own.end = min(own.end, own.begin + each);
  if constexpr (C::kSurveyed) {
    __shared__ int scratch[Layout<C>::kWarps][8];
    return survey.template Scan<Layout<C>::kWarps>(own, threadIdx.x, scratch,
                                                   [] { __syncthreads(); });
  } else {
    return survey.Plain(own);
  }
}

// Leaves each warp's partial results in `shared`.
template <typename C>
__device__ void Gather(const Problem<C>& problem, const Block& block, const Span& span,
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
      CopyTile<L::kThreads, C::kKeys, C::kDepth * kBytes, L::kKeyPitch>(
          tile, end - start, [&](int row) { return keys + row * problem.key.strides[kRow]; });
      CopyTile<L::kThreads, C::kKeys, C::kValueDepth * kBytes, L::kValuePitch>(
          tile + L::kKeyBytes, end - start,
          [&](int row) { return values + row * problem.value.strides[kRow]; });
    }
    sm80::CommitCopies();
  };
  CopyTile<L::kThreads, C::kRows, C::kDepth * kBytes, L::kKeyPitch>(
      shared, block.count,
      [&](int row) { return problem.query.At(block.sequence, block.Head(row), block.Query(row)); });
#pragma unroll 1
  for (int stage = 0; stage < C::kStages - 1; ++stage) {
    load(stage, span.visited.begin + stage * C::kKeys);
  }

  const Scorer<C, L::kWarpKeys> scorer(problem, block, span, first_row);
  Softmax<C> softmax(problem.scale);
  float sums[L::kValueDepth / 2] = {};
  for (int start = span.visited.begin, stage = 0; start < end; start += C::kKeys) {
    sm80::AwaitCopies<C::kStages - 2>();
    __syncthreads();
    load(stage ? stage - 1 : C::kStages - 1, start + (C::kStages - 1) * C::kKeys);
    const char* tile = shared + L::kQueryBytes + stage * L::kStageBytes;
    stage = stage + 1 == C::kStages ? 0 : stage + 1;
    if (first_row >= block.count || start + first_key >= end) continue;
    float scores[L::kWarpKeys / 2] = {};
    MultiplyKeys<C>(shared + first_row * L::kKeyPitch, tile + first_key * L::kKeyPitch, scores);
    scorer.Apply(scores, start + first_key);
    softmax.Take(scores);
    softmax.Rescale(sums);
    MultiplyValues<C>(scores, tile + L::kKeyBytes + first_key * L::kValuePitch, sums);
  }
  sm80::AwaitCopies<0>();
  __syncthreads();

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    float* row =
        reinterpret_cast<float*>(shared) + (16 * warp + 8 * r + lane / 4) * L::kPartialFloats;
#pragma unroll
    for (int group = 0; group < L::kValueDepth / 8; ++group) {
      const int column = 8 * group + lane % 4 * 2, at = 4 * group + 2 * r;
      if (column < C::kValueDepth)
        *reinterpret_cast<float2*>(row + column) = {sums[at], sums[at + 1]};
    }
    const Tally tally = softmax.Finish(r);
    if (lane % 4 == 0) *reinterpret_cast<float2*>(row + C::kValueDepth) = {tally.top, tally.total};
  }
  __syncthreads();
}

template <typename C>
__device__ void MergeWarps(const Params<C>& params, const Block& block, int part,
                           const float* shared) {
  using L = Layout<C>;
  constexpr int kQuads = C::kValueDepth / 4;
  const Problem<C>& problem = params.problem;
  for (int index = threadIdx.x; index < block.count * kQuads; index += L::kThreads) {
    const int row = index / kQuads, column = index % kQuads * 4;
    Partial merged = Partial::Read<C>(shared + row * L::kPartialFloats, column);
#pragma unroll
    for (int warp = 1; warp < C::kKeyWarps; ++warp) {
      merged.Merge(Partial::Read<C>(shared + (warp * C::kRows + row) * L::kPartialFloats, column));
    }
    const int head = block.Head(row), query = block.Query(row);
    if (params.parts == 1) {
      merged.Finish(problem, block.sequence, head, query, column);
      continue;
    }
    const int64_t at = (int64_t{block.sequence} * problem.heads + head) * problem.queries + query;
    float* own = params.partials + (at * params.parts + part) * L::kPartialFloats;
    *reinterpret_cast<float4*>(own + column) = merged.sums;
    if (column == 0) {
      *reinterpret_cast<float2*>(own + C::kValueDepth) = {merged.tally.top, merged.tally.total};
    }
  }
}

template <typename C>
__device__ void MergeParts(const Params<C>& params) {
  constexpr int kQuads = C::kValueDepth / 4, kBatch = 4;
  const Problem<C>& problem = params.problem;
  const int thread = blockIdx.x * blockDim.x + threadIdx.x, lane = thread % kMergeLanes;
  const int row = thread / kMergeLanes / kQuads, column = thread / kMergeLanes % kQuads * 4;
  const bool exists = row < problem.sequences * problem.heads * problem.queries;
  Partial merged;
  for (int first = lane; exists && first < params.parts; first += kBatch * kMergeLanes) {
    Partial loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int part = first + i * kMergeLanes;
      const int64_t at = (int64_t{row} * params.parts + part) * Layout<C>::kPartialFloats;
      if (part < params.parts) loaded[i] = Partial::Read<C>(params.partials + at, column);
    }
#pragma unroll
    for (const Partial& each : loaded) merged.Merge(each);
  }
#pragma unroll
  for (int flipped = 1; flipped < kMergeLanes; flipped *= 2) merged.Merge(merged.OfLane(flipped));
  const int head = row / problem.queries;
  if (exists && lane == 0) {
    merged.Finish(problem, head / problem.heads, head % problem.heads, row % problem.queries,
                  column);
  }
}

template <typename C>
__device__ void Run(const Params<C>& params) {
  extern __shared__ __align__(16) char shared[];
  const Problem<C>& problem = params.problem;
  const int part = blockIdx.x % params.parts, unit = blockIdx.x / params.parts;
  const int head = unit / params.blocks * problem.group;
  // Under a causal mask the last blocks take longest, so they start first.
  const int first = (params.blocks - 1 - unit % params.blocks) * C::kRows;
  const Block block{head / problem.heads, head % problem.heads, problem.group, first,
                    min(C::kRows, problem.queries * problem.group - first)};
  AdmitNextKernel();
  AwaitPreviousKernel();
  if (params.merges) return MergeParts(params);
  Gather(problem, block, SpanOfPart(params, block, part), shared);
  MergeWarps(params, block, part, reinterpret_cast<const float*>(shared));
}

}  // namespace relax_blas::attention::portable
