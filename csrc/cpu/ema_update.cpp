// The tensors are laid end to end, and each thread takes an equal stretch of that line.
#include "cpu/parallel.h"

namespace pyrep::PYREP_ISA {
namespace {

template <class T>
void blend(const EmaPair pair, int64_t begin, int64_t end, double decay) {
  const auto weights = EmaWeights<AccOf<T>>::of(decay);
  T* target = static_cast<T*>(pair.target);
  const T* source = static_cast<const T*>(pair.source);
  for_each_vector<T>(begin, end, [&](int64_t i, auto lanes) PYREP_ALWAYS {
    auto value = load(target + i, lanes);
    if constexpr (sizeof(T) == 2) {
      if (pair.master) {
        const auto master = load(pair.master + i, lanes);
        value = ema_start(value, master, widen(narrow(master, T{}), T{}));
      }
    }
    value = ema_blend(value, load(source + i, lanes), weights);
    if constexpr (sizeof(T) == 2) {
      if (pair.master) store(pair.master + i, value, lanes);
    }
    store(target + i, value, lanes);
  });
}

}  // namespace

void ema_update(const EmaUpdate& op, const Launch& launch) {
  const double decay = op.device_decay ? *op.device_decay : op.decay;
  int64_t total = 0;
  for (int64_t i = 0; i < op.count; ++i) total += op.pairs[i].size;
  const int parts = part_count(launch, total, double(total), kElementsPerThread);
  for_each_part(parts, [&](int part) {
    int64_t begin = part_start(total, part, parts), end = part_start(total, part + 1, parts);
    for (const EmaPair* pair = op.pairs; end > 0; ++pair) {
      if (begin < pair->size)
        with_dtype(pair->dtype,
                   [&]<class T>(T) { blend<T>(*pair, larger(begin, 0), smaller(end, pair->size), decay); });
      begin -= pair->size;
      end -= pair->size;
    }
  });
}

}  // namespace pyrep::PYREP_ISA
