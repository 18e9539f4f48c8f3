// Reduces a row across the CTAs of a cluster, which each hold one split of it. For sm_90.
//
// Every thread calls `ClusterAllReduce` with its CTA's reducer, and gets the whole row's. It must
// call `LeaveCluster` before it exits, since other CTAs may still be reading its shared memory.
#pragma once

#include "kernels/rows/reducers.cuh"

namespace relax_blas::rows {

template <typename Reducer>
__device__ __forceinline__ void ClusterAllReduce(Reducer& reducer, unsigned splits) {
  __shared__ __align__(16) char own[kReducerBytes];
  if (threadIdx.x == 0) *reinterpret_cast<Reducer*>(own) = reducer;
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  const unsigned split = threadIdx.x % kMaxCluster;
  reducer = {};
  if (split < splits) reducer = *static_cast<Reducer*>(__cluster_map_shared_rank(own, split));
  reducer.AllReduce(Team{kMaxCluster, 0});
  asm volatile("barrier.cluster.arrive;" ::: "memory");
}

__device__ __forceinline__ void LeaveCluster() {
  asm volatile("barrier.cluster.wait;" ::: "memory");
}

}  // namespace relax_blas::rows
