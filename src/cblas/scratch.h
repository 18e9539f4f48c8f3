// Each thread's working memory. It is kept between calls, so that a warm one allocates nothing.
#pragma once

#include <memory>
#include <vector>

#include "cblas/ranges.h"

namespace relax_blas {

// What it hands out lasts as long as it does. Only a thread's newest `Scratch` may hand out more.
class Scratch {
 public:
  Scratch() : stack_(OwnStack()), mark_(stack_.top) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    stack_.top = mark_;
    if (stack_.is_oversized && mark_.block < 0) stack_ = {};
  }

  // Uninitialized, aligned to a cache line, and with a vector's room after its end.
  template <typename T>
  T* Take(int64_t count) {
    const int64_t lines = (count * sizeof(T) + 2 * sizeof(Line) - 1) / sizeof(Line);
    if (stack_.top.end - stack_.top.next < lines) NextBlock(lines);
    return reinterpret_cast<T*>((stack_.top.next += lines) - lines);
  }

  template <typename T>
  T* Filled(int64_t count, T value) {
    T* values = Take<T>(count);
    std::fill_n(values, count, value);
    return values;
  }

  // 0, step, 2 * step, ...
  int64_t* Multiples(int64_t count, int64_t step) {
    int64_t* values = Take<int64_t>(count);
    for (int64_t i = 0; i < count; ++i) values[i] = i * step;
    return values;
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  // Only the pages of a block that have been used take memory. One that had to be larger is freed.
  static constexpr int64_t kBlockLines = (8 << 20) / sizeof(Line);

  struct Position {
    int64_t block = -1;
    Line *next = nullptr, *end = nullptr;
  };
  struct Block {
    std::unique_ptr<Line[]> lines;
    int64_t size = 0;
  };
  struct Stack {
    std::vector<Block> blocks;
    Position top;
    bool is_oversized = false;
  };

  static Stack& OwnStack() {
    static thread_local Stack stack;
    return stack;
  }

  [[gnu::noinline]] void NextBlock(int64_t lines) {
    const size_t index = stack_.top.block + 1;
    if (index == stack_.blocks.size()) stack_.blocks.emplace_back();
    Block& block = stack_.blocks[index];
    if (block.size < lines) {
      const int64_t size = std::max(lines, kBlockLines);
      block = {std::unique_ptr<Line[]>(new Line[size]), size};
      stack_.is_oversized |= size > kBlockLines;
    }
    stack_.top = {int64_t(index), block.lines.get(), block.lines.get() + block.size};
  }

  Stack& stack_;
  const Position mark_;
};

}  // namespace relax_blas
