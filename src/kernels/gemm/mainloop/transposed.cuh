// The transposed mainloop: dequantizes weights into registers, which are wgmma's first operand.
//
// So the MMA's rows are weights, and its columns are rows of `a`. A thread has two weights in each
// row block of 64. The four threads of a quad read the same 16 bytes of codes, and each picks its
// own, which is as fast as permuting `a` would be. Each fragment of 32 codes along K is dequantized
// while the one before is multiplied.
#pragma once

#include "kernels/gemm/mainloop/quantized_loads.cuh"
#include "kernels/gemm/mainloop/tma_pipeline.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace relax_blas::gemm {

// Starts the codes of the first stages on their way into L2. One thread calls it. L2 is coherent,
// so this is correct even while the previous kernel writes the weights.
template <typename L>
__device__ void PrefetchCodes(const Params<L>& params, const Tile& tile) {
  for (int block = tile.first_k; block < min(tile.end_k, tile.first_k + L::kStages); ++block) {
#pragma unroll
    for (int i = 0; i <= L::kGated; ++i) {
      const Map& map = params.b_maps[tile.output + i];
      TmaPrefetch(&map.tensor, block * L::kCodeBytes, tile.column, tile.batch * map.batched);
    }
  }
}

// Starts the TMA copies of one k-block. One thread calls it, once the stage is empty.
template <typename L>
__device__ void LoadCodesAndRows(const Params<L>& params, const Tile& tile,
                                 const Pipeline<L>& pipeline, int block) {
  const auto hint = params.weights_read_once ? CacheHint::kEvictFirst : CacheHint::kNormal;
  Barrier& full = pipeline.full(pipeline.stage);
  full.ArriveAndExpect(LoadedRows<L>(tile) * L::kBlockK * 2 + L::kBBytes);
#pragma unroll
  for (int i = 0; i <= L::kGated; ++i) {
    LoadBox<true, 1>(params.b_maps[tile.output + i], full, pipeline.b() + i * L::kBBytes / 2,
                     tile.batch, tile.column, block * L::kCodeBytes, hint);
  }
#pragma unroll
  for (int slab = 0; slab < !L::kIsRouted * L::kBlockK / 64; ++slab) {
    LoadRows<L, 1>(params, tile, full, pipeline.a() + slab * L::kSlabBytes, 0,
                   block * L::kBlockK + slab * 64);
  }
}

// Which of the tile's kTileN weights is the thread's `index`th.
template <typename L>
__device__ int WeightLine(int index) {
  return (threadIdx.x / 128 * L::kRowBlocks + index / 2) * 64 + ThreadRow() + index % 2 * 8;
}

// 32 codes along K for each of a thread's weights.
template <typename L>
class CodeFragment {
  static constexpr int kVectors = IsNibble(L::kCode) ? 1 : 2;

 public:
  __device__ CodeFragment()
      : own_(WeightLine<L>(0) * L::kCodeBytes + ThreadRow() % 8 * L::kCodeBytes / kLineBytes * 16) {
    asm volatile("" : "+r"(own_));  // Or it would be computed again for each stage.
  }

  __device__ void Load(const Pipeline<L>& pipeline, int fragment) {
    const uint32_t first = own_ + pipeline.stage * L::kBBytes;
#pragma unroll
    for (int each = 0; each < 2 * L::kRowBlocks * kVectors; ++each) {
      const int i = each / kVectors, vector = fragment * kVectors + each % kVectors;
      const char* lines = pipeline.shared + L::kBOffset + (i / 2 * 64 + i % 2 * 8) * L::kCodeBytes;
      vectors_[i][each % kVectors] = *reinterpret_cast<const uint4*>(lines + (first ^ vector * 16));
    }
  }

  // The four pairs of the thread's `i`th weight: two for each MMA.
  __device__ void Unpack(int i, uint32_t* pairs) const {
    Unpacker<L>::ForQuad(vectors_[i], threadIdx.x % 4, pairs);
  }

 private:
  uint32_t own_;  // The swizzled offset in a stage of the first weight's first vector.
  uint4 vectors_[2 * L::kRowBlocks][kVectors];
};

template <typename L>
using QuadDequantizer = Dequantizer<L, Unpacker<L>::kQuadPairing>;

// A whole warpgroup calls this. It leaves no MMA in flight, and the accumulators multiplied by
// `Dequantizer::kFactor`.
template <typename L>
__device__ void AccumulateTransposed(const Params<L>& params, const Tile& tile, char* shared,
                                     Accumulators<L>& accumulators) {
  constexpr int kSteps = 2, kFragments = L::kBlockK / 16 / kSteps;
  Pipeline<L> pipeline{shared};
  DequantizerStream<L, 2 * L::kRowBlocks, Unpacker<L>::kQuadPairing, 16> dequantizers(
      params, tile, [](int i) { return WeightLine<L>(i); });
  CodeFragment<L> codes;
  uint32_t weights[2][kSteps][L::kRowBlocks][4];  // Double-buffered; a step is 16 along K.
  int previous = 0;
#pragma unroll
  for (auto& block : accumulators) {
#pragma unroll
    for (float& sum : block) sum = 0;
    Fence(block);
  }
#pragma unroll 1
  for (int block = tile.first_k; block < tile.end_k; ++block, pipeline.Advance()) {
    pipeline.AwaitFull();
    codes.Load(pipeline, 0);
    const uint32_t a = SharedAddress(pipeline.a());
#pragma unroll
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      auto& own = weights[fragment % 2];
      uint32_t pairs[2 * L::kRowBlocks][2 * kSteps];
#pragma unroll
      for (int i = 0; i < 2 * L::kRowBlocks; ++i) codes.Unpack(i, pairs[i]);
      if (fragment + 1 < kFragments) codes.Load(pipeline, fragment + 1);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        dequantizers.Refill(16 * (kSteps * fragment + step));
        dequantizers.AdvanceTo(16 * (kSteps * fragment + step));
#pragma unroll
        for (int each = 0; each < 4 * L::kRowBlocks; ++each) {
          const int i = each / 4 * 2 + each % 2, pair = 2 * step + each / 2 % 2;
          own[step][each / 4][each % 4] = dequantizers.current[i].Apply(pairs[i][pair], pair);
        }
#pragma unroll
        for (auto& registers : own[step]) Fence(registers);
      }
      BeginMmas();
#pragma unroll
      for (int each = 0; each < kSteps * L::kRowBlocks; ++each) {
        const int step = each / L::kRowBlocks, i = each % L::kRowBlocks;
        const int k_step = kSteps * fragment + step;
        const uint64_t rows = Describe<true>(a, k_step % 4) + k_step / 4 * L::kSlabBytes / 16;
        L::Mma(own[step][i], rows, accumulators[i], true);
      }
      CommitMmas();
      AwaitMmas<1>();
      if (fragment == 0 && block > tile.first_k) pipeline.Release(previous);
    }
    previous = pipeline.stage;
  }
  AwaitMmas<0>();
#pragma unroll
  for (auto& block : accumulators) Fence(block);
}

// Transposes the accumulators into shared memory, over the stages. All consumers call it.
template <typename L>
__device__ void WritePartials(const Accumulators<L>& accumulators, int rows, char* shared) {
  SyncNamed(L::kConsumers, kConsumersBarrier);  // The stages are no longer read.
#pragma unroll
  for (int each = 0; each < L::kRowBlocks * L::kAccumulators; ++each) {
    const int block = each / L::kAccumulators, index = each % L::kAccumulators;
    const int row = index / 4 * 8 + threadIdx.x % 4 * 2 + index % 2;
    const int line = WeightLine<L>(2 * block + index / 2 % 2);
    if (row < rows)
      reinterpret_cast<float*>(shared)[row * L::kPartialsStride + line] =
          accumulators[block][index];
  }
}

// Adds two adjacent partials over the cluster's blocks, in a fixed order, if they `exist`.
template <typename L>
__device__ float2 ReducePartials(char* shared, int row, int column, bool exist) {
  float* own = reinterpret_cast<float*>(shared) + row * L::kPartialsStride + column;
  float2 sum{};
#pragma unroll
  for (int rank = 0; rank < L::kSplitK; ++rank) {
    const uint32_t address = SharedAddress(own);
    float2 x{};
    if constexpr (L::kSplitK > 1) {
      // A branch would keep the loads from overlapping.
      asm volatile(
          "{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.shared::cluster.v2.f32 {%0, %1}, [%2]; }"
          : "+f"(x.x), "+f"(x.y)
          : "r"(AddressIn(address, rank)), "r"(int{exist}));
    } else if (exist) {
      x = *reinterpret_cast<float2*>(own);
    }
    sum.x += x.x, sum.y += x.y;
  }
  return {sum.x / QuadDequantizer<L>::kFactor, sum.y / QuadDequantizer<L>::kFactor};
}

}  // namespace relax_blas::gemm
