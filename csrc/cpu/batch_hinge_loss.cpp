// Threads take tiles of queries, and sweep the keys a block at a time. Backward finds a block's
// distances again, turns them into forces, and sums those along each dimension.
#include "cpu/distances.h"

namespace pyrep::PYREP_ISA {
namespace {

constexpr int64_t kKeyBlock = 1024;

// Zeroes the lanes that hold no key, and that of the query's own sample.
template <class V>
PYREP_INLINE V others_only(V value, int64_t own_lane, int lanes) {
  if (own_lane >= 0 && own_lane < lanes) value = lane_indices(value[0]) == int(own_lane) ? V{} : value;
  return only(value, lanes);
}

// As the tile's own, but with lanes along the dimensions if there are no panels.
template <class Acc, class Visit>
PYREP_INLINE void for_each_distance(const BatchHingeLoss& op, const QueryTile<Acc>& tile, int64_t begin, int64_t end,
                                    Visit visit) {
  if (tile.all.keys) return tile.for_each_distance(begin, end, visit);
  for (int64_t first = begin; first < end; first += kLanes<Acc>) {
    const int count = int(smaller(kLanes<Acc>, end - first));
    Vec<Acc> distances[kQueryRows] = {};
    for (int lane = 0; lane < count; ++lane) {
      const Acc* key = static_cast<const Acc*>(op.key_rows) + (first + lane) * tile.all.width;
      Vec<Acc> sums[kQueryRows] = {};
      for_each_vector<Acc>(0, tile.all.width, [&](int64_t k, auto lanes) PYREP_ALWAYS {
        for (int r = 0; r < kQueryRows; ++r)
          sums[r] = add_square(sums[r], load(tile.rows[r] + k, lanes) - load(key + k, lanes));
      });
      for (int r = 0; r < kQueryRows; ++r) distances[r][lane] = sum_lanes<Acc>(sums[r]);
    }
    for (int r = 0; r < kQueryRows; ++r) visit(r, first, distances[r], count);
  }
}

template <class Acc>
void forward_tile(const BatchHingeLoss& op, const QueryTile<Acc>& tile) {
  double totals[kQueryRows] = {};
  for (int64_t begin = 0; begin < tile.all.key_count; begin += kKeyBlock) {
    Vec<Acc> sums[kQueryRows] = {};
    const int64_t end = smaller(begin + kKeyBlock, tile.all.key_count);
    for_each_distance(op, tile, begin, end, [&](int r, int64_t key, Vec<Acc> distance, int lanes) PYREP_ALWAYS {
      sums[r] += others_only(hinge(batch_hinge_slack<Acc>(op, distance)), tile.first + r - key, lanes);
    });
    for (int r = 0; r < kQueryRows; ++r) totals[r] += sum_lanes<Acc>(sums[r]);
  }
  for (int r = 0; r < tile.count; ++r) static_cast<Acc*>(op.sums)[tile.first + r] = Acc(totals[r]);
}

template <class Acc>
using Forces = Vec<Acc>[kKeyBlock / kLanes<Acc>][kQueryRows];

// Lanes hold keys, so each dimension ends in a sum across lanes.
template <class Acc>
void add_forces_by_key(const QueryTile<Acc>& tile, const Forces<Acc>& forces, int64_t begin, int64_t end, Acc* out) {
  for (int64_t k = 0, width = tile.all.width; k < width; ++k) {
    Vec<Acc> sums[kQueryRows] = {};
    for (int64_t key = begin; key < end; key += kLanes<Acc>) {
      const auto keys = load(tile.keys_from(key) + k * kKeyPanel);
      for (int r = 0; r < kQueryRows; ++r) sums[r] += forces[(key - begin) / kLanes<Acc>][r] * (tile.rows[r][k] - keys);
    }
    for (int r = 0; r < tile.count; ++r) out[r * width + k] += sum_lanes<Acc>(sums[r]);
  }
}

// Lanes hold dimensions, which suits a few long keys.
template <class Acc>
void add_forces_by_dimension(const BatchHingeLoss& op, const QueryTile<Acc>& tile, const Forces<Acc>& forces,
                             int64_t begin, int64_t end, Acc* out) {
  const int64_t width = tile.all.width;
  const Acc* keys = static_cast<const Acc*>(op.key_rows) + begin * width;
  for_each_vector<Acc>(0, width, [&](int64_t k, auto lanes) PYREP_ALWAYS {
    Vec<Acc> queries[kQueryRows], sums[kQueryRows] = {};
    for (int r = 0; r < kQueryRows; ++r) queries[r] = load(tile.rows[r] + k, lanes);
    for (uint64_t i = 0, count = end - begin; i < count; ++i) {
      const auto key = load(keys + i * width + k, lanes);
      for (int r = 0; r < kQueryRows; ++r) sums[r] += forces[i / kLanes<Acc>][r][i % kLanes<Acc>] * (queries[r] - key);
    }
    for (int r = 0; r < tile.count; ++r) store(out + r * width + k, load(out + r * width + k, lanes) + sums[r], lanes);
  });
}

template <class Acc>
void backward_tile(const BatchHingeLoss& op, const QueryTile<Acc>& tile) {
  const int64_t width = tile.all.width;
  const Acc* grads = static_cast<const Acc*>(op.sums_grad);
  Acc* out = static_cast<Acc*>(op.queries_grad) + tile.first * width;
  for (int64_t i = 0; i < tile.count * width; ++i) out[i] = 0;
  for (int64_t begin = 0; begin < tile.all.key_count; begin += kKeyBlock) {
    const int64_t end = smaller(begin + kKeyBlock, tile.all.key_count);
    Forces<Acc> forces;
    for_each_distance(op, tile, begin, end, [&](int r, int64_t key, Vec<Acc> distance, int lanes) PYREP_ALWAYS {
      const auto grad = op.swapped ? load(grads + key, lanes) : splat(grads[tile.first + smaller(r, tile.count - 1)]);
      forces[(key - begin) / kLanes<Acc>][r] =
          others_only(batch_hinge_force<Acc>(op, distance, grad), tile.first + r - key, lanes);
    });
    if (!tile.all.keys || width > end - begin) add_forces_by_dimension(op, tile, forces, begin, end, out);
    else add_forces_by_key(tile, forces, begin, end, out);
  }
}

}  // namespace

void batch_hinge_loss_forward(const BatchHingeLoss& op, const Launch& launch) {
  for_each_query_tile(op.distances, launch, [&](const auto& tile) { forward_tile(op, tile); });
}

void batch_hinge_loss_backward(const BatchHingeLoss& op, const Launch& launch) {
  for_each_query_tile(op.distances, launch, [&](const auto& tile) { backward_tile(op, tile); });
}

}  // namespace pyrep::PYREP_ISA
