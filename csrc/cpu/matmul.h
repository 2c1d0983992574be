// The matrix tile: C = start + A B, six rows by a few vectors at a time, in registers.
//
// With kPaired, each 32-bit word of A and B holds two bfloat16 values that are neighbours along
// the summed axis, and one instruction multiplies both. Sums are float either way.
#pragma once

#include "cpu/rows.h"

namespace pyrep::PYREP_ISA {

constexpr int kTileRows = 6;
template <class Acc>
constexpr int64_t kPanelWidth = kTileVectors * kLanes<Acc>;

// A matrix cut into panels of kPanelWidth columns. Plain rows are the case where panels adjoin.
template <class Acc>
struct Panels {
  Acc* data = nullptr;
  int64_t row_step = 0, panel_step = kPanelWidth<Acc>;

  Panels() = default;
  Panels(const Rows<Acc>& rows) : data(rows.data), row_step(rows.step) {}
  // Each panel in one piece, to be streamed.
  Panels(Arena& arena, int64_t rows, int64_t columns)
      : row_step(smaller(kPanelWidth<Acc>, round_up(columns, kLanes<Acc>))), panel_step(rows * row_step) {
    data = arena.take<Acc>(size(columns));
  }

  static Panels repeating(Acc* row) {
    Panels panels;
    panels.data = row;
    return panels;
  }

  int64_t size(int64_t columns) const { return ceil_div(columns, kPanelWidth<Acc>) * panel_step; }
  Acc* at(int64_t row, int64_t column) const {
    return data + row * row_step + column / kPanelWidth<Acc> * panel_step + column % kPanelWidth<Acc>;
  }
  // `column` must begin a panel.
  Panels from(int64_t row, int64_t column) const {
    Panels rest = *this;
    if (data) rest.data = at(row, column);
    return rest;
  }
};

// Where one term of the sum lies in each factor.
struct Step {
  int64_t a, b;
};

// The left factor is read one value at a time, so it may be transposed for free.
template <class Acc>
struct Strided {
  const Acc* data;
  int64_t row_step, depth_step;
  const int64_t* row_offsets = nullptr;  // with kListed, in place of `row_step`
  const Step* steps = nullptr;           // with kListed, in place of both factors' steps along the sum
};

template <class Acc>
struct Product {
  int64_t rows, columns, depth;
  Strided<Acc> a;
  Panels<Acc> b, start, c;  // no start: zero
};

template <bool kPaired, class V>
PYREP_INLINE V multiply_add(V sum, V a, V b) {
#if defined(__AVX512BF16__)
  if constexpr (kPaired) return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
#endif
  return sum + a * b;
}

// sums[r] += left(r) * the vectors at b
template <bool kPaired, class Acc, int kRows, int kVectors, class Left>
PYREP_INLINE void add_term(Vec<Acc> (&sums)[kRows][kVectors], const Acc* b, Left left) {
  Vec<Acc> right[kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) right[v] = load(b + v * kLanes<Acc>);
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    const Vec<Acc> factor = splat(left(r));
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) sums[r][v] = multiply_add<kPaired>(sums[r][v], factor, right[v]);
  }
}

template <class Acc, int kVectors>
PYREP_INLINE void store_sums(const Vec<Acc> (&sums)[kVectors], const Acc* start, Acc* to) {
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v)
    store(to + v * kLanes<Acc>, start ? sums[v] + load(start + v * kLanes<Acc>) : sums[v]);
}

template <bool kPaired, bool kListed, int kRows, int kVectors, class Acc>
__attribute__((noinline)) static void multiply_tiles(const Product<Acc>& p, int64_t column, int64_t first,
                                                     int64_t rows) {
  const int64_t depth = p.depth, a_step = p.a.depth_step, b_step = p.b.row_step;
  const Acc* const panel = p.b.at(0, column);
  const Acc* const start = p.start.data ? p.start.at(0, column) : nullptr;
  const Step* const steps = p.a.steps;
  Acc* const c = p.c.at(0, column);
  const int64_t start_step = p.start.row_step, c_step = p.c.row_step;
  // The next panel comes from far away, so each tile fetches its share ahead of time.
  const bool streamed = p.b.panel_step > kPanelWidth<Acc>;
  const int64_t ahead_step = streamed ? ceil_div(b_step, ceil_div(p.rows, kTileRows)) * sizeof(Acc) : 0;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(panel) + streamed * p.b.panel_step * sizeof(Acc) +
                    first / kTileRows * depth * ahead_step;

  for (int64_t row = first; row < rows; row += kRows) {
    const Acc* a[kRows];
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const int64_t within = smaller(row + r, rows - 1);
      a[r] = p.a.data + (kListed ? p.a.row_offsets[within] : within * p.a.row_step);
      for (int v = 0; v < kVectors; ++v) __builtin_prefetch(c + within * c_step + v * kLanes<Acc>, 1);
    }
    Vec<Acc> sums[kRows][kVectors] = {};
    const Acc* b = panel;
    int64_t k = 0, at = 0;
    const auto add_next_term = [&](auto& to) PYREP_ALWAYS {
      if constexpr (kListed) at = steps[k].a, b = panel + steps[k].b;
      else __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      add_term<kPaired>(to, b, [&](int r) PYREP_ALWAYS { return a[r][at]; });
      ++k, at += a_step, b += b_step, ahead += ahead_step;
    };
    if constexpr (kPaired && kVectors == 1) {  // so few sums would wait for the slow instruction, so there are two sets
      Vec<Acc> odd[kRows][1] = {};
      while (k + 1 < depth) add_next_term(sums), add_next_term(odd);
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) sums[r][0] += odd[r][0];
    }
#pragma GCC unroll 2
    while (k < depth) add_next_term(sums);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      if (row + r >= rows) break;
      store_sums<Acc>(sums[r], start ? start + (row + r) * start_step : nullptr, c + (row + r) * c_step);
    }
  }
}

// Tiles of four rows take what tiles of six would leave over, as of 32 or 64 rows.
template <bool kPaired, bool kListed, int kVectors, class Acc>
PYREP_INLINE void multiply_panel(const Product<Acc>& p, int64_t column) {
  const int64_t rest = p.rows % kTileRows;
  const int64_t tall = rest == 0 || rest == 5 ? p.rows : larger(0, p.rows - rest - (rest <= 2) * kTileRows);
  if (tall) multiply_tiles<kPaired, kListed, kTileRows, kVectors>(p, column, 0, tall);
  if (tall < p.rows) multiply_tiles<kPaired, kListed, 4, kVectors>(p, column, tall, p.rows);
}

template <bool kPaired, class Acc, bool kListed = false>
static void multiply(const Product<Acc>& p) {
  if (p.rows == 0) return;
  for (int64_t column = 0; column < p.columns; column += kPanelWidth<Acc>) {
    const int64_t vectors = ceil_div(p.columns - column, kLanes<Acc>);
    if (vectors >= kTileVectors) multiply_panel<kPaired, kListed, kTileVectors>(p, column);
    else if (vectors == 1) multiply_panel<kPaired, kListed, 1>(p, column);
    else if constexpr (kTileVectors > 2) {
      if (vectors == 2) multiply_panel<kPaired, kListed, 2>(p, column);
      else multiply_panel<kPaired, kListed, 3>(p, column);
    }
  }
}

// Takes lanes from `low` and `high` in turn, starting at lane kFrom of each.
template <int kFrom, class V, int... kLane>
PYREP_INLINE V interleave(V low, V high) {
  constexpr int kCount = sizeof low / sizeof low[0];
  if constexpr (sizeof...(kLane) < kCount) {
    constexpr int kNext = sizeof...(kLane);
    return interleave<kFrom, V, kLane..., kFrom + kNext / 2 + kNext % 2 * kCount>(low, high);
  } else {
#if defined(__clang__)
    return __builtin_shufflevector(low, high, kLane...);
#else
    return __builtin_shuffle(low, high, decltype(lane_indices(low[0])){kLane...});
#endif
  }
}

// log2(lanes) perfect shuffles transpose a square of vectors.
template <class V, int kCount>
PYREP_INLINE void transpose(V (&square)[kCount]) {
#pragma GCC unroll 4
  for (int round = 1; round < kCount; round *= 2) {
    V shuffled[kCount];
#pragma GCC unroll 8
    for (int i = 0; i < kCount / 2; ++i) {
      shuffled[2 * i] = interleave<0>(square[i], square[i + kCount / 2]);
      shuffled[2 * i + 1] = interleave<kCount / 2>(square[i], square[i + kCount / 2]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) square[i] = shuffled[i];
  }
}

// Rounds two vectors to bfloat16, as words of neighbours along the row: (a0 a1) (a2 a3) ... (b0 b1) ...
Vec<float> pair_along(Vec<float> a, Vec<float> b);
// The same across two rows: (a0 b0) (a1 b1) ...
Vec<float> pair_across(Vec<float> a, Vec<float> b);

#if defined(__AVX512BF16__)
inline Vec<float> pair_along(Vec<float> a, Vec<float> b) { return Vec<float>(_mm512_cvtne2ps_pbh(b, a)); }
inline Vec<float> pair_across(Vec<float> a, Vec<float> b) {
  const Words order = Words(lane_indices(float{})) * 0x10001 + (16 << 16);
  return Vec<float>(_mm512_permutexvar_epi16(__m512i(order), __m512i(pair_along(a, b))));
}
#endif

}  // namespace pyrep::PYREP_ISA
