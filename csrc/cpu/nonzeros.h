// Where the left factor of a product is not zero, as a bit for each value.
#pragma once

#include "cpu/matmul.h"

namespace pyrep::PYREP_ISA {

// The summed axis is cut into blocks, and each row has one mask for each block.
template <bool kPaired>
class Nonzeros {
  static constexpr int kWidth = kLanes<float>, kMostMasks = 2048;

 public:
  static constexpr int kMostDepth = kVectorBytes > 32 ? 32 : 64;

  static bool fits(const Product<float>& p) {
    return round_up(p.rows, kWidth) * ceil_div(p.depth, kMostDepth) <= kMostMasks;
  }

  // The left factor must be `Rows`, as they are or transposed.
  explicit Nonzeros(const Product<float>& p)
      : blocks(ceil_div(p.depth, kMostDepth)),
        block_step(round_up(ceil_div(p.depth, blocks), kWidth)),
        p_(p),
        mask_step_(round_up(p.rows, kWidth)) {
    for (int64_t block = 0; block < blocks; ++block) {
      uint64_t* masks = masks_ + block * mask_step_;
      const float* a = p.a.data + block * block_step * p.a.depth_step;
      p.a.depth_step == 1 ? mark_rows(a, depth_of(block), masks) : mark_columns(a, depth_of(block), masks);
    }
  }

  int depth_of(int64_t block) const { return int(smaller(block_step, p_.depth - block * block_step)); }
  const uint64_t* masks_of(int64_t block) const { return masks_ + block * mask_step_; }

  int64_t count_in(int64_t row) const {
    int64_t count = 0;
    for (int64_t block = 0; block < blocks; ++block) count += __builtin_popcountll(masks_of(block)[row]);
    return count;
  }

  const int64_t blocks, block_step;

 private:
  // A pair of bfloat16 values counts as zero if both are.
  PYREP_ALWAYS static Vec<float> zero_or_not(const float* a) {
    const Words words = Words(load(a));
    return Vec<float>(kPaired ? (words | words << 16) & 0x7fff0000 : words);
  }

  PYREP_ALWAYS static uint64_t mask_of(Vec<float> values) {
#if defined(__AVX512F__)
    return _mm512_cmpneq_ps_mask(values, Vec<float>{});
#elif defined(__AVX2__)
    return unsigned(_mm256_movemask_ps(Vec<float>(values != 0)));
#else
    return sum_lanes<uint32_t>(Words(values != 0) & (Words{} + 1) << Words(lane_indices(float{})));
#endif
  }

  void mark_rows(const float* a, int depth, uint64_t* masks) const {
    for (int64_t row = 0; row < p_.rows; ++row, a += p_.a.row_step) {
      uint64_t mask = 0;
#pragma GCC unroll 16
      for (int k = 0; k < kMostDepth; k += kWidth)
        if (k < depth) mask |= mask_of(zero_or_not(a + k)) << k;
      masks[row] = mask & ~uint64_t{0} >> (64 - depth);
    }
  }

  void mark_columns(const float* a, int depth, uint64_t* masks) const {
    for (int64_t row = 0; row < p_.rows; row += kWidth) {
      Words found[2] = {};  // a true comparison is -1
      for (int half = 0; half < 2; ++half)
        for (int k = int(smaller(depth, 32 * half + 32)) - 1; k >= 32 * half; --k)
          found[half] = 2 * found[half] - Words(zero_or_not(a + k * p_.a.depth_step + row) != 0);
      for (int lane = 0; lane < kWidth; ++lane) masks[row + lane] = uint64_t{found[1][lane]} << 32 | found[0][lane];
    }
  }

  const Product<float>& p_;
  const int64_t mask_step_;
  uint64_t masks_[kMostMasks];
};

}  // namespace pyrep::PYREP_ISA
