// Defines the functions of csrc/common/ptx.cuh and launch.cuh for g++. Included before each kernel's source.
#pragma once

#define SUBLAYERS_HOST_EMULATION

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "common/params.h"
#include "emulator.h"

#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __forceinline__
#define __forceinline__ inline

namespace sublayers {

using emulator::Site;
using std::max;
using std::min;

inline float flush_to_zero(float x) { return std::fpclassify(x) == FP_SUBNORMAL ? 0.f : x; }

inline float fast_exp2(float x) { return flush_to_zero(std::exp2(x)); }

inline float fast_reciprocal(float x) { return flush_to_zero(1.f / flush_to_zero(x)); }

inline float fast_rsqrt(float x) { return 1.f / std::sqrt(x); }

// A read, so that the sanitizer checks the address.
inline void prefetch_to_l2(const void* global) {
  [[maybe_unused]] volatile char byte = *static_cast<const char*>(global);
}

template <typename Value>
Value* make_opaque(Value* global) {
  return global;
}

inline void sync_block(Site site = Site::current()) { emulator::wait_for_block(site); }

inline void sync_warp(Site site = Site::current()) {
  emulator::wait_for_warp(nullptr, [](void* const*, Site) { emulator::record_warp_sync(); }, site);
}

template <typename Value>
Value shuffle(Value value, int source_lane, Site site = Site::current()) {
  struct Lane {
    Value sent, received;
    unsigned source;
  } self{value, value, unsigned(source_lane) % emulator::kLanes};
  const auto exchange = [](void* const* lanes, Site) {
    for (int i = 0; i < emulator::kLanes; ++i) {
      Lane& lane = *static_cast<Lane*>(lanes[i]);
      lane.received = static_cast<Lane*>(lanes[lane.source])->sent;
    }
  };
  emulator::wait_for_warp(&self, exchange, site);
  return self.received;
}

template <typename Value>
Value shuffle_xor(Value value, int lane_mask, Site site = Site::current()) {
  return shuffle(value, threadIdx.x ^ lane_mask, site);
}

inline uint32_t ballot(bool vote, Site site = Site::current()) {
  uint32_t bits = vote;
  const auto collect = [](void* const* lanes, Site) {
    uint32_t all = 0;
    for (int i = 0; i < emulator::kLanes; ++i) all |= *static_cast<uint32_t*>(lanes[i]) << i;
    for (int i = 0; i < emulator::kLanes; ++i) *static_cast<uint32_t*>(lanes[i]) = all;
  };
  emulator::wait_for_warp(&bits, collect, site);
  return bits;
}

inline void atomic_add(float* global, float value) { *global += value; }

template <typename Storage>
Storage& get_shared_storage(Site site = Site::current()) {
  return *static_cast<Storage*>(emulator::get_shared_base(sizeof(Storage), site));
}

template <typename Value>
Value load_shared(const void* smem, Site site = Site::current()) {
  static_assert(sizeof(Value) == alignof(Value), "Value must be one aligned access");
  Value value{};
  emulator::read_shared(&value, smem, sizeof(Value), site);
  return value;
}

template <typename Value>
void store_shared(void* smem, Value value, Site site = Site::current()) {
  static_assert(sizeof(Value) == alignof(Value), "Value must be one aligned access");
  emulator::write_shared(smem, &value, sizeof(Value), site);
}

template <int kBytes>
void cp_async(void* smem, const void* global, int src_size, Site site = Site::current()) {
  if (uintptr_t(global) % kBytes) return emulator::report_error("cp.async: misaligned global address", site);
  if (src_size < 0 || src_size > kBytes)
    return emulator::report_error("cp.async: src_size is outside [0, kBytes]", site);
  char value[kBytes] = {};
  if (src_size) std::memcpy(value, global, src_size);
  emulator::start_copy(smem, value, kBytes, site);
}

using emulator::cp_async_commit;

template <int kPending>
void cp_async_wait() {
  emulator::complete_copies(kPending);
}

template <bool kTransposed>
FragmentA ldmatrix(const void* shared_row, Site site = Site::current()) {
  return emulator::ldmatrix(shared_row, kTransposed, site);
}

template <typename T>
void mma(Accumulator& c, const FragmentA& a, const FragmentB& b, Site site = Site::current()) {
  emulator::mma(c, a, b, std::is_same_v<T, __nv_bfloat16>, site);
}

template <typename Storage = NoSharedMemory, typename Params>
void launch(void (*kernel)(Params), int64_t num_blocks, int num_threads, LaunchContext,
            const Params& params) {
  emulator::run_grid([&] { kernel(params); }, num_blocks, num_threads, get_shared_bytes<Storage>());
}

template <typename Params>
void check_runnable(void (*)(Params), int) {}

}  // namespace sublayers
