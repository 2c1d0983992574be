// Distances from a few queries to a few vectors of keys at a time, held in registers. They come
// from explicit differences, so that equal keys tie exactly and nothing cancels.
#pragma once

#include "cpu/parallel.h"

namespace pyrep::PYREP_ISA {

constexpr int kQueryRows = 4;

// sum + gap^2, rounded the same way wherever it is used. Left to itself, the compiler fuses only some.
template <class V>
PYREP_INLINE V add_square(V sum, V gap) {
#if defined(__AVX512F__)
  if constexpr (sizeof gap[0] == 4) return _mm512_fmadd_ps(gap, gap, sum);
  else return _mm512_fmadd_pd(gap, gap, sum);
#elif defined(__AVX2__)
  if constexpr (sizeof gap[0] == 4) return _mm256_fmadd_ps(gap, gap, sum);
  else return _mm256_fmadd_pd(gap, gap, sum);
#elif defined(__aarch64__)
  if constexpr (sizeof gap[0] == 4) return vfmaq_f32(sum, gap, gap);
  else return vfmaq_f64(sum, gap, gap);
#else
  return sum + gap * gap;
#endif
}

template <class Acc>
struct QueryTile {
  const Distances& all;
  int64_t first;
  int count;
  const Acc* rows[kQueryRows];  // the last one repeats past `count`

  QueryTile(const Distances& distances, int64_t tile)
      : all(distances), first(tile * kQueryRows), count(int(smaller(kQueryRows, distances.query_count - first))) {
    for (int r = 0; r < kQueryRows; ++r)
      rows[r] = static_cast<const Acc*>(all.queries) + (first + smaller(r, count - 1)) * all.width;
  }

  const Acc* keys_from(int64_t key) const { return static_cast<const Acc*>(all.keys) + key_start(all.width, key); }

  // Calls visit(row, first key, distances, lanes that hold a key) for the keys in [begin, end).
  template <class Visit>
  PYREP_ALWAYS void for_each_distance(int64_t begin, int64_t end, Visit visit) const {
    for (int64_t key = begin; key < end; key += kTileVectors * kLanes<Acc>) {
      const Acc* keys = keys_from(key);
      Vec<Acc> sums[kQueryRows][kTileVectors] = {};
      for (int64_t k = 0; k < all.width; ++k)
#pragma GCC unroll 4
        for (int r = 0; r < kQueryRows; ++r)
#pragma GCC unroll 4
          for (int v = 0; v < kTileVectors; ++v) {
            sums[r][v] = add_square(sums[r][v], rows[r][k] - load(keys + k * kKeyPanel + v * kLanes<Acc>));
          }
#pragma GCC unroll 4
      for (int r = 0; r < kQueryRows; ++r)
#pragma GCC unroll 4
        for (int v = 0; v < kTileVectors; ++v) {
          const int64_t at = key + v * kLanes<Acc>;
          if (at < end) visit(r, at, sums[r][v], int(smaller(kLanes<Acc>, end - at)));
        }
    }
  }
};

// Calls body(tile) for every tile of queries, across threads.
template <class Body>
static void for_each_query_tile(const Distances& all, const Launch& launch, Body body) {
  parallel_runs(launch, ceil_div(all.query_count, kQueryRows), all.key_count * all.width,
                [&](int64_t begin, int64_t end) {
                  for (int64_t tile = begin; tile < end; ++tile) {
                    if (all.dtype == DType::f64) body(QueryTile<double>(all, tile));
                    else body(QueryTile<float>(all, tile));
                  }
                });
}

}  // namespace pyrep::PYREP_ISA
