// Attention for many queries on sm_90a, in the style of FlashAttention-3.
//
// The kernel is persistent and warp-specialized. One producer thread loads Q, K and V by TMA, and
// two or three consumer warpgroups each own 64 queries. P stays in registers as the A operand of P
// V. A tile's softmax overlaps the previous tile's P V, and with `C::kPingpong` also another
// warpgroup's MMAs. It takes f16 and bf16 and any lengths, and its results are deterministic.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "kernels/attention/hopper/pipeline.cuh"
#include "kernels/attention/softmax.cuh"
#include "kernels/sm80/overlap.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace relax_blas::attention::hopper {

namespace gmma = cute::SM90::GMMA;

template <typename C>
class Consumer {
 public:
  __device__ Consumer(const Params<C>& params, char* shared, Control<C>& control, int warpgroup)
      : problem_(params.problem),
        control_(control),
        base_(cute::cast_smem_ptr_to_uint(shared)),
        warpgroup_(warpgroup),
        queries_{control.queries},
        keys_{control.keys},
        values_{control.values},
        spans_{control.spans} {
    if (warpgroup == L::kConsumers - 1) PassTurn();
  }

  __device__ void Run(const QueryBlock& block) {
    const Span span = NextSpan(problem_, block, control_, spans_, kAllLanes);
    const int first_row = 64 * warpgroup_ + threadIdx.x % 128 / 32 * 16;
    OnlineSoftmax<C> softmax(problem_.scale);
    OutputAccumulators acc_o = {};
    if (int tiles = TileCount<C>(span)) {
      const Scorer<C, C::kBlockN> scorer(problem_, block, span, first_row);
      int start = span.visited.end - C::kBlockN;
      Scores scores;
      Probabilities probabilities;
      auto softmax_step = [&] {
        sm90::Fence(scores);
        keys_.Release();
        if (--tiles == 0) queries_.Release();
        scorer.Apply(scores, start);
        softmax.Update(scores);
        start -= C::kBlockN;
      };
      queries_.AwaitFull();
      keys_.AwaitFull();
      AwaitTurn();
      GemmQK(scores);
      PassTurn();
      cute::warpgroup_wait<0>();
      softmax_step();
      fragment::ToOperand<C::kElement>(scores, probabilities);
      while (tiles) {
        keys_.AwaitFull();
        AwaitTurn();
        GemmQK(scores);
        GemmPV(probabilities, acc_o);
        PassTurn();
        cute::warpgroup_wait<1>();
        softmax_step();
        AwaitPV(probabilities, acc_o);
        fragment::ToOperand<C::kElement>(scores, probabilities);
        softmax.Rescale(acc_o);
      }
      GemmPV(probabilities, acc_o);
      AwaitPV(probabilities, acc_o);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) Store(block, first_row, r, softmax.Finalize(r), acc_o);
  }

 private:
  using L = Layout<C>;
  using Scores = float[C::kBlockN / 2];
  using Probabilities = uint32_t[C::kBlockN / 4];
  using OutputAccumulators = float[L::kValueSlabs * kSlabColumns / 2];

  // Named barriers pass the tensor cores from one warpgroup to the next.
  __device__ void AwaitTurn() const {
    if constexpr (C::kPingpong) NamedBarrier::sync(256, kTurnBarrier + warpgroup_);
  }

  __device__ void PassTurn() const {
    const int next = warpgroup_ + 1 == L::kConsumers ? 0 : warpgroup_ + 1;
    if constexpr (C::kPingpong) NamedBarrier::arrive(256, kTurnBarrier + next);
  }

  __device__ void GemmQK(Scores& scores) const {
    const uint32_t query = base_ + queries_.slot * L::kQueryBytes + warpgroup_ * 64 * kLineBytes;
    const uint32_t key = base_ + L::kKeyOffset + keys_.slot * L::kKeyBytes;
    const uint64_t a = sm90::Describe<true>(query, 0), b = sm90::Describe<true>(key, 0);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < (C::kHeadDim + 15) / 16; ++step) {
      auto advance = [&](int rows) { return (step / 4 * rows * kLineBytes + step % 4 * 32) >> 4; };
      sm90::Issue<typename C::MmaQK>(a + advance(C::kBlockM), b + advance(C::kBlockN), scores,
                                     step > 0, std::make_index_sequence<C::kBlockN / 2>());
    }
    cute::warpgroup_commit_batch();
  }

  __device__ void GemmPV(Probabilities& probabilities, OutputAccumulators& acc_o) const {
    const uint32_t value = base_ + L::kValueOffset + values_.slot * L::kValueBytes;
    values_.AwaitFull();
    sm90::Fence(probabilities);
    sm90::Fence(acc_o);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < C::kBlockN / 16; ++step) {
      sm90::IssueFromRegisters<typename C::MmaPV>(
          probabilities + 4 * step, sm90::Describe<false, C::kBlockN>(value, step), acc_o,
          std::make_index_sequence<sizeof(OutputAccumulators) / sizeof(float)>());
    }
    cute::warpgroup_commit_batch();
  }

  __device__ void AwaitPV(Probabilities& probabilities, OutputAccumulators& acc_o) {
    cute::warpgroup_wait<0>();
    sm90::Fence(probabilities);
    sm90::Fence(acc_o);
    values_.Release();
  }

  __device__ void Store(const QueryBlock& block, int first_row, int r, SoftmaxState state,
                        OutputAccumulators& acc_o) const {
    const int row = fragment::Row(first_row, r), lane = threadIdx.x % 4;
    const int query = block.Query(row);
    const float scale = OutputScale(problem_, block.sequence, block.first_head, query, state);
    char* output = problem_.output.At(block.sequence, block.first_head, query);
    const bool in_bounds = row < block.rows;
    if constexpr (C::kOutput == Element::kF32) {
#pragma unroll
      for (int group = 0; group < C::kHeadDimV / 8; ++group) {
        const float* pair = acc_o + fragment::Register(r, 2 * group);
        const float2 result = scale == 0 ? float2{} : float2{pair[0] * scale, pair[1] * scale};
        if (in_bounds) reinterpret_cast<float2*>(output)[4 * group + lane] = result;
      }
    } else {
      // Neighbouring lanes swap a pair, so that a quad stores a whole 32-byte sector.
#pragma unroll
      for (int group = 0; group < C::kHeadDimV / 8; group += 2) {
        const float* x = acc_o + fragment::Register(r, 2 * group);
        const float* y = acc_o + fragment::Register(r, 2 * group + 2);
        const uint32_t low = Pack<C::kOutput>(x[0] * scale, x[1] * scale);
        const uint32_t high = Pack<C::kOutput>(y[0] * scale, y[1] * scale);
        const uint32_t swapped = __shfl_xor_sync(kAllLanes, lane % 2 ? low : high, 1);
        const uint2 result = scale == 0 ? uint2{}
                             : lane % 2 ? uint2{swapped, high}
                                        : uint2{low, swapped};
        const int own_group = group + lane % 2;
        if (in_bounds && own_group < C::kHeadDimV / 8) {
          reinterpret_cast<uint2*>(output)[2 * own_group + lane / 2] = result;
        }
      }
    }
  }

  const Problem<C>& problem_;
  Control<C>& control_;
  const uint32_t base_;
  const int warpgroup_;
  Ring<L::kQueryStages> queries_;
  Ring<L::kStages> keys_, values_;
  Ring<kSpanSlots> spans_;
};

template <typename C>
__device__ void Run(const Params<C>& params) {
  using L = Layout<C>;
  constexpr int kProducerRegisters = L::kConsumers == 3 ? 32 : C::kScansMask ? 56 : 40;
  extern __shared__ __align__(1024) char shared[];
  auto& control = *reinterpret_cast<Control<C>*>(shared + L::kControlOffset);
  // The shuffle tells the compiler that the index is uniform across the warp.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (threadIdx.x == 0) {
    control.queries.Init(4 * L::kConsumers);
    control.keys.Init(4 * L::kConsumers);
    control.values.Init(4 * L::kConsumers);
    if (C::kScansMask) control.spans.Init(4 * L::kConsumers + 1);
    cutlass::arch::fence_view_async_shared();
  } else if (threadIdx.x == 32 && params.problem.keys) {
    for (const HeadMap* map : {&params.query, &params.key, &params.value}) {
      cute::prefetch_tma_descriptor(&map->tensor);
    }
  }
  __syncthreads();
  AwaitPreviousKernel();
  AdmitNextKernel();

  if (warp < 4) {
    cutlass::arch::warpgroup_reg_dealloc<kProducerRegisters>();
    if (threadIdx.x == 0) LoadTiles(params, shared, control);
    if constexpr (C::kScansMask) {
      if (warp > 0) ScanMasks(params, control, threadIdx.x - 32);
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<(512 - kProducerRegisters) / L::kConsumers / 8 * 8>();
    Consumer<C> consumer(params, shared, control, warp / 4 - 1);
    ForEachBlock(params.problem, params.schedule,
                 [&](const QueryBlock& block) { consumer.Run(block); });
  }
}

}  // namespace relax_blas::attention::hopper
