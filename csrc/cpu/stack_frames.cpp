// Threads take runs of stacks. A stretch of each row is interleaved as bytes, then scaled and stored.
#include "cpu/parallel.h"

namespace pyrep::PYREP_ISA {
namespace {

constexpr int64_t kStretch = 1024;

PYREP_INLINE Vec<float> load_bytes(const uint8_t* from, float) {
#if defined(__AVX512F__)
  return __builtin_convertvector(Vec<int32_t>(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_epi8(from))), Vec<float>);
#elif defined(__AVX2__)
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#else
  return Vec<float>{float(from[0]), float(from[1]), float(from[2]), float(from[3])};
#endif
}

PYREP_INLINE Vec<double> load_bytes(const uint8_t* from, double) {
  Vec<double> values{};
  for (int lane = 0; lane < kLanes<double>; ++lane) values[lane] = from[lane];
  return values;
}

// Pixels [first, last) of a row. A size of 0 is known only at run time. Given kDepth, one pass writes every layer,
// which the compiler vectorises.
template <int kChannels, int kDepth = 0>
void interleave_pixels(const StackFrames& op, int64_t stack, int64_t y, int64_t shift, int64_t first, int64_t last,
                       uint8_t* __restrict to) {
  static const uint8_t kBlack[kStretch] = {};
  constexpr int kAtOnce = kDepth ? kDepth : 1;
  const int64_t channels = kChannels ? kChannels : op.channels, depth = kDepth ? kDepth : op.depth;
  const int64_t begin = larger(first, smaller(-shift, last)), end = larger(begin, smaller(op.width - shift, last));
  for (int64_t layer = 0; layer < depth; layer += kAtOnce) {
    const uint8_t* rows[kAtOnce];
    for (int s = 0; s < kAtOnce; ++s) rows[s] = source_row(op, stack, layer + s, y);
    const auto copy = [&](int64_t start, int64_t count, int64_t source, int64_t step) PYREP_ALWAYS {
      if (!count) return;
      const uint8_t* from[kAtOnce];
      for (int s = 0; s < kAtOnce; ++s) from[s] = rows[s] ? rows[s] + source * channels : kBlack;
      uint8_t* place = to + ((start - first) * depth + layer) * channels;
      if (depth == 1 && step) return void(__builtin_memcpy(place, from[0], count * channels));
      for (int64_t x = 0; x < count; ++x)
        for (int s = 0; s < kAtOnce; ++s)
          __builtin_memcpy(place + (x * depth + s) * channels, from[s] + x * step * channels, channels);
    };
    copy(first, begin - first, 0, 0);
    copy(begin, end - begin, begin + shift, 1);
    copy(end, last - end, op.width - 1, 0);
  }
}

auto interleaver_for(const StackFrames& op) {
  constexpr decltype(&interleave_pixels<0>) kByChannels[] = {
      interleave_pixels<0>, interleave_pixels<1>, interleave_pixels<2>, interleave_pixels<3>, interleave_pixels<4>};
  constexpr decltype(&interleave_pixels<0>) kGreyByDepth[] = {interleave_pixels<1>, interleave_pixels<1>,
                                                              interleave_pixels<1, 2>, interleave_pixels<1, 3>,
                                                              interleave_pixels<1, 4>};
  if (op.channels == 1 && op.depth <= 4) return kGreyByDepth[op.depth];
  return kByChannels[op.channels <= 4 ? op.channels : 0];
}

// For pixels that are longer than a stretch.
void interleave_long(const StackFrames& op, int64_t stack, int64_t y, int64_t shift, int64_t first, int64_t count,
                     uint8_t* to) {
  const int64_t planes = op.depth * op.channels;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t x = (first + i) / planes + shift, plane = (first + i) % planes, channel = plane % op.channels;
    const uint8_t* row = source_row(op, stack, plane / op.channels, y);
    to[i] = row ? row[clamp_coordinate(x, op.width) * op.channels + channel] : 0;
  }
}

template <class T>
void fill_stacks(const StackFrames op, int64_t begin, int64_t end) {
  using Acc = AccOf<T>;
  const int64_t planes = op.depth * op.channels, row_size = op.width * planes;
  const int64_t pixels = kStretch / larger(planes, 1), stretch = pixels ? pixels * planes : kStretch;
  const auto interleave = interleaver_for(op);
  uint8_t bytes[kStretch] = {};
  for (int64_t stack = begin; stack < end; ++stack) {
    const Acc gain = load(static_cast<const T*>(op.gains) + stack, 1)[0];
    const int64_t shift = clamp_shift(op.shifts[2 * stack + 1], op.width);
    for (int64_t y = 0; y < op.height; ++y)
      for (int64_t first = 0, x = 0; first < row_size; first += stretch, x += pixels) {
        const int64_t count = smaller(stretch, row_size - first);
        if (pixels) interleave(op, stack, y, shift, x, smaller(x + pixels, op.width), bytes);
        else interleave_long(op, stack, y, shift, first, count, bytes);
        T* out = static_cast<T*>(op.out) + (stack * op.height + y) * row_size + first;
        for_each_vector<T>(0, count, [&](int64_t i, auto lanes) PYREP_ALWAYS {
          store(out + i, gain * load_bytes(bytes + i, Acc{}), lanes);
        });
      }
  }
}

}  // namespace

void stack_frames(const StackFrames& op, const Launch& launch) {
  with_dtype(op.dtype, [&]<class T>(T) {
    parallel_runs(launch, op.count, op.height * op.width * op.depth * op.channels,
                  [&](int64_t begin, int64_t end) { fill_stacks<T>(op, begin, end); });
  });
}

}  // namespace pyrep::PYREP_ISA
