// Attention over a paged KV cache, as relax_blas/descriptions/paged_attention.py defines it.
//
// A task is a block of one sequence's queries, for the heads that share a KV head. Its tiles of
// keys span several pages, which are multiplied where they lie.
#include "cblas/attention_rows.h"
#include "cblas/kernels.h"
#include "cblas/threads.h"

namespace relax_blas {
namespace {

struct PagedAttention : JsonRecord {
  int64_t heads = json.List<Size>("batch").at(0).factor, group = json.Get<int64_t>("group");
  Size tokens = json.Get<Size>("m"), sequences = json.Get<Size>("sequences");
  Size table_width = json.Get<Size>("table_width"), pages = json.Get<Size>("pages");
  int64_t page_size = json.Get<int64_t>("page_size"), head_dim = json.Get<int64_t>("head_dim");
  int64_t value_head_dim = json.Get<int64_t>("value_head_dim");
  Operand query = json.Get<Operand>("query"), output = json.Get<Operand>("output");
  Operand key_pages = json.Get<Operand>("key_pages");
  Operand value_pages = json.Get<Operand>("value_pages");
  Operand slots = json.Get<Operand>("slots"), page_table = json.Get<Operand>("page_table");
  Operand query_starts = json.Get<Operand>("query_starts"), lengths = json.Get<Operand>("lengths");
  std::optional<Operand> key = json.Optional<Operand>("key");
  std::optional<Operand> value = json.Optional<Operand>("value");
  double scale = json.Get<double>("scale");
  bool causal = json.Get("causal", true);
  std::optional<int64_t> window = json.Optional<int64_t>("window");
  std::optional<int64_t> chunk = json.Optional<int64_t>("chunk");
  std::optional<double> cap = json.Optional<double>("cap");
  std::optional<Operand> sinks = json.Optional<Operand>("sinks");
  std::optional<Operand> slopes = json.Optional<Operand>("slopes");
};

// The element at these indices of its first two axes.
int64_t OffsetOf(const BoundCall& call, const Operand& x, int64_t outer, int64_t inner = 0) {
  return outer * call(x.strides[0]) + (inner ? inner * call(x.strides[1]) : 0);
}

template <typename T>
T At(const BoundCall& call, const Operand& x, int64_t outer, int64_t inner = 0) {
  T value{};
  Load(x.dtype, x.Start(call), OffsetOf(call, x, outer, inner), 0, 1, &value);
  return value;
}

struct Task {
  int64_t sequence, length;
  Range heads, tokens;
  int64_t first_position;

  // The keys that its i-th token attends to.
  Range KeysOf(const PagedAttention& attention, int64_t i) const {
    const int64_t position = first_position + i;
    int64_t begin = attention.window ? std::max<int64_t>(position - *attention.window + 1, 0) : 0;
    if (attention.chunk) begin = std::max(begin, position / *attention.chunk * *attention.chunk);
    return {begin, std::max<int64_t>((attention.causal ? position + 1 : length) - begin, 0)};
  }

  Range AllKeys(const PagedAttention& attention) const {
    const int64_t begin = KeysOf(attention, 0).start;
    return {begin, KeysOf(attention, tokens.count - 1).end() - begin};
  }
};

// Its rows run over the task's heads, and within each over its tokens.
class PagedBlock : AttentionRows {
 public:
  PagedBlock(const PagedAttention& attention, const BoundCall& call, const Task& task)
      : AttentionRows(task.heads.count * task.tokens.count, attention.head_dim,
                      attention.value_head_dim, task.AllKeys(attention).count),
        attention_(attention),
        call_(call),
        task_(task) {}

  void Run() {
    const Operand &query = attention_.query, &output = attention_.output;
    const int64_t count = task_.tokens.count;
    const Strided queries{query.dtype, query.Start(call_), call_(query.strides[0]),
                          call_(query.column_stride())};
    for (int64_t head = 0; head < task_.heads.count; ++head) {
      const int64_t first = OffsetOf(call_, query, task_.tokens.start, task_.heads.start + head);
      LoadQueries(queries.From(first), {head * count, count}, attention_.scale);
    }
    const Range keys = task_.AllKeys(attention_);
    for (int64_t start = keys.start; start < keys.end(); start += kKeyBlock) {
      Accumulate({start, std::min(kKeyBlock, keys.end() - start)});
    }
    for (int64_t row = 0; row < rows_; ++row) {
      const int64_t token = task_.tokens.start + row % count;
      if (attention_.sinks) AddSink(row, At<float>(call_, *attention_.sinks, HeadOf(row)));
      const bool is_zero = row_sum_[row] == 0 || At<int64_t>(call_, attention_.slots, token) < 0;
      StoreRow(row, is_zero, output.dtype, output.Start(call_),
               OffsetOf(call_, output, token, HeadOf(row)));
    }
  }

 private:
  int64_t HeadOf(int64_t row) const { return task_.heads.start + row / task_.tokens.count; }

  // Calls `visit(rows, columns)` for the part of each page that the tile covers, in order.
  template <typename Visit>
  void ForEachPage(const Operand& pages, Range tile, Visit visit) const {
    const int64_t size = attention_.page_size, last = call_(attention_.pages) - 1;
    const Strided all{pages.dtype, pages.Start(call_), call_(pages.row_stride()), 1};
    for (int64_t key = tile.start, count; key < tile.end(); key += count) {
      count = std::min(tile.end() - key, size - key % size);
      const int64_t page = At<int64_t>(call_, attention_.page_table, task_.sequence, key / size);
      const int64_t first = OffsetOf(call_, pages, std::clamp<int64_t>(page, 0, last),
                                     task_.heads.start / attention_.group);
      visit(all.From(first).From(key % size, 0), Range{key - tile.start, count});
    }
  }

  void Accumulate(Range tile) {
    ForEachPage(attention_.key_pages, tile,
                [&](const Strided& keys, Range columns) { MultiplyKeys(keys, columns); });
    for (int64_t row = 0; row < rows_; ++row) {
      float* scores = ScoresOf(row);
      const int64_t token = row % task_.tokens.count;
      if (attention_.cap) Cap(scores, tile.count, *attention_.cap);
      if (attention_.slopes) {
        const float slope = At<float>(call_, *attention_.slopes, HeadOf(row));
        const int own = task_.first_position + token - tile.start;
        for (int i = 0; i < tile.count; ++i) scores[i] -= slope * std::abs(own - i);
      }
      auto at = [&](int64_t key) {
        return scores + std::clamp<int64_t>(key - tile.start, 0, tile.count);
      };
      const Range attended = task_.KeysOf(attention_, token);
      std::fill(scores, at(attended.start), -INFINITY);
      std::fill(at(attended.end()), scores + tile.count, -INFINITY);
      Exponentiate(row, tile.count);
    }
    ForEachPage(attention_.value_pages, tile,
                [&](const Strided& values, Range columns) { MultiplyValues(values, columns); });
  }

  const PagedAttention& attention_;
  const BoundCall& call_;
  const Task& task_;
};

class CblasPagedAttention final : public Kernel {
 public:
  explicit CblasPagedAttention(const Function& function) : attention_{{function.operation}} {}

  void Run(BoundCall& call) final {
    const Operand& output = attention_.output;
    const int64_t real = call(attention_.pages) ? StartOf(call, call(attention_.sequences)) : 0;
    const int64_t token_bytes =
        ByteCount(output.dtype, attention_.heads * attention_.value_head_dim);
    std::fill(output.Start(call) + real * token_bytes,
              output.Start(call) + call(attention_.tokens) * token_bytes, 0);
    if (!real) return;
    if (attention_.key) {
      const int64_t row = attention_.head_dim + attention_.value_head_dim;
      ParallelFor(real, ThreadsFor(double(real) * KvHeads() * row), [&](int64_t token) {
        Write(call, token, *attention_.key, attention_.key_pages, attention_.head_dim);
        Write(call, token, *attention_.value, attention_.value_pages, attention_.value_head_dim);
      });
    }
    std::vector<Task> tasks = Tasks(call, 1);
    double cycles = 0;
    for (const Task& task : tasks) {
      cycles += double(task.heads.count * task.tokens.count + 4) * task.AllKeys(attention_).count *
                (attention_.head_dim + 16) / 8;
    }
    // One decoding sequence has few KV heads, and cuts them so that each thread gets as many heads.
    const int64_t threads = ThreadsFor(cycles), count = tasks.size();
    if (count < 2 * threads && count % threads) {
      tasks = Tasks(call, threads / std::gcd(count, threads));
    }
    ParallelFor(tasks.size(), threads,
                [&](int64_t index) { PagedBlock(attention_, call, tasks[index]).Run(); });
  }

 private:
  int64_t KvHeads() const { return attention_.heads / attention_.group; }

  int64_t StartOf(const BoundCall& call, int64_t sequence) const {
    return std::clamp<int64_t>(At<int64_t>(call, attention_.query_starts, sequence), 0,
                               call(attention_.tokens));
  }

  void Write(const BoundCall& call, int64_t token, const Operand& from, const Operand& pages,
             int64_t width) const {
    const int64_t slot = At<int64_t>(call, attention_.slots, token), size = attention_.page_size;
    if (slot < 0 || slot >= call(attention_.pages) * size) return;
    Scratch scratch;
    float* row = scratch.Take<float>(width);
    for (int64_t head = 0; head < KvHeads(); ++head) {
      Load(from.dtype, from.Start(call), OffsetOf(call, from, token, head),
           call(from.column_stride()), width, row);
      const int64_t offset = OffsetOf(call, pages, slot / size, head) + slot % size * width;
      Store(pages.dtype, pages.Start(call), offset, width, row);
    }
  }

  // Each group of heads is cut into at least `pieces`. The longest blocks of a prompt come first.
  std::vector<Task> Tasks(const BoundCall& call, int64_t pieces) const {
    constexpr int64_t kRows = AttentionRows::kBlockRows;
    const int64_t group = attention_.group;
    const Cut heads = Cut::Evenly(group, std::min(kRows, CeilDiv(group, pieces)));
    std::vector<Task> tasks;
    for (int64_t sequence = 0; sequence < call(attention_.sequences); ++sequence) {
      const int64_t first = StartOf(call, sequence), count = StartOf(call, sequence + 1) - first;
      if (count <= 0) continue;
      const int64_t length =
          std::clamp<int64_t>(At<int64_t>(call, attention_.lengths, sequence), 0,
                              call(attention_.table_width) * attention_.page_size);
      const Cut blocks = Cut::Evenly(count, kRows / heads.length, 2);
      for (int64_t index = 0; index < KvHeads() * heads.count(); ++index) {
        const Range own = heads[index / KvHeads()];
        for (int64_t block = blocks.count(); block--;) {
          tasks.push_back({sequence, length,
                           Range{index % KvHeads() * group + own.start, own.count},
                           Range{first + blocks[block].start, blocks[block].count},
                           length - count + blocks[block].start});
        }
      }
    }
    return tasks;
  }

  const PagedAttention attention_;
};

}  // namespace

Kernel* CreateCblasPagedAttention(const Function& function) {
  return new CblasPagedAttention(function);
}

}  // namespace relax_blas
