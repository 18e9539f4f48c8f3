// The device side of stream_k.h.
//
// A block takes its share backwards, so it hands its sums over before it waits for any. It waits
// only for blocks with lower indices, which a GPU starts first. So no wait can last forever.
#pragma once

#include "kernels/gemm/scheduler/tiles.cuh"

namespace relax_blas::gemm {

// The pieces of tiles that a block computes. All of its threads call each method.
template <typename L>
class StreamKShare {
  // The workspace is not initialized, and clearing it would take a launch. So a flag is set when it
  // holds these 64 random bits, and its one reader clears it.
  static constexpr uint64_t kReady = 0xC6B1'7F3A'95D2'E84Dull;
  static constexpr int kVectors = L::kTileM * L::kTileN / L::kThreads / 4;

 public:
  __device__ __forceinline__ explicit StreamKShare(const Params<L>& params)
      : params_(params), end_(Index() < 0 ? 0 : Start(Index() + 1)) {}

  __device__ __forceinline__ bool IsDone() const { return Index() < 0 || end_ <= Start(Index()); }

  __device__ __forceinline__ Tile Next() {
    const bool shares = Index() >= 0;
    const int unit = shares ? uint32_t(end_ - 1) / params_.k_blocks : Index();
    Tile tile = Locate(params_, params_.stream_k.whole_units + unit, 0);
    if (shares) {
      const int origin = unit * params_.k_blocks;
      tile.first_k = max(Start(Index()) - origin, 0), tile.end_k = end_ - origin;
      end_ = origin;
    }
    return tile;
  }

  // For a piece that ends before its tile does. Only a block's first can.
  template <typename Accumulators>
  __device__ __forceinline__ void HandOver(const Accumulators& accumulators) const {
    const auto* sums = reinterpret_cast<const Vector*>(accumulators);
#pragma unroll
    for (int i = 0; i < kVectors; ++i) __stcg(Partials(Index()) + i * L::kThreads, sums[i]);
    __syncthreads();
    if (threadIdx.x == 0) {
      asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(params_.stream_k.flags + Index()),
                   "l"(kReady)
                   : "memory");
    }
  }

  // For a piece that ends its tile, and does not start it.
  template <typename Accumulators>
  __device__ __forceinline__ void Collect(Accumulators& accumulators) const {
    // The last block whose share starts at or before the tile's first k-block, which is `end_`.
    const int first = (uint32_t(end_ + 1) * params_.stream_k.blocks - 1) / Total();
    if (first + int(threadIdx.x) < Index()) {
      uint64_t *flag = params_.stream_k.flags + first + threadIdx.x, seen;
      do {
        asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(seen) : "l"(flag) : "memory");
      } while (seen != kReady);
      *flag = 0;
    }
    __syncthreads();
    auto* sums = reinterpret_cast<Vector*>(accumulators);
#pragma unroll 1
    for (int other = first; other < Index(); ++other) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const Vector x = __ldcg(Partials(other) + i * L::kThreads);
        sums[i].x += x.x, sums[i].y += x.y, sums[i].z += x.z, sums[i].w += x.w;
      }
    }
  }

 private:
  using Vector = std::conditional_t<std::is_same_v<typename L::Sum, int>, int4, float4>;

  // Among the blocks that share tiles. It is negative for the others.
  __device__ __forceinline__ int Index() const {
    return int(blockIdx.x) - params_.stream_k.whole_units;
  }

  __device__ __forceinline__ uint32_t Total() const {
    return (params_.units - params_.stream_k.whole_units) * params_.k_blocks;
  }

  // The first k-block of a block's share, counted through all shared tiles.
  __device__ __forceinline__ int Start(int index) const {
    return Total() * index / params_.stream_k.blocks;
  }

  __device__ __forceinline__ Vector* Partials(int index) const {
    return reinterpret_cast<Vector*>(params_.stream_k.partials) +
           (index * kVectors * L::kThreads + threadIdx.x);
  }

  const Params<L>& params_;
  int end_;  // Of what is left of the share.
};

}  // namespace relax_blas::gemm
