// Describes a batch of matrices to TMA, on the host.
//
// The matrices have one axis of unit stride. Their address and their other strides are multiples of
// 16 bytes. A copy moves one box; what lies outside the matrix loads as zero and is not stored.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>

namespace relax_blas::sm90 {

// The axes run outwards from the one of unit stride, which `strides` leaves out; those are in
// bytes. A box's lines are swizzled over their whole length.
inline bool EncodeAxes(CUtensorMap& map, void* data, int element_bytes, int rank,
                       const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                       CUtensorMapL2promotion promotion) {
  static const auto encode = [] {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint32_t steps[] = {1, 1, 1, 1, 1};
  const int line_bytes = box[0] * element_bytes;
  return encode &&
         encode(&map,
                element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
                rank, data, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                line_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                : line_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                   : CU_TENSOR_MAP_SWIZZLE_32B,
                promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// A tensor map has no stride of zero, so a shared matrix has one batch and `batched` is 0.
struct Map {
  CUtensorMap tensor;
  int batched;
};

// `inner` is the axis of unit stride.
inline bool Encode(Map& map, void* data, int element_bytes, int64_t batch, int64_t batch_stride,
                   int64_t outer, int64_t inner, int64_t outer_stride, uint32_t box_outer,
                   uint32_t box_inner,
                   CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_256B) {
  map.batched = batch > 1 && batch_stride != 0;
  const cuuint64_t sizes[] = {cuuint64_t(inner), cuuint64_t(outer),
                              cuuint64_t(map.batched ? batch : 1)};
  const cuuint64_t strides[] = {
      cuuint64_t(outer_stride * element_bytes),
      cuuint64_t((map.batched ? batch_stride : outer_stride) * element_bytes)};
  const cuuint32_t box[] = {box_inner, box_outer, 1};
  return EncodeAxes(map.tensor, data, element_bytes, 3, sizes, strides, box, promotion);
}

}  // namespace relax_blas::sm90
