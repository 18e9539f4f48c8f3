// GEMMs of any dtype and scaling, which relax_blas/descriptions/gemm.py documents.
#include "core/gemm.h"

#include "cblas/gemm_tasks.h"
#include "cblas/kernels.h"

namespace relax_blas {
namespace {

// Rows of up to so many elements are staged whole, and then serve all of a thread's tasks on them.
constexpr int64_t kLongestKept = 4096;

Arithmetic ArithmeticOf(const Gemm& gemm) {
  if (gemm.accumulator == DType::kFloat32) return Arithmetic::kFloat;
  auto holds_codes = [](const Matrix& x) {
    return IsByte(x.operand.dtype) && !x.scale && !x.shift;
  };
  auto is_double = [](const Operand& x) { return x.dtype == DType::kFloat64; };
  bool suits = gemm.accumulator == DType::kInt32 && holds_codes(gemm.a);
  for (const Product& product : gemm.products) {
    const bool is_int32 = product.output && product.output->dtype == DType::kInt32;
    suits &= holds_codes(product.b) && !(is_int32 && !product.epilogue.is_identity()) &&
             !product.epilogue.AnyOperand(is_double) &&
             !(product.output && is_double(*product.output));
  }
  // int32 accumulation is exact in double too.
  return suits ? Arithmetic::kInteger : Arithmetic::kDouble;
}

// One thread's part in a call. It keeps what it has made of a block of rows for its next task.
class GemmWorker {
 public:
  GemmWorker(const Gemm& gemm, const std::vector<EpilogueProgram>& programs, Arithmetic arithmetic,
             const BoundCall& call, const BatchLoop& loop, const GemmTasks& tasks)
      : gemm_(gemm),
        programs_(programs),
        arithmetic_(arithmetic),
        call_(call),
        loop_(loop),
        tasks_(tasks),
        k_(call(gemm.k)),
        held_pitch_(tasks.most_columns()),
        epilogues_(scratch_.Take<std::optional<BoundEpilogue>>(2 * programs.size())) {
    std::uninitialized_default_construct_n(epilogues_, 2 * programs.size());
  }

  void Run(const GemmTasks::Task& task) {
    if (task.block != index_) MoveTo(task.block);
    const bool is_gated = task.product > 0 && !gemm_.products[task.product - 1].output;
    if (arithmetic_ == Arithmetic::kDouble) return RunInDouble(task, is_gated);
    Access held{};
    if (is_gated) {
      if (!held_) {
        held_ = scratch_.Take<float>(tasks_.most_rows() * held_pitch_);
        held_offsets_ = scratch_.Multiples(tasks_.most_rows(), held_pitch_);
      }
      held = {DType::kFloat32, reinterpret_cast<char*>(held_ - task.columns.start), 1,
              held_offsets_};
      Compute(task.product - 1, task.columns, held);
    }
    Compute(task.product, task.columns, held);
  }

 private:
  struct BoundEpilogue {
    Epilogue epilogue;
    int64_t block = -1;
  };

  void MoveTo(int64_t index) {
    index_ = index, block_ = tasks_.Block(index), staged_ = {0, -1};
    a_ = Bind(gemm_.a);
    if (few_rows_) few_rows_->Forget();
  }

  BoundMatrix Bind(const Matrix& matrix) const {
    return BindMatrix(matrix, call_,
                      [&](const Operand& x) { return loop_.Address(x, block_.batch); });
  }

  Weights WeightsOf(const Product& product) const {
    return {Bind(product.b), call_(product.n),  k_, product.b.packed, 1,
            nullptr,         has_reduced_range_};
  }

  // For a row of the block: that of the output, and that of A.
  int64_t OutputRow(int64_t row) const {
    return tasks_.order() ? tasks_.order()[block_.rows.start + row] : block_.rows.start + row;
  }
  int64_t RowOfA(int64_t row) const {
    return gemm_.routing ? OutputRow(row) / gemm_.routing->repeats : OutputRow(row);
  }

  auto Locator() const {
    return [this](const Operand& operand, int64_t* offsets) {
      const int64_t stride = call_(operand.row_stride());
      for (int64_t row = 0; row < block_.rows.count; ++row) offsets[row] = OutputRow(row) * stride;
      return Access{operand.dtype, loop_.Address(operand, block_.batch),
                    call_(operand.column_stride()), offsets};
    };
  }

  template <typename T>
  void ReadRows(Range inner, T* values, int64_t pitch) const {
    if (!gemm_.routing) return a_.Read(block_.rows, inner, values, pitch);
    for (int64_t row = 0; row < block_.rows.count; ++row) {
      a_.Read({RowOfA(row), 1}, inner, values + row * pitch, pitch);
    }
  }

  // A wide epilogue takes all of a task's columns at once, and the other one a tile's.
  Epilogue& EpilogueOf(size_t product, bool is_wide, const Access& held) {
    std::optional<BoundEpilogue>& own = epilogues_[2 * product + is_wide];
    if (!own) {
      const int64_t rows =
          is_wide ? std::min(tasks_.most_rows(), kMostFewRows) : tasks_.most_rows();
      const int64_t columns = is_wide ? tasks_.most_columns() : Simd().tile_columns;
      own.emplace(BoundEpilogue{{programs_[product], rows, columns, scratch_}});
    }
    const std::optional<Operand>& output = gemm_.products[product].output;
    if (std::exchange(own->block, index_) != index_) {
      own->epilogue.Bind(block_.rows.count, output ? &*output : nullptr, Locator());
    }
    if (held.data) output ? own->epilogue.ReadHeldFrom(held) : own->epilogue.StoreTo(held);
    return own->epilogue;
  }

  void Compute(size_t product, Range columns, const Access& held) {
    const Weights b = WeightsOf(gemm_.products[product]);
    const bool is_integer = arithmetic_ == Arithmetic::kInteger;
    if (!is_integer && FewRows::Suits(b, block_.all_rows) && ByFewRows(product, b, columns, held)) {
      return;
    }
    Epilogue& epilogue = EpilogueOf(product, false, held);
    const Cut blocks = ChannelBlocks(b, is_integer, block_.all_rows);
    MakeRoomForRows();
    Multiplier(b, is_integer, block_.rows.count, columns, blocks)
        .Run([&](Range inner) { return Stage(inner); },
             [&](simd::TileJob& job, simd::TileKernel kernel, Range own) {
               epilogue.Run(job, kernel, own);
             });
  }

  bool ByFewRows(size_t product, const Weights& b, Range columns, const Access& held) {
    const int64_t most_rows = std::min(tasks_.most_rows(), kMostFewRows);
    if (!few_rows_) {
      few_rows_.emplace(most_rows, k_, scratch_);
      sums_ = {scratch_.Take<float>(most_rows * held_pitch_),
               scratch_.Multiples(most_rows, held_pitch_)};
    }
    auto read = [&](float* values, int64_t pitch) { ReadRows({0, k_}, values, pitch); };
    if (!few_rows_->Multiply(b, block_.rows.count, read, columns, sums_.data, held_pitch_)) {
      return false;
    }
    simd::TileJob job{};
    job.rows = block_.rows.count, job.initial = sums_;
    EpilogueOf(product, true, held).Run(job, Simd().finish, columns);
    return true;
  }

  // The bytes of an element of the rows, as the kernel reads them.
  int64_t StagedBytes() const {
    return arithmetic_ == Arithmetic::kFloat ? 4 : integers_.upcasts ? 2 : 1;
  }

  bool ReadsInPlace() const {
    return a_.dtype == DType::kFloat32 && a_.is_plain() && a_.column_stride == 1;
  }

  void MakeRoomForRows() {
    if (offsets_) return;
    const int64_t rows = tasks_.most_rows();
    // An odd number of cache lines, so that the rows of a tile do not evict each other.
    pitch_ = (CeilDiv(std::min(k_, kLongestKept) * StagedBytes(), 64) | 1) * 64;
    offsets_ = scratch_.Multiples(rows, pitch_);
    rows_ = scratch_.Take<char>(ReadsInPlace() ? 0 : rows * pitch_);
    zeros_ = scratch_.Take<int32_t>(rows);
  }

  Left Stage(Range inner) {
    static constexpr int64_t kOnlyTap = 0;
    const bool is_staged = inner.start >= staged_.start && inner.end() <= staged_.end();
    if (ReadsInPlace()) {
      for (int64_t row = 0; !is_staged && row < block_.rows.count; ++row) {
        offsets_[row] = 4 * RowOfA(row) * a_.row_stride;
      }
      staged_ = {0, k_};
      return {a_.data + 4 * inner.start, offsets_, &kOnlyTap};
    }
    if (!is_staged) {
      staged_ = k_ <= kLongestKept ? Range{0, k_} : inner;
      arithmetic_ == Arithmetic::kFloat
          ? ReadRows(staged_, reinterpret_cast<float*>(rows_), pitch_ / 4)
          : StageCodes();
    }
    return {rows_ + (inner.start - staged_.start) * StagedBytes(), offsets_, &kOnlyTap, zeros_};
  }

  void StageCodes() {
    Scratch scratch;
    const int64_t count = staged_.count, padded = RoundUp(count, 4);
    const int32_t* zeros = a_.ReadZeros<int32_t>(block_.rows, {0, 1}, 1, scratch);
    uint8_t* gathered = scratch.Take<uint8_t>(padded);
    for (int64_t row = 0; row < block_.rows.count; ++row) {
      const int32_t zero = zeros ? zeros[row] : 0;
      const auto* codes = reinterpret_cast<uint8_t*>(a_.From(RowOfA(row), staged_.start).data);
      if (a_.column_stride != 1 || count != padded) {
        for (int64_t i = 0; i < count; ++i) gathered[i] = codes[i * a_.column_stride];
        std::fill(gathered + count, gathered + padded, zero);
        codes = gathered;
      }
      integers_.stage(codes, padded, a_.dtype == DType::kUInt8, zero, rows_ + row * pitch_);
      zeros_[row] = StagedZero(integers_, a_.dtype, zero);
    }
  }

  void RunInDouble(const GemmTasks::Task& task, bool is_gated) const {
    Scratch scratch;
    const int64_t rows = block_.rows.count;
    auto left = [&](int64_t, Range inner, double* buffer) {
      if (!gemm_.routing) return AsDoubles(a_, block_.rows, inner, buffer);
      ReadRows(inner, buffer, inner.count);
      return Strided{DType::kFloat64, reinterpret_cast<char*>(buffer), inner.count, 1};
    };
    double* held = nullptr;
    for (size_t i = task.product - is_gated; i <= task.product; ++i) {
      const Product& product = gemm_.products[i];
      double* values = scratch.Take<double>(rows * task.columns.count);
      MultiplyInDouble(WeightsOf(product), rows, task.columns, left, values);
      FinishInDouble(product.epilogue, rows, task.columns, values, held,
                     product.output ? &*product.output : nullptr, Locator());
      held = values;
    }
  }

  const Gemm& gemm_;
  const std::vector<EpilogueProgram>& programs_;
  const Arithmetic arithmetic_;
  const BoundCall& call_;
  const BatchLoop& loop_;
  const GemmTasks& tasks_;
  const int64_t k_, held_pitch_;
  // All products share the staged rows, and so their kernel.
  const bool has_reduced_range_ = std::all_of(gemm_.products.begin(), gemm_.products.end(),
                                              [](const Product& x) { return x.b.reduced_range; });
  const simd::IntegerKernels& integers_ = IntegerSimd(has_reduced_range_);
  Scratch scratch_;
  std::optional<BoundEpilogue>* const epilogues_;
  float* held_ = nullptr;
  int64_t* held_offsets_ = nullptr;

  // The current block of rows.
  int64_t index_ = -1;
  RowBlock block_{};
  BoundMatrix a_{};

  // Its rows for the micro-kernel, and the range of K that they hold.
  char* rows_ = nullptr;
  int64_t *offsets_ = nullptr, pitch_ = 0;
  int32_t* zeros_ = nullptr;
  Range staged_{};

  std::optional<FewRows> few_rows_;
  simd::Rows sums_{};
};

class CblasGemm final : public Kernel {
 public:
  explicit CblasGemm(const Function& function)
      : gemm_(ParseGemm(function)), arithmetic_(ArithmeticOf(gemm_)) {
    for (const Product& product : gemm_.products) programs_.emplace_back(product.epilogue);
  }

  void Run(BoundCall& call) final {
    const BatchLoop loop(gemm_, call, /*stride_longest_axis=*/false);
    const GemmTasks tasks(gemm_, call, arithmetic_, loop.count());
    for (const Product& product : gemm_.products) {
      const Operand& b = product.b.operand;
      const int64_t bytes = ByteCount(b.dtype, call(product.n) * call(gemm_.k));
      if (product.b.packed) MoveToHugePages(b.Start(call), bytes);
    }
    ShareTasks(tasks.count(), tasks.threads(), [&](Tasks& own) {
      GemmWorker worker(gemm_, programs_, arithmetic_, call, loop, tasks);
      for (int64_t index; (index = own.Next()) >= 0;) worker.Run(tasks[index]);
    });
  }

 private:
  const Gemm gemm_;
  const Arithmetic arithmetic_;
  std::vector<EpilogueProgram> programs_;
};

}  // namespace

Kernel* CreateCblasGemm(const Function& function) { return new CblasGemm(function); }

}  // namespace relax_blas
