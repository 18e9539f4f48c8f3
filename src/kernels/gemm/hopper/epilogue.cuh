// Brings the epilogue's operands to the sums, applies the generated arithmetic and stores.
//
// A whole warpgroup makes an `Epilogue` before a tile's main loop, and runs it afterwards. Each
// element is computed in float32 and rounded once. Nothing outside the output is read or written.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "kernels/gemm/hopper/mainloop.cuh"
#include "kernels/math/activations.h"
#include "kernels/math/conversions.cuh"

namespace relax_blas::hopper {

// Bits that `Decode` turns into a value, so that a load need not be waited for until then.
__device__ inline uint32_t Fetch(Element element, const gemm::Operand& operand, int batch, int row,
                                 int column) {
  const int64_t offset = Offset(operand, batch, row, column);
  if (element == Element::kF32) return static_cast<const uint32_t*>(operand.data)[offset];
  return static_cast<const uint16_t*>(operand.data)[offset];
}

template <Element kElement>
__device__ void StorePair(void* output, int64_t offset, float2 pair) {
  void* data = static_cast<char*>(output) + offset * SizeOf(kElement);
  if constexpr (kElement == Element::kF32) {
    *static_cast<float2*>(data) = pair;
  } else if constexpr (SizeOf(kElement) == 2) {
    *static_cast<uint32_t*>(data) = Pack<kElement>(pair.x, pair.y);
  } else {
    *static_cast<uint16_t*>(data) = Pack<kElement>(pair.x, pair.y);
  }
}

template <Element kElement>
__device__ void StoreOne(void* output, int64_t offset, float x) {
  if constexpr (kElement == Element::kF32) {
    static_cast<float*>(output)[offset] = x;
  } else {
    using Bits = std::conditional_t<SizeOf(kElement) == 2, uint16_t, uint8_t>;
    static_cast<Bits*>(output)[offset] = Pack<kElement>(x, 0);
  }
}

// One warp's state from tile to tile.
struct StoreState {
  uint32_t buffer = 0, phase = 0;
};

template <typename L>
class Epilogue {
 public:
  // Starts the loads, which the main loop then hides.
  __device__ Epilogue(const Params<L>& params, const Tile& tile, int first_row, char* shared,
                      StoreState& state)
      : output_(params.outputs[tile.output]),
        tile_(tile),
        shared_(shared),
        state_(state),
        row_(tile.row + first_row + ThreadRow()) {
#pragma unroll
    for (int i = 0; i < kFetched; ++i) {
      const int place = min(row_ + i / 2 * 64 + i % 2 * 8, tile.end_row - 1);
      rows_[i] = L::kIsRouted ? tile.order[place] : place;
    }
#pragma unroll
    for (int input = 0; input < L::kInputs; ++input) {
      const Access access = L::GetInput(input).access;
#pragma unroll
      for (int i = 0; i < kFetched; ++i) {
        if (access == Access::kRow && i < 2 * L::kRowBlocks) {
          fetched_[input][i] = Read(input, rows_[i], 0);
        } else if (access == Access::kColumn && i * 128 < L::kOutputN) {
          fetched_[input][i] = Read(input, 0, tile.column + i * 128 + threadIdx.x % 128);
        }
      }
    }
    if constexpr (L::kHasTile) LoadInputTile(0);
  }

  __device__ void Run(const Sums<L>& sums) {
    if constexpr (L::kColumns > 0) ShareColumns();
#pragma unroll
    for (int chunk = 0; chunk < L::kChunks; ++chunk) {
      if constexpr (L::kHasTile) {
        if (chunk % L::kBuffers == 0) {
          if (chunk > 0) LoadInputTile(chunk);
          TileLoaded().wait(state_.phase);
          state_.phase ^= 1;
        }
      }
      if constexpr (L::kTmaStore || L::kStoresLines) {
        StoreThroughBuffer(sums, chunk);
      } else if constexpr (L::kStoresUnits) {
        StoreUnits(sums, chunk);
      } else {
        StoreDirectly(sums, chunk);
      }
    }
  }

 private:
  static constexpr int kChunksPerRow = L::kOutputN / L::kChunkN;
  static constexpr int kFetched = 2 * L::kRowBlocks;

  static __device__ int Warp() { return threadIdx.x / 32; }
  static __device__ int Lane() { return threadIdx.x % 32; }

  __device__ Barrier& TileLoaded() const { return Pipeline<L>{shared_}.tile_loaded(Warp()); }

  __device__ char* Buffer(int index) const {
    return shared_ + L::kBufferOffset + (Warp() * L::kBuffers + index) * L::kChunkBytes;
  }

  __device__ float* Columns(int input) const {
    const int slot = threadIdx.x / 128 * L::kColumns + L::Count(Access::kColumn, input);
    return reinterpret_cast<float*>(shared_ + L::kColumnOffset) + slot * L::kOutputN;
  }

  // For lane 0, whose row is the warp's first.
  __device__ int ChunkRow(int chunk) const { return row_ + chunk / kChunksPerRow * 64; }
  __device__ int ChunkColumn(int chunk) const {
    return tile_.column + chunk % kChunksPerRow * L::kChunkN;
  }

  // Positions beyond the edge repeat it; their results are not stored.
  __device__ uint32_t Read(int input, int row, int column) const {
    return Fetch(L::GetInput(input).element, output_.inputs[input], tile_.batch, row,
                 min(column, output_.n - 1));
  }

  // Fills the buffers from chunk `first` on. The first round also brings the rest into L2.
  __device__ void LoadInputTile(int first) {
    if (Lane() == 0) {
      const Map& map = output_.tile_map;
      const int count = min(L::kBuffers, L::kChunks - first);
      cute::tma_store_wait<0>();
      TileLoaded().arrive_and_expect_tx(count * L::kChunkBytes);
#pragma unroll
      for (int chunk = first; chunk < L::kChunks; ++chunk) {
        if (chunk < first + count) {
          LoadBox<true, 1>(map, TileLoaded(), Buffer(chunk - first), tile_.batch, ChunkRow(chunk),
                           ChunkColumn(chunk));
        } else if (first == 0) {
          cute::SM90_TMA_LOAD_3D::PREFETCH::copy(&map.tensor, ChunkColumn(chunk), ChunkRow(chunk),
                                                 tile_.batch * map.batched);
        }
      }
    }
    __syncwarp();
  }

  __device__ void ShareColumns() {
    const int barrier = kGroupBarrier + threadIdx.x / 128;
    NamedBarrier::sync(128, barrier);  // The previous tile's are no longer read.
#pragma unroll
    for (int input = 0; input < L::kInputs; ++input) {
      if (L::GetInput(input).access != Access::kColumn) continue;
#pragma unroll
      for (int i = 0; i * 128 < L::kOutputN; ++i) {
        const int column = i * 128 + threadIdx.x % 128;
        if (column < L::kOutputN) {
          Columns(input)[column] = Decode(L::GetInput(input).element, fetched_[input][i]);
        }
      }
    }
    NamedBarrier::sync(128, barrier);
  }

  // Two neighbours in the `group`th eight columns, in the thread's upper (0) or lower (1) row.
  __device__ float2 Compute(const Sums<L>& sums, int block, int group, int lower,
                            uint32_t tile_bits) const {
    const int column = group * 8 + Lane() % 4 * 2;
    float results[2];
#pragma unroll
    for (int next = 0; next < 2; ++next) {
      float operands[L::kInputs + 1];
#pragma unroll
      for (int input = 0; input < L::kInputs; ++input) {
        const auto [access, element] = L::GetInput(input);
        if (access == Access::kColumn) {
          const float2 pair = *reinterpret_cast<const float2*>(Columns(input) + column);
          operands[input] = next ? pair.y : pair.x;
        } else if (access == Access::kRow) {
          operands[input] = Decode(element, fetched_[input][2 * block + lower]);
        } else if (access == Access::kTile) {
          operands[input] = Widen(element, tile_bits >> 16 * next);
        } else {
          const int row = rows_[2 * block + lower];
          operands[input] = Decode(element, Read(input, row, tile_.column + column + next));
        }
      }
      const int index = group * 4 + lower * 2 + next;
      const int second = L::kGated ? index + L::kAccumulators / 2 : index;
      results[next] = L::Apply(sums[block][index], sums[block][second], operands);
    }
    return {results[0], results[1]};
  }

  __device__ void StoreThroughBuffer(const Sums<L>& sums, int chunk) {
    char* buffer = Buffer((L::kHasTile ? chunk : state_.buffer++) % L::kBuffers);
    // Each lane names one row of one of four 8x8 matrices, where TMA's swizzle has it.
    auto address = [&](int step) -> cute::uint128_t& {
      const int row = Lane() % 16, unit = 2 * step + Lane() / 16;
      const int swizzle = L::kChunkN == 64 ? row % 8 : row / 2 % 4;
      return *reinterpret_cast<cute::uint128_t*>(buffer + row * L::kChunkN * 2 +
                                                 (unit ^ swizzle) * 16);
    };
    constexpr int kSteps = L::kChunkN / 16;
    uint32_t bits[kSteps][4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      auto& quad = bits[step];
      if constexpr (L::kHasTile) {
        cute::SM75_U32x4_LDSM_N::copy(address(step), quad[0], quad[1], quad[2], quad[3]);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int group = chunk % kChunksPerRow * 2 * kSteps + 2 * step + i / 2;
        const float2 pair = Compute(sums, chunk / kChunksPerRow, group, i % 2, quad[i]);
        quad[i] = Pack<L::kOutput>(pair.x, pair.y);
      }
    }
    if constexpr (!L::kHasTile) {
      if (L::kTmaStore && Lane() == 0) cute::tma_store_wait<L::kBuffers - 1>();
      __syncwarp();
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const auto& quad = bits[step];
      cute::SM90_U32x4_STSM_N::copy(quad[0], quad[1], quad[2], quad[3], address(step));
    }
    if constexpr (L::kStoresLines) return StoreLines(buffer, chunk);
    cute::tma_store_fence();
    __syncwarp();
    if (Lane() == 0) {
      cute::SM90_TMA_STORE_3D::copy(&output_.map.tensor, buffer, ChunkColumn(chunk),
                                    ChunkRow(chunk), tile_.batch);
      cute::tma_store_arrive();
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

  // A quad's threads exchange pairs until each has eight neighbours.
  __device__ void StoreUnits(const Sums<L>& sums, int chunk) const {
    const int block = chunk / kChunksPerRow;
    const gemm::Operand& target = output_.operand;
#pragma unroll
    for (int each = 0; each < L::kChunkN / 16; ++each) {
      const int lower = each % 2, group = chunk % kChunksPerRow * L::kChunkN / 8 + each / 2 * 4;
      uint32_t bits[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = Compute(sums, block, group + i, lower, 0);
        bits[i] = Pack<L::kOutput>(pair.x, pair.y);
      }
#pragma unroll
      for (int swap = 0; swap < 4; ++swap) {
        const int apart = 1 + swap / 2, first = swap % 2 * (3 - apart);
        const bool is_second = Lane() & apart;
        const uint32_t theirs =
            __shfl_xor_sync(~0u, is_second ? bits[first] : bits[first + apart], apart);
        bits[first] = is_second ? theirs : bits[first];
        bits[first + apart] = is_second ? bits[first + apart] : theirs;
      }
      const int column = tile_.column + (group + Lane() % 4) * 8;
      const int64_t start = Offset(target, tile_.batch, rows_[2 * block + lower], 0);
      if (row_ + block * 64 + lower * 8 < tile_.end_row && column < output_.n) {
        *reinterpret_cast<uint4*>(static_cast<uint16_t*>(target.data) + start + column) = {
            bits[0], bits[1], bits[2], bits[3]};
      }
    }
  }

  __device__ void StoreDirectly(const Sums<L>& sums, int chunk) const {
    const int block = chunk / kChunksPerRow;
    const gemm::Operand& target = output_.operand;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      if (row_ + block * 64 + lower * 8 >= tile_.end_row) continue;
      const int row = rows_[2 * block + lower];
      const int64_t start = tile_.batch * target.batch_stride + row * target.row_stride;
#pragma unroll
      for (int i = 0; i < L::kChunkN / 8; ++i) {
        const int group = chunk % kChunksPerRow * L::kChunkN / 8 + i;
        const int column = tile_.column + group * 8 + Lane() % 4 * 2;
        const float2 pair = Compute(sums, block, group, lower, 0);
        if constexpr (L::kEvenOutput) {
          if (column < output_.n) StorePair<L::kOutput>(target.data, start + column, pair);
        } else {
          if (column < output_.n) StoreOne<L::kOutput>(target.data, start + column, pair.x);
          if (column + 1 < output_.n) StoreOne<L::kOutput>(target.data, start + column + 1, pair.y);
        }
      }
    }
  }

  const typename Params<L>::Output& output_;
  const Tile& tile_;
  char* const shared_;
  StoreState& state_;
  const int row_;
  int rows_[kFetched];  // Of the output. Those beyond the tile repeat its last.
  uint32_t fetched_[L::kInputs + 1][kFetched];
};

}  // namespace relax_blas::hopper
