// Products of panels of float or double, on one thread.
#pragma once

#include <cblas.h>

#include <vector>

#include "cblas/convert.h"

namespace relax_blas {

// Rows of a matrix whose columns run along K.
template <typename T>
struct Panel {
  const T* data;
  int64_t leading;
  bool k_major;
};

// Up to this M, OpenBLAS would take longer to pack B than to multiply.
constexpr int kFewRows = 4;

// The last slot of `Scratch`. A kernel numbers its own from 0.
constexpr int kInterpreterSlot = 7;

// Thread-local scratch memory. It stays valid until the same slot is asked for again.
template <typename T>
[[gnu::noinline]] T* Scratch(size_t slot, int64_t count) {
  static thread_local std::vector<T> slots[kInterpreterSlot + 1];
  if (static_cast<int64_t>(slots[slot].size()) < count) slots[slot].resize(count);
  return slots[slot].data();
}

// c = a @ b.T, or with `adds` c += a @ b.T.
template <typename T>
void Multiply(Panel<T> a, Panel<T> b, int m, int n, int k, bool adds, T* c, int leading) {
  const auto gemm = [] {
    if constexpr (sizeof(T) == 4) {
      return scipy_cblas_sgemm;
    } else {
      return scipy_cblas_dgemm;
    }
  }();
  gemm(CblasRowMajor, a.k_major ? CblasNoTrans : CblasTrans, b.k_major ? CblasTrans : CblasNoTrans,
       m, n, k, 1, a.data, a.leading, b.data, b.leading, adds, c, leading);
}

// c += a @ b.T for a few K-major rows of `a`, with `b` read as it is stored.
template <typename T, typename Element>
RELAX_BLAS_FOR_EACH_CPU void AddFewRows(Panel<T> a, Panel<Element> b, int64_t m, int64_t n,
                                        int64_t k, T* c, int64_t leading) {
  // Reading several rows of B at once gets more of the memory's bandwidth than reading one.
  constexpr int kLanes = 128 / sizeof(T), kStreams = 4;
  if (!b.k_major) {
    for (int64_t i = 0; i < k; i += kStreams) {
      for (int64_t row = 0; row < m; ++row) {
        T factors[kStreams], *accumulators = c + row * leading;
        const Element* lines[kStreams];
        const int count = std::min<int64_t>(kStreams, k - i);
        for (int s = 0; s < count; ++s) {
          factors[s] = a.data[row * a.leading + i + s], lines[s] = b.data + (i + s) * b.leading;
        }
        for (int64_t j = 0; count == kStreams && j < n; ++j) {
          T sum = 0;
          for (int s = 0; s < kStreams; ++s) sum += factors[s] * static_cast<T>(lines[s][j]);
          accumulators[j] += sum;
        }
        for (int s = 0; count < kStreams && s < count; ++s) {
          for (int64_t j = 0; j < n; ++j)
            accumulators[j] += factors[s] * static_cast<T>(lines[s][j]);
        }
      }
    }
    return;
  }
  const int64_t apart = (n + kStreams - 1) / kStreams;
  for (int64_t first = 0; first < apart; ++first) {
    const Element* lines[kStreams];
    for (int s = 0; s < kStreams; ++s)
      lines[s] = b.data + std::min(first + s * apart, n - 1) * b.leading;
    for (int64_t row = 0; row < m; ++row) {
      const T* x = a.data + row * a.leading;
      T lanes[kStreams][kLanes] = {};
      int64_t i = 0;
      for (; i + kLanes <= k; i += kLanes) {
#pragma GCC unroll 4
        for (int s = 0; s < kStreams; ++s) {
#pragma omp simd
          for (int lane = 0; lane < kLanes; ++lane) {
            lanes[s][lane] += x[i + lane] * static_cast<T>(lines[s][i + lane]);
          }
        }
      }
      for (int s = 0; s < kStreams && first + s * apart < n; ++s) {
        T sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int lane = 0; lane < kLanes; ++lane) sum += lanes[s][lane];
        for (int64_t j = i; j < k; ++j) sum += x[j] * static_cast<T>(lines[s][j]);
        c[row * leading + first + s * apart] += sum;
      }
    }
  }
}

}  // namespace relax_blas
