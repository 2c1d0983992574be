// Threads take tiles of queries, and count as the distances go by.
#include "cpu/distances.h"

namespace pyrep::PYREP_ISA {
namespace {

template <class Acc>
void count_tile(const CountCloser& op, const QueryTile<Acc>& tile) {
  const int64_t width = tile.all.width;
  // The same arithmetic as for the keys, so that a key equal to the match ties with it.
  Vec<Acc> bars[kQueryRows] = {};
  const Acc* matches[kQueryRows];
  for (int r = 0; r < kQueryRows; ++r)
    matches[r] = static_cast<const Acc*>(op.matches) + (tile.first + smaller(r, tile.count - 1)) * width;
  for (int64_t k = 0; k < width; ++k)
#pragma GCC unroll 4
    for (int r = 0; r < kQueryRows; ++r) bars[r] = add_square(bars[r], splat(tile.rows[r][k] - matches[r][k]));
  decltype(lane_indices(Acc{})) closer[kQueryRows] = {}, tied[kQueryRows] = {};
  tile.for_each_distance(0, tile.all.key_count, [&](int r, int64_t, Vec<Acc> distance, int lanes) PYREP_ALWAYS {
    distance = lane_indices(Acc{}) < lanes ? distance : splat(Acc(__builtin_nan("")));
    closer[r] -= distance < bars[r];  // true is -1
    tied[r] -= distance == bars[r];
  });
  for (int r = 0; r < tile.count; ++r) {
    int64_t* counts = op.counts + 2 * (tile.first + r);
    counts[0] = counts[1] = 0;
    for (int lane = 0; lane < kLanes<Acc>; ++lane) {
      counts[0] += closer[r][lane];
      counts[1] += tied[r][lane];
    }
  }
}

}  // namespace

void count_closer(const CountCloser& op, const Launch& launch) {
  for_each_query_tile(op.distances, launch, [&](const auto& tile) { count_tile(op, tile); });
}

}  // namespace pyrep::PYREP_ISA
