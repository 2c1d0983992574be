// out = start + left @ right, for CUDA. It serves matrices so small that calling cuBLAS would take
// longer than their arithmetic.
#pragma once

#include "common.h"

namespace pyrep {

// A block makes a square of outputs with this side.
constexpr int kProductTile = 64;

struct StridedMatrix {
  void* data;
  int64_t row_step, column_step;
};

struct Product {
  DType dtype;
  int64_t rows, columns, terms;
  StridedMatrix left, right, out;
  StridedMatrix start;  // null for zeros; it may be `out`
  int64_t splits;       // the terms are summed in this many stretches, side by side
  float* partials;      // [splits, rows, columns] scratch, if there are several
};

}  // namespace pyrep
