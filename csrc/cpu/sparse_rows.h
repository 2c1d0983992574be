// The matrix product for a left factor whose zeros are scattered.
//
// One row at a time, each value that is not zero adds a long run of the right factor. That takes a load for every
// multiply-add, so the right factor is taken in blocks of at most 24 KiB, which fit the first cache.
#pragma once

#include "cpu/nonzeros.h"
#include "cpu/parallel.h"

namespace pyrep::PYREP_ISA {

class RowProduct {
  using V = Vec<float>;
  static constexpr int kWidth = kLanes<float>, kMostVectors = 12;

 public:
  static constexpr int kFewestColumns = 7 * kWidth + 1;  // fewer sums wait for each other

  RowProduct(const Product<float>& p, const Nonzeros<false>& nonzeros) : p_(p), nonzeros_(nonzeros) {}

  // Runs are whole panels, and about equal in length.
  void multiply() const {
    const int64_t panels = ceil_div(p_.columns, kPanelWidth<float>), vectors = ceil_div(p_.columns, kWidth);
    const int runs = int(ceil_div(vectors, kMostVectors));
    for (int run = 0; run < runs; ++run) {
      const int64_t first = part_start(panels, run, runs) * kTileVectors;
      const int64_t end = smaller(vectors, part_start(panels, run + 1, runs) * kTileVectors);
      multiply_run<kMostVectors>(first * kWidth, end - first);
    }
  }

 private:
  template <int kVectors>
  void multiply_run(int64_t column, int64_t vectors) const {
    if constexpr (kVectors > 1)
      if (vectors < kVectors) return multiply_run<kVectors - 1>(column, vectors);
    for (int64_t block = 0; block < nonzeros_.blocks; ++block) multiply_block<kVectors>(column, block);
  }

  // Calls body(v, where vector v of the run lies).
  template <int kVectors, class Body>
  PYREP_ALWAYS static void along(const Panels<float>& panels, int64_t row, int64_t column, Body body) {
    float* at = panels.at(row, column);
#pragma GCC unroll 12
    for (int v = 0; v < kVectors; ++v) body(v, at + v / kTileVectors * panels.panel_step + v % kTileVectors * kWidth);
  }

  template <int kVectors>
  __attribute__((noinline)) void multiply_block(int64_t column, int64_t block) const {
    const int64_t first = block * nonzeros_.block_step, depth = nonzeros_.depth_of(block);
    const Panels<float> b = p_.b, c = p_.c, start = block ? c : p_.start;
    // Copied, so that one pointer reaches a whole run.
    V right[Nonzeros<false>::kMostDepth][kVectors];
    for (int k = 0; k < depth; ++k)
      along<kVectors>(b, first + k, column, [&](int v, float* at) PYREP_ALWAYS { right[k][v] = load(at); });

    const uint64_t* masks = nonzeros_.masks_of(block);
    const int64_t rows = p_.rows, row_step = p_.a.row_step, depth_step = p_.a.depth_step;
    const float* a = p_.a.data + first * depth_step;
    for (int64_t row = 0; row < rows; ++row, a += row_step) {
      V sums[kVectors] = {};
      for (uint64_t mask = masks[row]; mask; mask &= mask - 1) {
        const int64_t k = __builtin_ctzll(mask);
        const V left = splat(a[k * depth_step]), *run = right[k];
        asm("" : "+r"(run));  // or each load gets an index, which Intel's cores split into two operations
#pragma GCC unroll 12
        for (int v = 0; v < kVectors; ++v) sums[v] += left * run[v];
      }
      if (start.data) along<kVectors>(start, row, column, [&](int v, float* at) PYREP_ALWAYS { sums[v] += load(at); });
      along<kVectors>(c, row, column, [&](int v, float* at) PYREP_ALWAYS { store(at, sums[v]); });
    }
  }

  const Product<float>& p_;
  const Nonzeros<false>& nonzeros_;
};

}  // namespace pyrep::PYREP_ISA
