// Turns an image or a filter between [pixels, C] in the workspace and planes [C, pixels].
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

// Up to a vector past the end of `pixels` is written. Later channels go first, since they spill into the next pixel.
template <class T, class Acc>
static void read_planes(const T* planes, int64_t channels, int64_t count, Acc* pixels) {
  constexpr int kSide = kLanes<Acc>, kRun = 256;
  for (int64_t begin = 0; begin < count; begin += kRun)
    for (int64_t channel = (channels - 1) / kSide * kSide; channel >= 0; channel -= kSide)
      for_each_vector<Acc>(begin, smaller(begin + kRun, count), [&](int64_t first, auto lanes) PYREP_ALWAYS {
        Vec<Acc> square[kSide];
        for (int c = 0; c < kSide; ++c)
          square[c] = load(planes + smaller(channel + c, channels - 1) * count + first, lanes);
        transpose(square);
        for (int p = 0; p < kSide; ++p)
          if (first + p < count) store(pixels + (first + p) * channels + channel, square[p]);
      });
}

}  // namespace pyrep::PYREP_ISA
