// The activations of an epilogue, under the names of relax_blas/descriptions/activations.py.
//
// `Exact` serves the backends that interpret a description, in float or double. Generated kernels
// call `Fast` for a float32 result, which is good to a few roundings, and `ForHalf` for a result of
// 16 bits or fewer. Both default to the one before. Every form keeps NaN.
#pragma once

#include <cmath>

#ifdef __CUDACC__
#include "kernels/math/fast.cuh"
#define RELAX_BLAS_DEVICE __device__
#else
#define RELAX_BLAS_DEVICE
#endif

// Each struct's name is its description's in camel case.
#define RELAX_BLAS_ACTIVATIONS(X) \
  X(Relu, "relu")                 \
  X(Gelu, "gelu")                 \
  X(GeluTanh, "gelu_tanh")        \
  X(Silu, "silu")

namespace relax_blas {

template <typename Own>
struct Activation {
#ifdef __CUDACC__
  static __device__ float Fast(float x) { return Own::Exact(x); }
  static __device__ float ForHalf(float x) { return Own::Fast(x); }
#endif
};

struct Relu : Activation<Relu> {
  template <typename T>
  static RELAX_BLAS_DEVICE T Exact(T x) {
    return x < 0 ? 0 : x;
  }
#ifdef __CUDACC__
  static __device__ float Fast(float x) { return Max(x, 0); }
#endif
};

struct Gelu : Activation<Gelu> {
  template <typename T>
  static RELAX_BLAS_DEVICE T Exact(T x) {
    return T(0.5) * x * std::erfc(x * T(-0.70710678118654752));
  }
#ifdef __CUDACC__
  // max(x, 0) - t * Phi(-t) with t = |x|, where a polynomial gives log2(Phi(-t)). The fit is within
  // 4e-6 of GELU, and within 2.4e-5 of it relatively for t < 3.
  static __device__ float ForHalf(float x) {
    const float t = fminf(fabsf(x), 6.5f);
    float log_tail = fmaf(t, -0.000408366963f, 0.00661126897f);
    log_tail = fmaf(t, log_tail, -0.0506589375f);
    log_tail = fmaf(t, log_tail, -0.461108476f);
    log_tail = fmaf(t, log_tail, -1.15046597f);
    log_tail = fmaf(t, log_tail, -1.00003386f);
    return fmaf(-t, Exp2(log_tail), Max(x, 0));
  }
#endif
};

struct GeluTanh : Activation<GeluTanh> {
  template <typename T>
  static RELAX_BLAS_DEVICE T Exact(T x) {
    return x / (1 + std::exp(T(-1.5957691216057308) * x * (1 + T(0.044715) * x * x)));
  }
#ifdef __CUDACC__
  static __device__ float Fast(float x) {
    return Logistic(x, x * fmaf(x * x, -0.102943240f, -2.30220820f));
  }
#endif
};

struct Silu : Activation<Silu> {
  template <typename T>
  static RELAX_BLAS_DEVICE T Exact(T x) {
    return x / (1 + std::exp(-x));
  }
#ifdef __CUDACC__
  static __device__ float Fast(float x) { return Logistic(x, x * -1.44269504f); }
#endif
};

}  // namespace relax_blas
