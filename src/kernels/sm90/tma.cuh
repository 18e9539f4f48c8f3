// TMA's copies of one box between global and shared memory, which one thread issues.
//
// Coordinates run outwards from the axis of unit stride, as in tensor_map.h.
#pragma once

#include <cuda.h>

#include "kernels/sm90/sync.cuh"

namespace relax_blas::sm90 {

// The policies that `createpolicy` would give.
enum class CacheHint : uint64_t {
  kNormal = 0x1000000000000000,
  kEvictFirst = 0x12F0000000000000,
};

__device__ inline void PrefetchMap(const CUtensorMap* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

#define RELAX_BLAS_LOAD(rank) \
  "cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"

// A load's bytes count toward the barrier `full`.
__device__ inline void TmaLoad(const CUtensorMap* map, Barrier& full, CacheHint hint, void* to,
                               int x, int y, int z) {
  asm volatile(RELAX_BLAS_LOAD("3d") ".L2::cache_hint [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(
                   SharedAddress(to)),
               "l"(map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "l"(uint64_t(hint))
               : "memory");
}

__device__ inline void TmaLoad(const CUtensorMap* map, Barrier& full, CacheHint hint, void* to,
                               int x, int y, int z, int w) {
  asm volatile(
      RELAX_BLAS_LOAD("4d") ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(
          SharedAddress(to)),
      "l"(map), "r"(full.address()), "r"(x), "r"(y), "r"(z), "r"(w), "l"(uint64_t(hint))
      : "memory");
}

// Into the same place, and toward the same barrier, in both blocks of a cluster.
__device__ inline void TmaLoadForPair(const CUtensorMap* map, Barrier& full, CacheHint hint,
                                      void* to, int x, int y, int z) {
  asm volatile(
      RELAX_BLAS_LOAD("3d") ".multicast::cluster.L2::cache_hint"
      " [%0], [%1, {%4, %5, %6}], [%2], %3, %7;" ::"r"(SharedAddress(to)),
      "l"(map), "r"(full.address()), "h"(uint16_t{0b11}), "r"(x), "r"(y), "r"(z),
      "l"(uint64_t(hint))
      : "memory");
}

#undef RELAX_BLAS_LOAD

// Into L2.
__device__ inline void TmaPrefetch(const CUtensorMap* map, int x, int y, int z) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(map), "r"(x),
               "r"(y), "r"(z)
               : "memory");
}

__device__ inline void TmaStore(const CUtensorMap* map, const void* from, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(map),
      "r"(SharedAddress(from)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

__device__ inline void CommitStores() { asm volatile("cp.async.bulk.commit_group;"); }

// Until all but so many groups of stores have read their shared memory.
template <int kPendingGroups>
__device__ void AwaitStores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPendingGroups) : "memory");
}

}  // namespace relax_blas::sm90
