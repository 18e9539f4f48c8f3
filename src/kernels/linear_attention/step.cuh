// Linear attention one token at a time, in float32, with the state in registers.
//
// A decoding step reads and writes the state once, and `final` may be `initial`. A warp owns
// 32 / kKeyLanes columns of one head's state, and shares nothing with other warps.
#ifndef RELAX_BLAS_LINEAR_ATTENTION_STEP
#define RELAX_BLAS_LINEAR_ATTENTION_STEP

#include "kernels/linear_attention/head.cuh"

namespace relax_blas::linear_attention {

// A lane's part of one token, as it is in memory.
template <typename C>
struct Token {
  static constexpr bool kIsWide = C::kElement == kFloat32;
  static constexpr int kChannels = C::kKeyDim / C::kKeyLanes, kRuns = kChannels / kRun;
  static constexpr int kWords = kIsWide ? kChannels : kChannels / 2;

  unsigned query[kWords], key[kWords], value;
  unsigned log_decay[C::kDecaysByChannel ? kChannels : 1];
  float beta;

  __device__ static int FirstChannel(int run) {
    return (run * C::kKeyLanes + threadIdx.x % C::kKeyLanes) * kRun;
  }

  template <int kBytes, int kCount>
  __device__ __forceinline__ static void LoadRuns(const void* tensor, long long offset,
                                                  unsigned (&words)[kCount]) {
    constexpr int kRunWords = kRun * kBytes / 4;
    const char* row = static_cast<const char*>(tensor) + offset * kBytes;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      LoadWords(row + FirstChannel(i / kRunWords) * kBytes + i % kRunWords * 4, true, words + i);
    }
  }

  __device__ __forceinline__ void Load(const Operands& x, long long token, int head, int column) {
    LoadRuns<kIsWide ? 4 : 2>(x.query, KeyOffset<C>(token, head), query);
    LoadRuns<kIsWide ? 4 : 2>(x.key, KeyOffset<C>(token, head), key);
    const long long at = ValueOffset<C>(token, head) + column, gate = token * C::kHeads + head;
    value = kIsWide ? static_cast<const unsigned*>(x.value)[at]
                    : static_cast<const unsigned short*>(x.value)[at];
    beta = x.beta[gate];
    if constexpr (C::kDecaysByChannel) {
      LoadRuns<4>(x.log_decay, gate * C::kKeyDim, log_decay);
    } else {
      log_decay[0] = __float_as_uint(x.log_decay[gate]);
    }
  }

  __device__ __forceinline__ static float At(const unsigned* words, int i) {
    return kIsWide ? __uint_as_float(words[i]) : Upcast<C::kElement>(words[i / 2], i % 2);
  }
};

// The sum of `term(i)` over a lane's channels, and over the lanes of its column.
template <typename C, typename Term>
__device__ __forceinline__ float SumOverChannels(Term term) {
  float parts[4] = {0, 0, 0, 0};
#pragma unroll
  for (int i = 0; i < Token<C>::kChannels; ++i) parts[i % 4] += term(i);
  float sum = (parts[0] + parts[1]) + (parts[2] + parts[3]);
#pragma unroll
  for (int lanes = 1; lanes < C::kKeyLanes; lanes *= 2) {
    sum += __shfl_xor_sync(kWholeWarp, sum, lanes);
  }
  return sum;
}

// Fast math's exponential errs to one side, and a state multiplies thousands of decays near 1.
__device__ __forceinline__ float Decay(float x) {
  const float series = 1 + x * (1 + x * (1.f / 2 + x * (1.f / 6 + x * (1.f / 24))));
  return fabsf(x) < 1.f / 16 ? series : expf(x);
}

// `tile` numbers the warps of one head.
template <typename C>
__device__ __forceinline__ void Steps(const Operands& x, const Span& span, int tile) {
  using T = Token<C>;
  const int column = (tile * 32 + threadIdx.x % 32) / C::kKeyLanes;
  T next;
  if (span.length > 0) next.Load(x, span.first, span.head, column);
  float state[T::kRuns][kRun];
#pragma unroll
  for (int run = 0; run < T::kRuns; ++run) {
    LoadState<C>(x, span, T::FirstChannel(run), column, state[run]);
  }

  for (int step = 0; step < span.length; ++step) {
    const T token = next;
    if (step + 1 < span.length) next.Load(x, span.first + step + 1, span.head, column);
    auto query = [&](int i) { return T::At(token.query, i); };
    auto key = [&](int i) { return T::At(token.key, i); };
    float query_factor = C::kScale, key_factor = 1;
    if (C::kNormalizes) {
      query_factor *=
          rsqrtf(SumOverChannels<C>([&](int i) { return query(i) * query(i); }) + kNormEpsilon);
      key_factor =
          rsqrtf(SumOverChannels<C>([&](int i) { return key(i) * key(i); }) + kNormEpsilon);
    }
#pragma unroll
    for (int i = 0; i < T::kChannels; ++i) {
      state[i / kRun][i % kRun] *=
          Decay(__uint_as_float(token.log_decay[C::kDecaysByChannel ? i : 0]));
    }
    float update = T::At(&token.value, 0);
    if (C::kDelta) {
      update -= key_factor *
                SumOverChannels<C>([&](int i) { return key(i) * state[i / kRun][i % kRun]; });
    }
    update *= token.beta * key_factor;
    const float result = query_factor * SumOverChannels<C>([&](int i) {
                           return query(i) * (state[i / kRun][i % kRun] += key(i) * update);
                         });
    if (threadIdx.x % C::kKeyLanes == 0) {
      const long long at = ValueOffset<C>(span.first + step, span.head) + column;
      if (T::kIsWide) {
        static_cast<float*>(x.output)[at] = result;
      } else {
        static_cast<unsigned short*>(x.output)[at] = Pack<C::kElement>(result, 0);
      }
    }
  }

#pragma unroll
  for (int run = 0; run < T::kRuns; ++run) {
    StoreState<C>(x, span, T::FirstChannel(run), column, state[run]);
  }
}

}  // namespace relax_blas::linear_attention

#endif
