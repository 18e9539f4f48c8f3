// The sizes to which relax_blas/transform/size_classes.py has a VM round its dynamic allocations.
#include <tvm/ffi/container/shape.h>
#include <tvm/ffi/reflection/registry.h>

#include <cstdint>

namespace relax_blas {
namespace {

// Up to here the classes are the powers of two, so a pool's idle buffers add up to less than those
// in use. Above it the waste of rounding matters more, so there are four classes per doubling.
constexpr int64_t kLargeBytes = int64_t{1} << 28;

int64_t SizeClass(int64_t bytes) {
  if (bytes <= 1) return bytes;
  const int64_t power = int64_t{1} << (63 - __builtin_clzll(bytes - 1));
  const int64_t step = bytes <= kLargeBytes ? power : power / 4;
  return (bytes + step - 1) / step * step;
}

}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  tvm::ffi::reflection::GlobalDef().def("relax_blas.size_class", [](tvm::ffi::Shape size) {
    return tvm::ffi::Shape({SizeClass(size[0])});
  });
}

}  // namespace relax_blas
