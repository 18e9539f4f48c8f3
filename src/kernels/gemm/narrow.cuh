// Loads narrow weights, with their scales, zero points and shifts, from global memory.
#pragma once

#include "kernels/gemm/codes.cuh"
#include "kernels/sm80/loads.cuh"

namespace relax_blas::gemm {

// Where one row of a weight has its codes, and its scales, zero points and shifts.
template <typename C>
struct NarrowRow {
  static constexpr Blocks Form(int i) { return C::GetBlocks(i); }

  __device__ __forceinline__ void Locate(const Weight& weight, int batch, int row) {
    codes = Start(weight.values, batch, row, 1);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (!Form(i).columns) continue;
      const int size = SizeOf(Form(i).element);
      blocks[i] = Start(weight.blocks[i], batch, 0, size);
      offsets[i] = row / Form(i).rows * weight.blocks[i].row_stride * size;
      strides[i] = weight.blocks[i].column_stride * size;
    }
  }

  __device__ __forceinline__ static const char* Start(const Operand& x, int batch, int row,
                                                      int size) {
    return static_cast<const char*>(x.data) + (batch * x.batch_stride + row * x.row_stride) * size;
  }

  __device__ __forceinline__ const char* Block(int i, uint32_t k) const {
    return blocks[i] + (offsets[i] + k / Form(i).columns * strides[i]);
  }

  // The bits of the `i`th kind of block at `k`. They are 0 unless it `exists`.
  __device__ __forceinline__ uint32_t LoadBlock(int i, uint32_t k, bool exists) const {
    return sm80::LoadBits(Block(i, k), SizeOf(Form(i).element), exists);
  }

  // Starts what a `Piece` at `k` loads on its way into L2.
  __device__ __forceinline__ void Prefetch(uint32_t k) const {
    sm80::Prefetch(codes + (k >> IsNibble(C::kCode)));
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (Form(i).columns) sm80::Prefetch(Block(i, k));
    }
  }

  // A weight's rows differ only in `codes` and `offsets`, which saves registers.
  const char *codes, *blocks[3];
  uint32_t offsets[3], strides[3];
};

// Sixteen aligned bytes of a row's codes in one thread, which gets their weights.
template <typename C, Pairing kPairing = Pairing::kPlain>
class Piece {
  using Row = NarrowRow<C>;

 public:
  static constexpr int kCodes = IsNibble(C::kCode) ? 32 : 16;

  // `k` is a multiple of `kCodes`. A piece that does not exist has finite weights.
  __device__ __forceinline__ void Load(const Row& row, uint32_t k, bool exists) {
    const char* from = row.codes + k / (kCodes / 16);
    codes_ = sm80::StreamSixteen(from, exists);
#pragma unroll
    for (int i = 0; i < 3; ++i) {
#pragma unroll
      for (int part = 0; part < kCodes / 16; ++part) {
        if (!Row::Form(i).columns || (part && !IsSplit(i))) continue;
        blocks_[i][part] = row.LoadBlock(i, k + 16 * part, exists);
      }
    }
  }

  __device__ __forceinline__ uint32_t first_codes() const { return codes_.x; }

  // The weights from 8 * index on, times `Scaling::kUnit`.
  __device__ __forceinline__ uint4 Eight(int index) const {
    const uint32_t words[] = {codes_.x, codes_.y, codes_.z, codes_.w};
    uint32_t pairs[4];
    if constexpr (kPairing == Pairing::kInterleaved) {
      Codes<C>::Interleaved(words[index], pairs);
    } else if constexpr (IsNibble(C::kCode)) {
      Codes<C>::FromNibbles(words[index], pairs);
    } else {
      Codes<C>::FromBytes(words[2 * index], pairs);
      Codes<C>::FromBytes(words[2 * index + 1], pairs + 2);
    }
    auto bits = [&](int i) {
      return Row::Form(i).columns ? blocks_[i][IsSplit(i) ? index / 2 : 0] : 0;
    };
    const Scaling<C, kPairing> scaling(bits(0), bits(1), bits(2));
    return {scaling.Apply(pairs[0], 0), scaling.Apply(pairs[1], 1), scaling.Apply(pairs[2], 2),
            scaling.Apply(pairs[3], 3)};
  }

 private:
  // Whether the halves of a piece may lie in different blocks.
  static constexpr bool IsSplit(int i) { return Row::Form(i).columns % kCodes != 0; }

  uint4 codes_;
  uint32_t blocks_[3][2];
};

}  // namespace relax_blas::gemm
