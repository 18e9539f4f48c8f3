// The first kernel of paged attention. It applies the norms and the rotary embedding, stores the
// queries for the second kernel and the keys and values in their pages, and clears the counters.
//
// It admits the second kernel only once its own predecessors have finished. So that kernel may read
// the lengths and the page table, and plan its work, while this one runs.
#pragma once

#include "kernels/attention/paged/layout.h"
#include "kernels/rows/kernel.cuh"

namespace relax_blas::attention::paged {

// The row kernel's worker, for rows that are (token, head) and are stored wherever `place` says.
template <typename R, int kWidth>
class HeadWriter : rows::Worker<R, kWidth> {
 public:
  template <typename Place>
  __device__ __forceinline__ HeadWriter(const rows::Params<R>& params, unsigned block, Place place)
      : rows::Worker<R, kWidth>(params) {
    const unsigned own = block * params.rows_per_block + this->team_.index;
    this->columns_ = own < this->branch_.rows ? params.columns : 0;
    const unsigned row = this->columns_ ? own : 0, heads = this->branch_.sizes[1];
    this->Locate(row);
    AwaitPreviousKernel();
    this->starts_[rows::Slots<R>::kOutput] = place(row / heads, row % heads);
  }

  using rows::Worker<R, kWidth>::Run;
};

template <typename R, typename Place>
__device__ __forceinline__ void WriteHeads(const rows::Params<R>& params, unsigned block,
                                           Place place) {
  if constexpr (R::kMayBeUnaligned) {
    if (!params.aligned) return HeadWriter<R, 1>(params, block, place).Run();
  }
  HeadWriter<R, R::kWidth>(params, block, place).Run();
}

template <typename C>
__device__ void Write(const WriteParams<C>& params) {
  const Problem<C>& problem = params.problem;
  auto in_pages = [&](const Tensor& pages, int columns) {
    return [&, columns](int token, int head) {
      const int slot = problem.SlotOf(token), page = slot / C::kPageSize;
      const bool is_real = token < problem.StartOf(problem.sequences);
      const int64_t offset = problem.RowOf(page, head, slot) * columns * SizeOf(C::kCache);
      return is_real & slot >= 0 & page < problem.cache.pages ? pages.data + offset
                                                              : params.discarded;
    };
  };
  if (blockIdx.x < params.first_key_block) {
    WriteHeads(params.query, blockIdx.x,
               [&](int token, int head) { return problem.query.At(0, head, token); });
    for (int i = threadIdx.x; blockIdx.x == 0 && i <= params.workspace.ctas; i += kWriteThreads) {
      params.workspace.counters[i] = 0;
    }
  } else if (blockIdx.x < params.first_value_block) {
    WriteHeads(params.key, blockIdx.x - params.first_key_block, in_pages(problem.key, C::kHeadDim));
  } else {
    WriteHeads(params.value, blockIdx.x - params.first_value_block,
               in_pages(problem.value, C::kHeadDimV));
  }
}

}  // namespace relax_blas::attention::paged
