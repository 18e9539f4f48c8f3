// What the kernels of linear attention share: one head of one sequence, and its state.
//
// ir/linear_attention.py defines the recurrence. A config `C` has kKeyHeads, kHeads, kKeyDim,
// kValueDim, kElement, kScale, kDelta, kNormalizes, kTransposed and kDecaysByChannel.
//
// These headers are pasted into the kernels that TVM compiles with NVRTC. So they include no
// standard header, and have guards, as one module may hold several copies.
#ifndef RELAX_BLAS_LINEAR_ATTENTION_HEAD
#define RELAX_BLAS_LINEAR_ATTENTION_HEAD

namespace relax_blas::linear_attention {

enum Element { kFloat32, kFloat16, kBfloat16 };

constexpr unsigned kWholeWarp = 0xffffffff;
constexpr float kNormEpsilon = 1e-6f;
// A lane holds runs of this many consecutive key channels.
constexpr int kRun = 8;

// Whole tensors, dense and aligned to 16 bytes. `initial` is null for a state of zeros.
struct Operands {
  const void *query, *key, *value;
  const float *log_decay, *beta, *initial;
  float* final;
  void* output;
};

// Tokens `first` to `first + length - 1` of one head. Its state is matrix `state` of the tensors.
struct Span {
  long long first;
  int length, head;
  long long state;
  bool is_fresh;
};

template <typename C>
__device__ __forceinline__ long long KeyOffset(long long token, int head) {
  return (token * C::kKeyHeads + head / (C::kHeads / C::kKeyHeads)) * C::kKeyDim;
}

template <typename C>
__device__ __forceinline__ long long ValueOffset(long long token, int head) {
  return (token * C::kHeads + head) * C::kValueDim;
}

template <typename C>
__device__ __forceinline__ long long StateOffset(const Span& span, int channel, int column) {
  const int within =
      C::kTransposed ? column * C::kKeyDim + channel : channel * C::kValueDim + column;
  return span.state * (C::kKeyDim * C::kValueDim) + within;
}

// The run of the initial state that starts at `channel`, in one column.
template <typename C>
__device__ __forceinline__ void LoadState(const Operands& x, const Span& span, int channel,
                                          int column, float (&run)[kRun]) {
  const float* from = x.initial + StateOffset<C>(span, channel, column);
#pragma unroll
  for (int i = 0; i < kRun; i += 4) {
    float4 four = {0, 0, 0, 0};
    if (!span.is_fresh) {
      constexpr int kStride = C::kValueDim;
      four = C::kTransposed ? *reinterpret_cast<const float4*>(from + i)
                            : float4{from[i * kStride], from[(i + 1) * kStride],
                                     from[(i + 2) * kStride], from[(i + 3) * kStride]};
    }
    run[i] = four.x, run[i + 1] = four.y, run[i + 2] = four.z, run[i + 3] = four.w;
  }
}

template <typename C>
__device__ __forceinline__ void StoreState(const Operands& x, const Span& span, int channel,
                                           int column, const float (&run)[kRun]) {
  float* to = x.final + StateOffset<C>(span, channel, column);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (!C::kTransposed) {
      to[i * C::kValueDim] = run[i];
    } else if (i % 4 == 0) {
      *reinterpret_cast<float4*>(to + i) = {run[i], run[i + 1], run[i + 2], run[i + 3]};
    }
  }
}

// Half `i` of a word of two 16-bit floats.
template <Element kElement>
__device__ __forceinline__ float Upcast(unsigned pair, int i) {
  if (kElement == kBfloat16) return __uint_as_float(i ? pair & 0xffff0000 : pair << 16);
  const unsigned short half = pair >> 16 * i;
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

template <Element kElement>
__device__ __forceinline__ unsigned Pack(float low, float high) {
  unsigned pair;
  if (kElement == kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Four words from an address that is aligned to them, or zeros.
__device__ __forceinline__ void LoadWords(const void* from, bool exists, unsigned* words) {
  uint4 four = {0, 0, 0, 0};
  if (exists) four = *static_cast<const uint4*>(from);
  words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
}

}  // namespace relax_blas::linear_attention

#endif
