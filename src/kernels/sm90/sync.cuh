// Hopper's barriers, fences and clusters.
//
// CUTLASS has the same in headers that read all its numeric types, which would take a third of a
// kernel's time to compile.
#pragma once

#include <cstdint>

namespace relax_blas::sm90 {

__device__ inline uint32_t SharedAddress(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// An mbarrier. A phase ends when its arrivals, and the bytes that those expect, have all come.
class Barrier {
 public:
  __device__ void Init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  // Waits for the end of the phase with this parity. A try suspends the warp for up to 10 ms.
  __device__ void Wait(uint32_t parity) const {
    asm volatile(
        "{\n .reg .pred done;\n RETRY:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, %2;\n"
        "@done bra END;\n bra RETRY;\n END:\n }" ::"r"(address()),
        "r"(parity), "r"(10'000'000));
  }

  __device__ void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()));
  }

  // Arrives at this barrier's twin in another block of the cluster.
  __device__ void ArriveIn(uint32_t rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank));
  }

  __device__ void ArriveAndExpect(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes));
  }

  // Arrives once this thread's cp.async copies have landed. `Init` must count that arrival.
  __device__ void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()));
  }

  __device__ uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// Named barriers, numbered from 0 to 7. They are the hardware's upper eight.
__device__ inline void SyncNamed(uint32_t threads, uint32_t number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number + 8), "r"(threads));
}

__device__ inline void ArriveNamed(uint32_t threads, uint32_t number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number + 8), "r"(threads));
}

// Orders this thread's writes to shared memory before TMA's and wgmma's accesses.
__device__ inline void FenceAsyncProxy() { asm volatile("fence.proxy.async.shared::cta;"); }

// Makes `Barrier::Init` visible to the cluster.
__device__ inline void FenceBarrierInit() { asm volatile("fence.mbarrier_init.release.cluster;"); }

__device__ inline void ClusterArrive() { asm volatile("barrier.cluster.arrive.aligned;"); }

// It orders no memory access.
__device__ inline void ClusterArriveRelaxed() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;");
}

__device__ inline void ClusterWait() { asm volatile("barrier.cluster.wait.aligned;"); }

__device__ inline uint32_t RankInCluster() {
  uint32_t rank;
  asm volatile("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same place in the shared memory of another block of the cluster.
__device__ inline uint32_t AddressIn(uint32_t address, uint32_t rank) {
  asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(address), "r"(rank));
  return address;
}

// True in one thread of the warp, all of which must call it.
__device__ inline uint32_t ElectOne() {
  uint32_t is_elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mov.u32 %0, 1; }"
               : "+r"(is_elected));
  return is_elected;
}

// A warpgroup gives up registers, so that another can take them.
template <uint32_t kRegisters>
__device__ void ShrinkRegisters() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <uint32_t kRegisters>
__device__ void GrowRegisters() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace relax_blas::sm90
