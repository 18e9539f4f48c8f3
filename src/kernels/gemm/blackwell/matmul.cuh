// FP8 and MXFP8 matmuls for Blackwell, assembled by CUTLASS's collective builders.
//
// `Matmul::Launch` stores epilogue(a @ b.T) for each batch of a problem with one product. Both
// operands are contiguous along K, and MXFP8's scales are in the 128x4 layout. It accumulates in
// float32. Of the config `C` in params.h it reads only the epilogue and the output's type.
#pragma once

// clang-format off: CUTLASS's headers depend on this order.
#include <cute/tensor.hpp>
#include <cutlass/cutlass.h>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
// clang-format on

#include <algorithm>
#include <limits>

#include "kernels/gemm/blackwell/epilogues.cuh"
#include "kernels/gemm/params.h"

namespace relax_blas::gemm::blackwell {

using E4m3 = cutlass::float_e4m3_t;
using E5m2 = cutlass::float_e5m2_t;

template <int... kSizes>
using StaticShape = cute::Shape<cute::Int<kSizes>...>;

// sm_100, sm_103 and sm_110: accumulators in tensor memory, with a tile shared by `kSms` SMs.
template <int kM, int kN, int kK, int kSms>
struct Sm100 {
  static_assert(kSms == 1 || kSms == 2);
  template <typename One, typename Two>
  using BySms = std::conditional_t<kSms == 1, One, Two>;

  using Arch = cutlass::arch::Sm100;
  using Tile = StaticShape<kM, kN, kK>;
  using CtaTile = StaticShape<kM / kSms, kN, kK>;
  using Cluster = StaticShape<kSms, 1, 1>;
  using Fp8Schedule = BySms<cutlass::gemm::KernelTmaWarpSpecialized1SmSm100,
                            cutlass::gemm::KernelTmaWarpSpecialized2SmSm100>;
  using MxSchedule = BySms<cutlass::gemm::KernelTmaWarpSpecialized1SmMxf8f6f4Sm100,
                           cutlass::gemm::KernelTmaWarpSpecialized2SmMxf8f6f4Sm100>;
  using EpilogueSchedule =
      BySms<cutlass::epilogue::TmaWarpSpecialized1Sm, cutlass::epilogue::TmaWarpSpecialized2Sm>;
  static constexpr bool kStoresDirectly = false;
  static constexpr int kSharedBytes = cutlass::arch::sm100_smem_capacity_bytes;
  // The builder does not count the padding around the epilogue's storage.
  static constexpr int kPaddingBytes = 2048;
  template <int kEpilogueBytes>
  using Stages = cutlass::gemm::collective::StageCountAutoCarveout<kEpilogueBytes + kPaddingBytes>;
};

// sm_120 and sm_121: accumulators in registers, and less than half the shared memory.
template <int kM, int kN, int kK>
struct Sm120 {
  using Arch = cutlass::arch::Sm120;
  using Tile = StaticShape<kM, kN, kK>;
  using CtaTile = Tile;
  using Cluster = StaticShape<1, 1, 1>;
  using Fp8Schedule = cutlass::gemm::KernelTmaWarpSpecializedCooperative;
  using MxSchedule = Fp8Schedule;
  using EpilogueSchedule = cutlass::epilogue::TmaWarpSpecializedCooperative;
  // Two stages of a larger tile leave no room to stage the output.
  static constexpr bool kStoresDirectly = kM + kN > 256;
  static constexpr int kSharedBytes = cutlass::arch::sm120_smem_capacity_bytes;
  // The fewest that the mainloop allows, and the most that fit.
  template <int kEpilogueBytes>
  using Stages = cutlass::gemm::collective::StageCount<2>;
};

using ProblemShape = cute::Shape<int, int, int, int>;

inline ProblemShape ShapeOf(const Problem& problem) {
  return {static_cast<int>(problem.m), static_cast<int>(problem.products[0].n),
          static_cast<int>(problem.k), static_cast<int>(problem.batch)};
}

// Each kind of operands gives the builder its types, and the mainloop its arguments.

template <typename A, typename B>
struct Fp8 {
  using OpClass = cutlass::arch::OpClassTensorOp;
  using ElementA = A;
  using ElementB = B;
  template <typename Tactic>
  using Schedule = typename Tactic::Fp8Schedule;

  static int64_t ScaleBytes(int64_t, int64_t) { return 0; }

  template <typename Mainloop>
  static typename Mainloop::Arguments Bind(const Problem& problem) {
    const Operand& b = problem.products[0].b.values;
    return {static_cast<const A*>(problem.a.data), StrideOf(problem.a),
            static_cast<const B*>(b.data), StrideOf(b)};
  }
};

using ScaleLayouts = cutlass::detail::Sm1xxBlockScaledConfig<32>;

// CUTLASS's layout is the 128x4 one. Row 229 is row 3 * 32 + 5 of the second tile, and K = 200 is
// in column 2 of the second tile.
static_assert(ScaleLayouts::tile_atom_to_shape_SFA(cute::make_shape(300, 1, 384, 4))(229, 200, 3) ==
              3 * 4608 + 1536 + 512 + 16 * 5 + 4 * 3 + 2);

template <typename A, typename B>
struct Mxfp8 {
  using OpClass = cutlass::arch::OpClassBlockScaledTensorOp;
  using ElementA = cutlass::mx_float8_t<A>;
  using ElementB = cutlass::mx_float8_t<B>;
  template <typename Tactic>
  using Schedule = typename Tactic::MxSchedule;

  // Of one matrix, in whole tiles.
  static int64_t ScaleBytes(int64_t rows, int64_t k) {
    return cute::ceil_div(rows, 128) * cute::ceil_div(k, 128) * 512;
  }

  template <typename Mainloop>
  static typename Mainloop::Arguments Bind(const Problem& problem) {
    using Scale = cutlass::float_ue8m0_t;
    const Product& product = problem.products[0];
    return {static_cast<const A*>(problem.a.data),
            StrideOf(problem.a),
            static_cast<const B*>(product.b.values.data),
            StrideOf(product.b.values),
            static_cast<const Scale*>(problem.a_scale.data),
            ScaleLayouts::tile_atom_to_shape_SFA(ShapeOf(problem)),
            static_cast<const Scale*>(product.b.quant[kScale].data),
            ScaleLayouts::tile_atom_to_shape_SFB(ShapeOf(problem))};
  }
};

// g++ 12 reads a size in CUTLASS's sm_120 scale layouts as unsigned, and nvcc as int. They would
// then disagree on the kernel's type, and the host code would launch nothing.
template <typename T>
struct WithSignedSizes {
  using Type = T;
};
template <auto kSize>
struct WithSignedSizes<cute::C<kSize>> {
  using Type = std::conditional_t<std::is_same_v<decltype(kSize), unsigned>,
                                  cute::C<static_cast<int>(kSize)>, cute::C<kSize>>;
};
template <template <typename...> typename Template, typename... Parts>
struct WithSignedSizes<Template<Parts...>> {
  using Type = Template<typename WithSignedSizes<Parts>::Type...>;
};

template <int kNeededBytes, int kAvailableBytes>
constexpr bool FitsSharedMemory() {
  static_assert(kNeededBytes <= kAvailableBytes, "this tile does not fit in shared memory");
  return true;
}

template <typename Tactic, typename Operands, typename C>
class Matmul {
 public:
  static const char* Launch(const Problem& problem) {
    const Product& product = problem.products[0];
    const int64_t a_scale_bytes = Operands::ScaleBytes(problem.m, problem.k);
    const int64_t b_scale_bytes = Operands::ScaleBytes(product.n, problem.k);
    if (std::max({problem.m, a_scale_bytes, b_scale_bytes}) > kMaxIndex) {
      return "a matrix is too large for 32-bit indices";
    }
    // CUTLASS takes no batch stride for scales: each matrix's must follow the last one's.
    const bool packed = problem.a_scale.batch_stride == a_scale_bytes &&
                        product.b.quant[kScale].batch_stride == b_scale_bytes;
    const int64_t step = packed ? kMaxBatch : 1;
    for (int64_t first = 0; first < problem.batch; first += step) {
      if (const char* error = LaunchGrid(Batches(problem, first, step))) return error;
    }
    return nullptr;
  }

 private:
  // With room to round up to whole tiles.
  static constexpr int64_t kMaxIndex = std::numeric_limits<int>::max() - 256;
  // The batch is the grid's third dimension.
  static constexpr int64_t kMaxBatch = 65535;
  static constexpr int kAlignment = 16;

  using OpClass = typename Operands::OpClass;
  using Epilogue = std::conditional_t<Tactic::kStoresDirectly, DirectEpilogue<C>,
                                      StagedEpilogue<Tactic, OpClass, C>>;
  using Built = typename cutlass::gemm::collective::CollectiveBuilder<
      typename Tactic::Arch, OpClass, typename Operands::ElementA, cutlass::layout::RowMajor,
      kAlignment, typename Operands::ElementB, cutlass::layout::ColumnMajor, kAlignment, float,
      typename Tactic::Tile, typename Tactic::Cluster,
      typename Tactic::template Stages<sizeof(typename Epilogue::Collective::SharedStorage)>,
      typename Operands::template Schedule<Tactic>>::CollectiveOp;
  using Mainloop = typename WithSignedSizes<Built>::Type;
  using Kernel =
      cutlass::gemm::kernel::GemmUniversal<ProblemShape, Mainloop, typename Epilogue::Collective>;
  using Adapter = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

  static_assert(FitsSharedMemory<Kernel::SharedStorageSize, Tactic::kSharedBytes>());
  static_assert(Mainloop::DispatchPolicy::Stages >= 2);
  // CUTLASS would convert a stride of another form without complaint.
  static_assert(std::is_same_v<typename Kernel::StrideA, RowMajorStride> &&
                std::is_same_v<typename Kernel::StrideB, RowMajorStride> &&
                std::is_same_v<typename Kernel::StrideD, RowMajorStride>);

  // Up to `count` batches, starting at `first`.
  static Problem Batches(Problem problem, int64_t first, int64_t count) {
    Product& product = problem.products[0];
    problem.batch = std::min(problem.batch - first, count);
    auto skip = [&](Operand& x, int bytes) {
      x.data = static_cast<char*>(x.data) + first * x.batch_stride * bytes;
    };
    for (Operand* x : {&problem.a, &problem.a_scale, &product.b.values, &product.b.quant[kScale]})
      skip(*x, 1);
    skip(product.output, SizeOf(C::kOutput));
    for (int i = 0; i < C::kInputs; ++i) skip(product.inputs[i], SizeOf(C::GetInput(i).element));
    return problem;
  }

  static const char* LaunchGrid(const Problem& problem) {
    typename Kernel::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm, ShapeOf(problem),
                                         Operands::template Bind<Mainloop>(problem),
                                         Epilogue::Bind(problem.products[0])};
    arguments.hw_info.device_id = problem.call->device;
    arguments.hw_info.sm_count = problem.call->sm_count;
    cutlass::Status status = Adapter::can_implement(arguments);
    if (status == cutlass::Status::kSuccess) {
      const size_t bytes = Adapter::get_workspace_size(arguments);
      void* workspace = bytes ? problem.call->workspace(problem.call->context, bytes) : nullptr;
      status = Adapter().run(arguments, workspace, static_cast<cudaStream_t>(problem.call->stream));
    }
    return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
  }
};

}  // namespace relax_blas::gemm::blackwell
