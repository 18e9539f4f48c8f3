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
  // Waits for the previous kernel, and fills the slots that are not about to be read.
  __device__ Loader(const Problem<C>& problem, const QueryBlock& block, Range keys, char* shared)
      : problem_(problem),
        shared_(shared),
        sequence_(block.sequence),
        head_(block.first_head / problem.group),
        end_(keys.end),
        start_(keys.begin) {
    if constexpr (C::kPaged) {
      if (!keys.empty()) page_ = problem.PageOf(sequence_, start_);
    }
    CopyQuery(block);
#pragma unroll 1
    for (int i = 0; i < (T::kSlots - 1) / 2; ++i) CopyNext<false>(), CopyNext<true>();
    if (T::kSlots % 2 == 0 && !kPairs) CopyNext<false>();
  }

  // Until Q and the oldest tile have arrived.
  __device__ void Await() const {
    AwaitCopies<T::kSlots - (kPairs ? 4 : 2)>();
    __syncthreads();
  }

  // Waits for the next tile of K or of V, and returns its offset. The previous tile is overwritten.
  template <bool kValues>
  __device__ int Next() {
    if (kPairs && kValues) return slot_ + L::kSlotBytes;
    Await();
    if constexpr (kPairs) CopyNext<false>();
    CopyNext<kValues == T::kSlots % 2>();
    return slot_;
  }

 private:
  using L = Layout<C>;
  // A deep ring can afford to move by a tile of K and one of V at once, which halves the barriers.
  static constexpr bool kPairs = T::kSlots >= 6 && T::kSlots % 2 == 0;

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
      AwaitPreviousKernel();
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

  template <typename Rows, bool kIsWhole>
  __device__ void CopyTile(const char* from, int64_t stride) const {
    constexpr int kLanes = Lanes<Rows>(), kStep = L::kThreads / kLanes;
    const int first = threadIdx.x / kLanes, chunk = threadIdx.x % kLanes;
#pragma unroll
    for (int row = 0; row < C::kBlockN; row += kStep, from += kStep * stride) {
      if (row + kStep > C::kBlockN && first + row >= C::kBlockN) break;
      // Whole groups of 8 rows have the same swizzle, and so a constant offset.
      CopyRow<Rows>(shared_ + slot_ + row / 8 * 8 * Rows::kPitch, first + row % 8, chunk, from,
                    kIsWhole || first < end_ - start_ - row);
    }
  }

  template <bool kValues>
  __device__ void CopyNext() {
    using Rows = std::conditional_t<kValues, typename L::Value, typename L::Key>;
    const Tensor& tensor = kValues ? problem_.value : problem_.key;
    const int64_t stride = C::kPaged ? Rows::kBytes : tensor.strides[kRow];
    const int key = start_ + threadIdx.x / Lanes<Rows>();
    const char* from;
    if constexpr (C::kPaged) {
      from = tensor.data + problem_.RowOf(page_, head_, key) * stride;
      // The table is read half a tile ahead, which hides its latency.
      if (kValues && start_ + C::kBlockN < end_) {
        page_ = problem_.PageOf(sequence_, start_ + C::kBlockN);
      }
    } else {
      from = tensor.At(sequence_, head_, key);
    }
    from += threadIdx.x % Lanes<Rows>() * 16;
    if (start_ + C::kBlockN <= end_) {
      CopyTile<Rows, true>(from, stride);
    } else if (start_ < end_) {
      CopyTile<Rows, false>(from, stride);
    }
    CommitCopies();
    if (kValues) start_ += C::kBlockN;
    slot_ += L::kSlotBytes;
    if (slot_ == T::kQueryBytes + T::kSlots * L::kSlotBytes) slot_ = T::kQueryBytes;
  }

  const Problem<C>& problem_;
  char* const shared_;
  const int sequence_, head_, end_;
  // The first key of the next tile to copy, and the offset of the slot that takes it.
  int start_, slot_ = T::kQueryBytes;
  int page_ = 0;
};

}  // namespace relax_blas::attention::sm80
