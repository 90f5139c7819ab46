// Shared memory that records the last read and write of each 2 bytes, and so detects every data race in a
// block, in any thread order. A cp.async completes only at its wait.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <vector>

#include "emulator.h"

namespace emulator {

namespace {

constexpr size_t kCapacity = 1 << 20;
constexpr int kMultiple = -1;

// Barriers advance a clock. An access is ordered before this thread's next if a barrier has come between.
uint64_t now = 1, block_sync_time, warp_sync_times[32];

struct Access {
  uint64_t time = 0;
  int warp, thread;  // either may be kMultiple

  bool is_ordered_before(int other_thread) const {
    if (time < block_sync_time) return true;
    return warp == int(threadIdx.x / kLanes) &&
           (time < warp_sync_times[warp] || (thread == other_thread && thread != kMultiple));
  }
};

struct History {
  Access write, read;
  bool in_flight = false;
};

struct Copy {
  size_t offset;
  int bytes;
  char value[16];
};

char* const base =
    static_cast<char*>(mmap(nullptr, kCapacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
std::vector<char> memory;
std::vector<History> histories;
std::vector<std::deque<std::vector<Copy>>> groups;  // of each thread; the last is still open

// Returns the offset of a valid access. Otherwise reports an error and returns -1.
ptrdiff_t get_offset(const void* shared, int bytes, Site site) {
  const size_t offset = uintptr_t(shared) - uintptr_t(base);
  if (offset >= memory.size() || offset + bytes > memory.size()) {
    report_error("out-of-bounds shared memory access", site);
  } else if (bytes < 2 || offset % bytes) {
    report_error("misaligned or one-byte shared memory access", site);
  } else {
    return offset;
  }
  return -1;
}

void check_access(size_t offset, int bytes, int thread, bool is_write, Site site) {
  const int warp = threadIdx.x / kLanes;
  for (size_t i = offset / 2; i < (offset + bytes) / 2; ++i) {
    History& history = histories[i];
    if (history.in_flight) return report_error("access to a pending cp.async's destination", site);
    if (!history.write.is_ordered_before(thread))
      return report_error("data race with an earlier write", site);
    const bool read_is_ordered = history.read.is_ordered_before(thread);
    if (is_write && !read_is_ordered) return report_error("data race with an earlier read", site);
    if (is_write) {
      history.write = {now, warp, thread};
    } else if (read_is_ordered) {
      history.read = {now, warp, thread};
    } else {
      history.read = {now, history.read.warp == warp ? warp : kMultiple, kMultiple};
    }
  }
}

void set_in_flight(const Copy& copy, bool in_flight) {
  for (int i = 0; i < copy.bytes; i += 2) histories[(copy.offset + i) / 2].in_flight = in_flight;
}

}  // namespace

void* get_shared_base(size_t bytes, Site site) {
  if (bytes > memory.size())
    report_error("the launch provides less shared memory than the kernel uses", site);
  return base;
}

void read_shared(void* value, const void* shared, int bytes, Site site) {
  const ptrdiff_t offset = get_offset(shared, bytes, site);
  if (offset < 0) return;
  check_access(offset, bytes, threadIdx.x, false, site);
  record_access(offset, bytes, site);
  std::memcpy(value, &memory[offset], bytes);
}

void write_shared(void* shared, const void* value, int bytes, Site site) {
  const ptrdiff_t offset = get_offset(shared, bytes, site);
  if (offset < 0) return;
  check_access(offset, bytes, threadIdx.x, true, site);
  record_access(offset, bytes, site);
  std::memcpy(&memory[offset], value, bytes);
}

void read_matrix(uint16_t (&values)[8][8], const void* const (&rows)[8], Site site) {
  size_t offsets[8];
  for (int i = 0; i < 8; ++i) {
    const ptrdiff_t offset = get_offset(rows[i], 16, site);
    if (offset < 0) return;
    check_access(offsets[i] = offset, 16, kMultiple, false, site);
    std::memcpy(values[i], &memory[offset], 16);
  }
  record_phase(offsets, 8, 16, site);
}

void start_copy(void* shared, const void* value, int bytes, Site site) {
  const ptrdiff_t offset = get_offset(shared, bytes, site);
  if (offset < 0) return;
  check_access(offset, bytes, threadIdx.x, true, site);
  record_access(offset, bytes, site);
  Copy& copy = groups[threadIdx.x].back().emplace_back(size_t(offset), bytes);
  std::memcpy(copy.value, value, bytes);
  set_in_flight(copy, true);
}

void cp_async_commit() { groups[threadIdx.x].emplace_back(); }

void complete_copies(int pending_groups) {
  if (is_mutation_enabled("no wait")) return;
  for (auto& queue = groups[threadIdx.x]; queue.size() > size_t(pending_groups) + 1; queue.pop_front()) {
    for (const Copy& copy : queue.front()) {
      set_in_flight(copy, false);
      check_access(copy.offset, copy.bytes, threadIdx.x, true, Site::current());
      std::memcpy(&memory[copy.offset], copy.value, copy.bytes);
    }
  }
}

void begin_block(size_t bytes) {
  memory.assign(bytes, char(0xFF));  // NaN in every float type
  histories.assign(bytes / 2, {});
  groups.resize(bytes ? blockDim.x : 0);
  for (auto& queue : groups) queue.assign(1, {});
  record_block_sync();
}

// On a GPU, a pending copy could overwrite the next block's shared memory.
void end_block() {
  if (std::ranges::any_of(histories, &History::in_flight))
    report_error("cp.async still in flight at the end of the block", Site::current());
}

void record_warp_sync() { warp_sync_times[threadIdx.x / kLanes] = ++now; }

void record_block_sync() { block_sync_time = ++now; }

}  // namespace emulator
