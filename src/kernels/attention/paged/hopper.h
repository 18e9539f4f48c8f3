// The parameters of paged attention on Hopper, and its host side.
#pragma once

#include "kernels/attention/hopper/layout.h"
#include "kernels/attention/paged/layout.h"
#ifndef __CUDACC__
#include "kernels/attention/paged/launch.h"
#endif

namespace relax_blas::attention::hopper {

// TMA packs a block's rows from whole tokens.
template <typename C>
constexpr int kBlockTokens = C::kBlockM / C::kGroup;

constexpr int kRagged = 1 << 30;

template <typename C>
struct PagedParams {
  // Over (column, head, token), with boxes of a block and of one token.
  CUtensorMap queries, one_query;
  // Ragged maps over (column, row, shift, wrap), with kRagged rows. The box at (kRagged - n, r + n,
  // kRagged) gets the n rows from r on among all pages, and zeros after them. So nothing after a
  // sequence's length is read, where a page may hold NaN. The last axis takes kRagged rows off the
  // address again, modulo 2^64. Moving the map's base back instead faults if that is not mapped.
  CUtensorMap keys, values;
  Problem<C> problem;
  paged::Workspace workspace;
};

#ifndef __CUDACC__
template <typename C>
bool EncodeQueries(CUtensorMap& map, const Problem<C>& p, cuuint32_t tokens) {
  const cuuint64_t sizes[] = {C::kHeadDim, cuuint64_t(p.heads), cuuint64_t(p.queries)};
  const cuuint64_t strides[] = {2 * sizes[0], 2 * sizes[0] * sizes[1]};
  const cuuint32_t box[] = {kSlabColumns, C::kGroup, tokens};
  return sm90::EncodeAxes(map, p.query.data, 2, 3, sizes, strides, box,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

inline bool EncodePages(CUtensorMap& map, char* pages, cuuint64_t rows, cuuint64_t columns) {
  const cuuint64_t sizes[] = {columns, kRagged, rows + 1, kRagged + 1};
  const cuuint64_t strides[] = {2 * columns, 2 * columns, (cuuint64_t{1} << 34) - 2 * columns};
  const cuuint32_t box[] = {kSlabColumns, paged::kPageRows, 1, 1};
  return sm90::EncodeAxes(map, pages, 2, 4, sizes, strides, box,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_256B);
}

template <typename C>
const char* LaunchPaged(const abi::Call& call, const paged::Arguments<C>& arguments) {
  if (!arguments.attention.queries) return nullptr;
  PagedParams<C> params{};
  Problem<C>& p = params.problem;
  if (const char* error = paged::LaunchWrite(call, arguments, call.sm_count, p, params.workspace)) {
    return error;
  }
  const int64_t rows = p.cache.pages * (p.heads / C::kGroup) * C::kPageSize;
  const bool encoded = EncodeQueries(params.queries, p, kBlockTokens<C>) &&
                       EncodeQueries(params.one_query, p, 1) &&
                       (!rows || (EncodePages(params.keys, p.key.data, rows, C::kHeadDim) &&
                                  EncodePages(params.values, p.value.data, rows, C::kHeadDimV)));
  if (!encoded) return "a size or stride is beyond what TMA can address";
  const abi::Grid grid{dim3(call.sm_count), Layout<C>::kThreads, Layout<C>::kSharedBytes};
  return abi::Enqueue(call, kKernelName, grid, params);
}
#endif

}  // namespace relax_blas::attention::hopper
