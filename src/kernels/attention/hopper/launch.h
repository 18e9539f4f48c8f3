// The host side of the Hopper attention kernel.
//
// `Launch` encodes three tensor maps and enqueues one grid. It neither allocates nor synchronizes,
// so a CUDA graph can capture it.
#pragma once

#include <algorithm>

#include "kernels/abi/launch.h"
#include "kernels/attention/hopper/layout.h"

namespace relax_blas::attention::hopper {

inline bool Encode(HeadMap& map, const Tensor& tensor, int sequences, int heads, int length,
                   int head_dim, uint32_t box_rows) {
  map.head_step = tensor.strides[kHead] != 0;
  map.sequence_step = tensor.strides[kSequence] != 0;
  auto stride = [&](Axis axis) { return cuuint64_t(std::max<int64_t>(tensor.strides[axis], 16)); };
  const cuuint64_t sizes[] = {cuuint64_t(head_dim), cuuint64_t(length),
                              cuuint64_t(map.head_step ? heads : 1),
                              cuuint64_t(map.sequence_step ? sequences : 1)};
  const cuuint64_t strides[] = {stride(kRow), stride(kHead), stride(kSequence)};
  const cuuint32_t box[] = {kSlabColumns, box_rows, 1, 1};
  return sm90::EncodeAxes(map.tensor, tensor.data, 2, 4, sizes, strides, box,
                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B);
}

template <typename C>
const char* Launch(const abi::Call& call, const Arguments<C>& arguments) {
  Params<C> params{};
  Problem<C>& p = params.problem;
  if (!MakeProblem(arguments, p)) return kTooLarge;
  const int kv_heads = p.heads / p.group;
  bool encoded =
      Encode(params.query, p.query, p.sequences, p.heads, p.queries, C::kHeadDim, C::kBlockM);
  if (p.keys) {
    encoded &= Encode(params.key, p.key, p.sequences, kv_heads, p.keys, C::kHeadDim, C::kBlockN);
    encoded &=
        Encode(params.value, p.value, p.sequences, kv_heads, p.keys, C::kHeadDimV, C::kBlockN);
  }
  if (!encoded) return "a size or stride is beyond what TMA can address";

  if (!MakeSchedule(p, 1, params.schedule)) return kTooLarge;
  const abi::Grid grid{dim3(std::min(params.schedule.items, call.sm_count)), Layout<C>::kThreads,
                       Layout<C>::kSharedBytes};
  return abi::Enqueue(call, kKernelName, grid, params);
}

}  // namespace relax_blas::attention::hopper
