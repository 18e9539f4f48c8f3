// Hopper's extension of the register epilogue, which stages 16-bit outputs in shared memory.
//
// Each warp writes a chunk to one of its `L::kBuffers` with stmatrix, and stores it from there by
// TMA, or row by row if the output is unaligned. An `Access::kTile` input arrives by TMA in the
// same buffers. A layout without buffers stores from registers.
#pragma once

#include "kernels/gemm/epilogue/registers.cuh"
#include "kernels/gemm/mainloop/tma_pipeline.cuh"
#include "kernels/sm80/mma.cuh"
#include "kernels/sm90/tma.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace relax_blas::gemm {

// What a warp keeps from tile to tile: its next buffer, and the phase of its input's barrier.
struct StoreState {
  uint32_t buffer = 0, phase = 0;
};

template <typename L>
class TmaEpilogue : RegisterEpilogue<L> {
  using Base = RegisterEpilogue<L>;
  using Base::kChunksPerRow, Base::Lane, Base::Compute;
  using Base::output_, Base::tile_, Base::shared_, Base::row_;

 public:
  __device__ TmaEpilogue(const Params<L>& params, const Tile& tile, int row, char* shared,
                         StoreState& state)
      : Base(params, tile, row, shared), state_(state) {
    if constexpr (L::kHasTile) LoadInputTile(0);
  }

  __device__ void Run(const Accumulators<L>& accumulators) {
    if constexpr (L::kBuffers == 0) {
      Base::Run(accumulators);
    } else {
      Base::ShareColumns();
#pragma unroll
      for (int chunk = 0; chunk < L::kChunks; ++chunk) {
        if (L::kHasTile && chunk % L::kBuffers == 0) {
          if (chunk > 0) LoadInputTile(chunk);
          TileLoaded().Wait(state_.phase);
          state_.phase ^= 1;
        }
        StoreThroughBuffer(accumulators, chunk);
      }
    }
  }

 private:
  static __device__ int Warp() { return threadIdx.x / 32; }
  __device__ Barrier& TileLoaded() const { return Pipeline<L>{shared_}.tile_loaded(Warp()); }

  __device__ char* Buffer(int index) const {
    return shared_ + L::kBufferOffset + (Warp() * L::kBuffers + index) * L::kChunkBytes;
  }

  // The chunk's origin in the output. The row is right in lane 0, which has the warp's first row.
  __device__ int ChunkRow(int chunk) const { return row_ + chunk / kChunksPerRow * 64; }
  __device__ int ChunkColumn(int chunk) const {
    return tile_.column + chunk % kChunksPerRow * L::kChunkN;
  }

  // Loads the input's chunks from `first` on into the buffers. The first round prefetches the rest.
  __device__ void LoadInputTile(int first) {
    if (Lane() == 0) {
      const Map& map = output_.input_map;
      const int count = min(L::kBuffers, L::kChunks - first);
      AwaitStores<0>();
      TileLoaded().ArriveAndExpect(count * L::kChunkBytes);
#pragma unroll
      for (int chunk = first; chunk < L::kChunks; ++chunk) {
        if (chunk < first + count) {
          LoadBox<true, 1>(map, TileLoaded(), Buffer(chunk - first), tile_.batch, ChunkRow(chunk),
                           ChunkColumn(chunk));
        } else if (first == 0) {
          TmaPrefetch(&map.tensor, ChunkColumn(chunk), ChunkRow(chunk), tile_.batch * map.batched);
        }
      }
    }
    __syncwarp();
  }

  __device__ void StoreThroughBuffer(const Accumulators<L>& accumulators, int chunk) {
    char* buffer = Buffer((L::kHasTile ? chunk : state_.buffer++) % L::kBuffers);
    // For ldmatrix and stmatrix, each lane points at one row of four 8x8 matrices, swizzled for
    // TMA.
    auto address = [&](int step) {
      const int row = Lane() % 16, vector = 2 * step + Lane() / 16;
      const int swizzle = L::kChunkN == 64 ? row % 8 : row / 2 % 4;
      return buffer + row * L::kChunkN * 2 + (vector ^ swizzle) * 16;
    };
    constexpr int kSteps = L::kChunkN / 16;
    uint32_t bits[kSteps][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      auto& quad = bits[step];
      if constexpr (L::kHasTile) {
        sm80::LoadMatrices<false>(address(step), quad);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int group = chunk % kChunksPerRow * 2 * kSteps + 2 * step + i / 2;
        const float2 pair = Compute(accumulators, chunk / kChunksPerRow, group, i % 2, quad[i]);
        quad[i] = Pack<L::kOutput>(pair.x, pair.y);
      }
    }
    if constexpr (!L::kHasTile) {
      if (L::kTmaStore && Lane() == 0) AwaitStores<L::kBuffers - 1>();
      __syncwarp();
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto& quad = bits[step];
      StoreMatrices(address(step), quad);
    }
    if constexpr (L::kStoresLines) return StoreLines(buffer, chunk);
    FenceAsyncProxy();
    __syncwarp();
    if (Lane() == 0) {
      TmaStore(&output_.map.tensor, buffer, ChunkColumn(chunk), ChunkRow(chunk), tile_.batch);
      CommitStores();
    }
    __syncwarp();
  }

  __device__ void StoreLines(const char* buffer, int chunk) const {
    __syncwarp();
    const int first = ChunkRow(chunk) - Lane() / 4, column = ChunkColumn(chunk) + Lane();
    auto* line = static_cast<uint16_t*>(output_.operand.data) +
                 Offset(output_.operand, tile_.batch, first, 0) + column;
#pragma unroll 8
    for (int row = 0; row < 16; ++row, line += output_.operand.row_stride) {
#pragma unroll
      for (int i = 0; i < L::kChunkN; i += 32) {
        const int swizzle = L::kChunkN == 64 ? row % 8 : row / 2 % 4;
        const uint16_t bits = reinterpret_cast<const uint16_t*>(
            buffer)[row * L::kChunkN + ((i + Lane()) ^ swizzle * 8)];
        if (first + row < tile_.end_row && column + i < output_.n) line[i] = bits;
      }
    }
  }

  StoreState& state_;
};

}  // namespace relax_blas::gemm
