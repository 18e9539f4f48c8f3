// Attention one tile of the scores at a time, so memory does not grow with the lengths.
//
// A task takes a block of queries through the tiles of keys. The query heads that share their keys
// are rows of one block, so those are read once.
#include "core/attention.h"

#include "cblas/attention_rows.h"
#include "cblas/kernels.h"
#include "cblas/threads.h"

namespace relax_blas {
namespace {

// Its rows run over `heads`, and within each over `queries`.
class QueryBlock : AttentionRows {
 public:
  QueryBlock(const Attention& attention, const BoundCall& call, int64_t sequence, Range heads,
             Range queries)
      : AttentionRows(heads.count * queries.count, attention.head_dim, attention.value_head_dim,
                      call(attention.keys)),
        attention_(attention),
        call_(call),
        sequence_(sequence),
        heads_(heads),
        queries_(queries) {}

  void Run() {
    for (int64_t head = 0; head < heads_.count; ++head) {
      LoadQueries(MatrixOf(attention_.query, heads_.start + head, queries_.start),
                  {head * queries_.count, queries_.count}, attention_.scale);
    }
    const auto [begin, end] = KeyRange();
    for (int64_t start = begin; start < end; start += kKeyBlock) {
      int64_t from = start, count = std::min(kKeyBlock, end - start);
      if (MaskTile(from, count)) Accumulate(from, count);
    }
    Finish();
  }

 private:
  int64_t HeadOf(int64_t row) const { return heads_.start + row / queries_.count; }
  int64_t QueryOf(int64_t row) const { return queries_.start + row % queries_.count; }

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

  Strided MatrixOf(const Operand& operand, int64_t head, int64_t first_row) const {
    const Strided whole{operand.dtype, operand.Start(call_), call_(operand.row_stride()),
                        call_(operand.column_stride())};
    return whole.From(Offset(operand, head, first_row, 0));
  }

  // The keys that the causal and sliding-window bounds leave to this block of queries.
  std::pair<int64_t, int64_t> KeyRange() const {
    const Mask& mask = attention_.mask;
    int64_t begin = 0, end = call_(attention_.keys);
    if (mask.fill) return {begin, end};  // With a finite fill, masked-out keys still count.
    for (const Bound& bound : mask.first) {
      if (bound.is_diagonal()) begin = std::max(begin, queries_.start + bound.Offset(call_));
    }
    for (const Bound& bound : mask.last) {
      if (bound.is_diagonal()) end = std::min(end, queries_.end() + bound.Offset(call_));
    }
    return {begin, end};
  }

  void ApplyBound(const Bound& bound, bool is_last, int64_t start, int64_t count) {
    int64_t positions[kKeyBlock];
    for (int64_t row = 0; row < mask_rows_; ++row) {
      if (bound.key_positions && row % queries_.count == 0) {
        Read(*bound.key_positions, HeadOf(row), 0, start, count, positions);
      }
      int64_t limit = QueryOf(row);
      if (bound.positions) Read(*bound.positions, HeadOf(row), QueryOf(row), 0, 1, &limit);
      limit += bound.Offset(call_);
      uint8_t* attended = attended_ + row * score_pitch_;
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

  // One head's mask serves the others, unless it reads something of each.
  int64_t MaskRows() const {
    const Mask& mask = attention_.mask;
    bool by_head = false;
    auto note = [&](const std::optional<Operand>& x) { by_head |= x && call_(x->strides[1]); };
    for (const auto* bounds : {&mask.first, &mask.last}) {
      for (const Bound& bound : *bounds) note(bound.positions), note(bound.key_positions);
    }
    for (const Flag& flag : mask.flags) by_head |= call_(flag.operand.strides[1]) != 0;
    return by_head ? rows_ : queries_.count;
  }

  // Computes the tile's mask, and trims fully masked keys off both ends. False if none is left.
  bool MaskTile(int64_t& start, int64_t& count) {
    const Mask& mask = attention_.mask;
    skipped_ = 0;
    masked_ = !mask.first.empty() || !mask.last.empty() || !mask.flags.empty();
    if (!masked_) return true;
    std::fill_n(attended_, mask_rows_ * score_pitch_, 1);
    for (const Bound& bound : mask.first) ApplyBound(bound, false, start, count);
    for (const Bound& bound : mask.last) ApplyBound(bound, true, start, count);
    uint8_t set[kKeyBlock], any[kKeyBlock] = {};
    const int64_t keys = count;  // The compiler must assume that storing a byte changes `count`.
    for (int64_t row = 0; row < mask_rows_; ++row) {
      uint8_t* attended = attended_ + row * score_pitch_;
      for (const Flag& flag : mask.flags) {
        const bool hides = flag.hides;
        Read(flag.operand, HeadOf(row), QueryOf(row), start, keys, set);
        for (int64_t i = 0; i < keys; ++i) attended[i] &= (set[i] != 0) != hides;
      }
      for (int64_t i = 0; i < keys; ++i) any[i] |= attended[i];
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
  void ForEachRun(const Operand& operand, int64_t row, int64_t start, int64_t count,
                  Visit visit) const {
    auto offset = [&](int axis, int64_t index) {
      const int64_t split = attention_.splits[axis], inner = call_(operand.strides[axis]);
      if (!split) return index * inner;
      return index / split * call_(operand.strides[4 + axis]) + index % split * inner;
    };
    const int64_t first = offset(0, sequence_) + offset(1, HeadOf(row)) + offset(2, QueryOf(row));
    const int64_t split = attention_.splits[3];
    for (int64_t done = 0, length; done < count; done += length) {
      length = std::min(count - done, split ? split - (start + done) % split : count);
      visit(done, length, first + offset(3, start + done));
    }
  }

  void ComputeBias(const Expression& bias, int64_t row, int64_t start, int64_t count,
                   float* result) const {
    // For a gather, `values` holds its indices at first.
    auto read = [&](const Node& node, float* values) {
      const Operand& operand = *node.operand;
      const int64_t step = call_(operand.strides[3]);
      ForEachRun(operand, row, start, count, [&](int64_t done, int64_t length, int64_t offset) {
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
      return RowValues<float>{values, false};
    };
    if (bias.nodes.size() == 1) return void(read(bias.nodes[0], result));
    Interpret<float>(
        bias, count, result, nullptr,
        [&](int position, float* values) { return read(bias.nodes[position], values); },
        [&](const Node& node, const RowValues<float>* earlier, float* values) {
          if (node.op == Op::kGather) Spread(earlier[node.args[0]], count, values);
          return read(node, values);
        });
  }

  void ModifyScores(int64_t row, int64_t start, int64_t count, float* scores) const {
    const simd::FloatKernels& kernels = Simd();
    if (attention_.cap) Cap(scores, count, *attention_.cap);
    alignas(64) float buffer[kKeyBlock];
    for (const Expression& bias : attention_.biases) {
      ComputeBias(bias, row, start, count, buffer);
      kernels.apply(Op::kAdd, scores, count, buffer, true, scores);
    }
    if (masked_) {
      const Mask& mask = attention_.mask;
      kernels.mask(scores, count, attended_ + row % mask_rows_ * score_pitch_ + skipped_,
                   mask.fill.value_or(-INFINITY), mask.fill && !mask.replaces);
    }
    if (attention_.rounding) RoundRow(*attention_.rounding, scores, count);
  }

  void Accumulate(int64_t start, int64_t count) {
    const int64_t kv_head = heads_.start / attention_.group;
    MultiplyKeys(MatrixOf(attention_.key, kv_head, start), {0, count});
    for (int64_t row = 0; row < rows_; ++row) {
      ModifyScores(row, start, count, ScoresOf(row));
      Exponentiate(row, count);
    }
    MultiplyValues(MatrixOf(attention_.value, kv_head, start), {0, count});
  }

  void Finish() {
    const Operand& output = attention_.output;
    for (int64_t row = 0; row < rows_; ++row) {
      if (attention_.sinks) {
        float sink = 0;
        Read(*attention_.sinks, HeadOf(row), QueryOf(row), 0, 1, &sink);
        AddSink(row, sink);
      }
      const bool is_zero = call_(attention_.keys) == 0 ||
                           (attention_.zeroes_empty_rows && row_sum_[row] == 0) ||
                           (attention_.zeroes_nan_rows && std::isnan(row_sum_[row]));
      StoreRow(row, is_zero, output.dtype, output.Start(call_),
               Offset(output, HeadOf(row), QueryOf(row), 0));
    }
  }

  const Attention& attention_;
  const BoundCall& call_;
  const int64_t sequence_;
  const Range heads_, queries_;
  const int64_t mask_rows_ = MaskRows();
  bool masked_ = false;
  int64_t skipped_ = 0;
  uint8_t* const attended_ = scratch_.Take<uint8_t>(mask_rows_ * score_pitch_);
};

class CblasAttention final : public Kernel {
 public:
  explicit CblasAttention(const Function& function) : attention_{{function.operation}} {}

  void Run(BoundCall& call) final {
    constexpr int64_t kBlockRows = AttentionRows::kBlockRows;
    const int64_t group = attention_.group, kv_heads = call(attention_.heads) / group;
    const int64_t groups = call(attention_.sequences) * kv_heads, count = call(attention_.queries);
    const int threads = ThreadsFor(double(groups) * (group * count + 4) * call(attention_.keys) *
                                   (attention_.head_dim + 16) / 8);
    // A decoding step has few groups, and cuts them so that each thread gets as many heads.
    const bool is_uneven = count * group <= kBlockRows && groups < 2 * threads && groups % threads;
    const int64_t pieces = is_uneven ? threads / std::gcd<int64_t>(groups, threads) : 1;
    const Cut heads = Cut::Evenly(group, std::min(kBlockRows, CeilDiv(group, pieces)));
    const Cut queries = Cut::Evenly(count, kBlockRows / heads.length, 2);
    ParallelFor(groups * heads.count() * queries.count(), threads, [&](int64_t task) {
      // Under a causal mask the last blocks take longest, so they start first.
      const Range own_queries = queries[queries.count() - 1 - task % queries.count()];
      task /= queries.count();
      const Range own = heads[task / groups];
      task %= groups;
      const Range own_heads{task % kv_heads * group + own.start, own.count};
      QueryBlock(attention_, call, task / kv_heads, own_heads, own_queries).Run();
    });
  }

 private:
  const Attention attention_;
};

}  // namespace

Kernel* CreateCblasAttention(const Function& function) { return new CblasAttention(function); }

}  // namespace relax_blas
