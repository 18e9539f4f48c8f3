// Arithmetic for generated kernels. It has no branches, so that an unrolled loop can interleave
// its elements.
//
// It needs sm_80 or later. Each function keeps NaN, and is within two float32 roundings, or if it
// is `ForHalf`, within 2e-5 relatively. Only `Exp2` and `Logistic` flush denormals.
#pragma once

namespace relax_blas {

__device__ inline float Max(float x, float y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ inline float Min(float x, float y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

__device__ inline float Exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// x / (1 + 2^exponent)
__device__ inline float Logistic(float x, float exponent) {
  float divisor = 1 + Exp2(exponent);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(divisor));
  return x * divisor;
}

__device__ inline float Divide(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// A quotient that is exact wherever float32 holds it, and otherwise all but always the nearest, so
// that a quantization keeps its ties. What depends only on `y` is shared by the elements of a row.
__device__ inline float DivideByScale(float x, float y) {
  const float factor = fabsf(y) < 0x1p-100f ? 0x1p64f : 1;  // The reciprocal must not overflow.
  x *= factor, y *= factor;
  float inverse = y;
  asm("rcp.approx.f32 %0, %0;" : "+f"(inverse));
  const float rough = x * inverse, refined = fmaf(fmaf(-rough, y, x), inverse, rough);
  return fabsf(refined) > 0 ? refined : rough;  // Refining loses infinities and the sign of zero.
}

// The same in half the time, for ordinary numbers. If any was not, all must be divided again.
class QuickDivisions {
 public:
  __device__ float operator()(float x, float y) {
    float inverse = y > 0x1p-100f && y < 0x1p100f ? y : NAN;
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
    const float rough = x * inverse, refined = fmaf(-fmaf(rough, y, -x), inverse, rough);
    sum_ += refined;
    return refined;
  }

  __device__ bool AreRight() const { return fabsf(sum_) < INFINITY; }

 private:
  float sum_ = 0;
};

__device__ inline float SquareRoot(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Between 1/2 and 2 its error is absolute instead: 2e-7, as much as a few roundings of `x` cause.
__device__ inline float LogForHalf(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x * 0.693147181f;
}

__device__ inline float Log1pForHalf(float x) {
  const float series = x * fmaf(x, fmaf(x, 1.f / 3, -0.5f), 1), far = LogForHalf(1 + x);
  return fabsf(x) < 1.f / 32 ? series : far;
}

// The hardware's tanh has 11 bits, too few for a formula such as 1 + tanh(x).
__device__ inline float TanhForHalf(float x) {
  const float series = x * fmaf(x * x, -1.f / 3, 1), far = 1 - Logistic(2, x * 2.88539008f);
  return fabsf(x) < 1.f / 16 ? series : far;
}

}  // namespace relax_blas
