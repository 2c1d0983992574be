// Work is cut into parts by size and thread count alone, so every repeat gives the same bits.
#pragma once

#include "cpu/vec.h"

namespace pyrep::PYREP_ISA {

// Streaming fewer elements than this takes less time than waking a thread.
constexpr int64_t kElementsPerThread = 16384;

PYREP_INLINE int part_count(const Launch& launch, int64_t items, double work, double work_per_part) {
  const double worthwhile = work / work_per_part;
  const int64_t parts = worthwhile < launch.threads ? int64_t(worthwhile) : launch.threads;
  return int(larger(1, smaller(parts, items)));
}

PYREP_INLINE int64_t part_start(int64_t items, int part, int parts) {
  return items / parts * part + smaller(part, items % parts);
}

template <class Body>
static void for_each_part(int parts, Body body) {
  if (parts == 1) return body(0);
  // The team keeps torch's size even for fewer parts: OpenMP ends the threads that a team omits.
#pragma omp parallel for schedule(static, 1)
  for (int part = 0; part < parts; ++part) body(part);
}

// Calls body(begin, end) on runs of items that cost `elements` each.
template <class Body>
static void parallel_runs(const Launch& launch, int64_t items, int64_t elements, Body body) {
  const int parts = part_count(launch, items, double(items) * (elements + 8), kElementsPerThread);
  for_each_part(parts, [&](int part) { body(part_start(items, part, parts), part_start(items, part + 1, parts)); });
}

// Whole vectors are quicker to store, so a row of a run may spill into those that the same thread writes next.
template <class T>
PYREP_INLINE int64_t row_reach(int64_t width, int64_t rows_left) {
  return smaller(round_up(width, kLanes<T>), rows_left * width);
}

}  // namespace pyrep::PYREP_ISA
