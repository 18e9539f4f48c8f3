// A block of queries on its way through tiles of keys, with an online softmax.
//
// As in FlashAttention, each row keeps row_max and row_sum, and its accumulators are rescaled as
// row_max grows. Dense and paged attention differ in where the keys lie, and in their masks.
#pragma once

#include "cblas/interpreter.h"
#include "cblas/multiply.h"

namespace relax_blas {

class AttentionRows {
 public:
  static constexpr int64_t kBlockRows = 96, kKeyBlock = 512;

 protected:
  AttentionRows(int64_t rows, int64_t head_dim, int64_t value_head_dim, int64_t keys)
      : rows_(rows),
        head_dim_(head_dim),
        value_head_dim_(value_head_dim),
        // An odd number of cache lines, so that the rows of a tile do not evict each other. There
        // is room for the padding of a product that starts at any column.
        score_pitch_(Padded(std::min(kKeyBlock, keys)) + 48),
        pitch_(Padded(value_head_dim)) {}

  void LoadQueries(const Strided& queries, Range rows, float scale) {
    float* scaled = scaled_ + rows.start * head_dim_;
    LoadMatrix(queries, rows.count, head_dim_, scaled, head_dim_);
    ApplyInPlace(Op::kMultiply, scaled, rows.count * head_dim_, scale);
  }

  float* ScoresOf(int64_t row) const { return scores_ + row * score_pitch_; }

  // Sets these columns of the tile's scores, and may overwrite those after them.
  void MultiplyKeys(const Strided& keys, Range columns) {
    Multiply(scaled_, head_dim_, {{keys}, columns.count, head_dim_}, scores_ + columns.start,
             score_pitch_, false);
  }

  static void Cap(float* scores, int64_t count, float cap) {
    for (Op op : {Op::kDivide, Op::kTanh, Op::kMultiply}) ApplyInPlace(op, scores, count, cap);
  }

  // Turns a row's finished scores into unnormalized probabilities.
  void Exponentiate(int64_t row, int64_t count) {
    const float base = UpdateRowMax(row, Simd().row_max(ScoresOf(row), count));
    row_sum_[row] += Simd().exp_and_sum(ScoresOf(row), count, base, ScoresOf(row), {});
  }

  void MultiplyValues(const Strided& values, Range columns) {
    Multiply(scores_ + columns.start, score_pitch_,
             {{values.Transposed()}, value_head_dim_, columns.count}, accumulators_, pitch_, true);
  }

  void AddSink(int64_t row, float sink) {
    const float base = UpdateRowMax(row, sink);
    row_sum_[row] += std::exp(sink - base);
  }

  void StoreRow(int64_t row, bool is_zero, DType dtype, char* data, int64_t offset) {
    float* out = accumulators_ + row * pitch_;
    ApplyInPlace(Op::kDivide, out, value_head_dim_, row_sum_[row]);
    if (is_zero) std::fill_n(out, value_head_dim_, 0.f);
    Store(dtype, data, offset, value_head_dim_, out);
  }

  const int64_t rows_, head_dim_, value_head_dim_, score_pitch_, pitch_;
  Scratch scratch_;
  float* const row_sum_ = scratch_.Filled(rows_, 0.f);

 private:
  // output = x @ b.T, or with `adds` output += x @ b.T. The output's rows are padded to whole
  // tiles.
  void Multiply(const float* x, int64_t x_pitch, const Weights& b, float* output, int64_t pitch,
                bool adds) const {
    Scratch scratch;
    if (FewRows::Suits(b, rows_)) {
      float* product = adds ? scratch.Take<float>(rows_ * pitch) : output;
      auto read = [&](float* values, int64_t step) {
        for (int64_t row = 0; row < rows_; ++row) {
          std::copy_n(x + row * x_pitch, b.channels, values + row * step);
        }
      };
      if (FewRows(rows_, b.channels, scratch).Multiply(b, rows_, read, {0, b.n}, product, pitch)) {
        if (adds) Simd().apply(Op::kAdd, output, rows_ * pitch, product, true, output);
        return;
      }
    }
    const int64_t only_tap = 0, *offsets = scratch.Multiples(rows_, pitch);
    const Left left{reinterpret_cast<const char*>(x), scratch.Multiples(rows_, 4 * x_pitch),
                    &only_tap};
    Multiplier(b, false, rows_, {0, b.n}, Cut::Evenly(b.channels, b.channels))
        .Run([&](Range) { return left; },
             [&](simd::TileJob& job, simd::TileKernel kernel, Range columns) {
               job.output = {output + columns.start, offsets};
               if (adds) job.initial = job.output;
               kernel(job);
             });
  }

  // Raises row_max to `candidate` if that is larger. Returns what to subtract from the scores.
  float UpdateRowMax(int64_t row, float candidate) {
    if (candidate > row_max_[row]) {
      // Before the first score that counts, all is zero or NaN, and stays so.
      if (row_max_[row] != -INFINITY) {
        const float factor = std::exp(row_max_[row] - candidate);
        ApplyInPlace(Op::kMultiply, accumulators_ + row * pitch_, pitch_, factor);
        row_sum_[row] *= factor;
      }
      row_max_[row] = candidate;
    }
    return row_max_[row] == -INFINITY ? 0 : row_max_[row];
  }

  float* const scaled_ = scratch_.Take<float>(rows_ * head_dim_);
  float* const scores_ = scratch_.Take<float>(rows_ * score_pitch_);
  float* const accumulators_ = scratch_.Filled(rows_ * pitch_, 0.f);
  float* const row_max_ = scratch_.Filled(rows_, -INFINITY);
};

}  // namespace relax_blas
