// Ranges of indices, and how they are cut.
#pragma once

#include <algorithm>
#include <cstdint>

namespace relax_blas {

// It gives 0 for a negative `x`.
inline int64_t CeilDiv(int64_t x, int64_t y) { return x <= 0 ? 0 : (x + y - 1) / y; }
inline int64_t RoundUp(int64_t x, int64_t multiple) { return CeilDiv(x, multiple) * multiple; }

// A count of floats that is a whole number of vectors, and of tiles, on every instruction set.
inline int64_t Padded(int64_t count) { return RoundUp(count, 32); }

struct Range {
  int64_t start, count;

  int64_t end() const { return start + count; }
};

// Cuts `size` indices into pieces of one length, of which the last may be shorter.
struct Cut {
  int64_t size, length;

  // Into the fewest pieces of about `longest` or less, as even as multiples of `step` can be.
  static Cut Evenly(int64_t size, int64_t longest, int64_t step = 1) {
    const int64_t pieces = std::max<int64_t>(1, CeilDiv(size, std::max(longest, step)));
    return {size, std::max<int64_t>(1, std::min(size, RoundUp(CeilDiv(size, pieces), step)))};
  }

  int64_t count() const { return CeilDiv(size, length); }
  Range operator[](int64_t index) const {
    return {index * length, std::min(length, size - index * length)};
  }
};

}  // namespace relax_blas
