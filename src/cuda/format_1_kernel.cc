// Launches the kernels in a payload of format 1, whose entry takes a GEMM's operands.
//
// Users' libraries hold code that was compiled against these structs, so they must never change.
#include "core/gemm.h"
#include "cuda/generated_kernel.h"

namespace relax_blas {
namespace {
namespace format_1 {

struct Operand {
  void* data;
  int64_t batch_stride, row_stride, column_stride;
};

struct Product {
  int64_t n;
  Operand b, b_scale, output;
  Operand inputs[6];
};

struct Problem {
  int64_t batch, m, k;
  Operand a, a_scale;
  Product products[4];
  void* stream;
  int device, sm_count;
  void* (*workspace)(void* context, int64_t bytes);
  void* context;
};

using Entry = const char* (*)(const Problem& problem);

}  // namespace format_1

class Format1Kernel final : public EmbeddedKernel {
 public:
  explicit Format1Kernel(const Function& function)
      : EmbeddedKernel(function, "relax_blas_launch"), gemm_(ParseGemm(function)) {}

 private:
  void Launch(const GpuCall& call) final {
    const BoundCall& arguments = call.arguments;
    const BatchLoop loop(gemm_, arguments, /*stride_longest_axis=*/true);
    format_1::Problem packed{};
    packed.batch = loop.strided_count();
    packed.m = arguments(gemm_.m);
    packed.k = arguments(gemm_.k);
    packed.stream = call.stream;
    packed.device = arguments.device.device_id;
    packed.sm_count = DeviceAttribute(cudaDevAttrMultiProcessorCount, call.device());
    packed.context = &call.scratch;
    packed.workspace = Workspace;
    const auto launch = reinterpret_cast<format_1::Entry>(Entry(call));
    for (int64_t index = 0; index < loop.count(); ++index) {
      PackOperands(packed, [&](const Operand& operand) {
        return format_1::Operand{loop.Address(operand, index), loop.Stride(operand),
                                 arguments(operand.row_stride()),
                                 arguments(operand.column_stride())};
      });
      for (size_t i = 0; i < gemm_.products.size(); ++i) {
        packed.products[i].n = arguments(gemm_.products[i].n);
      }
      CheckLaunch(launch(packed));
    }
  }

  template <typename Pack>
  void PackOperands(format_1::Problem& packed, Pack pack) const {
    packed.a = pack(gemm_.a.operand);
    if (gemm_.a.scale) packed.a_scale = pack(gemm_.a.scale->operand);
    format_1::Product* target = packed.products;
    for (const Product& product : gemm_.products) {
      target->b = pack(product.b.operand);
      if (product.b.scale) target->b_scale = pack(product.b.scale->operand);
      if (product.output) target->output = pack(*product.output);
      format_1::Operand* input = target->inputs;
      for (const Node& node : product.epilogue.nodes) {
        if (node.operand) *input++ = pack(*node.operand);
      }
      ++target;
    }
  }

  const Gemm gemm_;
};

}  // namespace

Kernel* CreateFormat1Kernel(const Function& function) { return new Format1Kernel(function); }

}  // namespace relax_blas
