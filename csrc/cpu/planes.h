// Turns an image or a filter from [pixels, C] in the workspace to planes [C, pixels].
#pragma once

#include "cpu/matmul.h"

namespace pyrep::PYREP_ISA {

// Up to a vector past the end of `pixels` is read.
template <class T, class Acc>
static void write_planes(const Acc* pixels, int64_t channels, int64_t count, T* planes) {
  constexpr int kSide = kLanes<Acc>;
  for (int64_t channel = 0; channel < channels; channel += kSide)
    for_each_vector<Acc>(0, count, [&](int64_t first, auto lanes) PYREP_ALWAYS {
      Vec<Acc> square[kSide];
      for (int p = 0; p < kSide; ++p) square[p] = load(pixels + smaller(first + p, count - 1) * channels + channel);
      transpose(square);
      for (int c = 0; c < kSide; ++c)
        if (channel + c < channels) store(planes + (channel + c) * count + first, square[c], lanes);
    });
}

}  // namespace pyrep::PYREP_ISA
