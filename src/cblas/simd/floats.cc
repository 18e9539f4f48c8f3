// The float kernels of one instruction set. The build names the table.
#include "cblas/simd/gemv.h"
#include "cblas/simd/rows.h"
#include "cblas/simd/tiles.h"

namespace relax_blas::simd {

extern const FloatKernels RELAX_BLAS_TABLE = {
    kLanes,
    kTileRows,
    kTileColumns,
    RunTiles<Product::kFloats>,
    RunTiles<Product::kDepthwise>,
    RunTiles<Product::kNone>,
    DotStep,
    Arrange,
    ToOffsets,
    Dot,
    Axpy,
    LoadRows,
    StoreRows,
    Transpose,
    Dequantize,
    Apply,
    Select,
    Mask,
    Normalize,
    RowMax,
    ExpAndSum,
};

}  // namespace relax_blas::simd
