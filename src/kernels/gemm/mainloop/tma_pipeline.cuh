// The sm_90 pipeline: a ring of stages in shared memory, and the TMA loads that fill it.
//
// A stage holds one k-block of both operands. The producer waits until a
// stage is `empty` and starts its copies, whose bytes make it `full`. Each consumer warp releases
// it after its last read. Both sides visit the stages in the same order, and flip their phase at
// the end of the ring.
#pragma once

#include "kernels/gemm/mainloop/tensor_maps.h"
#include "kernels/gemm/scheduler/tiles.cuh"
#include "kernels/sm90/tma.cuh"

namespace relax_blas::gemm {

using namespace sm90;

// Named barriers, after the two of epilogue/registers.cuh. Each warpgroup has a turn barrier.
constexpr int kTurnBarrier = 2, kConsumersBarrier = 4, kScalesBarrier = 5;

// A position in the ring of stages.
template <typename L>
struct Pipeline {
  char* shared;
  uint32_t stage = 0, phase = 0;
  uint32_t slot = 0;  // In the ring of block scales.

  __device__ Barrier* barriers() const {
    return reinterpret_cast<Barrier*>(shared + L::kBarrierOffset);
  }
  __device__ Barrier& full(int index) const { return barriers()[index]; }
  __device__ Barrier& empty(int index) const { return barriers()[L::kStages + index]; }
  __device__ Barrier& tile_loaded(int warp) const { return barriers()[2 * L::kStages + warp]; }
  __device__ char* a() const { return shared + stage * L::kABytes; }
  __device__ char* b() const { return shared + L::kBOffset + stage * L::kBBytes; }
  // A block scale of the k-block so many `ahead` of this one. `line` is a row, or a segment after
  // `L::kScaleRows`. A line's scales for four slots are adjacent.
  __device__ float* scale(int line, uint32_t ahead = 0) const {
    const uint32_t index =
        slot + ahead - (ahead && slot + ahead >= L::kScaleSlots) * L::kScaleSlots;
    auto* quad = shared + L::kScaleOffset + index / 4 * 4 * L::kScaleBytes;
    return reinterpret_cast<float*>(quad) + 4 * line + index % 4;
  }

  __device__ void Advance() {
    if constexpr (L::kBlockScaled) slot = slot + 1 == L::kScaleSlots ? 0 : slot + 1;
    if (++stage == L::kStages) {
      stage = 0;
      phase ^= 1;
    }
  }

  // Rows that cp.async has copied need no proxy fence either. CUTLASS's kernels have none.
  __device__ void AwaitFull() const { full(stage).Wait(phase); }

  __device__ void AwaitEmpty() const { empty(stage).Wait(phase ^ 1); }

  __device__ void Skip(uint32_t count) {
    phase ^= (stage + count) / L::kStages & 1;
    stage = (stage + count) % L::kStages;
    if constexpr (L::kBlockScaled) slot = (slot + count) % L::kScaleSlots;
  }

  // Each consumer warp arrives at every block whose copies land in this stage.
  __device__ void Release(int index, uint32_t lane = threadIdx.x % 32) const {
    if constexpr (L::kMulticast > 1) {
      if (lane < L::kMulticast) empty(index).ArriveIn(lane);
    } else if (lane == 0) {
      empty(index).Arrive();
    }
  }
};

// One TMA copy, which is multicast if two blocks share it.
template <bool kKMajor, int kSharedBy>
__device__ void LoadBox(const Map& map, Barrier& full, char* destination, int batch, int row, int k,
                        CacheHint hint = CacheHint::kNormal) {
  const int inner = kKMajor ? k : row, outer = kKMajor ? row : k;
  if constexpr (kSharedBy > 1) {
    TmaLoadForPair(&map.tensor, full, hint, destination, inner, outer, batch * map.batched);
  } else {
    TmaLoad(&map.tensor, full, hint, destination, inner, outer, batch * map.batched);
  }
}

// The rows of a tile of `a` that `LoadRows` copies. TMA takes twice as long to fill a row with
// zeros as to load it, so those beyond the matrix keep stale data, and are not stored.
template <typename L>
__device__ int LoadedRows(const Tile& tile) {
  return L::kIsRouted ? 0 : L::kAKMajor ? max(tile.rows(), 0) : L::kTileM;
}

// Copies the box of `a` that starts at the tile's row `first`.
template <typename L, int kSharedBy>
__device__ void LoadRows(const Params<L>& params, const Tile& tile, Barrier& full,
                         char* destination, int first, int k) {
  const int left = LoadedRows<L>(tile) - first;
  if (left <= 0) return;
  LoadBox<L::kAKMajor, kSharedBy>(left < L::kABox ? params.a_edge_map : params.a_map, full,
                                  destination, tile.batch, tile.row + first, k);
}

template <typename L>
__device__ void PrefetchMaps(const Params<L>& params) {
  if (!L::kIsRouted)
    PrefetchMap(&(params.m < L::kABox && L::kAKMajor ? params.a_edge_map : params.a_map).tensor);
  for (const Map& map : params.b_maps) PrefetchMap(&map.tensor);
}

// Starts the TMA copies of one k-block. One thread calls it, once the stage is empty.
template <typename L>
__device__ void LoadBoxes(const Params<L>& params, const Tile& tile, int rank,
                          const Pipeline<L>& pipeline, int block) {
  const auto hint = params.weights_read_once ? CacheHint::kEvictFirst : CacheHint::kNormal;
  const int k = block * L::kBlockK;
  Barrier& full = pipeline.full(pipeline.stage);
  full.ArriveAndExpect(LoadedRows<L>(tile) * kLineBytes + L::kBBytes);
#pragma unroll
  for (int row = 0; row < !L::kIsRouted * L::kTileM; row += L::kABox) {
    if (L::kClusterN > 1 && row / L::kABox % 2 != rank) continue;
    LoadRows<L, L::kClusterN>(params, tile, full, pipeline.a() + row * kLineBytes, row, k);
  }
#pragma unroll
  for (int row = 0; row < L::kTileN; row += L::kBBox) {
    if (L::kClusterM > 1 && row / L::kBBox % 2 != rank) continue;
    LoadBox<L::kBKMajor, L::kClusterM>(params.b_maps[WeightAt<L>(tile, row)], full,
                                       pipeline.b() + row * kLineBytes, tile.batch,
                                       tile.column + row % L::kOutputN, k, hint);
  }
}

// Calls `load(block)` for each of the tile's k-blocks, as its stage becomes empty.
template <typename L, typename Load>
__device__ void FillStages(const Tile& tile, Pipeline<L>& pipeline, Load load) {
  for (int block = tile.first_k; block < tile.end_k; ++block, pipeline.Advance()) {
    pipeline.AwaitEmpty();
    load(block);
  }
}

}  // namespace relax_blas::gemm
