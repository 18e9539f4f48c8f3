// The problem that every attention kernel solves, and the arguments from which the host makes it.
//
// relax_blas/descriptions/attention.py defines the operation. `C` is the `Config` that
// relax_blas/backends/generated/attention/generator.py writes.
#pragma once

#include <type_traits>

#include "kernels/abi/arguments.h"
#include "kernels/math/elements.h"

namespace relax_blas::attention {

constexpr char kKernelName[] = "relax_blas_attention";
constexpr char kTooLarge[] = "a length or a count of heads is beyond what the kernel can index";
// The kernels index with `int`, and need headroom for sums of two indices.
constexpr int64_t kMaxIndex = 1 << 30;

enum Axis { kSequence, kHead, kRow, kColumn };
// What happens to a masked-out score: it is -inf, has `fill` added, or is replaced by `fill`.
enum class MaskMode { kExclude, kAddFill, kReplace };
// Which rows of the output are zero where a plain softmax would give NaN.
enum class ZeroRows { kNone, kFullyMasked, kAnyNaN };

// An absent tensor is all zeros. A broadcast axis has a stride of zero.
struct Tensor {
  char* data;
  int64_t strides[4];  // In bytes.
  int element_bytes;

  void operator=(const abi::Tensor& x) {
    data = x.data, element_bytes = x.element_bytes;
    for (int axis = 0; axis < x.strides.count; ++axis) {
      strides[axis] = x.strides[axis] * element_bytes;
    }
  }

#ifdef __CUDACC__
  __device__ char* At(int sequence, int head, int row, int column = 0) const {
    return data + sequence * strides[kSequence] + head * strides[kHead] + row * strides[kRow] +
           column * strides[kColumn];
  }
  // Whether it is the same for every head and query of a sequence, as a key padding mask is.
  __device__ bool IsPerKey() const { return !strides[kHead] && !strides[kRow]; }
#endif
};

// A tensor that a bias reads, with the `BiasStrides` of descriptions/attention.py in bytes.
struct BiasTensor {
  const char* data;
  int64_t inner[4], outer[4], entry_stride;

  void operator=(const abi::Tensor& x) {
    data = x.data, entry_stride = x.strides[8] * x.element_bytes;
    for (int axis = 0; axis < 4; ++axis) {
      inner[axis] = x.strides[axis] * x.element_bytes;
      outer[axis] = x.strides[4 + axis] * x.element_bytes;
    }
  }
};

// The stride from one key to the next, in elements.
enum class Step { kZero, kOne, kAny };

// What is compiled in about a `BiasTensor`.
struct BiasSlot {
  Element element;  // kU8 is a boolean, and kI32 an index into the next tensor.
  Step step;
  bool has_outer_step;
  int table_length;  // Zero unless it is gathered.
  bool is_dense_table;
};

// True means "attend to", or "mask out" if it is `inverted`.
struct BoolMask {
  Tensor values;
  bool inverted;
};

// An inclusive bound on a key's position: the query's position plus `offset`. A causal mask is an
// upper bound, and a sliding window adds a lower one. Absent positions are the indices.
struct Bound {
  Tensor query_positions, key_positions;
  int64_t offset;
  bool is_upper;
};

// What a quantization of the output reads: the one element of `tensor`, or without it `constant`.
struct Scalar {
  Tensor tensor;
  float constant;
};

// The tensors and the mask of relax_blas/descriptions/paged_attention.py.
struct PagedCache {
  Tensor slots, page_table, query_starts, lengths, slopes;
  int64_t pages;
  int window, chunk;  // kMaxIndex and zero if there is none.
  bool causal;
};

// The bytes of one key and its value.
template <typename C>
constexpr int kCachedBytes = (C::kHeadDim + C::kHeadDimV) * SizeOf(C::kCache);

// A partial result of output.cuh, padded to 16 bytes.
template <typename C>
constexpr int kPartialFloats = C::kHeadDimV + 4;

template <typename C>
struct Problem {
  int sequences, heads, queries, keys;
  int group;  // Query heads for each KV head.
  float scale, softcap, fill;
  Tensor query, key, value, output, sinks;
  // C++ has no arrays of length zero.
  BiasTensor biases[C::kBiasTensors + !C::kBiasTensors];
  BoolMask bool_masks[C::kBoolMasks + !C::kBoolMasks];
  Bound bounds[C::kBounds + !C::kBounds];
  Scalar scalars[C::kScalars + !C::kScalars];
  std::conditional_t<C::kPaged, PagedCache, char> cache;

#ifdef __CUDACC__
  // These need `C::kPaged`. What they read is clamped, so that bad indices cause no fault.
  __device__ int SlotOf(int token) const { return ReadInteger(cache.slots, token); }
  __device__ int StartOf(int sequence) const {
    return max(min(ReadInteger(cache.query_starts, sequence), queries), 0);
  }
  __device__ int LengthOf(int sequence) const {
    return max(min(ReadInteger(cache.lengths, sequence), keys), 0);
  }
  __device__ int PageOf(int sequence, unsigned key) const {
    return ReadInteger(cache.page_table, sequence, key / C::kPageSize);
  }
  // Among the rows of all pages and KV heads.
  __device__ int64_t RowOf(unsigned page, int kv_head, unsigned key) const {
    const unsigned own = min(page, unsigned(cache.pages - 1)) * (heads / C::kGroup) + kv_head;
    return own * C::kPageSize + key % C::kPageSize;
  }

 private:
  __device__ static int ReadInteger(const Tensor& x, int row, int column = 0) {
    return *reinterpret_cast<const int*>(x.At(row, column, 0));
  }
#endif
};

// The generator fills `problem`, except for the fields that `MakeProblem` derives from the others.
template <typename C>
struct Arguments {
  int64_t sequences, heads, queries, keys, group;
  abi::Sizes offset_terms[C::kBounds + !C::kBounds];
  Problem<C> problem;
};

// Returns false if a size is too large.
template <typename C>
bool MakeProblem(const Arguments<C>& a, Problem<C>& problem) {
  problem = a.problem;
  problem.sequences = a.sequences, problem.heads = a.heads, problem.group = a.group;
  problem.queries = a.queries, problem.keys = a.keys;
  for (int i = 0; i < C::kBounds; ++i) {
    for (int64_t term : a.offset_terms[i]) problem.bounds[i].offset += term;
  }
  return a.sequences * a.heads < kMaxIndex && a.queries * a.group < kMaxIndex && a.keys < kMaxIndex;
}

}  // namespace relax_blas::attention
