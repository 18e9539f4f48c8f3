// Attention on OpenBLAS, one tile of the scores at a time, so memory does not grow with the
// lengths.
//
// As in FlashAttention, a task takes a block of one head's queries through the blocks of keys with
// an online softmax: it keeps row_max and row_sum, and rescales the accumulators as row_max grows.
#include "core/attention.h"

#include <cblas.h>

#include "cblas/convert.h"
#include "cblas/interpreter.h"
#include "cblas/kernels.h"
#include "cblas/threads.h"
#include "cblas/vectors.h"

namespace relax_blas {
namespace {

constexpr int64_t kQueryBlock = 128, kKeyBlock = 512;

struct AttentionBuffers {
  std::vector<float> queries, panel, scores, accumulators, row_max, row_sum;
  std::vector<uint8_t> attended;
};

class QueryBlock {
 public:
  QueryBlock(const Attention& attention, const BoundCall& call, int64_t sequence, int64_t head,
             int64_t first, AttentionBuffers& buffers)
      : attention_(attention),
        call_(call),
        sequence_(sequence),
        head_(head),
        first_(first),
        rows_(std::min(kQueryBlock, call(attention.queries) - first)),
        buffers_(buffers) {}

  void Run() {
    LoadRows(attention_.query, head_, first_, rows_, attention_.head_dim, buffers_.queries);
    buffers_.accumulators.assign(rows_ * attention_.value_head_dim, 0);
    buffers_.row_max.assign(rows_, -INFINITY);
    buffers_.row_sum.assign(rows_, 0);
    const auto [begin, end] = KeyRange();
    for (int64_t start = begin; start < end; start += kKeyBlock) {
      int64_t from = start, count = std::min(kKeyBlock, end - start);
      if (MaskTile(from, count)) Accumulate(from, count);
    }
    Finish();
  }

 private:
  template <typename T>
  void Read(const Operand& operand, int64_t head, int64_t row, int64_t column, int64_t count,
            T* values) const {
    Load(operand.dtype, operand.Start(call_), Offset(operand, head, row, column),
         call_(operand.column_stride()), count, values);
  }

  int64_t Offset(const Operand& operand, int64_t head, int64_t row, int64_t column) const {
    return sequence_ * call_(operand.strides[0]) + head * call_(operand.strides[1]) +
           row * call_(operand.row_stride()) + column * call_(operand.column_stride());
  }

  void LoadRows(const Operand& operand, int64_t head, int64_t first, int64_t rows, int64_t columns,
                std::vector<float>& values) const {
    values.resize(rows * columns);
    for (int64_t row = 0; row < rows; ++row) {
      Read(operand, head, first + row, 0, columns, &values[row * columns]);
    }
  }

  // The keys that the causal and sliding-window bounds leave to this block of queries.
  std::pair<int64_t, int64_t> KeyRange() const {
    const Mask& mask = attention_.mask;
    int64_t begin = 0, end = call_(attention_.keys);
    if (mask.fill) return {begin, end};  // With a finite fill, masked-out keys still count.
    for (const Bound& bound : mask.first) {
      if (bound.is_diagonal()) begin = std::max(begin, first_ + bound.Offset(call_));
    }
    for (const Bound& bound : mask.last) {
      if (bound.is_diagonal()) end = std::min(end, first_ + rows_ + bound.Offset(call_));
    }
    return {begin, end};
  }

  void ApplyBound(const Bound& bound, bool is_last, int64_t start, int64_t count) {
    int64_t positions[kKeyBlock];
    if (bound.key_positions) Read(*bound.key_positions, head_, 0, start, count, positions);
    for (int64_t row = 0; row < rows_; ++row) {
      int64_t limit = first_ + row;
      if (bound.positions) Read(*bound.positions, head_, first_ + row, 0, 1, &limit);
      limit += bound.Offset(call_);
      uint8_t* attended = &buffers_.attended[row * kKeyBlock];
      if (!bound.key_positions) {
        const int64_t edge = std::clamp(limit, start - 1, start + count) - start + is_last;
        const int64_t split = std::clamp<int64_t>(edge, 0, count);
        is_last ? std::fill(attended + split, attended + count, 0)
                : std::fill(attended, attended + split, 0);
        continue;
      }
      for (int64_t i = 0; i < count; ++i) {
        attended[i] &= is_last ? positions[i] <= limit : positions[i] >= limit;
      }
    }
  }

  // Computes the tile's mask, and trims fully masked keys off both ends. False if none is left.
  bool MaskTile(int64_t& start, int64_t& count) {
    const Mask& mask = attention_.mask;
    skipped_ = 0;
    masked_ = !mask.first.empty() || !mask.last.empty() || !mask.flags.empty();
    if (!masked_) return true;
    buffers_.attended.assign(rows_ * kKeyBlock, 1);
    for (const Bound& bound : mask.first) ApplyBound(bound, false, start, count);
    for (const Bound& bound : mask.last) ApplyBound(bound, true, start, count);
    uint8_t set[kKeyBlock], any[kKeyBlock] = {};
    for (int64_t row = 0; row < rows_; ++row) {
      uint8_t* attended = &buffers_.attended[row * kKeyBlock];
      for (const Flag& flag : mask.flags) {
        Read(flag.operand, head_, first_ + row, start, count, set);
        for (int64_t i = 0; i < count; ++i) attended[i] &= (set[i] != 0) != flag.hides;
      }
      for (int64_t i = 0; i < count; ++i) any[i] |= attended[i];
    }
    if (mask.fill) return true;
    while (count && !any[count - 1]) --count;
    while (skipped_ < count && !any[skipped_]) ++skipped_;
    start += skipped_;
    count -= skipped_;
    return count > 0;
  }

  // Calls `visit(done, length, offset)` for each run of keys that lie a constant stride apart in an
  // operand of a bias, with the count of the keys before it and the offset of its first element.
  template <typename Visit>
  void ForEachRun(const Operand& operand, int64_t query, int64_t start, int64_t count,
                  Visit visit) const {
    auto offset = [&](int axis, int64_t index) {
      const int64_t split = attention_.splits[axis], inner = call_(operand.strides[axis]);
      if (!split) return index * inner;
      return index / split * call_(operand.strides[4 + axis]) + index % split * inner;
    };
    const int64_t row = offset(0, sequence_) + offset(1, head_) + offset(2, query);
    const int64_t split = attention_.splits[3];
    for (int64_t done = 0, length; done < count; done += length) {
      length = std::min(count - done, split ? split - (start + done) % split : count);
      visit(done, length, row + offset(3, start + done));
    }
  }

  void ComputeBias(const Expression& bias, int64_t query, int64_t start, int64_t count,
                   float* result) const {
    // For a gather, `values` holds its indices at first.
    auto read = [&](const Node& node, float* values, auto&&...) {
      const Operand& operand = *node.operand;
      const int64_t step = call_(operand.strides[3]);
      ForEachRun(operand, query, start, count, [&](int64_t done, int64_t length, int64_t offset) {
        float* run = values + done;
        if (node.op != Op::kGather) {
          return Load(operand.dtype, operand.Start(call_), offset, step, length, run);
        }
        const int64_t entry = call_(operand.strides.back()), last = node.value - 1;
        WithFloats(operand.dtype, operand.Start(call_), [&](auto* table) {
          for (int64_t i = 0; i < length; ++i) {
            run[i] = table[offset + i * step + std::clamp<int64_t>(run[i], 0, last) * entry];
          }
        });
      });
    };
    if (bias.nodes.size() == 1) return read(bias.nodes[0], result);
    auto load = [&](int position, float* values) {
      read(bias.nodes[position], values);
      return false;
    };
    Interpret<float>(bias, count, result, nullptr, load, read);
  }

  void ModifyScores(int64_t row, int64_t start, int64_t count, float* scores) const {
    if (attention_.cap) {
      const float cap = *attention_.cap;
      for (int64_t i = 0; i < count; ++i) scores[i] = cap * std::tanh(scores[i] / cap);
    }
    float buffer[kKeyBlock];
    for (const Expression& bias : attention_.biases) {
      ComputeBias(bias, first_ + row, start, count, buffer);
      for (int64_t i = 0; i < count; ++i) scores[i] += buffer[i];
    }
    if (masked_) {
      const uint8_t* attended = &buffers_.attended[row * kKeyBlock + skipped_];
      const float fill = attention_.mask.fill.value_or(-INFINITY);
      if (attention_.mask.fill && !attention_.mask.replaces) {
        for (int64_t i = 0; i < count; ++i) scores[i] += attended[i] ? 0 : fill;
      } else {
        for (int64_t i = 0; i < count; ++i) scores[i] = attended[i] ? scores[i] : fill;
      }
    }
    if (attention_.rounding) {
      uint16_t rounded[kKeyBlock];
      Store(*attention_.rounding, rounded, 0, count, scores);
      Load(*attention_.rounding, rounded, 0, 1, count, scores);
    }
  }

  RELAX_BLAS_FOR_EACH_CPU void OnlineSoftmax(int64_t row, int64_t start, int64_t count,
                                             float* scores) {
    ModifyScores(row, start, count, scores);
    const float base = UpdateRowMax(row, MaxOf(scores, count, -INFINITY));
    for (int64_t i = 0; i < count; ++i) scores[i] = DecayingExp(scores[i] - base);
    buffers_.row_sum[row] += Fold(scores, count, 0.0f, std::plus(), [](float x) { return x; });
  }

  void Accumulate(int64_t start, int64_t count) {
    const int head_dim = attention_.head_dim, width = attention_.value_head_dim;
    const int64_t kv_head = head_ / attention_.group;
    buffers_.scores.resize(rows_ * count);
    LoadRows(attention_.key, kv_head, start, count, head_dim, buffers_.panel);
    scipy_cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, rows_, count, head_dim,
                      attention_.scale, buffers_.queries.data(), head_dim, buffers_.panel.data(),
                      head_dim, 0, buffers_.scores.data(), count);
    for (int64_t row = 0; row < rows_; ++row) {
      OnlineSoftmax(row, start, count, &buffers_.scores[row * count]);
    }
    LoadRows(attention_.value, kv_head, start, count, width, buffers_.panel);
    scipy_cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, rows_, width, count, 1,
                      buffers_.scores.data(), count, buffers_.panel.data(), width, 1,
                      buffers_.accumulators.data(), width);
  }

  // Raises row_max to `candidate` if that is larger. Returns what to subtract from the scores.
  float UpdateRowMax(int64_t row, float candidate) {
    if (candidate > buffers_.row_max[row]) {
      const float factor = DecayingExp(buffers_.row_max[row] - candidate);
      const int64_t width = attention_.value_head_dim;
      for (int64_t i = 0; i < width; ++i) buffers_.accumulators[row * width + i] *= factor;
      buffers_.row_sum[row] *= factor;
      buffers_.row_max[row] = candidate;
    }
    return buffers_.row_max[row] == -INFINITY ? 0 : buffers_.row_max[row];
  }

  void Finish() {
    const Operand& output = attention_.output;
    const int64_t width = attention_.value_head_dim;
    for (int64_t row = 0; row < rows_; ++row) {
      if (attention_.sinks) {
        float sink = 0;
        Read(*attention_.sinks, head_, first_ + row, 0, 1, &sink);
        const float base = UpdateRowMax(row, sink);
        buffers_.row_sum[row] += DecayingExp(sink - base);
      }
      const float row_sum = buffers_.row_sum[row];
      const bool is_zero = call_(attention_.keys) == 0 ||
                           (attention_.zeroes_empty_rows && row_sum == 0) ||
                           (attention_.zeroes_nan_rows && std::isnan(row_sum));
      float* out = &buffers_.accumulators[row * width];
      for (int64_t i = 0; i < width; ++i) out[i] = is_zero ? 0 : out[i] / row_sum;
      Store(output.dtype, output.Start(call_), Offset(output, head_, first_ + row, 0), width, out);
    }
  }

  const Attention& attention_;
  const BoundCall& call_;
  const int64_t sequence_, head_, first_, rows_;
  bool masked_ = false;
  int64_t skipped_ = 0;
  AttentionBuffers& buffers_;
};

class CblasAttention final : public Kernel {
 public:
  explicit CblasAttention(const Function& function) : attention_{{function.operation}} {}

  void Run(BoundCall& call) final {
    const int64_t heads = call(attention_.heads), all_heads = call(attention_.sequences) * heads;
    const int64_t queries = call(attention_.queries);
    const int64_t blocks = (queries + kQueryBlock - 1) / kQueryBlock;
    auto run = [&](int64_t task) {
      // Under a causal mask the last blocks take longest, so they start first.
      const int64_t head = task % all_heads, block = blocks - 1 - task / all_heads;
      static thread_local AttentionBuffers
          buffers;  // Keeps its capacity, so a warm call allocates nothing.
      QueryBlock(attention_, call, head / heads, head % heads, block * kQueryBlock, buffers).Run();
    };
    // Waking a thread costs about as much as a million multiplications.
    const double work =
        2.0 * all_heads * (queries + 8) * call(attention_.keys) * attention_.head_dim;
    ParallelFor(all_heads * blocks, work < 2e6 ? 1 : AllowedThreads(), std::cref(run));
  }

 private:
  const Attention attention_;
};

}  // namespace

Kernel* CreateCblasAttention(const Function& function) { return new CblasAttention(function); }

}  // namespace relax_blas
