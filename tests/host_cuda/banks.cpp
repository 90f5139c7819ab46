// Counts the ideal and the actual number of shared-memory wavefronts for each source line of a kernel.
#include <algorithm>
#include <map>
#include <tuple>
#include <vector>

#include "emulator.h"

namespace emulator {

namespace {

struct Access {
  Site site;
  size_t offset;
  int bytes;
};

struct Wavefronts {
  uint64_t ideal = 0, actual = 0;
};

using Line = std::tuple<const char*, const char*, unsigned, unsigned>;

Line get_line(Site site) { return {site.file_name(), site.function_name(), site.line(), site.column()}; }

std::vector<Access> accesses[kLanes];
bool has_accesses = false;
std::map<Line, Wavefronts> wavefronts;

}  // namespace

void record_access(size_t offset, int bytes, Site site) {
  accesses[threadIdx.x % kLanes].push_back({site, offset, bytes});
  has_accesses = true;
}

void record_phase(const size_t* offsets, int count, int bytes, Site site) {
  size_t words[kLanes];
  int size = 0, words_per_bank[32] = {};
  for (int i = 0; i < count; ++i) {
    for (int byte = 0; byte < bytes; byte += 4) words[size++] = (offsets[i] + byte) / 4;
  }
  std::sort(words, words + size);
  // Lanes that access the same word are served by a broadcast.
  std::for_each(words, std::unique(words, words + size), [&](size_t word) { ++words_per_bank[word % 32]; });
  Wavefronts& line = wavefronts[get_line(site)];
  line.ideal += 1;
  line.actual += *std::max_element(words_per_bank, words_per_bank + 32);
}

void count_conflicts() {
  if (!has_accesses) return;
  has_accesses = false;
  // The lanes' n-th executions of a line form one instruction. A wavefront serves 128 bytes' worth of lanes.
  std::map<std::tuple<Line, int, int>, std::pair<Access, std::vector<size_t>>> phases;
  for (int lane = 0; lane < kLanes; ++lane) {
    std::map<Line, int> execution_counts;
    for (const Access& access : accesses[lane]) {
      const Line line = get_line(access.site);
      auto& [example, offsets] =
          phases[{line, execution_counts[line]++, lane * std::max(access.bytes, 4) / 128}];
      example = access;
      offsets.push_back(access.offset);
    }
    accesses[lane].clear();
  }
  for (const auto& [key, phase] : phases) {
    record_phase(phase.second.data(), phase.second.size(), phase.first.bytes, phase.first.site);
  }
}

// Returns tab-separated "file, line, ideal, actual, function" for each access site since the last call.
extern "C" [[gnu::visibility("default")]] const char* pop_bank_report() {
  static std::string report;
  report.clear();
  for (const auto& [line, counts] : wavefronts) {
    const auto [file, function, number, col] = line;
    report += std::string(file) + "\t" + std::to_string(number) + "\t" + std::to_string(counts.ideal) + "\t" +
              std::to_string(counts.actual) + "\t" + function + "\n";
  }
  wavefronts.clear();
  return report.c_str();
}

}  // namespace emulator
