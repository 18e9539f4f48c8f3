// Cuts a batch of products into tiles, each of which one thread computes with one-threaded
// OpenBLAS.
//
// The cut depends only on the sizes and the number of threads allowed, and K is never split, so a
// result does not depend on which thread computes what.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cblas/threads.h"

namespace relax_blas {

struct Range {
  int64_t start, count;
};

struct Tile {
  int64_t batch;
  Range rows, columns;
};

class Tiling {
 public:
  // `m` and `n` are positive. No side of a tile will exceed `longest`, a multiple of 16.
  Tiling(int64_t batches, int64_t m, int64_t n, int64_t k, int64_t longest)
      : batches_(batches),
        m_(m),
        n_(n),
        height_(std::min(m, longest)),
        width_(std::min(n, longest)) {
    const double shares = batches * Cost(m, n) * k / kSmallestShare;
    if (shares < 2) return;
    threads_ = static_cast<int>(std::min<double>(shares, AllowedThreads()));
    // Among the finer tilings, take the one whose busiest thread finishes first.
    const int64_t down = Ceil(m, height_), across = Ceil(n, width_);
    double best = Duration(height_, width_);
    for (int64_t rows = down; rows < down + threads_; ++rows) {
      for (int64_t columns = across; columns <= across + threads_ / (rows - down + 1); ++columns) {
        const int64_t height = Side(m, rows), width = Side(n, columns);
        if (const double duration = Duration(height, width); duration < best) {
          best = duration, height_ = height, width_ = width;
        }
      }
    }
  }

  int threads() const { return threads_; }
  int64_t count() const { return batches_ * Ceil(m_, height_) * Ceil(n_, width_); }

  Tile operator[](int64_t index) const {
    const int64_t down = Ceil(m_, height_), across = Ceil(n_, width_);
    const int64_t row = index / across % down * height_, column = index % across * width_;
    return {index / across / down,
            {row, std::min(height_, m_ - row)},
            {column, std::min(width_, n_ - column)}};
  }

 private:
  // In multiply-adds: what it takes to wake a thread, and to read and pack one element.
  static constexpr double kSmallestShare = 2e6, kPacking = 16;

  static int64_t Ceil(int64_t a, int64_t b) { return (a + b - 1) / b; }
  // OpenBLAS's kernels are slower on a side that is no multiple of 16.
  static int64_t Side(int64_t size, int64_t parts) {
    return std::min(size, Ceil(size, 16 * parts) * 16);
  }
  // A tile's cost for each step along K.
  static double Cost(double height, double width) {
    return height * width + kPacking * (height + width);
  }

  double Duration(int64_t height, int64_t width) const {
    return Ceil(batches_ * Ceil(m_, height) * Ceil(n_, width), threads_) * Cost(height, width);
  }

  int64_t batches_, m_, n_, height_, width_;
  int threads_ = 1;
};

}  // namespace relax_blas
