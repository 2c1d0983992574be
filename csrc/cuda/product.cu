// A block takes a tile of outputs over one stretch of terms, and each thread a square within it. The
// next terms load while the last ones are multiplied.
#include "cuda/pack.cuh"

namespace pyrep::cuda {
namespace {

constexpr int kSquare = 4, kDepth = 16, kLoads = kProductTile * kDepth / kBlock;
constexpr int kSquaresAcross = kProductTile / kSquare;
static_assert(kSquaresAcross * kSquaresAcross == kBlock);
using Quad = Pack<float, kSquare>;

// kDepth terms of one factor. The padding spreads its stores over the banks.
struct alignas(16) Panel {
  float values[kDepth][kProductTile + kSquare];
};

// This thread's share in filling one factor's panels. A line is a row of `left` or a column of `right`.
template <class T>
struct Loader {
  int line, term, line_jump, term_jump, lines;
  const T* next;
  int64_t jump, advance;
  float held[kLoads];

  __device__ Loader(const void* data, int64_t line_step, int64_t term_step, int64_t first_line, int64_t all_lines,
                    int64_t first_term)
      : lines(int(smaller(all_lines - first_line, kProductTile))), advance(kDepth * term_step) {
    // Neighbouring threads read neighbouring values.
    const bool along_terms = term_step == 1;
    line = along_terms ? threadIdx.x / kDepth : threadIdx.x % kProductTile;
    term = along_terms ? threadIdx.x % kDepth : threadIdx.x / kProductTile;
    line_jump = along_terms ? kBlock / kDepth : 0;
    term_jump = along_terms ? 0 : kBlock / kProductTile;
    next = static_cast<const T*>(data) + (first_line + line) * line_step + (first_term + term) * term_step;
    jump = line_jump * line_step + term_jump * term_step;
  }

  __device__ void fetch(int64_t terms_left) {
    const int terms = int(smaller(terms_left, kDepth));
    for (int i = 0; i < kLoads; ++i)
      held[i] = line + i * line_jump < lines && term + i * term_jump < terms ? float(next[i * jump]) : 0.f;
    next += advance;
  }

  __device__ void fill(Panel& panel) const {
    for (int i = 0; i < kLoads; ++i) panel.values[term + i * term_jump][line + i * line_jump] = held[i];
  }
};

template <class T>
__device__ T& element(const StridedMatrix& matrix, int64_t row, int64_t column) {
  return static_cast<T*>(matrix.data)[row * matrix.row_step + column * matrix.column_step];
}

template <class T>
__device__ float started(const Product& op, int64_t row, int64_t column, float sum) {
  return op.start.data ? sum + float(element<T>(op.start, row, column)) : sum;
}

// Stores value(k) in up to kSquare columns of a row, at once if they are aligned neighbours.
template <class T, class Value>
__device__ void store_row(const StridedMatrix& out, int64_t row, int64_t column, int64_t columns, Value value) {
  using P = Pack<T, kSquare>;
  T* first = &element<T>(out, row, column);
  if (out.column_step == 1 && column + kSquare <= columns && reinterpret_cast<uintptr_t>(first) % alignof(P) == 0)
    return P::store(first, 0, value);
  for (int k = 0; k < kSquare; ++k)
    if (column + k < columns) first[k * out.column_step] = T(value(k));
}

PYREP_INLINE int64_t tiles_along(int64_t length) { return ceil_div(length, kProductTile); }

template <class T>
PYREP_KERNEL product_kernel(const Product op) {
  Panel* panels = shared_memory<Panel>();  // two pairs, used in turn
  const int64_t across = tiles_along(op.columns), tiles = across * tiles_along(op.rows);
  const int64_t stretch = round_up(ceil_div(op.terms, op.splits), kDepth);
  const int own_row = threadIdx.x / kSquaresAcross * kSquare, own_column = threadIdx.x % kSquaresAcross * kSquare;
  int turn = 0;
  for (int64_t job = blockIdx.x; job < tiles * op.splits; job += gridDim.x) {
    const int64_t split = job / tiles, top = job % tiles / across * kProductTile, side = job % across * kProductTile;
    const int64_t first = split * stretch;
    int64_t terms_left = smaller(stretch, op.terms - first);
    Loader<T> left(op.left.data, op.left.row_step, op.left.column_step, top, op.rows, first);
    Loader<T> right(op.right.data, op.right.column_step, op.right.row_step, side, op.columns, first);
    left.fetch(terms_left);
    right.fetch(terms_left);
    float sums[kSquare][kSquare] = {};
    for (; terms_left > 0; terms_left -= kDepth, turn ^= 2) {
      left.fill(panels[turn]);
      right.fill(panels[turn + 1]);
      __syncthreads();
      left.fetch(terms_left - kDepth);
      right.fetch(terms_left - kDepth);
#pragma unroll
      for (int term = 0; term < kDepth; ++term) {
        const auto a = Quad::load(panels[turn].values[term], own_row);
        const auto b = Quad::load(panels[turn + 1].values[term], own_column);
        for (int i = 0; i < kSquare; ++i)
          for (int k = 0; k < kSquare; ++k) sums[i][k] += a[i] * b[k];
      }
    }
#pragma unroll
    for (int i = 0; i < kSquare; ++i) {
      const int64_t row = top + own_row + i, column = side + own_column;
      if (row >= op.rows || column >= op.columns) continue;
      if (op.splits > 1)
        store_row<float>({op.partials, op.columns, 1}, split * op.rows + row, column, op.columns,
                         [&](int k) { return sums[i][k]; });
      else
        store_row<T>(op.out, row, column, op.columns,
                     [&](int k) { return started<T>(op, row, column + k, sums[i][k]); });
    }
  }
}

template <class T>
PYREP_KERNEL join_splits_kernel(const Product op) {
  const int64_t size = op.rows * op.columns;
  for (int64_t at = grid_thread(); at < size; at += grid_threads()) {
    float sum = 0;
#pragma unroll 8
    for (int64_t split = 0; split < op.splits; ++split) sum += op.partials[split * size + at];
    const int64_t row = at / op.columns, column = at % op.columns;
    element<T>(op.out, row, column) = T(started<T>(op, row, column, sum));
  }
}

}  // namespace

void product(const Product& op, const Launch& launch) {
  with_element(op.dtype, [&](auto value) {
    using T = decltype(value);
    const int64_t jobs = tiles_along(op.rows) * tiles_along(op.columns) * op.splits;
    launch_kernel(product_kernel<T>, launch, jobs, 4 * sizeof(Panel), op);
    if (op.splits > 1) launch_kernel(join_splits_kernel<T>, launch, ceil_div(op.rows * op.columns, kBlock), 0, op);
  });
}

}  // namespace pyrep::cuda
