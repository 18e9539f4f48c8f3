// Copies Q, and then the tiles of K and V in turn, to shared memory with cp.async.
//
// No key outside the span is read: the rest of a tile is zero-filled. A tile of a paged cache lies
// within one page. Every thread of the CTA calls each method.
#pragma once

#include "kernels/attention/sm80/layout.h"
#include "kernels/attention/span.cuh"
#include "kernels/sm80/async_copy.cuh"
#include "kernels/sm80/overlap.cuh"

namespace relax_blas::attention::sm80 {

using namespace relax_blas::sm80;

// `T` is a `Tiling`.
template <typename C, typename T>
class Loader {
 public:
  // Fills all slots but one.
  __device__ Loader(const Problem<C>& problem, const QueryBlock& block, Range keys, char* shared)
      : problem_(problem),
        shared_(shared),
        sequence_(block.sequence),
        head_(block.first_head / problem.group),
        end_(keys.end),
        start_(keys.begin) {
    if constexpr (C::kPaged) {
      if (!keys.empty()) next_page_ = problem.PageOf(sequence_, start_);
      AwaitPreviousKernel();
    }
    CopyQuery(block);
#pragma unroll 1
    for (int i = 0; i < (T::kSlots - 1) / 2; ++i) CopyNext<false>(), CopyNext<true>();
    if (T::kSlots % 2 == 0) CopyNext<false>();
  }

  // Until Q and the oldest tile have arrived.
  __device__ void Await() const {
    AwaitCopies<T::kSlots - 2>();
    __syncthreads();
  }

  // Waits for the next tile of K or of V, and returns its offset. The copy that overwrites the
  // previous tile starts now or, with `T::kInterleaves`, in the caller's calls of `CopyPart`.
  template <bool kValues>
  __device__ int Next() {
    Await();
    T::kInterleaves ? Locate<kValues == T::kSlots % 2>() : CopyNext<kValues == T::kSlots % 2>();
    return slot_;
  }

  // One of so many parts, in order. It has no branch, so it can issue in the shadow of MMAs.
  template <bool kValues>
  __device__ void CopyPart(int part, int parts) {
    if constexpr (T::kInterleaves) {
      CopyTile<kValues == T::kSlots % 2, false>(part, parts);
      if (part == parts - 1) CommitCopies();
    }
  }

 private:
  using L = Layout<C>;

  // The threads that copy one row, a chunk each: a power of two.
  template <typename Rows>
  static constexpr int Lanes() {
    int lanes = 1;
    while (16 * lanes < Rows::kPaddedBytes && lanes < 32) lanes *= 2;
    return lanes;
  }

  // Copies the chunks of a row from `chunk` on that are this thread's, which `from` points to.
  template <typename Rows>
  __device__ static void CopyRow(char* tile, int row, int chunk, const char* from, bool exists) {
    constexpr int kLanes = Lanes<Rows>(), kChunks = Rows::kPaddedBytes / 16;
#pragma unroll
    for (int first = 0; first < kChunks; first += kLanes) {
      const int own = first + chunk;
      if (first + kLanes > kChunks && own >= kChunks) break;
      const bool is_inside = 16 * (first + kLanes) <= Rows::kBytes || 16 * own < Rows::kBytes;
      CopyAsync(tile + Rows::Offset(row, own), from + 16 * first, exists && is_inside);
    }
  }

  // Locating a packed row takes a division, so each lane locates one for its warp.
  __device__ void CopyQuery(const QueryBlock& block) const {
    using Query = typename L::Query;
    constexpr int kLanes = Lanes<Query>(), kWarpRows = (T::kRows + L::kWarps - 1) / L::kWarps;
    const int lane = threadIdx.x % 32, first = threadIdx.x / 32 * kWarpRows;
#pragma unroll
    for (int batch = 0; batch < kWarpRows; batch += 32) {
      const int own = first + batch + lane;
      const auto located = reinterpret_cast<uint64_t>(
          problem_.query.At(block.sequence, block.Head(own), block.Query(own)));
#pragma unroll 4
      for (int i = 0; i < Least(32, kWarpRows - batch); i += 32 / kLanes) {
        const int index = i + lane / kLanes, row = first + batch + index, chunk = lane % kLanes;
        const auto* from = reinterpret_cast<const char*>(__shfl_sync(kAllLanes, located, index));
        if (batch + index < kWarpRows && row < T::kRows) {
          CopyRow<Query>(shared_, row, chunk, from + 16 * chunk, row < block.rows);
        }
      }
    }
  }

  template <bool kValues>
  using RowsOf = std::conditional_t<kValues, typename L::Value, typename L::Key>;

  template <bool kValues>
  __device__ int64_t Stride() const {
    if constexpr (C::kPaged) return RowsOf<kValues>::kBytes;
    return (kValues ? problem_.value : problem_.key).strides[kRow];
  }

  // Sets up the next copy, and moves on.
  template <bool kValues>
  __device__ void Locate() {
    constexpr int kLanes = Lanes<RowsOf<kValues>>();
    const Tensor& tensor = kValues ? problem_.value : problem_.key;
    const int key = start_ + threadIdx.x / kLanes;
    if constexpr (C::kPaged) {
      // The table is read a tile ahead, which hides its latency.
      if (!kValues) page_ = next_page_;
      if (!kValues && start_ + C::kBlockN < end_) {
        next_page_ = problem_.PageOf(sequence_, start_ + C::kBlockN);
      }
      from_ = tensor.data + problem_.RowOf(page_, head_, key) * Stride<kValues>();
    } else {
      from_ = tensor.At(sequence_, head_, key);
    }
    from_ += threadIdx.x % kLanes * 16, to_ = slot_, count_ = end_ - start_;
    if (kValues) start_ += C::kBlockN;
    slot_ += L::kSlotBytes;
    if (slot_ == T::kQueryBytes + T::kSlots * L::kSlotBytes) slot_ = T::kQueryBytes;
  }

  template <bool kValues, bool kIsWhole>
  __device__ void CopyTile(int part, int parts) {
    using Rows = RowsOf<kValues>;
    constexpr int kLanes = Lanes<Rows>(), kStep = L::kThreads / kLanes;
    const int first = threadIdx.x / kLanes, chunk = threadIdx.x % kLanes;
#pragma unroll
    for (int row = 0; row < C::kBlockN; row += kStep) {
      if (row * parts / C::kBlockN != part) continue;
      if (row + kStep > C::kBlockN && first + row >= C::kBlockN) break;
      // Whole groups of 8 rows have the same swizzle, and so a constant offset.
      CopyRow<Rows>(shared_ + to_ + row / 8 * 8 * Rows::kPitch, first + row % 8, chunk, from_,
                    kIsWhole || first < count_ - row);
      from_ += kStep * Stride<kValues>();
    }
  }

  template <bool kValues>
  __device__ void CopyNext() {
    Locate<kValues>();
    if (!T::kInterleaves && count_ >= C::kBlockN) {
      CopyTile<kValues, true>(0, 1);
    } else if (count_ > 0) {
      CopyTile<kValues, false>(0, 1);
    }
    CommitCopies();
  }

  const Problem<C>& problem_;
  char* const shared_;
  const int sequence_, head_, end_;
  // The first key of the next tile to copy, and the offset of the slot that takes it.
  int start_, slot_ = T::kQueryBytes;
  int page_ = 0, next_page_ = 0;
  // The copy under way: the thread's next chunk, the slot, and the keys from the tile's first on.
  const char* from_;
  int to_, count_;
};

}  // namespace relax_blas::attention::sm80
