// Runs a kernel whose parts have workspace, as phases with a barrier after each.
#pragma once

#include "cpu/parallel.h"
#include "cpu/rows.h"

namespace pyrep::PYREP_ISA {

// About 5 microseconds of multiply-adds.
constexpr double kWorkPerThread = 500'000;

// Part(op, parts, shared, own) lays out its memory, and is built again for each phase.
template <class Part, class Op>
class Phases {
 public:
  Phases(const Op& op, int count) : op_(op), count_(count) {
    Part(op, {0, count, 0}, shared_size_, own_size_);
    const void* block =
        op.workspace.allocate(op.workspace.owner, shared_size_.next + count * own_size_.next + kCacheLine);
    base_ = round_up(reinterpret_cast<uintptr_t>(block), kCacheLine);
  }

  void run(void (Part::*phase)()) const {
    for_each_part(count_, [&](int index) { (part(index).*phase)(); });
  }

  bool all(bool (Part::*test)()) const {
    for (int index = 0; index < count_; ++index)
      if (!(part(index).*test)()) return false;
    return true;
  }

 private:
  Part part(int index) const {
    Arena shared{base_}, own{base_ + shared_size_.next + index * own_size_.next};
    return Part(op_, {index, count_, int64_t(own_size_.next)}, shared, own);
  }

  const Op& op_;
  const int count_;
  Arena shared_size_{0}, own_size_{0};
  uintptr_t base_;
};

// Calls body<Acc, kPaired>() with the arithmetic that suits a dtype.
template <class Body>
PYREP_INLINE void with_arithmetic(DType dtype, Body body) {
  if (dtype == DType::f64) return body.template operator()<double, false>();
#if defined(__AVX512BF16__)
  if (dtype == DType::bf16) return body.template operator()<float, true>();
#endif
  body.template operator()<float, false>();
}

}  // namespace pyrep::PYREP_ISA
