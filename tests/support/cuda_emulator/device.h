// What nvcc gives to device code, for g++. It is included before a kernel's source.
#pragma once

#include <math.h>
#include <vector_types.h>

#include <cstdint>
#include <cstring>
#include <initializer_list>

#define __CUDACC__
#undef __global__
#undef __device__
#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
#define __global__
#define __device__
// Each CTA of a cluster runs on a thread of the host.
#define __shared__ static thread_local
#define __launch_bounds__(...)
#define __grid_constant__

namespace emulator {

struct Thread {
  uint3 thread, block;
  dim3 threads, blocks;
  char* dynamic_shared;
};
const Thread& Current();

void SyncThreads();
void SyncCluster();
void* MapShared(void* address, unsigned rank);

// A whole warp calls this, and gets the 32 bytes that each lane gave, until its next exchange.
using Message = char[32];
const Message* Exchange(const void* data, int bytes);

// A whole warp calls this for an m16n8 MMA, and each lane gets its four sums.
void Multiply(const char* text, const uint32_t (&fragments)[6], double* sums);

template <typename To, typename From>
To Bits(const From& x) {
  To y;
  std::memcpy(&y, &x, sizeof(y));
  return y;
}

template <typename T, typename Combine>
T WarpReduce(T x, Combine combine) {
  const Message* lanes = Exchange(&x, sizeof(x));
  x = Bits<T>(lanes[0]);
  for (int lane = 1; lane < 32; ++lane) x = combine(x, Bits<T>(lanes[lane]));
  return x;
}

}  // namespace emulator

#define threadIdx emulator::Current().thread
#define blockIdx emulator::Current().block
#define blockDim emulator::Current().threads
#define gridDim emulator::Current().blocks

template <typename T, typename U>
auto min(T x, U y) -> decltype(x + y) {
  return x < y ? x : y;
}
template <typename T, typename U>
auto max(T x, U y) -> decltype(x + y) {
  return x < y ? y : x;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __fmul_rn(float x, float y) { return x * y; }
inline float __uint_as_float(uint32_t x) { return emulator::Bits<float>(x); }
inline float __int_as_float(int x) { return emulator::Bits<float>(x); }
inline int __float_as_int(float x) { return emulator::Bits<int>(x); }
inline uint32_t __float_as_uint(float x) { return emulator::Bits<uint32_t>(x); }
inline uint32_t __funnelshift_lc(uint32_t low, uint32_t high, uint32_t shift) {
  return (uint64_t{high} << 32 | low) << min(shift, 32u) >> 32;
}

inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline int __ffs(uint32_t x) { return __builtin_ffs(x); }
inline int __float2int_rn(float x) {
  return isnan(x) ? 0 : fmin(fmax(rint(x), -0x1p31), 0x7fffffff);
}
inline uint32_t __vmaxu2(uint32_t x, uint32_t y) {
  return (x > y ? x : y) & 0xffff0000 | uint16_t(uint16_t(x) > uint16_t(y) ? x : y);
}
inline uint32_t __byte_perm(uint32_t x, uint32_t y, uint32_t selector) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) {
    result |= ((uint64_t{y} << 32 | x) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  }
  return result;
}
// Fibers switch only at barriers.
inline int atomicAdd(int* x, int y) { return (*x += y) - y; }

inline void __threadfence() {}
template <typename T>
T __ldcg(const T* from) {
  return *from;
}
template <typename T>
void __stcg(T* to, T x) {
  *to = x;
}

inline void __syncwarp() { emulator::Exchange("", 0); }
inline void __syncthreads() { emulator::SyncThreads(); }
inline void* __cluster_map_shared_rank(void* x, unsigned rank) {
  return emulator::MapShared(x, rank);
}
inline uint32_t __cvta_generic_to_shared(const void* x) {
  return static_cast<const char*>(x) - emulator::Current().dynamic_shared;
}

template <typename T>
T __shfl_sync(uint32_t, T x, int lane, int width = 32) {
  return emulator::Bits<T>(
      emulator::Exchange(&x, sizeof(x))[threadIdx.x % 32 / width * width + lane]);
}
template <typename T>
T __shfl_xor_sync(uint32_t mask, T x, int lanes) {
  return __shfl_sync(mask, x, threadIdx.x % 32 ^ lanes);
}
template <typename T>
T __shfl_up_sync(uint32_t mask, T x, int step) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, x, lane < step ? lane : lane - step);
}
inline uint32_t __ballot_sync(uint32_t, bool x) {
  return emulator::WarpReduce(uint32_t{x} << threadIdx.x % 32,
                              [](auto a, auto b) { return a | b; });
}
inline uint32_t __match_any_sync(uint32_t, int x) {
  const emulator::Message* lanes = emulator::Exchange(&x, sizeof(x));
  uint32_t same = 0;
  for (int i = 0; i < 32; ++i) same |= uint32_t{emulator::Bits<int>(lanes[i]) == x} << i;
  return same;
}
#define WARP_REDUCTION(name, result)                                     \
  inline int name(uint32_t, int x) {                                     \
    return emulator::WarpReduce(x, [](int a, int b) { return result; }); \
  }
WARP_REDUCTION(__reduce_min_sync, min(a, b))
WARP_REDUCTION(__reduce_max_sync, max(a, b))
WARP_REDUCTION(__reduce_add_sync, a + b)
WARP_REDUCTION(__reduce_or_sync, a | b)
WARP_REDUCTION(__any_sync, a || b)
WARP_REDUCTION(__all_sync, a&& b)

// Each `asm` statement becomes a call of the function that is named after its opcode, with its text
// and its operands.
namespace ptx {

using emulator::Bits;

inline bool Has(const char* text, const char* part) { return __builtin_strstr(text, part); }
inline float Upcast(const char* text, uint16_t x) {
  return Has(text, "bf16") ? Bits<float>(uint32_t{x} << 16) : float(Bits<_Float16>(x));
}
inline uint32_t Round(const char* text, float x) {
  if (!Has(text, "bf16")) return Bits<uint16_t>(_Float16(x));
  const uint32_t bits = Bits<uint32_t>(x);
  return isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void max(const char*, float& x, float y) { x = x > y || isnan(x) ? x : y; }
inline void min(const char*, float& x, float y) { x = x < y || isnan(x) ? x : y; }
inline void ex2(const char*, float& x) { x = exp2f(x); }
inline void rcp(const char*, float& x) { x = 1 / x; }
inline void lg2(const char*, float& x) { x = log2f(x); }
inline void div(const char*, float& x, float y) { x /= y; }
inline void sqrt(const char*, float& x) { x = sqrtf(x); }
inline void tanh(const char*, float& x) { x = tanhf(x); }
inline void cvt(const char*, uint32_t& tf32, float x) {
  tf32 = Bits<uint32_t>(x) + 0x1000 & ~0x1fff;
}
inline void cvt(const char* text, float& to, uint16_t x) { to = Upcast(text, x); }
inline void cvt(const char* text, uint32_t& to, float high, float low) {
  to = Round(text, high) << 16 | Round(text, low);
}
inline void cvt(const char* text, uint32_t& bytes, int high, int low) {
  const int least = Has(text, "s8") ? -128 : 0;
  auto byte = [&](int x) { return (x < least ? least : x > least + 255 ? least + 255 : x) & 255; };
  bytes = byte(high) << 8 | byte(low);
}
// Rounds to the nearest FP8 code, and saturates.
inline uint32_t RoundToFp8(const char* text, float x) {
  const int mantissa = Has(text, "e4m3") ? 3 : 2, bias = mantissa == 3 ? 7 : 15;
  const float size = fminf(fabsf(x), mantissa == 3 ? 448 : 57344);
  const int exponent = ilogbf(fmaxf(size, ldexpf(1, 1 - bias)));
  const int steps = rintf(ldexpf(size, mantissa - exponent));
  return isnan(x) ? 0x7f : (((exponent + bias - 1) << mantissa) + steps) | !!signbit(x) << 7;
}
inline void cvt(const char* text, uint16_t& fp8, float high, float low) {
  fp8 = RoundToFp8(text, high) << 8 | RoundToFp8(text, low);
}

// On both halves.
inline void fma(const char* text, uint32_t& a, uint32_t b, uint32_t c) {
  auto half = [&](int shift) {
    auto x = [&](uint32_t pair) { return Upcast(text, pair >> shift); };
    return Round(text, fmaf(x(a), x(b), x(c))) << shift;
  };
  a = half(0) | half(16);
}
inline void prmt(const char*, uint32_t& x, uint32_t selector) { x = __byte_perm(x, 0, selector); }
inline void lop3(const char* text, uint32_t& a, uint32_t b, uint32_t c) {
  if (!Has(text, "0x6A")) __builtin_trap();
  a = (a & b) ^ c;
}

inline void prefetch(const char*, const void*) {}
// A block of PTX that loads under a predicate.
inline void guarded_load(const char* text, uint32_t& x, const char* from, int exists) {
  if (exists) std::memcpy(&x, from, Has(text, "u8") ? 1 : Has(text, "u16") ? 2 : 4);
}
inline void guarded_load(const char*, uint32_t& x, uint32_t& y, uint32_t& z, uint32_t& w,
                         const char* from, int exists, uint64_t /*cache_hint*/ = 0) {
  for (uint32_t* word : {&x, &y, &z, &w}) guarded_load("", *word, from, exists), from += 4;
}

inline void barrier(const char* text) {
  if (Has(text, "wait")) emulator::SyncCluster();
}

// Copies are done at once, so there is nothing to commit or to wait for.
inline void cp(const char*, int = 0) {}
inline void cp(const char*, uint32_t shared, const void* global) {
  std::memcpy(emulator::Current().dynamic_shared + shared, global, 4);
}
inline void cp(const char*, uint32_t shared, const void* global, int bytes) {
  char* to = emulator::Current().dynamic_shared + shared;
  std::memset(to, 0, 16);
  std::memcpy(to, global, bytes);
}

inline void ldmatrix(const char* text, uint32_t& x0, uint32_t& x1, uint32_t& x2, uint32_t& x3,
                     uint32_t shared) {
  const auto* rows = emulator::Exchange(emulator::Current().dynamic_shared + shared, 16);
  const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
  auto at = [&](int i, int j) -> uint32_t {
    return Bits<uint16_t>(Has(text, "trans") ? rows[j][2 * i] : rows[i][2 * j]);
  };
  for (uint32_t* x : {&x0, &x1, &x2, &x3}) {
    *x = at(row, column) | at(row, column + 1) << 16;
    rows += 8;
  }
}

template <typename Sum>
void mma(const char* text, Sum& d0, Sum& d1, Sum& d2, Sum& d3, uint32_t a0, uint32_t a1,
         uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  double products[4];
  emulator::Multiply(text, {a0, a1, a2, a3, b0, b1}, products);
  d0 += products[0], d1 += products[1], d2 += products[2], d3 += products[3];
}

// Blocks run one after the other, so a flag that is not yet set would never be.
inline void st(const char*, uint64_t* to, uint64_t x) { *to = x; }
inline void ld(const char*, uint64_t& x, const uint64_t* from) {
  if (x = *from; x == 0 || x == ~0ull) __builtin_trap();
}

}  // namespace ptx
