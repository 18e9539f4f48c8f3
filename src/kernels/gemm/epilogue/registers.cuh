// The epilogue for a mainloop that leaves `Accumulators` in registers. It runs on any GPU.
//
// A group of 128 threads constructs it before the tile's mainloop, which hides the inputs' loads,
// and runs it afterwards. Each warp has 16 rows in each row block of 64, as wgmma and mma.sync lay
// them out, and stores them in chunks of `L::kChunkN` columns. Inputs that vary by column pass
// through shared memory at `L::kColumnOffset`. Nothing outside the output is read or written.
#pragma once

#include "kernels/gemm/epilogue/elementwise.cuh"
#include "kernels/gemm/scheduler/tiles.cuh"

namespace relax_blas::gemm {

template <typename L>
class RegisterEpilogue {
 public:
  // `row` is the thread's first, counted like `tile.row`.
  __device__ RegisterEpilogue(const Params<L>& params, const Tile& tile, int row, char* shared)
      : output_(params.outputs[tile.output]), tile_(tile), shared_(shared), row_(row) {
#pragma unroll
    for (int i = 0; i < kFetched; ++i) rows_[i] = RowAt<L>(tile, row_ + i / 2 * 64 + i % 2 * 8);
#pragma unroll
    for (int input = 0; input < L::kInputs; ++input) {
      const Access access = L::GetInput(input).access;
#pragma unroll
      for (int i = 0; i < kFetched; ++i) {
        if (access == Access::kPerRow && i < 2 * L::kRowBlocks) {
          fetched_[input][i] = Read(input, rows_[i], 0);
        } else if (access == Access::kPerColumn && i * 128 < L::kOutputN) {
          fetched_[input][i] = Read(input, 0, tile.column + i * 128 + threadIdx.x % 128);
        }
      }
    }
  }

  __device__ void Run(const Accumulators<L>& accumulators) {
    ShareColumns();
#pragma unroll
    for (int chunk = 0; chunk < L::kChunks; ++chunk) {
      if constexpr (L::kStoresVectors) {
        StoreVectors(accumulators, chunk);
      } else {
        StoreDirectly(accumulators, chunk);
      }
    }
  }

 protected:
  static constexpr int kColumnInputs = CountInputs<L>(Access::kPerColumn);
  static constexpr int kChunksPerRow = L::kOutputN / L::kChunkN;
  static constexpr int kFetched = 2 * L::kRowBlocks;

  static __device__ int Lane() { return threadIdx.x % 32; }

  __device__ float* Columns(int input) const {
    const int slot = threadIdx.x / 128 * kColumnInputs + CountInputs<L>(Access::kPerColumn, input);
    return reinterpret_cast<float*>(shared_ + L::kColumnOffset) + slot * L::kOutputN;
  }

  // Positions beyond the edge repeat it; their results are not stored.
  __device__ uint32_t Read(int input, int row, int column) const {
    return Fetch(L::GetInput(input).element, output_.inputs[input], tile_.batch, row,
                 min(column, output_.n - 1));
  }

  // CUTLASS's first two named barriers for users, whose own functions need sm_90.
  static __device__ void SyncGroup() {
    asm volatile("bar.sync %0, 128;" ::"r"(8 + threadIdx.x / 128) : "memory");
  }

  // Writes the inputs that vary by column to shared memory, for the whole group to read.
  __device__ void ShareColumns() {
    if constexpr (kColumnInputs == 0) return;
    SyncGroup();  // The previous tile's are no longer read.
#pragma unroll
    for (int input = 0; input < L::kInputs; ++input) {
      if (L::GetInput(input).access != Access::kPerColumn) continue;
#pragma unroll
      for (int i = 0; i * 128 < L::kOutputN; ++i) {
        const int column = i * 128 + threadIdx.x % 128;
        if (column < L::kOutputN) {
          Columns(input)[column] = Decode(L::GetInput(input).element, fetched_[input][i]);
        }
      }
    }
    SyncGroup();
  }

  // The thread's two results among the `group`th eight columns, in its upper (0) or lower (1) row
  // of a row block. `tile_bits` has the two elements of an `Access::kTile` input.
  __device__ float2 Compute(const Accumulators<L>& accumulators, int block, int group, int lower,
                            uint32_t tile_bits) const {
    const int column = group * 8 + Lane() % 4 * 2;
    const int index = group * 4 + lower * 2;
    const int second = L::kGated ? index + L::kAccumulators / 2 : index;
    float left[L::kInputs + 1], right[L::kInputs + 1];
    ReadPairs(block, column, lower, tile_bits, left, right);
    return {L::Apply(accumulators[block][index], accumulators[block][second], left),
            L::Apply(accumulators[block][index + 1], accumulators[block][second + 1], right)};
  }

  // Each input, from `kInput` on, at two adjacent columns. It recurses, as nvcc would take up to
  // 20 seconds to unroll a loop with every kind of access for all of a thread's elements.
  template <int kInput = 0>
  __device__ void ReadPairs(int block, int column, int lower, uint32_t tile_bits, float* left,
                            float* right) const {
    if constexpr (kInput < L::kInputs) {
      constexpr Input kKind = L::GetInput(kInput);
      float2 pair;
      if constexpr (kKind.access == Access::kPerColumn) {
        pair = *reinterpret_cast<const float2*>(Columns(kInput) + column);
      } else if constexpr (kKind.access == Access::kPerRow) {
        pair.x = pair.y = Decode(kKind.element, fetched_[kInput][2 * block + lower]);
      } else if constexpr (kKind.access == Access::kTile) {
        pair = {Upcast(kKind.element, tile_bits), Upcast(kKind.element, tile_bits >> 16)};
      } else {
        const int row = rows_[2 * block + lower], first = tile_.column + column;
        pair = {Decode(kKind.element, Read(kInput, row, first)),
                Decode(kKind.element, Read(kInput, row, first + 1))};
      }
      left[kInput] = pair.x, right[kInput] = pair.y;
      ReadPairs<kInput + 1>(block, column, lower, tile_bits, left, right);
    }
  }

  // A quad transposes its pairs, so that each thread stores eight adjacent results at once.
  __device__ void StoreVectors(const Accumulators<L>& accumulators, int chunk) const {
    const int block = chunk / kChunksPerRow;
    const Operand& target = output_.operand;
#pragma unroll
    for (int each = 0; each < L::kChunkN / 16; ++each) {
      const int lower = each % 2, group = chunk % kChunksPerRow * L::kChunkN / 8 + each / 2 * 4;
      uint32_t bits[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = Compute(accumulators, block, group + i, lower, 0);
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
      void* first = static_cast<char*>(target.data) + (start + column) * SizeOf(L::kOutput);
      if (row_ + block * 64 + lower * 8 >= tile_.end_row || column >= output_.n) continue;
      if constexpr (SizeOf(L::kOutput) == 2) {
        *static_cast<uint4*>(first) = {bits[0], bits[1], bits[2], bits[3]};
      } else {
        *static_cast<uint2*>(first) = {bits[0] | bits[1] << 16, bits[2] | bits[3] << 16};
      }
    }
  }

  __device__ void StoreDirectly(const Accumulators<L>& accumulators, int chunk) const {
    const int block = chunk / kChunksPerRow;
    const Operand& target = output_.operand;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      if (row_ + block * 64 + lower * 8 >= tile_.end_row) continue;
      const int row = rows_[2 * block + lower];
      const int64_t start = tile_.batch * target.batch_stride + row * target.row_stride;
#pragma unroll
      for (int i = 0; i < L::kChunkN / 8; ++i) {
        const int group = chunk % kChunksPerRow * L::kChunkN / 8 + i;
        const int column = tile_.column + group * 8 + Lane() % 4 * 2;
        const float2 pair = Compute(accumulators, block, group, lower, 0);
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
  const int row_;
  int rows_[kFetched];  // Of the output. Those beyond the tile repeat its last.
  uint32_t fetched_[L::kInputs + 1][kFetched];
};

}  // namespace relax_blas::gemm
