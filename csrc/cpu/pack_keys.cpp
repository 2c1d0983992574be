// Transposes keys into panels, a square of vectors at a time, as far as the distance kernels read.
#include "cpu/matmul.h"
#include "cpu/parallel.h"

namespace pyrep::PYREP_ISA {
namespace {

template <class Acc>
void pack(const PackKeys& op, const Launch& launch) {
  constexpr int kSide = kLanes<Acc>;
  const int64_t bands = round_up(op.count, kPanelWidth<Acc>) / kSide, width = op.width;
  parallel_runs(launch, bands, kSide * width, [&](int64_t begin, int64_t end) {
    for (int64_t key = begin * kSide; key < end * kSide; key += kSide) {
      Acc* to = static_cast<Acc*>(op.panels) + key_start(width, key);
      for_each_vector<Acc>(0, width, [&](int64_t k, auto lanes) PYREP_ALWAYS {
        Vec<Acc> square[kSide];
        for (int r = 0; r < kSide; ++r)
          square[r] =
              key + r < op.count ? load(static_cast<const Acc*>(op.keys) + (key + r) * width + k, lanes) : Vec<Acc>{};
        transpose(square);
        for (int r = 0; r < kSide; ++r)
          if (k + r < width) store(to + (k + r) * kKeyPanel, square[r]);
      });
    }
  });
}

}  // namespace

void pack_keys(const PackKeys& op, const Launch& launch) {
  op.dtype == DType::f64 ? pack<double>(op, launch) : pack<float>(op, launch);
}

}  // namespace pyrep::PYREP_ISA
