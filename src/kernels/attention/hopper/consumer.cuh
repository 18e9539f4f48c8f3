// A consumer warpgroup of the Hopper attention kernels, which owns 64 rows of each block.
//
// P stays in registers as the A operand of P V. A tile's softmax overlaps the previous tile's P V,
// and with `C::kPingpong` also another warpgroup's MMAs.
#pragma once

#include "kernels/attention/hopper/pipeline.cuh"
#include "kernels/attention/output.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace relax_blas::attention::hopper {

template <typename C>
class Consumer {
 public:
  __device__ Consumer(const Problem<C>& problem, char* shared, Control<C>& control, int warpgroup)
      : problem_(problem),
        base_(SharedAddress(shared)),
        warpgroup_(warpgroup),
        queries_{control.queries},
        keys_{control.keys},
        values_{control.values} {
    if (warpgroup == L::kConsumers - 1) PassTurn();
  }

  // Stores its rows of the output or, if `partials` is not null, of the partial results there.
  __device__ void Run(const QueryBlock& block, const Span& span, float* partials) {
    if constexpr (C::kPaged) {
      // A decoding sequence has rows for one warpgroup only, so they take such blocks in turn.
      const bool is_shared = block.rows > 64;
      takes_turns_ = C::kPingpong && is_shared, own_row_ = is_shared ? 64 * warpgroup_ : 0;
      if (!is_shared && (owner_ ^= 1) != warpgroup_) return Skip(TileCount<C>(span));
    }
    const int first_row = own_row_ + threadIdx.x % 128 / 32 * 16;
    OnlineSoftmax<C> softmax(problem_.scale);
    OutputAccumulators acc_o = {};
    if (int tiles = TileCount<C>(span)) {
      int start = LastTileStart<C>(span);
      Scores scores;
      Probabilities probabilities;
      queries_.AwaitFull();
      keys_.AwaitFull();
      AwaitTurn();
      GemmQK(scores);
      PassTurn();
      const Scorer<C, C::kBlockN> scorer(problem_, block, span, first_row);
      auto softmax_step = [&] {
        sm90::Fence(scores);
        keys_.Release();
        if (--tiles == 0) queries_.Release();
        scorer.Apply(scores, start);
        softmax.UpdateMax(scores);
        softmax.Exponentiate(scores);
        start -= C::kBlockN;
      };
      sm90::AwaitMmas<0>();
      softmax_step();
      fragment::ToOperand<C::kElement>(scores, probabilities);
      if (tiles) keys_.AwaitFull();
      while (tiles) {
        AwaitTurn();
        GemmQK(scores);
        GemmPV(probabilities, acc_o);
        PassTurn();
        sm90::AwaitMmas<1>();
        softmax_step();
        // Within one basic block, ptxas hoists the wait for P V above the softmax, and the two no
        // longer overlap. The wait for the next keys is a branch, which ends the block here.
        if (tiles) keys_.AwaitFull();
        AwaitPV(probabilities, acc_o);
        fragment::ToOperand<C::kElement>(scores, probabilities);
        if (__any_sync(kAllLanes, softmax.HasGrown())) softmax.Rescale(acc_o);
      }
      GemmPV(probabilities, acc_o);
      AwaitPV(probabilities, acc_o);
    }
    StoreRows(problem_, block, first_row, softmax, acc_o, partials, partials != nullptr);
    // The stores diverge. Unless ptxas sees the warp converge here, the paged kernel's mainloop
    // loses its uniform registers, and 5% of its speed.
    if constexpr (C::kPaged) __syncwarp();
  }

 private:
  using L = Layout<C>;
  using Scores = float[C::kBlockN / 2];
  using Probabilities = uint32_t[C::kBlockN / 4];
  using OutputAccumulators = float[L::kValueSlabs * kSlabColumns / 2];

  // Named barriers pass the tensor cores from one warpgroup to the next.
  __device__ void AwaitTurn() const {
    if (takes_turns_) SyncNamed(256, kTurnBarrier + warpgroup_);
  }

  __device__ void PassTurn() const {
    const int next = warpgroup_ + 1 == L::kConsumers ? 0 : warpgroup_ + 1;
    if (takes_turns_) ArriveNamed(256, kTurnBarrier + next);
  }

  __device__ void GemmQK(Scores& scores) const {
    const uint32_t query = base_ + queries_.slot * L::kQueryBytes + own_row_ * kLineBytes;
    const uint32_t key = base_ + L::kKeyOffset + keys_.slot * L::kKeyBytes;
    const uint64_t a = sm90::Describe<true>(query, 0), b = sm90::Describe<true>(key, 0);
    sm90::BeginMmas();
#pragma unroll
    for (int step = 0; step < (C::kHeadDim + 15) / 16; ++step) {
      auto advance = [&](int rows) { return (step / 4 * rows * kLineBytes + step % 4 * 32) >> 4; };
      C::MmaQK(a + advance(C::kBlockM), b + advance(C::kBlockN), scores, step > 0);
    }
    sm90::CommitMmas();
  }

  __device__ void GemmPV(Probabilities& probabilities, OutputAccumulators& acc_o) const {
    const uint32_t value = base_ + L::kValueOffset + values_.slot * L::kValueBytes;
    values_.AwaitFull();
    sm90::Fence(probabilities);
    sm90::Fence(acc_o);
    sm90::BeginMmas();
#pragma unroll
    for (int step = 0; step < C::kBlockN / 16; ++step) {
      C::MmaPV(probabilities + 4 * step, sm90::Describe<false, C::kBlockN>(value, step), acc_o,
               true);
    }
    sm90::CommitMmas();
  }

  __device__ void AwaitPV(Probabilities& probabilities, OutputAccumulators& acc_o) {
    sm90::AwaitMmas<0>();
    sm90::Fence(probabilities);
    sm90::Fence(acc_o);
    values_.Release();
  }

  // Releases each slot unread, in the order in which it is filled.
  __device__ void Skip(int tiles) {
    auto release = [](auto& ring) { ring.AwaitFull(), __syncwarp(), ring.Release(); };
    for (int tile = 0; tiles && tile <= tiles; ++tile) {
      if (tile < tiles) release(keys_);
      tile ? release(values_) : release(queries_);
    }
  }

  const Problem<C>& problem_;
  const uint32_t base_;
  const int warpgroup_;
  Ring<L::kQueryStages> queries_;
  Ring<L::kStages> keys_, values_;
  bool takes_turns_ = C::kPingpong;
  // Its first row of the block, and the warpgroup that took the last block of at most 64 rows.
  int own_row_ = 64 * warpgroup_, owner_ = 1;
};

}  // namespace relax_blas::attention::hopper
