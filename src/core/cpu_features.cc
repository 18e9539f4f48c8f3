// A module with no functions, which stops a library on a CPU that lacks the instructions for it.
//
// relax_blas/transform/cpu_features.py adds it. Its payload is LLVM's names for the features of the
// library's target, separated by spaces.
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/reflection/registry.h>

#include <array>
#include <string>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace relax_blas {
namespace {
namespace cpu_features {

namespace ffi = tvm::ffi;

enum Register { kEax, kEbx, kEcx, kEdx };

// The bits of XCR0 by which the operating system says that it saves an extension's registers.
constexpr uint32_t kYmm = 0x6, kZmm = 0xe6, kApx = 1 << 19;

struct Feature {
  std::string_view name;
  uint32_t leaf, subleaf;
  Register where;
  // The feature is present if CPUID sets any of these bits.
  uint32_t bits;
  uint32_t saved_state = 0;
};

// The extensions of x86-64 that LLVM uses for ordinary code. Those that only an intrinsic reaches,
// such as AES, AMX and RDRAND, are left out: virtual machines often hide them.
constexpr Feature kFeatures[] = {
    {"sse3", 1, 0, kEcx, 1 << 0},
    {"ssse3", 1, 0, kEcx, 1 << 9},
    {"sse4.1", 1, 0, kEcx, 1 << 19},
    {"sse4.2", 1, 0, kEcx, 1 << 20},
    {"movbe", 1, 0, kEcx, 1 << 22},
    {"popcnt", 1, 0, kEcx, 1 << 23},
    {"avx", 1, 0, kEcx, 1 << 28, kYmm},
    {"f16c", 1, 0, kEcx, 1 << 29, kYmm},
    {"fma", 1, 0, kEcx, 1 << 12, kYmm},
    {"avx2", 7, 0, kEbx, 1 << 5, kYmm},
    {"bmi", 7, 0, kEbx, 1 << 3},
    {"bmi2", 7, 0, kEbx, 1 << 8},
    {"avx512f", 7, 0, kEbx, 1 << 16, kZmm},
    {"avx512dq", 7, 0, kEbx, 1 << 17, kZmm},
    {"avx512ifma", 7, 0, kEbx, 1 << 21, kZmm},
    {"avx512cd", 7, 0, kEbx, 1 << 28, kZmm},
    {"avx512bw", 7, 0, kEbx, 1 << 30, kZmm},
    {"avx512vl", 7, 0, kEbx, 1u << 31, kZmm},
    {"avx512vbmi", 7, 0, kEcx, 1 << 1, kZmm},
    {"avx512vbmi2", 7, 0, kEcx, 1 << 6, kZmm},
    {"avx512vnni", 7, 0, kEcx, 1 << 11, kZmm},
    {"avx512bitalg", 7, 0, kEcx, 1 << 12, kZmm},
    {"avx512vpopcntdq", 7, 0, kEcx, 1 << 14, kZmm},
    {"avx512fp16", 7, 0, kEdx, 1 << 23, kZmm},
    {"avx512bf16", 7, 1, kEax, 1 << 5, kZmm},
    {"gfni", 7, 0, kEcx, 1 << 8},
    {"avxvnni", 7, 1, kEax, 1 << 4, kYmm},
    {"avxifma", 7, 1, kEax, 1 << 23, kYmm},
    {"avxvnniint8", 7, 1, kEdx, 1 << 4, kYmm},
    {"avxneconvert", 7, 1, kEdx, 1 << 5, kYmm},
    {"avxvnniint16", 7, 1, kEdx, 1 << 10, kYmm},
    // The low byte is AVX10's version. Version 1 adds nothing to AVX-512.
    {"avx10.2", 0x24, 0, kEbx, 0xfe, kZmm},
    // LLVM names each part of APX.
    {"egpr", 7, 1, kEdx, 1 << 21, kApx},
    {"ndd", 7, 1, kEdx, 1 << 21, kApx},
    {"nf", 7, 1, kEdx, 1 << 21, kApx},
    {"ccmp", 7, 1, kEdx, 1 << 21, kApx},
    {"cf", 7, 1, kEdx, 1 << 21, kApx},
    {"zu", 7, 1, kEdx, 1 << 21, kApx},
    {"ppx", 7, 1, kEdx, 1 << 21, kApx},
    {"push2pop2", 7, 1, kEdx, 1 << 21, kApx},
    {"lzcnt", 0x80000001, 0, kEcx, 1 << 5},
    {"sse4a", 0x80000001, 0, kEcx, 1 << 6},
    {"xop", 0x80000001, 0, kEcx, 1 << 11, kYmm},
    {"fma4", 0x80000001, 0, kEcx, 1 << 16, kYmm},
    {"tbm", 0x80000001, 0, kEcx, 1 << 21},
};

#if defined(__x86_64__)
// All zeros for a leaf that the CPU does not have.
std::array<uint32_t, 4> Cpuid(uint32_t leaf, uint32_t subleaf) {
  std::array<uint32_t, 4> values{};
  __get_cpuid_count(leaf, subleaf, &values[kEax], &values[kEbx], &values[kEcx], &values[kEdx]);
  return values;
}

uint32_t SavedState() {
  uint32_t low = 0, high = 0;
  if (Cpuid(1, 0)[kEcx] & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

bool IsPresent(const Feature& feature) {
  static const uint32_t saved = SavedState();
  return (Cpuid(feature.leaf, feature.subleaf)[feature.where] & feature.bits) &&
         (saved & feature.saved_state) == feature.saved_state;
}
#else
bool IsPresent(const Feature&) { return false; }
#endif

bool IsListed(const Feature& feature, const std::string& names) {
  return (" " + names + " ").find(" " + std::string(feature.name) + " ") != std::string::npos;
}

class RequirementModule final : public ffi::ModuleObj {
 public:
  explicit RequirementModule(std::string names) : names_(std::move(names)) {
    for (const Feature& feature : kFeatures) {
      if (IsListed(feature, names_) && !IsPresent(feature)) {
        missing_.append(missing_.empty() ? "" : ", ").append(feature.name);
      }
    }
  }

  const char* kind() const final { return "relax_blas_cpu_features"; }

  int GetPropertyMask() const final {
    return ffi::Module::kBinarySerializable | ffi::Module::kRunnable;
  }

  ffi::String InspectSource(const ffi::String&) const final { return names_; }

  ffi::Bytes SaveToBytes() const final { return names_; }

  // A library that was never exported is never loaded, so check when a VM looks up its builtins.
  ffi::Optional<ffi::Function> GetFunction(const ffi::String& name) final {
    if (std::string_view(name.data(), name.size()).rfind("vm.builtin.", 0) == 0) Check();
    return std::nullopt;
  }

  void Check() const {
    if (missing_.empty()) return;
    TVM_FFI_THROW(RuntimeError) << "the model was compiled for a CPU with " << missing_
                                << ", which this one lacks; compile it again on this machine, or "
                                   "with the target llvm";
  }

 private:
  const std::string names_;
  std::string missing_;
};

// None if every CPU of the family can run the library.
ffi::Optional<ffi::Module> Create(const std::string& names) {
  for (const Feature& feature : kFeatures) {
    if (IsListed(feature, names)) return ffi::Module(ffi::make_object<RequirementModule>(names));
  }
  return std::nullopt;
}

ffi::Module Load(const ffi::Bytes& payload) {
  auto module = ffi::make_object<RequirementModule>(std::string(payload));
  module->Check();
  return ffi::Module(module);
}

}  // namespace cpu_features
}  // namespace

TVM_FFI_STATIC_INIT_BLOCK() {
  tvm::ffi::reflection::GlobalDef()
      .def("relax_blas.require_cpu_features", cpu_features::Create)
      .def("ffi.Module.load_from_bytes.relax_blas_cpu_features", cpu_features::Load);
}

}  // namespace relax_blas
