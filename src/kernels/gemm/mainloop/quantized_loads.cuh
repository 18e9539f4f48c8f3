// Loads quantized weights, with their scales, zero points and shifts, from global memory.
#pragma once

#include "kernels/gemm/mainloop/dequantize.cuh"
#include "kernels/gemm/scheduler/tiles.cuh"
#include "kernels/sm80/loads.cuh"

namespace relax_blas::gemm {

// The addresses of one row of a weight: of its codes, and of each `QuantParam`.
template <typename C>
struct QuantizedRow {
  static constexpr QuantFormat Format(int param) { return C::GetQuantFormat(param); }

  __device__ __forceinline__ void Locate(const Weight& weight, int batch, int row) {
    codes = Start(weight.values, batch, row, 1);
#pragma unroll
    for (int i = 0; i < kQuantParams; ++i) {
      if (!Format(i).columns) continue;
      const int size = SizeOf(Format(i).element);
      bases[i] = Start(weight.quant[i], batch, 0, size);
      offsets[i] = row / Format(i).rows * weight.quant[i].row_stride * size;
      strides[i] = weight.quant[i].column_stride * size;
    }
  }

  __device__ __forceinline__ static const char* Start(const Operand& x, int batch, int row,
                                                      int size) {
    return static_cast<const char*>(x.data) + (batch * x.batch_stride + row * x.row_stride) * size;
  }

  __device__ __forceinline__ const char* ParamAt(int i, uint32_t k) const {
    return bases[i] + (offsets[i] + k / Format(i).columns * strides[i]);
  }

  // The raw bits of `QuantParam` i for the code at `k`, or 0 unless that code `exists`.
  __device__ __forceinline__ uint32_t LoadParam(int i, uint32_t k, bool exists) const {
    return sm80::LoadBits(ParamAt(i, k), SizeOf(Format(i).element), exists);
  }

  // Prefetches into L2 what a `CodeVector` at `k` loads.
  __device__ __forceinline__ void Prefetch(uint32_t k) const {
    sm80::Prefetch(codes + (k >> IsNibble(C::kCode)));
#pragma unroll
    for (int i = 0; i < kQuantParams; ++i) {
      if (Format(i).columns) sm80::Prefetch(ParamAt(i, k));
    }
  }

  // A weight's rows differ only in `codes` and `offsets`, which saves registers.
  const char *codes, *bases[kQuantParams];
  uint32_t offsets[kQuantParams], strides[kQuantParams];
};

// Sixteen aligned bytes of a row's codes, which one thread loads and dequantizes.
template <typename C, Pairing kPairing = Pairing::kPlain>
class CodeVector {
  using Row = QuantizedRow<C>;

 public:
  static constexpr int kCodes = IsNibble(C::kCode) ? 32 : 16;

  // `k` is a multiple of `kCodes`. Unless it `exists`, nothing is read and the weights are finite.
  __device__ __forceinline__ void Load(const Row& row, uint32_t k, bool exists) {
    const char* from = row.codes + k / (kCodes / 16);
    codes_ = sm80::StreamSixteen(from, exists);
#pragma unroll
    for (int i = 0; i < kQuantParams; ++i) {
#pragma unroll
      for (int half = 0; half < kCodes / 16; ++half) {
        if (!Row::Format(i).columns || (half && !IsSplit(i))) continue;
        params_[i][half] = row.LoadParam(i, k + 16 * half, exists);
      }
    }
  }

  __device__ __forceinline__ uint32_t first_word() const { return codes_.x; }

  // The eight weights from 8 * index on, in the order of `kPairing`, times `Dequantizer::kFactor`.
  __device__ __forceinline__ uint4 Dequantize(int index) const {
    const uint32_t words[] = {codes_.x, codes_.y, codes_.z, codes_.w};
    uint32_t pairs[4];
    if constexpr (kPairing == Pairing::kInterleaved) {
      Unpacker<C>::Interleaved(words[index], pairs);
    } else if constexpr (IsNibble(C::kCode)) {
      Unpacker<C>::FromNibbles(words[index], pairs);
    } else {
      Unpacker<C>::FromBytes(words[2 * index], pairs);
      Unpacker<C>::FromBytes(words[2 * index + 1], pairs + 2);
    }
    auto bits = [&](int i) {
      return Row::Format(i).columns ? params_[i][IsSplit(i) ? index / 2 : 0] : 0;
    };
    const Dequantizer<C, kPairing> block(bits(kScale), bits(kZero), bits(kShift));
    return {block.Apply(pairs[0], 0), block.Apply(pairs[1], 1), block.Apply(pairs[2], 2),
            block.Apply(pairs[3], 3)};
  }

 private:
  // Whether the halves of a vector may lie in different blocks.
  static constexpr bool IsSplit(int i) { return Row::Format(i).columns % kCodes != 0; }

  uint4 codes_;
  uint32_t params_[kQuantParams][2];
};

// Provides the dequantizers of a thread's weights as K advances. A quad shares its weights, so each
// of its threads loads the parameters of every fourth span, one round of four ahead.
// K advances by kStep: 16, or 32 of which each thread has eight adjacent codes.
template <typename L, int kWeights, Pairing kPairing, int kStep>
class DequantizerStream {
  using Row = QuantizedRow<L>;

 public:
  // A span is this many codes along K, which lie in one block of every `QuantParam`.
  static constexpr int kSpan = [] {
    int multiples = L::kBlockK;
    for (int i = 0; i < kQuantParams; ++i) multiples |= Row::Format(i).columns;
    return multiples & -multiples;
  }();

  // `column_of(i)` is the tile's column of the thread's `i`th weight.
  template <typename ColumnOf>
  __device__ DequantizerStream(const Params<L>& params, const Tile& tile, ColumnOf column_of)
      : k_(tile.first_k * L::kBlockK + threadIdx.x % 4 * kSpan), end_(params.k) {
#pragma unroll
    for (int i = 0; i < kWeights; ++i) {
      const int line = column_of(i);
      rows_[i].Locate(params.weights[WeightAt<L>(tile, line)], tile.batch,
                      WeightRowAt(params, tile, line));
    }
    Load();
  }

  // Is called once between any two calls of `AdvanceTo`, with the `k` of either, and before the
  // first. It is apart because it branches, and the compiler schedules nothing across a branch.
  __device__ void Refill(int k) {
    if (k % kSpan || turn_ != 0) return;
#pragma unroll
    for (int i = 0; i < kWeights; ++i)
      held_[i] = {bits_[i][kScale], bits_[i][kZero], bits_[i][kShift]};
    Load();
  }

  // Makes `current` those for `k`. It is called for every multiple of kStep.
  __device__ void AdvanceTo(int k) {
    if (k % kSpan) return;
    constexpr bool kIsSplit = kSpan < kStep;
    const int holder = turn_ + kIsSplit * (threadIdx.x % 4 / 2);
#pragma unroll
    for (int i = 0; i < kWeights; ++i) current[i] = held_[i].FromQuadLane(holder);
    turn_ = (turn_ + 1 + kIsSplit) & 3;
  }

  Dequantizer<L, kPairing> current[kWeights];

 private:
  // Beyond K it repeats the last block, which is harmless as `a` is zero there.
  __device__ void Load() {
#pragma unroll
    for (int each = 0; each < kQuantParams * kWeights; ++each) {
      const int i = each / kQuantParams, param = each % kQuantParams;
      bits_[i][param] =
          Row::Format(param).columns ? rows_[i].LoadParam(param, min(k_, end_ - 1), true) : 0;
    }
    k_ += 4 * kSpan;
  }

  int k_, turn_ = 0;
  const int& end_;
  Row rows_[kWeights];
  uint32_t bits_[kWeights][kQuantParams];
  // ptxas 13.0 loses a constant in these if they start undefined.
  Dequantizer<L, kPairing> held_[kWeights]{};
};

}  // namespace relax_blas::gemm
