// The layout of the sm80 GEMM. Its `Config` adds kWarps, which divide K.
#pragma once

#include "kernels/gemm/params.h"

namespace relax_blas::gemm {

template <typename C>
struct Sm80Layout : BaseLayout<C> {
  static constexpr int kThreads = 32 * C::kWarps, kConsumers = kThreads;
  // Such a launch is planned as one wave of 16 warps on each SM. Zero sets no limit on registers.
  static constexpr int kBlocksPerSm = C::kWeightOnly && C::kTileM == 8 ? 16 / C::kWarps : 0;
  // Its loads in flight need L1. Experts' blocks need more shared memory, for their groups.
  static constexpr int kCarveout = BaseLayout<C>::kIsRouted ? -1 : 30;
  static constexpr int kBlockK = 1;  // The mainloop has no stages.
  static constexpr Raster kRaster = Raster::kAlongN;
  static constexpr int64_t kMaxM = 1 << 30;
  // The epilogue takes the whole tile in one round, and N may be odd.
  static constexpr int kStoreWidth = 1, kMaxRowsPerThread = C::kTileM;
};

}  // namespace relax_blas::gemm
