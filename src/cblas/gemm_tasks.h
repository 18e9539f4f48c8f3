// Cuts a GEMM into tasks: a block of rows of one index of the batch, by some columns of a product.
//
// K is never shared between threads, so a result does not depend on which of them computes what.
#pragma once

#include "cblas/experts.h"
#include "cblas/float64.h"
#include "cblas/multiply.h"
#include "cblas/threads.h"

namespace relax_blas {

enum class Arithmetic { kFloat, kInteger, kDouble };

struct RowBlock {
  int64_t batch;
  // With experts these count in sorted order.
  Range rows;
  // Those of the whole product, which choose its kernel and its blocks of K.
  int64_t all_rows;
};

class GemmTasks {
 public:
  struct Task {
    int64_t block;
    size_t product;
    Range columns;
  };

  GemmTasks(const Gemm& gemm, const BoundCall& call, Arithmetic arithmetic, int64_t batches)
      : gemm_(gemm), call_(call) {
    constexpr int64_t kMostRows = 192, kTasksPerThread = 8;
    const int64_t m = call(gemm.m), k = call(gemm.k),
                  tile_rows = arithmetic == Arithmetic::kInteger ? IntegerSimd().tile_rows
                                                                 : Simd().tile_rows;
    const int64_t longest = arithmetic == Arithmetic::kDouble ? kDoubleBlock : kMostRows;
    int64_t columns = 0, weight_bytes = 0;
    for (const Product& product : gemm.products) {
      columns += call(product.n);
      weight_bytes += ByteCount(product.b.operand.dtype, call(product.n) * k);
    }
    if (gemm.routing) SortByExpert(longest);
    blocks_ = gemm.routing ? by_expert_.size() : batches * CeilDiv(m, longest);
    const double rows = gemm.routing ? m : batches * m;
    threads_ = ThreadsFor(rows * columns * (k + 8) / 16 + double(blocks_) * weight_bytes / 4);
    // Threads that share the rows read the weights twice, and those that share the columns the
    // rows. The smaller one should be read twice.
    const bool shares_rows =
        threads_ > 1 && m >= 2 * tile_rows * threads_ && weight_bytes < 4 * m * k;
    const int64_t fewest = shares_rows ? CeilDiv(threads_, batches) : 1;
    const int64_t cuts = RoundUp(CeilDiv(m, longest), m > longest || shares_rows ? fewest : 1);
    rows_ = Cut::Evenly(m, CeilDiv(m, cuts), tile_rows);
    if (!gemm.routing) blocks_ = batches * rows_.count(), most_rows_ = rows_.length;

    // Enough tasks for the threads to finish together, each long enough to repay its setup.
    const int64_t wanted = threads_ == 1 ? 1 : CeilDiv(kTasksPerThread * threads_, blocks_);
    const bool reads_along_n = !gemm.products[0].b.k_major() && !gemm.products[0].b.packed;
    const int64_t least = arithmetic == Arithmetic::kDouble || reads_along_n
                              ? CeilDiv(columns, CeilDiv(threads_, blocks_))
                              : CeilDiv(1 << 19, (most_rows_ + 4) * (k + 8));
    const int64_t widest = most_rows_ <= 4 && reads_along_n ? 4096 : 512;
    const int64_t width = std::max(CeilDiv(columns, wanted), std::min(least, columns / threads_));
    width_ = RoundUp(std::clamp<int64_t>(width / (1 + is_gated()), 1, widest), Simd().tile_columns);
    for (size_t i = 0; i < gemm.products.size(); ++i) across_ += ColumnsOf(i).count();
  }

  int threads() const { return threads_; }
  int64_t count() const { return blocks_ * across_; }
  int64_t most_rows() const { return most_rows_; }
  int64_t most_columns() const { return width_; }
  // The rows in sorted order, or null without experts.
  const int64_t* order() const { return groups_ ? groups_->order() : nullptr; }

  Task operator[](int64_t index) const {
    Task task{index / across_, 0, {}};
    for (index %= across_; index >= ColumnsOf(task.product).count(); ++task.product) {
      index -= ColumnsOf(task.product).count();
    }
    task.columns = ColumnsOf(task.product)[index];
    return task;
  }

  RowBlock Block(int64_t index) const {
    if (groups_) return by_expert_[index];
    return {index / rows_.count(), rows_[index % rows_.count()], rows_.size};
  }

 private:
  bool is_gated() const { return !gemm_.products[0].output; }

  // A held product has no tasks: those of the next one compute it.
  Cut ColumnsOf(size_t product) const {
    const Product& own = gemm_.products[product];
    return Cut::Evenly(own.output ? call_(own.n) : 0, width_, Simd().tile_columns);
  }

  void SortByExpert(int64_t longest) {
    groups_.emplace(gemm_, call_);
    for (int64_t expert = 0; expert < groups_->experts(); ++expert) {
      const Range all = groups_->rows(expert);
      const Cut cut = Cut::Evenly(all.count, longest, Simd().tile_rows);
      for (int64_t i = 0; i < cut.count(); ++i) {
        by_expert_.push_back({expert, {all.start + cut[i].start, cut[i].count}, all.count});
        most_rows_ = std::max(most_rows_, cut[i].count);
      }
    }
  }

  const Gemm& gemm_;
  const BoundCall& call_;
  std::optional<ExpertGroups> groups_;
  std::vector<RowBlock> by_expert_;
  Cut rows_{};
  int64_t blocks_ = 0, across_ = 0, most_rows_ = 0, width_ = 0;
  int threads_ = 1;
};

}  // namespace relax_blas
