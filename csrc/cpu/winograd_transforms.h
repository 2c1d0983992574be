// Minimal filtering (Lavin and Gray, 2016): 36 products give 4 x 4 outputs of a 3 x 3 kernel, or 5 x 5
// of a 2 x 2 one, in place of 144 or 100. Gradients go through the same three transforms, transposed.
#pragma once

#include "cpu/vec.h"

namespace pyrep::PYREP_ISA {

template <int kTaps>
class WinogradTransforms {
  using V = Vec<float>;
  // The polynomials are evaluated at 0, +-kA, +-kB and infinity. These lose fewer digits than 1 and 2.
  static constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
  static constexpr float kScaleA = 1 / (2 * kAA * (kAA - kBB)), kScaleB = 1 / (2 * kBB * (kBB - kAA));

 public:
  static constexpr int kSide = 6, kPoints = kSide * kSide, kOutputs = kSide + 1 - kTaps;

  // Each reads a square with get(y, x), and writes one with put(y, x, value).
  PYREP_ALWAYS static void from_inputs(auto get, auto put) {
    both_axes<kSide, kSide>([](auto& line, auto to) PYREP_ALWAYS { spread_inputs(line, to); }, get, put);
  }
  PYREP_ALWAYS static void to_inputs(auto get, auto put) {
    both_axes<kSide, kSide>([](auto& line, auto to) PYREP_ALWAYS { gather_inputs(line, to); }, get, put);
  }
  PYREP_ALWAYS static void from_taps(auto get, auto put) {
    both_axes<kTaps, kSide>([](auto& line, auto to) PYREP_ALWAYS { spread_taps(line, to); }, get, put);
  }
  PYREP_ALWAYS static void to_taps(auto get, auto put) {
    both_axes<kSide, kTaps>([](auto& line, auto to) PYREP_ALWAYS { gather_taps(line, to); }, get, put);
  }
  PYREP_ALWAYS static void from_outputs(auto get, auto put) {
    both_axes<kOutputs, kSide>([](auto& line, auto to) PYREP_ALWAYS { spread_outputs(line, to); }, get, put);
  }
  PYREP_ALWAYS static void to_outputs(auto get, auto put) {
    both_axes<kSide, kOutputs>([](auto& line, auto to) PYREP_ALWAYS { gather_outputs(line, to); }, get, put);
  }

 private:
  PYREP_ALWAYS static void spread_inputs(const V (&d)[kSide], auto put) {
    const V even_a = d[4] - kBB * d[2], odd_a = d[3] - kBB * d[1], even_b = d[4] - kAA * d[2],
            odd_b = d[3] - kAA * d[1];
    put(0, kAA * kBB * d[0] + (d[4] - (kAA + kBB) * d[2]));
    put(1, even_a + kA * odd_a);
    put(2, even_a - kA * odd_a);
    put(3, even_b + kB * odd_b);
    put(4, even_b - kB * odd_b);
    put(5, kAA * kBB * d[1] + (d[5] - (kAA + kBB) * d[3]));
  }

  PYREP_ALWAYS static void spread_taps(const V (&g)[kTaps], auto put) {
    const auto at = [&](float x, float scale) {
      return (kTaps == 3 ? g[0] + x * x * g[kTaps - 1] + x * g[1] : g[0] + x * g[1]) * scale;
    };
    put(0, g[0] * (1 / (kAA * kBB)));
    put(1, at(kA, kScaleA));
    put(2, at(-kA, kScaleA));
    put(3, at(kB, kScaleB));
    put(4, at(-kB, kScaleB));
    put(5, g[kTaps - 1]);
  }

  PYREP_ALWAYS static void gather_outputs(const V (&m)[kSide], auto put) {
    const V even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    put(0, m[0] + even_a + even_b);
    put(1, kA * odd_a + kB * odd_b);
    put(2, kAA * even_a + kBB * even_b);
    if constexpr (kOutputs == 4) return put(3, kA * kAA * odd_a + (kB * kBB * odd_b + m[5]));
    put(3, kA * kAA * odd_a + kB * kBB * odd_b);
    put(4, kAA * kAA * even_a + (kBB * kBB * even_b + m[5]));
  }

  PYREP_ALWAYS static void gather_inputs(const V (&m)[kSide], auto put) {
    const V even_a = m[1] + m[2], odd_a = kA * (m[1] - m[2]), even_b = m[3] + m[4], odd_b = kB * (m[3] - m[4]);
    put(0, kAA * kBB * m[0]);
    put(1, kAA * kBB * m[5] - kBB * odd_a - kAA * odd_b);
    put(2, -(kAA + kBB) * m[0] - kBB * even_a - kAA * even_b);
    put(3, odd_a + odd_b - (kAA + kBB) * m[5]);
    put(4, m[0] + even_a + even_b);
    put(5, m[5]);
  }

  PYREP_ALWAYS static void gather_taps(const V (&m)[kSide], auto put) {
    const V even_a = kScaleA * (m[1] + m[2]), even_b = kScaleB * (m[3] + m[4]);
    const V odd = kScaleA * kA * (m[1] - m[2]) + kScaleB * kB * (m[3] - m[4]);
    put(0, m[0] * (1 / (kAA * kBB)) + even_a + even_b);
    if constexpr (kTaps == 2) return put(1, odd + m[5]);
    put(1, odd);
    put(2, kAA * even_a + kBB * even_b + m[5]);
  }

  PYREP_ALWAYS static void spread_outputs(const V (&y)[kOutputs], auto put) {
    const auto put_pair = [&](int first, float x) PYREP_ALWAYS {
      const V even = y[0] + x * x * (kOutputs == 5 ? y[2] + x * x * y[kOutputs - 1] : y[2]), odd = y[1] + x * x * y[3];
      put(first, even + x * odd);
      put(first + 1, even - x * odd);
    };
    put(0, y[0]);
    put_pair(1, kA);
    put_pair(3, kB);
    put(5, y[kOutputs - 1]);
  }

  // Applies a transform of kIn values to kOut along both axes.
  template <int kIn, int kOut>
  PYREP_ALWAYS static void both_axes(auto transform, auto get, auto put) {
    V half[kOut][kIn];
#pragma GCC unroll 6
    for (int y = 0; y < kIn; ++y) {
      V line[kIn];
#pragma GCC unroll 6
      for (int x = 0; x < kIn; ++x) line[x] = get(y, x);
      transform(line, [&](int x, V value) PYREP_ALWAYS { half[x % kOut][y] = value; });
    }
#pragma GCC unroll 6
    for (int x = 0; x < kOut; ++x) transform(half[x], [&](int y, V value) PYREP_ALWAYS { put(y, x, value); });
  }
};

}  // namespace pyrep::PYREP_ISA
