// Linear attention in chunks of 16 tokens on tensor cores, for bfloat16 and one decay for a head.
//
// With G the running sum of a chunk's log decays, D[i][j] = exp(G[i] - G[j]), Q and K after their
// norms and scale, and S the state before the chunk:
//
//   R = V - diag(exp G) K S                    (just V without the delta rule)
//   T = inverse(I + diag(beta) strictly_lower(D * K K')) diag(beta)
//   O = diag(exp G) Q S + lower(D * Q K') T R
//   S = exp(G[15]) S + K' diag(D[15]) T R
//
// `Prepare` computes all that does not depend on S, for every chunk at once and in float32. `Scan`
// then walks a sequence's chunks. Each of its warps keeps 16 columns of S, transposed, as float32
// accumulators, and shares nothing with other warps. `final` may be `initial`.
//
// The MMAs take the query and the key as they are in memory, and their norms are folded into the
// factors. A dot product may sum its channels in any order, so a lane's 16 bytes of a row serve as
// its part of four 8 x 8 tiles, and no operand passes through shared memory.
#ifndef RELAX_BLAS_LINEAR_ATTENTION_CHUNKS
#define RELAX_BLAS_LINEAR_ATTENTION_CHUNKS

#include "kernels/linear_attention/head.cuh"

namespace relax_blas::linear_attention {

constexpr int kChunk = 16;

// What `Prepare` gives `Scan` for one chunk of one head, in the order in which lanes read it.
struct alignas(16) Prepared {
  // The two matrices that multiply R, each as an MMA's right operand: for S, and for O.
  unsigned short matrices[2][32][8];
  // By lane % 4, for that lane's four tokens: the factors of K S, those of Q S, and exp(G[15]).
  float factors[4][3][4];
};
static_assert(sizeof(Prepared) == 1216, "transform/expansion/linear_attention.py allocates these");

// mma.sync m16n8k16: c += a * b.
__device__ __forceinline__ void MultiplyAdd(const unsigned (&a)[4], const unsigned* b,
                                            float (&c)[4]) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// A lane's word of an 8 x 8 tile, after the warp has transposed that tile.
__device__ __forceinline__ unsigned Transposed(unsigned word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

// Two 16 x 8 tiles of accumulators, rounded, as an MMA's left operand.
__device__ __forceinline__ void AsOperand(const float (&left)[4], const float (&right)[4],
                                          unsigned (&a)[4]) {
  a[0] = Pack<kBfloat16>(left[0], left[1]), a[1] = Pack<kBfloat16>(left[2], left[3]);
  a[2] = Pack<kBfloat16>(right[0], right[1]), a[3] = Pack<kBfloat16>(right[2], right[3]);
}

// A chunk's queries or keys as 8 x 8 tiles. Those past the span's end are zeros.
template <typename C>
struct Rows {
  static constexpr int kTiles = C::kKeyDim / 8;
  // By the half of the chunk, then by tile.
  unsigned words[2][kTiles];

  // Of the run that holds this lane's part of a tile.
  __device__ static int FirstChannel(int tile) { return tile / 4 * 32 + threadIdx.x % 4 * kRun; }

  __device__ __forceinline__ void Load(const void* tensor, const Span& span, int start) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = start + 8 * half + threadIdx.x % 32 / 4;
      const auto* row =
          static_cast<const unsigned short*>(tensor) + KeyOffset<C>(span.first + token, span.head);
#pragma unroll
      for (int tile = 0; tile < kTiles; tile += 4) {
        LoadWords(row + FirstChannel(tile), token < span.length, words[half] + tile);
      }
    }
  }

  // The dot product of each of these rows with each of the `others`.
  __device__ __forceinline__ void Products(const Rows& others,
                                           float (&result)[kChunk][kChunk]) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sums[4] = {0, 0, 0, 0};
#pragma unroll
      for (int i = 0; i < kTiles; i += 2) {
        MultiplyAdd({words[0][i], words[1][i], words[0][i + 1], words[1][i + 1]},
                    others.words[half] + i, sums);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        result[lane / 4 + i / 2 * 8][8 * half + lane % 4 * 2 + i % 2] = sums[i];
      }
    }
  }
};

// One warp prepares the first chunk of `span`. A block has at most C::kWarps.
template <typename C>
__device__ __forceinline__ void Prepare(const Operands& x, const Span& span, Prepared* result) {
  __shared__ float all_products[C::kWarps][3][kChunk][kChunk];
  auto& products = all_products[threadIdx.x / 32];
  constexpr int kKeyKey = 0, kQueryKey = 1, kQueryQuery = 2;
  // Lanes j and j + 16 have token j, and column j of each matrix.
  const int j = threadIdx.x % kChunk, half = threadIdx.x % 32 / kChunk;
  const long long gate = (span.first + j) * C::kHeads + span.head;
  const float beta = j < span.length ? x.beta[gate] : 0;
  float log_decay = j < span.length ? x.log_decay[gate] : 0;

  Rows<C> query, key;
  query.Load(x.query, span, 0);
  key.Load(x.key, span, 0);
  key.Products(key, products[kKeyKey]);
  query.Products(key, products[kQueryKey]);
  if (C::kNormalizes) query.Products(query, products[kQueryQuery]);
  __syncwarp();
  float query_factor = C::kScale, key_factor = 1;
  if (C::kNormalizes) {
    query_factor *= rsqrtf(products[kQueryQuery][j][j] + kNormEpsilon);
    key_factor = rsqrtf(products[kKeyKey][j][j] + kNormEpsilon);
  }
  __syncwarp();

  // This forgets all that float32 holds. Below it, differences of running sums would be inexact.
  if (log_decay < -100) log_decay = -100;
#pragma unroll
  for (int distance = 1; distance < kChunk; distance *= 2) {
    const float before = __shfl_up_sync(kWholeWarp, log_decay, distance);
    if (j >= distance) log_decay += before;
  }
  const float total = __shfl_sync(kWholeWarp, log_decay, kChunk - 1);
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    const float row_factor =
        __shfl_sync(kWholeWarp, half ? query_factor : key_factor, half * kChunk + i);
    const float decay = expf(__shfl_sync(kWholeWarp, log_decay, i) - log_decay);
    products[half][i][j] *= row_factor * key_factor * decay;  // Read only where j <= i.
  }
  __syncwarp();

  // Forward substitution gives a column of T.
  const float state_factor = key_factor * expf(total - log_decay);
  float column[kChunk];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    float sum = i == j, score = 0;
#pragma unroll
    for (int m = 0; m < i; ++m) {
      if (C::kDelta) sum -= products[kKeyKey][i][m] * column[m];
      score += products[kQueryKey][i][m] * column[m];
    }
    column[i] = sum * __shfl_sync(kWholeWarp, beta, i);
    score += products[kQueryKey][i][i] * column[i];
    const float update = column[i] * __shfl_sync(kWholeWarp, state_factor, i);
    result->matrices[half][i % 8 * 4 + j % 8 / 2][i / 8 * 4 + j / 8 * 2 + j % 2] =
        Pack<kBfloat16>(half ? score : update, 0);
  }
  auto& factors = result->factors[j % 8 / 2];
  factors[half][j / 8 * 2 + j % 2] = (half ? query_factor : key_factor) * expf(log_decay);
  if (half) factors[2][j / 8 * 2 + j % 2] = expf(total);
}

// A lane's part of a chunk's values, and of what was prepared for it.
struct Chunk {
  unsigned value[2][2], matrices[2][4], factors[3][4];

  template <typename C>
  __device__ __forceinline__ void Load(const Operands& x, const Span& span, int start, int column,
                                       const Prepared* prepared) {
    const int lane = threadIdx.x % 32;
    prepared += static_cast<long long>(start / kChunk) * C::kHeads;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = start + 8 * half + lane / 4;
      const auto* row = static_cast<const unsigned*>(x.value) +
                        (ValueOffset<C>(span.first + token, span.head) + column) / 2 + lane % 4;
      value[half][0] = token < span.length ? row[0] : 0;
      value[half][1] = token < span.length ? row[4] : 0;
      LoadWords(prepared->matrices[half][lane], start < span.length, matrices[half]);
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      LoadWords(prepared->factors[lane % 4][i], start < span.length, factors[i]);
    }
  }

  // For element i of the accumulators of one half of the chunk.
  __device__ float Factor(int which, int half, int i) const {
    return __uint_as_float(factors[which][2 * half + i % 2]);
  }
};

// Brings a later chunk into the cache, since the registers can look only one chunk ahead.
template <typename C>
__device__ __forceinline__ void Prefetch(const Operands& x, const Span& span, int start, int column,
                                         const Prepared* prepared) {
  const int lane = threadIdx.x % 32, token = start + lane % kChunk;
  if (token >= span.length) return;
  auto line = [](const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); };
  const auto* rows = static_cast<const unsigned short*>(lane < kChunk ? x.query : x.key);
#pragma unroll
  for (int i = 0; i < C::kKeyDim; i += 64)
    line(rows + KeyOffset<C>(span.first + token, span.head) + i);
  const auto* value = static_cast<const unsigned short*>(x.value) + column;
  const char* chunk = reinterpret_cast<const char*>(prepared + (0LL + start / kChunk) * C::kHeads);
  line(lane < kChunk
           ? static_cast<const void*>(value + ValueOffset<C>(span.first + token, span.head))
           : chunk + lane % kChunk * (sizeof(Prepared) / kChunk));
}

// One warp takes columns 16 * tile and on. The head's chunks are C::kHeads apart in `prepared`.
template <typename C>
__device__ __forceinline__ void Scan(const Operands& x, const Span& span, int tile,
                                     const Prepared* prepared) {
  constexpr int kTiles = Rows<C>::kTiles;
  const int lane = threadIdx.x % 32, column = 16 * tile;
  // Each is loaded for the next chunk as soon as this one has used it.
  Rows<C> query, key;
  Chunk next;
  query.Load(x.query, span, 0);
  key.Load(x.key, span, 0);
  next.Load<C>(x, span, 0, column, prepared);
  float state[kTiles][4];
#pragma unroll
  for (int i = 0; i < kTiles / 2; ++i) {
    const int first = i / 2 * 4, half = i % 2;
    float run[kRun];
    LoadState<C>(x, span, Rows<C>::FirstChannel(first), column + 8 * half + lane / 4, run);
#pragma unroll
    for (int k = 0; k < kRun; ++k) state[first + k / 2][2 * half + k % 2] = run[k];
  }

  for (int start = 0; start < span.length; start += kChunk) {
    const Chunk chunk = next;
    Prefetch<C>(x, span, start + 3 * kChunk, column, prepared);
    next.Load<C>(x, span, start + kChunk, column, prepared);
    float residual[2][4] = {}, output[2][4] = {}, update[2][4] = {};
    unsigned operand[4], transposed_key[kTiles][2];
#pragma unroll
    for (int i = 0; i < kTiles; i += 2) {
      AsOperand(state[i], state[i + 1], operand);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (C::kDelta) MultiplyAdd(operand, key.words[half] + i, residual[half]);
        MultiplyAdd(operand, query.words[half] + i, output[half]);
        transposed_key[i][half] = Transposed(key.words[half][i]);
        transposed_key[i + 1][half] = Transposed(key.words[half][i + 1]);
      }
    }
    query.Load(x.query, span, start + kChunk);
    key.Load(x.key, span, start + kChunk);

#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const unsigned value[2] = {Transposed(chunk.value[half][0]),
                                 Transposed(chunk.value[half][1])};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        residual[half][i] =
            Upcast<kBfloat16>(value[i / 2], i % 2) - chunk.Factor(0, half, i) * residual[half][i];
        output[half][i] *= chunk.Factor(1, half, i);
      }
    }
    AsOperand(residual[0], residual[1], operand);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      MultiplyAdd(operand, chunk.matrices[0] + 2 * half, update[half]);
      MultiplyAdd(operand, chunk.matrices[1] + 2 * half, output[half]);
    }
    if (C::kDelta) {  // An error in the state lasts, so it also gets what R has lost to rounding.
#pragma unroll
      for (int i = 0; i < 8; ++i)
        residual[i / 4][i % 4] -= Upcast<kBfloat16>(operand[i / 2], i % 2);
      AsOperand(residual[0], residual[1], operand);
      MultiplyAdd(operand, chunk.matrices[0], update[0]);
      MultiplyAdd(operand, chunk.matrices[0] + 2, update[1]);
    }
    AsOperand(update[0], update[1], operand);
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
#pragma unroll
      for (float& element : state[i]) element *= chunk.Factor(2, 0, 0);
      MultiplyAdd(operand, transposed_key[i], state[i]);
    }

    AsOperand(output[0], output[1], operand);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = start + i / 2 * 8 + lane / 4;
      const long long at = ValueOffset<C>(span.first + token, span.head) + column + i % 2 * 8;
      const unsigned pair = Transposed(operand[i]);
      if (token < span.length) static_cast<unsigned*>(x.output)[at / 2 + lane % 4] = pair;
    }
  }

#pragma unroll
  for (int i = 0; i < kTiles / 2; ++i) {
    const int first = i / 2 * 4, half = i % 2;
    float run[kRun];
#pragma unroll
    for (int k = 0; k < kRun; ++k) run[k] = state[first + k / 2][2 * half + k % 2];
    StoreState<C>(x, span, Rows<C>::FirstChannel(first), column + 8 * half + lane / 4, run);
  }
}

}  // namespace relax_blas::linear_attention

#endif
