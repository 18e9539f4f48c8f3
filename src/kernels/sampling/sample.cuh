// Samples the next token of each sequence from its logits, with one block for each row.
//
// It draws the token that relax_blas/generation/sampling.py draws, which describes the method.
// generation/device_sampler.py fills the structs. TVM copies this file into a kernel of its own and
// compiles it with NVRTC, so it includes nothing.
//
// Contract: kThreads threads; a vocabulary of at most kThreads * kChunk tokens; contiguous rows of
// any alignment. `sampled[row]` always gets a valid token, since the next step may read it before
// the host has seen that the logits were not finite. A row without a `result` is skipped.
namespace relax_blas {
namespace sampling {

constexpr int kThreads = 1024, kWarps = kThreads / 32;
// A warp reads a chunk of the vocabulary at a time. The block draws from one, a token per thread.
constexpr int kChunk = kThreads;
constexpr int kMostAlternatives = 20, kNoToken = -1;
constexpr float kLog2E = 1.44269504f;

// Orders tokens by their logits, and equal ones by their ids, lowest first. No token has rank 0.
using Rank = unsigned long long;

struct Result {
  int token;
  float logprob;
  int alternatives[kMostAlternatives];
  float logprobs[kMostAlternatives];
};

// A null pointer turns its feature off.
struct Row {
  unsigned long long key;
  unsigned* seen;  // A bit for each token that the repetition penalty applies to.
  const float* bias;
  const unsigned* allowed;  // A bit for each token.
  Result* result;
  float scale;  // A token's weight is exp2(scale * logit). 0 is greedy.
  float top_p;
  float min_p_gap;  // How far below the largest logit min-p cuts.
  float penalty;
  int top_k;         // 0 keeps all.
  int alternatives;  // -1 asks for no log-probability.
  int position;
  int unused;
};

struct Float32 {
  float bits;
  __device__ operator float() const { return bits; }
};
struct BFloat16 {
  unsigned short bits;
  __device__ operator float() const { return __uint_as_float(unsigned{bits} << 16); }
};
struct Float16 {
  unsigned short bits;
  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

__device__ inline float Infinity() { return __uint_as_float(0x7f800000); }

__device__ inline Rank RankOf(float logit, int token) {
  const unsigned bits = __float_as_uint(logit);
  return Rank{bits ^ (unsigned(int(bits) >> 31) | 0x80000000)} << 32 | unsigned(~token);
}
__device__ inline int TokenOf(Rank rank) { return ~unsigned(rank); }
__device__ inline float LogitOf(Rank rank) {
  const unsigned bits = rank >> 32;
  return __uint_as_float(bits & 0x80000000 ? bits ^ 0x80000000 : ~bits);
}

struct Max {
  __device__ Rank operator()(Rank a, Rank b) const { return a > b ? a : b; }
};
struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

template <typename T, typename Combine>
__device__ T WarpReduce(T x, Combine combine) {
#pragma unroll
  for (int lanes = 16; lanes; lanes /= 2) x = combine(x, __shfl_xor_sync(~0u, x, lanes));
  return x;
}

// Every thread gets the result. It is also a barrier.
template <typename T, typename Combine>
__device__ T BlockReduce(T x, Combine combine) {
  __shared__ T of_warp[kWarps];
  x = WarpReduce(x, combine);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  return WarpReduce(of_warp[threadIdx.x % 32], combine);
}

// The index of the thread whose weight, divided by exponential noise, is largest.
__device__ inline int GumbelArgmax(float weight, unsigned long long key,
                                   unsigned long long counter) {
  // SplitMix64, whose nth output needs none of the others.
  unsigned long long z = (counter + threadIdx.x) * 0x9E3779B97F4A7C15ull + key;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  const float uniform = fminf((float(unsigned(z >> 32)) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return TokenOf(BlockReduce(RankOf(weight / -log1pf(-uniform), threadIdx.x), Max{}));
}

// For each chunk, its highest rank, and its weight in the last call of `Mass`.
struct Chunks {
  Rank best[kThreads];
  float mass[kThreads];
};

// A row of logits. With kAdjusted, after the bias, the repetition penalty and the mask.
template <typename Element, bool kAdjusted>
class Logits {
 public:
  __device__ Logits(const Element* values, int size, const Row& row, Chunks& chunks)
      : values_(values),
        size_(size),
        count_((size + kChunk - 1) / kChunk),
        row_(row),
        chunks_(chunks) {}

  // Returns the row's token, or kNoToken if its largest logit is not finite.
  __device__ int Sample() {
    const Rank best = FindBest();
    if (!(fabsf(largest_) < Infinity())) return kNoToken;
    if (row_.scale == 0) return TokenOf(best);

    Rank floor = row_.top_k ? KthRank(row_.top_k, best) : 0;
    // With top-p, the weight that the tokens above a kept one stay below.
    float nucleus = 0;
    const Rank min_p_floor = RankOf(largest_ - row_.min_p_gap, -1);
    const bool has_top_p = row_.top_p < 1, has_min_p = row_.min_p_gap < Infinity();
    if (has_top_p || !has_min_p) nucleus = row_.top_p * Mass(floor, row_.scale);
    if (has_min_p) Mass(floor = Max{}(floor, min_p_floor), row_.scale);

    for (unsigned long long counter = Rank(row_.position) << 32;; counter += 2 * kChunk) {
      const float mass = threadIdx.x < count_ ? chunks_.mass[threadIdx.x] : 0;
      const int first = GumbelArgmax(mass, row_.key, counter) * kChunk;
      const int own = first + threadIdx.x;
      const float weight = Weight(At(own), own, floor, row_.scale);
      const int token = first + GumbelArgmax(weight, row_.key, counter + kChunk);
      if (!has_top_p) return token;
      floor = RankOf(At(token), token) + 1;
      if (Mass(floor, row_.scale) < nucleus) return token;
    }
  }

  __device__ void WriteLogprobs(int token) {
    FindBest();
    const float log_total = logf(Mass(0, kLog2E));
    Result& result = *row_.result;
    if (threadIdx.x == 0) result.logprob = At(token) - largest_ - log_total;
    for (int i = 0; i < row_.alternatives; ++i) {
      const Rank best = BlockReduce(OwnChunksBest(), Max{});
      if (threadIdx.x == 0) {
        result.alternatives[i] = TokenOf(best);
        result.logprobs[i] = LogitOf(best) - largest_ - log_total;
      }
      const int chunk = TokenOf(best) / kChunk, own = chunk * kChunk + threadIdx.x;
      const Rank rank = RankOf(At(own), own);
      const Rank next = BlockReduce(rank < best ? rank : 0, Max{});
      if (threadIdx.x == chunk) chunks_.best[chunk] = next;
    }
  }

 private:
  // Beyond the vocabulary it is -inf. NaN becomes +inf.
  __device__ float At(int token) const {
    float x = token < size_ ? float(values_[token]) : -Infinity();
    if (kAdjusted && token < size_) {
      if (row_.bias) x += row_.bias[token];
      if (row_.seen && row_.seen[token / 32] >> token % 32 & 1) {
        x = x > 0 ? x / row_.penalty : x * row_.penalty;
      }
      if (row_.allowed && !(row_.allowed[token / 32] >> token % 32 & 1)) x = -Infinity();
    }
    return fminf(x, Infinity());
  }

  __device__ float Weight(float logit, int token, Rank floor, float scale) const {
    return RankOf(logit, token) >= floor ? exp2f((logit - largest_) * scale) : 0;
  }

  __device__ Rank OwnChunksBest() const {
    return threadIdx.x < count_ ? chunks_.best[threadIdx.x] : 0;
  }

  // Calls `visit(logit, token)` for this lane's part of a chunk, with its loads in flight together.
  template <typename Visit>
  __device__ void ForEachIn(int chunk, Visit visit) const {
    constexpr int kBatch = kAdjusted ? 8 : 32;
#pragma unroll 1
    for (int part = 0; part < kChunk; part += 32 * kBatch) {
      const int first = chunk * kChunk + part + threadIdx.x % 32;
      float logits[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) logits[i] = At(first + 32 * i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(logits[i], first + 32 * i);
    }
  }

  // Fills `chunks_.best`, and returns the highest rank of all.
  __device__ Rank FindBest() {
    __syncthreads();
    Rank best = 0;
    for (int chunk = threadIdx.x / 32; chunk < count_; chunk += kWarps) {
      // A lane visits its tokens in order, so the first of equal logits stays.
      float top = -Infinity();
      int index = chunk * kChunk + threadIdx.x % 32;
      ForEachIn(chunk, [&](float logit, int token) {
        if (logit > top) top = logit, index = token;
      });
      const Rank own = WarpReduce(RankOf(top, index), Max{});
      if (threadIdx.x % 32 == 0) chunks_.best[chunk] = own;
      best = Max{}(best, own);
    }
    best = BlockReduce(best, Max{});
    largest_ = LogitOf(best);
    return best;
  }

  // The weight of the tokens from rank `floor` up. Chunks that have none are not read.
  __device__ float Mass(Rank floor, float scale) const {
    float total = 0;
    for (int chunk = threadIdx.x / 32; chunk < count_; chunk += kWarps) {
      float mass = 0;
      if (chunks_.best[chunk] >= floor) {
        ForEachIn(chunk, [&](float x, int token) { mass += Weight(x, token, floor, scale); });
        total += mass;
        mass = WarpReduce(mass, Sum{});
      }
      if (threadIdx.x % 32 == 0) chunks_.mass[chunk] = mass;
    }
    return BlockReduce(total, Sum{});
  }

  // A floor that exactly k tokens reach, by bisection. Each bound snaps to a rank that exists.
  __device__ Rank KthRank(int k, Rank high) const {
    // The kth of the chunks' best ranks is a bound, above which few chunks need reading.
    const Rank own = OwnChunksBest();
    int better = 0;
    for (int chunk = 0; own && chunk < count_; ++chunk) better += chunks_.best[chunk] > own;
    Rank low = BlockReduce(own && better == k - 1 ? own : 0, Max{});
    while (low < high) {
      const Rank middle = low + (high - low + 1) / 2;
      // Nearly all tokens are below both bounds, and need only one comparison.
      const float lowest = LogitOf(low);
      int count = 0;
      // The complement of the lowest rank from `middle` up, and the highest below it.
      Rank above = 0, below = 0;
      for (int chunk = threadIdx.x / 32; chunk < count_; chunk += kWarps) {
        if (chunks_.best[chunk] < middle) {
          below = Max{}(below, chunks_.best[chunk]);
          continue;
        }
        ForEachIn(chunk, [&](float logit, int token) {
          if (logit < lowest) return;
          const Rank rank = RankOf(logit, token);
          count += rank >= middle;
          above = Max{}(above, rank >= middle ? ~rank : 0);
          below = Max{}(below, rank >= middle ? 0 : rank);
        });
      }
      count = BlockReduce(count, Sum{});
      if (count == k) return middle;
      const Rank bound = BlockReduce(count > k ? above : below, Max{});
      if (count > k) {
        low = ~bound + 1;
      } else {
        high = bound;
      }
    }
    return low;
  }

  const Element* const values_;
  const int size_, count_;
  const Row& row_;
  Chunks& chunks_;
  float largest_;
};

template <typename Element>
__device__ void Sample(const void* logits, const void* rows, void* sampled, int vocabulary,
                       int index) {
  __shared__ Chunks chunks;
  __shared__ Row row;
  if (threadIdx.x == 0) row = static_cast<const Row*>(rows)[index];
  __syncthreads();
  if (!row.result) return;
  const Element* values = static_cast<const Element*>(logits) + 1ll * index * vocabulary;
  Logits<Element, false> raw(values, vocabulary, row, chunks);
  const int token = row.bias || row.seen || row.allowed
                        ? Logits<Element, true>(values, vocabulary, row, chunks).Sample()
                        : raw.Sample();
  if (token != kNoToken && row.alternatives >= 0) raw.WriteLogprobs(token);
  if (threadIdx.x == 0) {
    row.result->token = token;
    static_cast<int*>(sampled)[index] = token == kNoToken ? 0 : token;
    if (row.seen && token != kNoToken) row.seen[token / 32] |= 1u << token % 32;
  }
}

}  // namespace sampling
}  // namespace relax_blas
