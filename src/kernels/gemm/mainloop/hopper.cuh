// The Hopper mainloop: wgmma on both operands in the pipeline's stages.
//
// A whole warpgroup calls each function. It returns with the tile's accumulators in registers,
// those of int8 as the bits of an int32, no MMA in flight, and every stage that it read released.
#pragma once

#include "kernels/gemm/mainloop/tma_pipeline.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace relax_blas::gemm {

// Issues the MMAs of one k-block for 64 rows.
template <typename L, typename T>
__device__ void MultiplyStage(const Pipeline<L>& pipeline, int row, T* accumulators, bool add) {
  const uint32_t a = SharedAddress(pipeline.a()) + row * kLineBytes;
  const uint32_t b = SharedAddress(pipeline.b());
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    L::Mma(Describe<L::kAKMajor>(a, step), Describe<L::kBKMajor>(b, step), accumulators,
           add || step > 0);
  }
}

// Accumulates in the tensor cores, with one k-block in flight. `issued()` follows the last MMA.
template <typename L, typename T, typename Issued>
__device__ void Accumulate(const Tile& tile, int first_row, Pipeline<L>& pipeline,
                           T (&accumulators)[L::kRowBlocks][L::kAccumulators], Issued issued) {
  int previous = 0;
#pragma unroll 1
  for (int block = tile.first_k; block < tile.end_k; ++block, pipeline.Advance()) {
    pipeline.AwaitFull();
    BeginMmas();
#pragma unroll
    for (int i = 0; i < L::kRowBlocks; ++i) {
      MultiplyStage(pipeline, first_row + 64 * i, accumulators[i], block > tile.first_k);
    }
    CommitMmas();
    AwaitMmas<1>();
    if (block > tile.first_k) pipeline.Release(previous);
    previous = pipeline.stage;
  }
  issued();
  AwaitMmas<0>();
#pragma unroll
  for (auto& block : accumulators) Fence(block);
  pipeline.Release(previous);
}

template <typename L, typename Issued>
__device__ void AccumulateIntegers(const Tile& tile, int first_row, Pipeline<L>& pipeline,
                                   Accumulators<L>& accumulators, Issued issued) {
  uint32_t sums[L::kRowBlocks][L::kAccumulators];
  Accumulate(tile, first_row, pipeline, sums, issued);
#pragma unroll
  for (int each = 0; each < L::kRowBlocks * L::kAccumulators; ++each) {
    const int i = each / L::kAccumulators, j = each % L::kAccumulators;
    accumulators[i][j] = __uint_as_float(sums[i][j]);
  }
}

// A thread's scales for one k-block: of its two rows in each row block, and of each segment.
template <typename L>
struct BlockScales {
  __device__ void Read(const Pipeline<L>& pipeline, int row) {
    if constexpr (L::kBlockScaled) {
#pragma unroll
      for (int i = 0; i < 2 * L::kRowBlocks; ++i)
        rows[i] = *pipeline.scale(row + i / 2 * 64 + i % 2 * 8);
#pragma unroll
      for (int i = 0; i < L::kSegments; ++i) {
        // The shift gives zero. It keeps the value from a uniform register, whose move would wait.
        segments[i] = *pipeline.scale(L::kScaleRows + i + (row >> 16));
      }
    }
  }

  __device__ float Factor(int row_block, int accumulator) const {
    if constexpr (!L::kBlockScaled) return 1;
    return rows[2 * row_block + accumulator / 2 % 2] * segments[accumulator / (L::kSegmentN / 2)];
  }

  float rows[2 * L::kRowBlocks], segments[L::kSegments];
};

// The descriptor of a K-major operand's stage. It moves along with the pipeline: to derive it from
// the stage's number takes a chain of slow instructions, for which the tensor cores would wait.
template <typename L, int kStageBytes>
class StageDescriptor {
 public:
  __device__ explicit StageDescriptor(const char* stage)
      : low_(Describe<true>(SharedAddress(stage), 0)) {}

  __device__ uint64_t At(int line, int step) const {
    return Describe<true>(0, 0) >> 32 << 32 | low_ + line * kLineBytes / 16 + 2 * step;
  }

  __device__ void Follow(const Pipeline<L>& advanced) {
    low_ += (advanced.stage ? 1 : 1 - L::kStages) * (kStageBytes / 16);
  }

 private:
  uint32_t low_;
};

// FP8 tensor cores accumulate with 13 fraction bits, so each k-block is promoted: scaled and added
// in float32. Meanwhile they work for the other warpgroup, but only for as long as one MMA of a
// k-block takes. So all else is done while the warpgroup's own MMAs run, and after the last has
// been issued: to wait for a load between two of them costs a fifth of the speed.
template <typename L, typename Issued>
__device__ void AccumulatePromoted(const Tile& tile, int first_row, Pipeline<L>& pipeline,
                                   Accumulators<L>& accumulators, Issued issued) {
  constexpr int kParts = L::kTileN / L::kMmaN, kMmas = L::kRowBlocks * kParts;
#pragma unroll
  for (int i = 0; i < L::kRowBlocks * L::kAccumulators; ++i) {
    accumulators[i / L::kAccumulators][i % L::kAccumulators] = 0;
  }
  // The shuffles keep these in registers. Otherwise special registers are read between the MMAs.
  const uint32_t lane = __shfl_sync(~0u, threadIdx.x % 32, threadIdx.x);
  const int own_row = __shfl_sync(~0u, first_row + ThreadRow(), threadIdx.x);
  pipeline.shared = static_cast<char*>(__cvta_shared_to_generic(
      __shfl_sync(~0u, uint32_t(__cvta_generic_to_shared(pipeline.shared)), 0)));
  StageDescriptor<L, L::kABytes> a(pipeline.a() + first_row * kLineBytes);
  StageDescriptor<L, L::kBBytes> b(pipeline.b());
  BlockScales<L> next;
  pipeline.AwaitFull();
  next.Read(pipeline, own_row);
#pragma unroll 1
  for (int left = tile.end_k - tile.first_k; left > 0; --left) {
    const int stage = pipeline.stage;
    const BlockScales<L> scales = next;
#pragma unroll
    for (int mma = 0; mma < kMmas; ++mma) {
      const int row_block = mma / kParts, column = mma % kParts * L::kMmaN;
      float partial[L::kMmaN / 2];
      Fence(partial);
      BeginMmas();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        L::Mma(a.At(64 * row_block, step), b.At(column, step), partial, step > 0);
      }
      CommitMmas();
      if (mma == kMmas - 1) {
        __syncwarp();  // One lane releases the stage and its scales for all.
        pipeline.Advance();
        a.Follow(pipeline), b.Follow(pipeline);
        if (left > 1) {
          pipeline.AwaitFull();
          next.Read(pipeline, own_row);
        } else {
          issued();
        }
      }
      AwaitMmas<0>();
      Fence(partial);
      if (mma == kMmas - 1) pipeline.Release(stage, lane);
#pragma unroll
      for (int j = 0; j < L::kMmaN / 2; ++j) {
        float& sum = accumulators[row_block][column / 2 + j];
        sum = fmaf(partial[j], scales.Factor(row_block, column / 2 + j), sum);
      }
    }
  }
}

template <typename L>
__device__ void AddPartial(float& sum, float x) {
  sum = L::kIsInteger ? __uint_as_float(__float_as_uint(sum) + __float_as_uint(x)) : sum + x;
}

// Adds the split-K partials into the cluster's first block, in a fixed order. Every thread of the
// cluster passes the cluster barrier once here, and no block may exit until it is passed again.
template <typename L>
__device__ void ReduceSplitK(char* shared, int rank, Accumulators<L>& accumulators) {
  constexpr int kQuads = L::kAccumulators / 4;
  static_assert(L::kRowBlocks * kQuads * L::kConsumers * 16 <= L::kBufferOffset);
  auto* partials = reinterpret_cast<float4*>(shared) + threadIdx.x;
  const bool has_rows = ThreadRow() < L::kTileM;
  SyncNamed(L::kConsumers, kConsumersBarrier);  // The stages are no longer read.
  if (rank > 0 && has_rows) {
#pragma unroll
    for (int i = 0; i < L::kRowBlocks * kQuads; ++i) {
      const float* quad = accumulators[i / kQuads] + i % kQuads * 4;
      partials[i * L::kConsumers] = {quad[0], quad[1], quad[2], quad[3]};
    }
  }
  __syncwarp();
  ClusterArrive(), ClusterWait();
  if (rank == 0 && has_rows) {
#pragma unroll
    for (int other = 1; other < L::kSplitK; ++other) {
      const auto* remote = static_cast<const float4*>(__cluster_map_shared_rank(partials, other));
#pragma unroll
      for (int i = 0; i < L::kRowBlocks * kQuads; ++i) {
        const float4 partial = remote[i * L::kConsumers];
        float* quad = accumulators[i / kQuads] + i % kQuads * 4;
        AddPartial<L>(quad[0], partial.x), AddPartial<L>(quad[1], partial.y);
        AddPartial<L>(quad[2], partial.z), AddPartial<L>(quad[3], partial.w);
      }
    }
  }
}

}  // namespace relax_blas::gemm
