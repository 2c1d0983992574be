// Products with the lanes along the sum, for a weight that is not packed, or too narrow to fill the matrix tile.
#pragma once

#include "cpu/matmul.h"

namespace pyrep::PYREP_ISA {

constexpr int kHeld = 3, kStreamed = 4;

// A stretch of the sum, and where it begins in each factor's rows.
struct Run {
  int64_t held, streamed, size;
};

// Calls write(h, s, product) for up to kHeld rows of `held` against each of `streamed`.
template <int kCount = kHeld, class Acc, class T, class Write>
PYREP_INLINE void dot_tile(const Rows<Acc> held, int64_t count, const T* const (&streamed)[kStreamed], const Run* runs,
                           const Run* end, Write write) {
  if constexpr (kCount > 1)
    if (count < kCount) return dot_tile<kCount - 1>(held, count, streamed, runs, end, write);
  Vec<Acc> sums[kCount][kStreamed] = {};
  for (; runs < end; ++runs)
    for_each_vector<Acc>(0, runs->size, [&, run = *runs](int64_t k, auto lanes) PYREP_ALWAYS {
      Vec<Acc> left[kCount];
#pragma GCC unroll 3
      for (int h = 0; h < kCount; ++h) left[h] = load(held[h] + run.held + k, lanes);
#pragma GCC unroll 4
      for (int s = 0; s < kStreamed; ++s) {
        const Vec<Acc> right = load(streamed[s] + run.streamed + k, lanes);
#pragma GCC unroll 3
        for (int h = 0; h < kCount; ++h) sums[h][s] += left[h] * right;
      }
    });
#pragma GCC unroll 3
  for (int h = 0; h < kCount; ++h)
#pragma GCC unroll 4
    for (int s = 0; s < kStreamed; ++s) write(h, s, sum_lanes<Acc>(sums[h][s]));
}

// Whether `multiply_by_dots` should beat the matrix tile, on a sum of `runs` stretches of `size` terms.
// Where it saves packing the weight, `rows` is how many would share that cost.
template <class Acc>
bool dots_pay(int64_t width, int64_t runs, int64_t size, int64_t rows = 0) {
  // In tenths of a cycle for a row. A tile that is one vector wide waits for its loads.
  const int64_t vectors = ceil_div(width, kLanes<Acc>), ragged = size % kLanes<Acc> != 0;
  const int64_t tile = runs * size * (5 * vectors + 2 * (vectors % kTileVectors == 1));
  const int64_t packing = rows ? 5 * runs * size * width / round_up(rows, kStreamed) : 0;
  return 6 * larger(width, 2) * (runs * (ceil_div(size, kLanes<Acc>) + ragged) + 8) < tile + packing;
}

// y[r] = start[r] + weight x_row(r), for `count` rows
template <class Acc, class XRow>
__attribute__((noinline)) static void multiply_by_dots(XRow x_row, int64_t count, const Rows<Acc> weight,
                                                       const Run* runs, const Run* end, const Panels<Acc> start,
                                                       const Rows<Acc> y, int64_t width) {
  constexpr int64_t kCachedTerms = 2048 / sizeof(Acc);
  for (int64_t row = 0; row < count; ++row)
    for (int64_t i = 0; i < width; i += kLanes<Acc>)
      store(y[row] + i, start.data ? load(start.at(row, i)) : Vec<Acc>{});
  for (const Run* next = runs; runs < end; runs = next) {
    for (int64_t terms = 0; next < end && terms < kCachedTerms; ++next) terms += next->size;
    for (int64_t column = 0, columns; column < width; column += columns) {
      columns = width - column == kHeld + 1 ? 2 : smaller(kHeld, width - column);  // one alone would wait for its sums
      for (int64_t row = 0; row < count; row += kStreamed) {
        const Acc* rows[kStreamed];
        for (int s = 0; s < kStreamed; ++s) rows[s] = x_row(smaller(row + s, count - 1));
        dot_tile(weight.from(column), columns, rows, runs, next, [&](int h, int s, Acc product) PYREP_ALWAYS {
          if (row + s < count) y[row + s][column + h] += product;
        });
      }
    }
  }
}

}  // namespace pyrep::PYREP_ISA
