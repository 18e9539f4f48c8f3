// The types of a kernel's named arguments, and the reader that fills them.
//
// A kernel declares its arguments as a plain struct. backends/generated/arguments.py takes a value
// for each field, puts the values in the plan, and writes an entry that assigns each field by name
// from a `Reader`. Only that file and this one know how `Call::sizes` is laid out.
#pragma once

#include <cstring>

#include "kernels/abi/entry.h"

namespace relax_blas::abi {

constexpr int64_t CeilDiv(int64_t x, int64_t y) { return (x + y - 1) / y; }

// A list whose length is not compiled in. It is valid during the call.
struct Sizes {
  const int64_t* data;
  int count;

  int64_t operator[](int index) const { return data[index]; }
  const int64_t* begin() const { return data; }
  const int64_t* end() const { return data + count; }
};

// An `Operand` of the description. An absent one is all zeros.
struct Tensor {
  char* data;  // The first element, which is `offset` elements into its buffer.
  int64_t offset;
  int element_bytes;
  Sizes strides;  // In elements.
};

class Reader {
 public:
  explicit Reader(const Call& call) : size_(call.sizes), buffer_(call.buffers) {}

  int64_t NextSize() { return *size_++; }

  float NextFloat() {
    const uint32_t bits = NextSize();
    float value;
    std::memcpy(&value, &bits, sizeof(value));
    return value;
  }

  Sizes NextSizes() {
    const int count = NextSize();
    size_ += count;
    return {size_ - count, count};
  }

  Tensor NextTensor() {
    const int element_bytes = NextSize();
    if (element_bytes == 0) return {};
    const int64_t offset = NextSize();
    char* buffer = static_cast<char*>(*buffer_++);
    return {buffer + offset * element_bytes, offset, element_bytes, NextSizes()};
  }

 private:
  const int64_t* size_;
  void* const* buffer_;
};

}  // namespace relax_blas::abi
