// A small correct kernel, with one selectable bug of each kind that the emulator must report.
#include <cstdio>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "common/tile.cuh"

extern "C" const char* pop_bank_report();

namespace sublayers {

using Tile = SharedTile<__half, 16, 64>;

struct Params {
  std::string_view bug;
  const __half* source;
  float* out;
};

void kernel(Params p) {
  Tile& tile = get_shared_storage<Tile>();
  const int lane = get_lane_idx();
  cp_async_tile<64>(tile, p.source + (p.bug == "misaligned copy"), 64, 16, 64);
  cp_async_commit();
  if (p.bug != "missing wait") cp_async_wait<0>();
  if (p.bug == "divergent barrier" && get_warp_idx() == 1) return;
  if (p.bug != "missing barrier") sync_block();
  if (p.bug == "divergent warp" && lane == 5) return;

  Accumulator c = {};
  const FragmentA a =
      p.bug == "no swizzle" ? ldmatrix<false>(tile.values + lane % 16 * 64) : load_a(tile, 0, 0);
  mma<__half>(c, a, load_b(tile, 0, 16).halves[0]);
  if (p.bug != "early overwrite") sync_block();
  store_accumulator(tile, 0, 8 * get_warp_idx(), c);
  if (p.bug != "missing warp barrier") sync_warp();
  __half* neighbours = tile.at(lane / 4, 8 * get_warp_idx() + (lane + 1) % 4 * 2);
  if (p.bug == "shared overrun") neighbours += 16 * 64;
  if (p.bug == "direct access") *neighbours = __half(0.f);
  p.out[threadIdx.x + (p.bug == "global overrun")] = load_shared<__half>(neighbours);
  if (p.bug == "misaligned load") p.out[0] = reinterpret_cast<const Pack<float, 4>*>(p.out + 1)->values[0];
  sync_block();
  if (p.bug == "unfinished copy") cp_async_tile<64>(tile, p.source, 64, 16, 64);
}

}  // namespace sublayers

int main(int, char** arguments) try {
  const std::vector<__half> source(17 * 64, __half(0.5f));
  std::vector<float> out(64);
  sublayers::launch<sublayers::Tile>(sublayers::kernel, 1, 64, {}, {arguments[1], source.data(), out.data()});
  std::printf("%g\n%s", out[63], pop_bank_report());
} catch (const std::runtime_error& error) {
  std::fputs(error.what(), stderr);
  return 1;
}
