// Wrappers of PTX instructions. The emulator in tests/host_cuda defines the same names and checks for races
// and bank conflicts, so kernels must access shared memory only through these functions.
#pragma once

#ifndef SUBLAYERS_HOST_EMULATION

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "fragments.h"
#include "params.h"

namespace sublayers {

SUBLAYERS_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SUBLAYERS_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

SUBLAYERS_DEVICE float fast_rsqrt(float x) { return rsqrtf(x); }

SUBLAYERS_DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Stops the compiler from rematerializing a global address at each use.
template <typename Value>
SUBLAYERS_DEVICE Value* make_opaque(Value* global) {
  asm("" : "+l"(global));
  return global;
}

SUBLAYERS_DEVICE void sync_block() { __syncthreads(); }

SUBLAYERS_DEVICE void sync_warp() { __syncwarp(); }

template <typename Value>
SUBLAYERS_DEVICE Value shuffle(Value value, int source_lane) {
  return __shfl_sync(~0u, value, source_lane);
}

template <typename Value>
SUBLAYERS_DEVICE Value shuffle_xor(Value value, int lane_mask) {
  return __shfl_xor_sync(~0u, value, lane_mask);
}

SUBLAYERS_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }

SUBLAYERS_DEVICE void atomic_add(float* global, float value) { atomicAdd(global, value); }

// The block's shared memory, which `launch<Storage>` has provided.
template <typename Storage>
SUBLAYERS_DEVICE Storage& get_shared_storage() {
  extern __shared__ __align__(128) char bytes[];
  asm volatile("// shared bytes: %0" ::"n"(sizeof(Storage)));  // read by benchmarks/machine_code.py
  return *reinterpret_cast<Storage*>(bytes);
}

template <typename Value>
SUBLAYERS_DEVICE Value load_shared(const void* smem) {
  return *static_cast<const Value*>(smem);
}

template <typename Value>
SUBLAYERS_DEVICE void store_shared(void* smem, Value value) {
  *static_cast<Value*>(smem) = value;
}

SUBLAYERS_DEVICE uint32_t get_shared_address(const void* smem) {
  return uint32_t(__cvta_generic_to_shared(smem));
}

// Copies `src_size` bytes asynchronously and zero-fills up to kBytes. Both addresses are kBytes-aligned.
template <int kBytes>
SUBLAYERS_DEVICE void cp_async(void* smem, const void* global, int src_size) {
  static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(get_shared_address(smem)),
                 "l"(global), "r"(src_size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(get_shared_address(smem)), "l"(global),
                 "n"(kBytes), "r"(src_size)
                 : "memory");
  }
}

// Commits this thread's outstanding copies as one group.
SUBLAYERS_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's kPending latest groups. Other threads see them after a barrier.
template <int kPending>
SUBLAYERS_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit values: lanes 8i to 8i + 7 supply the row addresses of `pairs[i]`.
template <bool kTransposed>
SUBLAYERS_DEVICE FragmentA ldmatrix(const void* shared_row) {
  FragmentA f;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                 : "r"(get_shared_address(shared_row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
                 : "r"(get_shared_address(shared_row))
                 : "memory");
  }
  return f;
}

#define SUBLAYERS_MMA(TYPE)                                                                           \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
               : "+f"(c.values[0]), "+f"(c.values[1]), "+f"(c.values[2]), "+f"(c.values[3])           \
               : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b.pairs[0]), \
                 "r"(b.pairs[1]))

// c += a b
template <typename T>
SUBLAYERS_DEVICE void mma(Accumulator& c, const FragmentA& a, const FragmentB& b) {
  if constexpr (std::is_same_v<T, __half>) {
    SUBLAYERS_MMA("f16");
  } else {
    static_assert(std::is_same_v<T, __nv_bfloat16>);
    SUBLAYERS_MMA("bf16");
  }
}

#undef SUBLAYERS_MMA

}  // namespace sublayers

#endif
