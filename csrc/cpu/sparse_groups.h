// The matrix product for a left factor whose rows share their zeros, as like inputs leave the same ReLUs off.
//
// Rows that are not all zero form groups the size of a tile. A group keeps the terms that any of its rows needs, and
// runs through them at the full rate of the dense tile.
#pragma once

#include "cpu/nonzeros.h"

namespace pyrep::PYREP_ISA {

template <bool kPaired>
class GroupProduct {
  using V = Vec<float>;
  static constexpr int kMostGroups = 128;

  struct Term {
    float left[kTileRows];
    int64_t right;  // from the start of a panel
  };

  struct Group {
    int rows[kTileRows];  // the last one repeats past `count`
    int count, terms;
  };

 public:
  static constexpr int kMostTerms = 3072;

  static bool fits(const Product<float>& p) { return p.rows <= kMostGroups * kTileRows && p.depth <= kMostTerms; }

  GroupProduct(const Product<float>& p, const Nonzeros<kPaired>& nonzeros) : p_(p), nonzeros_(nonzeros) {
    int filled = 0;
    for (int row = 0; row < p.rows; ++row) {
      const int64_t count = nonzeros.count_in(row);
      if (!count) continue;
      values += count;
      Group& group = groups_[filled / kTileRows];
      group.count = filled++ % kTileRows + 1;
      for (int r = group.count - 1; r < kTileRows; ++r) group.rows[r] = row;
    }
    end_ = groups_ + ceil_div(filled, kTileRows);
    for (Group* group = groups_; group < end_; ++group) {
      group->terms = 0;
      for (int64_t block = 0; block < nonzeros.blocks; ++block)
        group->terms += __builtin_popcountll(mask_of(*group, block));
      kept += kTileRows * group->terms;
    }
  }

  void multiply() const {
    if (p_.start.data != p_.c.data || p_.start.row_step != p_.c.row_step) start_empty_rows();
    Term terms[kMostTerms];
    for (const Group *first = groups_, *end = first; first < end_; first = end) {
      for (Term* next = terms; end < end_ && end->terms <= terms + kMostTerms - next; ++end) next = pack(*end, next);
      for (int64_t column = 0; column < p_.columns; column += kPanelWidth<float>)
        multiply_panel<kTileVectors>(first, end, terms, column);
    }
  }

  // How many of the left factor's values are not zero, and how many the groups keep.
  int64_t values = 0, kept = 0;

 private:
  uint64_t mask_of(const Group& group, int64_t block) const {
    uint64_t mask = 0;
    for (int row : group.rows) mask |= nonzeros_.masks_of(block)[row];
    return mask;
  }

  void start_empty_rows() const {
    for (int64_t row = 0; row < p_.rows; ++row)
      if (!nonzeros_.count_in(row))
        for (int64_t column = 0; column < p_.columns; column += kLanes<float>)
          store(p_.c.at(row, column), p_.start.data ? load(p_.start.at(row, column)) : V{});
  }

  __attribute__((noinline)) Term* pack(const Group& group, Term* term) const {
    const int64_t a_step = p_.a.depth_step, b_step = p_.b.row_step;
    const float* a[kTileRows];
    for (int r = 0; r < kTileRows; ++r) a[r] = p_.a.data + group.rows[r] * p_.a.row_step;
    for (int64_t block = 0, first = 0; block < nonzeros_.blocks; ++block, first += nonzeros_.block_step)
      for (uint64_t mask = mask_of(group, block); mask; mask &= mask - 1, ++term) {
        const int64_t k = first + __builtin_ctzll(mask);
        for (int r = 0; r < kTileRows; ++r) term->left[r] = a[r][k * a_step];
        term->right = k * b_step;
      }
    return term;
  }

  template <int kVectors>
  __attribute__((noinline)) void multiply_panel(const Group* group, const Group* end, const Term* term,
                                                int64_t column) const {
    if constexpr (kVectors > 1)
      if (p_.columns - column <= (kVectors - 1) * kLanes<float>)
        return multiply_panel<kVectors - 1>(group, end, term, column);
    const float *const panel = p_.b.at(0, column), *const start = p_.start.data ? p_.start.at(0, column) : nullptr;
    float* const c = p_.c.at(0, column);
    const int64_t start_step = p_.start.row_step, c_step = p_.c.row_step;
    const uintptr_t ahead = p_.b.panel_step * sizeof(float);
    for (; group < end; ++group) {
      for (int row : group->rows)
        for (int v = 0; v < kVectors; ++v) __builtin_prefetch(c + row * c_step + v * kLanes<float>, 1);
      V sums[kTileRows][kVectors] = {};
#pragma GCC unroll 2
      for (const Term* last = term + group->terms; term < last; ++term) {
        const float* b = panel + term->right;
        // The next panel will need the same rows, and they come from far away.
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(b) + ahead), 0, 2);
        add_term<kPaired>(sums, b, [&](int r) PYREP_ALWAYS { return term->left[r]; });
      }
#pragma GCC unroll 6
      for (int r = 0; r < kTileRows; ++r)
        if (const int64_t row = group->rows[r]; r < group->count)
          store_sums<float>(sums[r], start ? start + row * start_step : nullptr, c + row * c_step);
    }
  }

  const Product<float>& p_;
  const Nonzeros<kPaired>& nonzeros_;
  Group groups_[kMostGroups], *end_;
};

}  // namespace pyrep::PYREP_ISA
