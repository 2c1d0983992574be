// Chooses how to multiply a left factor that may have many zeros, as ReLUs leave activations and gradients.
#pragma once

#include "cpu/sparse_groups.h"
#include "cpu/sparse_rows.h"

namespace pyrep::PYREP_ISA {

constexpr double kMostDensity = 0.7;
constexpr int64_t kFewestSparse = 24;

// Judges by a fixed sample of value(row, column). A wrong guess only costs time.
template <class Value>
bool is_sparse(int64_t rows, int64_t columns, Value value, double most_density = kMostDensity) {
  if (rows < kFewestSparse || columns < kFewestSparse) return false;
  constexpr uint32_t kSamples = 128;
  int filled = 0;
  for (uint32_t i = 0; i < kSamples; ++i)
    filled += value(i * rows / kSamples, uint64_t{i * 0x9e3779b9} * columns >> 32) != 0;
  return filled <= most_density * kSamples;
}

template <bool kPaired = false, class Acc>
bool all_finite(const Rows<Acc>& rows, int64_t count, int64_t columns) {
  Words found{};
  for (int64_t row = 0; row < count; ++row)
    for_each_vector<Acc>(0, columns, [&](int64_t i, auto lanes) PYREP_ALWAYS {
      const Vec<Acc> values = only(load(rows[row] + i), lanes);
      found |= Words(values - values != 0);
      if constexpr (kPaired) found |= Words((Words(values) & 0x7f80) == 0x7f80);
    });
  return !sum_lanes<uint32_t>(found);
}

// Costs are in values of the left factor, at the dense product's rate. The groups' is an estimate, and the rows' was
// timed with AVX2 and AVX-512. All sets but AVX2 have shallower blocks or fewer loads, which slow rows.
template <bool kPaired>
__attribute__((noinline)) static void multiply_by_cheapest(const Product<float>& p) {
  const Nonzeros<kPaired> nonzeros(p);
  const GroupProduct<kPaired> groups(p, nonzeros);
  const double dense = double(p.rows) * p.depth;
  const double by_groups = groups.kept * (1.05 + 2.0 * kPanelWidth<float> / p.columns);
  if constexpr (!kPaired) {
    const double by_rows = (0.17 * dense + 1.2 * groups.values) * (kVectorBytes == 32 ? 1 : 1.75);
    if (by_rows < by_groups && by_rows < dense) return RowProduct(p, nonzeros).multiply();
  }
  by_groups < dense ? groups.multiply() : multiply<kPaired>(p);
}

template <bool kPaired>
static void multiply_in_pieces(const Product<float>& p) {
  if (Nonzeros<kPaired>::fits(p) && GroupProduct<kPaired>::fits(p)) return multiply_by_cheapest<kPaired>(p);
  Product<float> first = p, second = p;
  if (p.rows > p.depth) {
    second.rows -= first.rows = round_up(p.rows / 2, kLanes<float>);
    second.a.data += first.rows * p.a.row_step;
    second.c = p.c.from(first.rows, 0);
    second.start = p.start.from(first.rows, 0);
  } else {
    second.depth -= first.depth = round_up(p.depth / 2, kLanes<float>);
    second.a.data += first.depth * p.a.depth_step;
    second.b = p.b.from(first.depth, 0);
    second.start = p.c;
  }
  multiply_in_pieces<kPaired>(first);
  multiply_in_pieces<kPaired>(second);
}

template <class Acc>
constexpr bool kSkipsZeros = sizeof(Acc) == sizeof(float);

// Zero times infinity or NaN is NaN, so nothing is skipped unless `right_is_finite()`.
template <bool kPaired, class Acc, class Check>
static void multiply_skipping_zeros(const Product<Acc>& p, Check right_is_finite) {
  if constexpr (kSkipsZeros<Acc>) {
    const auto value = [&](int64_t row, int64_t k) { return p.a.data[row * p.a.row_step + k * p.a.depth_step]; };
    if (p.columns >= RowProduct::kFewestColumns && is_sparse(p.rows, p.depth, value) && right_is_finite())
      return multiply_in_pieces<kPaired>(p);
  }
  multiply<kPaired>(p);
}

}  // namespace pyrep::PYREP_ISA
