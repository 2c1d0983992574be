// The matrix product again, for a left factor with many zeros, as ReLUs leave activations and gradients.
//
// One row at a time, each value that is not zero adds a long run of the right factor. That takes a load for every
// multiply-add, so the right factor is taken in blocks that fit the first cache.
#pragma once

#include "cpu/matmul.h"
#include "cpu/parallel.h"

namespace pyrep::PYREP_ISA {

class SparseProduct {
  using V = Vec<float>;
  static constexpr int kWidth = kLanes<float>, kMostVectors = 12, kMostMasks = 2048;
  static constexpr int kMostDepth = kVectorBytes > 32 ? 32 : 64;  // so a block is at most 24 KiB
  // With AVX2 it breaks even at 0.7. Other sets have shallower blocks or fewer loads, so they get a wide margin.
  static constexpr double kMostDensity = kVectorBytes == 32 ? 0.62 : 0.33;

 public:
  static constexpr int kFewestColumns = 7 * kWidth + 1;  // fewer sums wait for each other

  // Judges by a fixed sample of value(row, column). A wrong guess only costs time.
  template <class Value>
  static bool is_sparse(int64_t rows, int64_t columns, Value value) {
    if (rows < 24 || columns < 24) return false;
    constexpr uint32_t kSamples = 128;
    int filled = 0;
    for (uint32_t i = 0; i < kSamples; ++i)
      filled += value(i * rows / kSamples, uint64_t{i * 0x9e3779b9} * columns >> 32) != 0;
    return filled <= kMostDensity * kSamples;
  }

  static bool pays(const Product<float>& p) {
    const auto value = [&](int64_t row, int64_t k) { return p.a.data[row * p.a.row_step + k * p.a.depth_step]; };
    return p.columns >= kFewestColumns && is_sparse(p.rows, p.depth, value);
  }

  // The left factor must be `Rows`, as they are or transposed.
  static void multiply(const Product<float>& p) {
    if (round_up(p.rows, kWidth) * ceil_div(p.depth, kMostDepth) <= kMostMasks) return SparseProduct(p).multiply_runs();
    Product<float> first = p, second = p;
    if (p.rows > p.depth) {
      second.rows -= first.rows = round_up(p.rows / 2, kWidth);
      second.a.data += first.rows * p.a.row_step;
      second.c = p.c.from(first.rows, 0);
      second.start = p.start.from(first.rows, 0);
    } else {
      second.depth -= first.depth = round_up(p.depth / 2, kWidth);
      second.a.data += first.depth * p.a.depth_step;
      second.b = p.b.from(first.depth, 0);
      second.start = p.c;
    }
    multiply(first);
    multiply(second);
  }

 private:
  explicit SparseProduct(const Product<float>& p)
      : p_(p),
        blocks_(ceil_div(p.depth, kMostDepth)),
        depth_(round_up(ceil_div(p.depth, blocks_), kWidth)),
        mask_step_(round_up(p.rows, kWidth)) {
    for (int64_t block = 0; block < blocks_; ++block) {
      uint64_t* masks = masks_ + block * mask_step_;
      const float* a = p.a.data + block * depth_ * p.a.depth_step;
      p.a.depth_step == 1 ? mark_rows(a, depth_of(block), masks) : mark_columns(a, depth_of(block), masks);
    }
  }

  int depth_of(int64_t block) const { return int(smaller(depth_, p_.depth - block * depth_)); }
  static uint64_t all(int depth) { return ~uint64_t{0} >> (64 - depth); }

  void mark_rows(const float* a, int depth, uint64_t* masks) const {
    const Words bits = (Words{} + 1) << Words(lane_indices(float{}));
    for (int64_t row = 0; row < p_.rows; ++row, a += p_.a.row_step) {
      uint64_t mask = 0;
      for (int half = 0; half < depth; half += 32) {
        Words found{};
        for (int k = half; k < smaller(depth, half + 32); k += kWidth)
          found |= Words(load(a + k) != 0) & bits << (k - half);
        mask |= uint64_t{sum_lanes<uint32_t>(found)} << half;
      }
      masks[row] = mask & all(depth);
    }
  }

  void mark_columns(const float* a, int depth, uint64_t* masks) const {
    for (int64_t row = 0; row < p_.rows; row += kWidth) {
      Words found[2] = {};
      for (int half = 0; half < 2; ++half)
        for (int k = int(smaller(depth, 32 * half + 32)) - 1; k >= 32 * half; --k)
          found[half] = 2 * found[half] - Words(load(a + k * p_.a.depth_step + row) != 0);  // true is -1
      for (int lane = 0; lane < kWidth; ++lane) masks[row + lane] = uint64_t{found[1][lane]} << 32 | found[0][lane];
    }
  }

  // Runs are whole panels, and about equal in length.
  void multiply_runs() const {
    const int64_t panels = ceil_div(p_.columns, kPanelWidth<float>), vectors = ceil_div(p_.columns, kWidth);
    const int runs = int(ceil_div(vectors, kMostVectors));
    for (int run = 0; run < runs; ++run) {
      const int64_t first = part_start(panels, run, runs) * kTileVectors;
      const int64_t end = smaller(vectors, part_start(panels, run + 1, runs) * kTileVectors);
      multiply_run<kMostVectors>(first * kWidth, end - first);
    }
  }

  template <int kVectors>
  void multiply_run(int64_t column, int64_t vectors) const {
    if constexpr (kVectors > 1)
      if (vectors < kVectors) return multiply_run<kVectors - 1>(column, vectors);
    for (int64_t block = 0; block < blocks_; ++block) multiply_block<kVectors>(column, block);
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
    const int depth = depth_of(block);
    const Panels<float> b = p_.b, c = p_.c, start = block ? c : p_.start;
    // Copied, so that one pointer reaches a whole run.
    V right[kMostDepth][kVectors], poison[kVectors] = {};
    for (int k = 0; k < depth; ++k)
      along<kVectors>(b, block * depth_ + k, column, [&](int v, float* at) PYREP_ALWAYS {
        right[k][v] = load(at);
        poison[v] += 0 * right[k][v];
      });
    // Zero times infinity or NaN is NaN, so a block with either skips nothing.
    V found = only(poison[kVectors - 1], int(smaller(kWidth, p_.columns - column - (kVectors - 1) * kWidth)));
    for (int v = 0; v < kVectors - 1; ++v) found += poison[v];
    const uint64_t forced = sum_lanes<float>(found) == 0 ? 0 : all(depth), *masks = masks_ + block * mask_step_;

    const int64_t rows = p_.rows, row_step = p_.a.row_step, depth_step = p_.a.depth_step;
    const float* a = p_.a.data + block * depth_ * depth_step;
    for (int64_t row = 0; row < rows; ++row, a += row_step) {
      V sums[kVectors] = {};
      for (uint64_t mask = masks[row] | forced; mask; mask &= mask - 1) {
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

  const Product<float> p_;
  const int64_t blocks_, depth_, mask_step_;
  uint64_t masks_[kMostMasks];  // a bit for each value that is not zero: by block, then by row
};

template <bool kPaired, class Acc>
static void multiply_skipping_zeros(const Product<Acc>& p) {
  if constexpr (!kPaired && sizeof(Acc) == sizeof(float))
    if (SparseProduct::pays(p)) return SparseProduct::multiply(p);
  multiply<kPaired>(p);
}

}  // namespace pyrep::PYREP_ISA
