// The Hopper mainloop: wgmma on both operands in the pipeline's stages.
//
// A whole warpgroup calls each function. It returns with the tile's float32 accumulators in
// registers, no MMA in flight, and every stage that it read released.
#pragma once

#include "kernels/gemm/mainloop/tma_pipeline.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace relax_blas::gemm {

// Issues the MMAs of one k-block for 64 rows.
template <typename L>
__device__ void MultiplyStage(const Pipeline<L>& pipeline, int row, float* accumulators, bool add) {
  const uint32_t a = cute::cast_smem_ptr_to_uint(pipeline.a()) + row * kLineBytes;
  const uint32_t b = cute::cast_smem_ptr_to_uint(pipeline.b());
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    Issue<typename L::Mma>(Describe<L::kAKMajor>(a, step), Describe<L::kBKMajor>(b, step),
                           accumulators, add || step > 0,
                           std::make_index_sequence<L::kAccumulators>());
  }
}

// Accumulates in the tensor cores, with one k-block in flight. `issued()` follows the last MMA.
template <typename L, typename Issued>
__device__ void Accumulate(const Tile& tile, int first_row, Pipeline<L>& pipeline,
                           Accumulators<L>& accumulators, Issued issued) {
  int previous = 0;
#pragma unroll 1
  for (int block = tile.first_k; block < tile.end_k; ++block, pipeline.Advance()) {
    pipeline.AwaitFull();
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < L::kRowBlocks; ++i) {
      MultiplyStage(pipeline, first_row + 64 * i, accumulators[i], block > tile.first_k);
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<1>();
    if (block > tile.first_k) pipeline.Release(previous);
    previous = pipeline.stage;
  }
  issued();
  cute::warpgroup_wait<0>();
#pragma unroll
  for (auto& block : accumulators) Fence(block);
  pipeline.Release(previous);
}

// The products of a stage's block scales, by [row block][half of a gated pair][upper or lower row].
template <typename L>
__device__ void ReadFactors(const Pipeline<L>& pipeline, int first_row,
                            float (&factors)[L::kRowBlocks][2][2]) {
#pragma unroll
  for (int each = 0; each < 4 * L::kRowBlocks; ++each) {
    const int row = first_row + each / 4 * 64 + each % 2 * 8 + ThreadRow();
    const int weight = L::kScaleRows + L::kGated * (each / 2 % 2);
    factors[each / 4][each / 2 % 2][each % 2] =
        L::kBlockScaled ? pipeline.scales()[row] * pipeline.scales()[weight] : 1;
  }
}

// FP8 tensor cores accumulate with 13 fraction bits, so each k-block is promoted: scaled and added
// in float32.
template <typename L, typename Issued>
__device__ void AccumulatePromoted(const Tile& tile, int first_row, Pipeline<L>& pipeline,
                                   Accumulators<L>& accumulators, Issued issued) {
  static_assert(!L::kBlockScaled || 128 % L::kOutputN == 0, "a tile spans one block of scales");
#pragma unroll
  for (int i = 0; i < L::kRowBlocks * L::kAccumulators; ++i) {
    accumulators[i / L::kAccumulators][i % L::kAccumulators] = 0;
  }
#pragma unroll 1
  for (int block = tile.first_k; block < tile.end_k; ++block, pipeline.Advance()) {
    pipeline.AwaitFull();
    float factors[L::kRowBlocks][2][2];
    ReadFactors(pipeline, first_row, factors);
#pragma unroll
    for (int i = 0; i < L::kRowBlocks; ++i) {
      float partial[L::kAccumulators];
      Fence(partial);
      cute::warpgroup_arrive();
      MultiplyStage(pipeline, first_row + 64 * i, partial, false);
      cute::warpgroup_commit_batch();
      if (L::kBlockScaled && i == L::kRowBlocks - 1) {
#pragma unroll
        for (int weight = 0; weight <= L::kGated; ++weight) Fence(factors[i][weight]);
        __syncwarp();  // One lane releases the stage for all.
      }
      if (i == L::kRowBlocks - 1 && block == tile.end_k - 1) issued();
      cute::warpgroup_wait<0>();
      Fence(partial);
      if (i == L::kRowBlocks - 1) pipeline.Release(pipeline.stage);
#pragma unroll
      for (int j = 0; j < L::kAccumulators; ++j) {
        accumulators[i][j] =
            fmaf(partial[j], factors[i][j / (L::kOutputN / 2)][j / 2 % 2], accumulators[i][j]);
      }
    }
  }
}

// Adds the split-K partials into the cluster's first block, in a fixed order. Every thread of the
// cluster passes the cluster barrier once here, and no block may exit until it is passed again.
template <typename L>
__device__ void ReduceSplitK(char* shared, int rank, Accumulators<L>& accumulators) {
  constexpr int kQuads = L::kAccumulators / 4;
  static_assert(L::kRowBlocks * kQuads * L::kConsumers * 16 <= L::kBufferOffset);
  auto* partials = reinterpret_cast<float4*>(shared) + threadIdx.x;
  const bool has_rows = ThreadRow() < L::kTileM;
  NamedBarrier::sync(L::kConsumers, kConsumersBarrier);  // The stages are no longer read.
  if (rank > 0 && has_rows) {
#pragma unroll
    for (int i = 0; i < L::kRowBlocks * kQuads; ++i) {
      const float* quad = accumulators[i / kQuads] + i % kQuads * 4;
      partials[i * L::kConsumers] = {quad[0], quad[1], quad[2], quad[3]};
    }
  }
  __syncwarp();
  cute::cluster_sync();
  if (rank == 0 && has_rows) {
#pragma unroll
    for (int other = 1; other < L::kSplitK; ++other) {
      const auto* remote = static_cast<const float4*>(__cluster_map_shared_rank(partials, other));
#pragma unroll
      for (int i = 0; i < L::kRowBlocks * kQuads; ++i) {
        const float4 partial = remote[i * L::kConsumers];
        float* quad = accumulators[i / kQuads] + i % kQuads * 4;
        quad[0] += partial.x, quad[1] += partial.y, quad[2] += partial.z, quad[3] += partial.w;
      }
    }
  }
}

}  // namespace relax_blas::gemm
