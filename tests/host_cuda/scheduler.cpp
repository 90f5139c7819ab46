// Runs a block's threads as fibers. Each warp runs as far ahead of the next as the barriers allow, and every
// second block runs its threads in reverse order.
#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

#include "emulator.h"

Index threadIdx, blockIdx, blockDim, gridDim;

extern "C" void __asan_unpoison_memory_region(const void*, size_t);

namespace emulator {

namespace {

constexpr size_t kStackBytes = 256 * 1024;

enum class State { kNew, kReady, kAtWarp, kAtBlock, kDone };

// Unlike swapcontext, the builtins make no system call; they must not share a function with each other.
using JumpBuffer = void* [5];

struct Fiber {
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  JumpBuffer resume;
  State state;
  Site site;
  void* operands;
};

std::vector<Fiber> fibers;
JumpBuffer scheduler;
const std::function<void()>* current_kernel;
std::string first_error;

[[gnu::noinline]] void jump(JumpBuffer target) { __builtin_longjmp(target, 1); }

[[gnu::noinline]] void suspend(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  if (!__builtin_setjmp(self.resume)) jump(scheduler);
}

[[gnu::noinline]] void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = fiber.stack.get(), .ss_size = kStackBytes};
  makecontext(
      &context,
      +[] {
        (*current_kernel)();
        suspend(State::kDone);
      },
      0);
  setcontext(&context);
}

[[gnu::noinline]] void resume(Fiber& fiber) {
  if (!__builtin_setjmp(scheduler)) fiber.state == State::kNew ? start(fiber) : jump(fiber.resume);
}

bool is_same_site(Site a, Site b) { return a.line() == b.line() && a.column() == b.column(); }

// Releases `count` threads if they all wait at the same site, and returns whether it did.
bool try_release(int first, int count, State state) {
  for (int i = first; i < first + count; ++i) {
    if (fibers[i].state != state || !is_same_site(fibers[i].site, fibers[first].site)) return false;
  }
  for (int i = first; i < first + count; ++i) fibers[i].state = State::kReady;
  return true;
}

void (*warp_combine)(void* const*, Site);

void run_warp(int first, bool is_reversed) {
  while (first_error.empty()) {
    for (int i = 0; i < kLanes; ++i) {
      threadIdx.x = first + (is_reversed ? kLanes - 1 - i : i);
      resume(fibers[threadIdx.x]);
    }
    count_conflicts();
    if (!try_release(first, kLanes, State::kAtWarp)) return;
    void* lanes[kLanes];
    for (int i = 0; i < kLanes; ++i) lanes[i] = fibers[first + i].operands;
    warp_combine(lanes, fibers[first].site);
  }
}

void run_block(int num_threads, bool is_reversed) {
  for (int i = 0; i < num_threads; ++i) fibers[i].state = State::kNew;
  while (first_error.empty()) {
    for (int i = 0; i < num_threads; i += kLanes)
      run_warp(is_reversed ? num_threads - kLanes - i : i, is_reversed);
    if (try_release(0, num_threads, State::kAtBlock)) {
      if (!is_mutation_enabled("no barrier")) record_block_sync();
      continue;
    }
    for (threadIdx.x = 0; threadIdx.x < unsigned(num_threads); ++threadIdx.x) {
      const Fiber& fiber = fibers[threadIdx.x];
      if (fiber.state != State::kDone)
        report_error("not all threads reach this barrier or warp instruction", fiber.site);
    }
    return;
  }
}

}  // namespace

void run_grid(const std::function<void()>& kernel, int64_t num_blocks, int num_threads, size_t shared_bytes) {
  if (num_blocks < 1 || num_blocks > INT32_MAX || num_threads < kLanes || num_threads > 1024 ||
      num_threads % kLanes) {
    throw std::invalid_argument("invalid launch: " + std::to_string(num_blocks) + " blocks of " +
                                std::to_string(num_threads));
  }
  if (fibers.size() < size_t(num_threads)) fibers.resize(num_threads);
  current_kernel = &kernel;
  gridDim.x = num_blocks;
  blockDim.x = num_threads;
  first_error.clear();
  static bool is_reversed = false;
  for (blockIdx.x = 0; blockIdx.x < num_blocks && first_error.empty(); ++blockIdx.x) {
    begin_block(shared_bytes);
    run_block(num_threads, is_reversed = !is_reversed);
    end_block();
  }
  if (first_error.empty()) return;
  for (Fiber& fiber : fibers) __asan_unpoison_memory_region(fiber.stack.get(), kStackBytes);
  throw std::runtime_error(first_error);
}

void report_error(const std::string& message, Site site) {
  if (!first_error.empty()) return;
  first_error = message + " (" + site.file_name() + ":" + std::to_string(site.line()) + ", block " +
                std::to_string(blockIdx.x) + ", thread " + std::to_string(threadIdx.x) + ")";
}

void wait_for_block(Site site) {
  fibers[threadIdx.x].site = site;
  suspend(State::kAtBlock);
}

void wait_for_warp(void* operands, void (*combine)(void* const*, Site), Site site) {
  fibers[threadIdx.x].site = site;
  fibers[threadIdx.x].operands = operands;
  warp_combine = combine;
  suspend(State::kAtWarp);
}

// Lets a test disable a kernel's barriers or cp.async waits without recompiling it.
bool is_mutation_enabled(const char* name) {
  const char* selected = std::getenv("SUBLAYERS_TEST_MUTATION");
  return selected && std::strcmp(selected, name) == 0;
}

}  // namespace emulator
