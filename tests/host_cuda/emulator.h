// Emulates a GPU with one SM on the CPU: blocks run one at a time, with a fiber for each thread.
//
// This part is compiled without the sanitizers, so it never accesses global memory: intrinsics.h does.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <source_location>
#include <string>

#include "common/fragments.h"

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

using Site = std::source_location;
constexpr int kLanes = 32;

// scheduler.cpp

// Throws the first error that the launch reports.
void run_grid(const std::function<void()>& kernel, int64_t num_blocks, int num_threads, size_t shared_bytes);
void report_error(const std::string& message, Site site);
void wait_for_block(Site site);
// Waits for the whole warp, then calls `combine` once with the `operands` of every lane.
void wait_for_warp(void* operands, void (*combine)(void* const* lanes, Site site), Site site);
bool is_mutation_enabled(const char* name);

// shared_memory.cpp

// The addresses cannot be dereferenced, so no access can bypass the checks.
void* get_shared_base(size_t bytes, Site site);
void read_shared(void* value, const void* shared, int bytes, Site site);
void write_shared(void* shared, const void* value, int bytes, Site site);
void read_matrix(uint16_t (&values)[8][8], const void* const (&rows)[8], Site site);
void start_copy(void* shared, const void* value, int bytes, Site site);
void cp_async_commit();
void complete_copies(int pending_groups);
void begin_block(size_t bytes);
void end_block();
void record_warp_sync();
void record_block_sync();

// banks.cpp

void record_access(size_t offset, int bytes, Site site);
void record_phase(const size_t* offsets, int count, int bytes, Site site);
// Counts the bank conflicts of the current warp's accesses since its last warp instruction.
void count_conflicts();

// tensor_core.cpp

sublayers::FragmentA ldmatrix(const void* row, bool is_transposed, Site site);
void mma(sublayers::Accumulator& c, const sublayers::FragmentA& a, const sublayers::FragmentB& b,
         bool is_bf16, Site site);

}  // namespace emulator
