// Tiles of rows in workspace memory, always in the accumulator type and padded to whole vectors.
// What the padding holds never reaches a result.
#pragma once

#include "cpu/vec.h"

namespace pyrep::PYREP_ISA {

constexpr int64_t kCacheLine = 64;

// Hands out pieces of the workspace. Run from address zero, it only measures.
struct Arena {
  uintptr_t next;

  template <class T>
  T* take(int64_t count) {
    const uintptr_t start = next;
    next += round_up(count * sizeof(T), kCacheLine);
    return reinterpret_cast<T*>(start);
  }
};

template <class Acc>
struct Rows {
  Acc* data = nullptr;
  int64_t width = 0, step = 0;

  Rows() = default;
  // An odd number of cache lines per row keeps a column from crowding into a few cache sets.
  Rows(Arena& arena, int64_t count, int64_t row_width)
      : width(row_width), step((ceil_div(row_width * sizeof(Acc), kCacheLine) | 1) * kCacheLine / sizeof(Acc)) {
    data = arena.take<Acc>(count * step);
  }

  Acc* operator[](int64_t row) const { return data + row * step; }

  Rows from(int64_t row) const {
    Rows rest = *this;
    rest.data += row * step;
    return rest;
  }

  void clear(int64_t count) const { __builtin_memset(data, 0, count * step * sizeof(Acc)); }

  void fill(int64_t row, Acc value) const {
    Acc* to = (*this)[row];
    for (int64_t i = 0, end = width; i < end; i += kLanes<Acc>) store(to + i, splat(value));
  }

  // this[row] = factor * from
  void assign(int64_t row, const Acc* from, Acc factor) const {
    Acc* to = (*this)[row];
    for (int64_t i = 0, end = width; i < end; i += kLanes<Acc>) store(to + i, factor * load(from + i));
  }

  void add(int64_t row, const Acc* from) const {
    Acc* to = (*this)[row];
    for (int64_t i = 0, end = width; i < end; i += kLanes<Acc>) store(to + i, load(to + i) + load(from + i));
  }

  // total += sum of factor(row) * row. Summing a tile first keeps long totals accurate.
  template <class Factor>
  void add_rows_to(Acc* total, int64_t count, Factor factor) const {
    for (int64_t i = 0; i < width; i += kLanes<Acc>) {
      Vec<Acc> even{}, odd{};
      int64_t row = 0;
      for (; row + 1 < count; row += 2) {
        even += factor(row) * load((*this)[row] + i);
        odd += factor(row + 1) * load((*this)[row + 1] + i);
      }
      if (row < count) even += factor(row) * load((*this)[row] + i);
      store(total + i, load(total + i) + (even + odd));
    }
  }
  void add_rows_to(Acc* total, int64_t count) const {
    add_rows_to(total, count, [](int64_t) { return Acc(1); });
  }
};

// A caller's tensor, whose dtype is only known at run time.
template <class Acc>
struct Tensor {
  void* data;
  DType dtype;

  template <class Body>
  PYREP_ALWAYS void with_pointer(int64_t offset, Body body) const {
    if constexpr (sizeof(Acc) == 4) {
      if (dtype == DType::bf16) return body(static_cast<BFloat16*>(data) + offset);
      if (dtype == DType::f16) return body(static_cast<Half*>(data) + offset);
    }
    body(static_cast<Acc*>(data) + offset);
  }

  // Reads `size` values, and pads them with zeros to a whole vector.
  void read(int64_t offset, int64_t size, Acc* to) const {
    with_pointer(offset, [&](const auto* from) PYREP_ALWAYS {
      for_each_vector<Acc>(0, size, [&](int64_t i, auto lanes) PYREP_ALWAYS { store(to + i, load(from + i, lanes)); });
    });
  }

  void prefetch(int64_t offset, int64_t size) const {
    const int64_t bytes = size_of(dtype);
    for (int64_t at = offset * bytes; at < (offset + size) * bytes; at += kCacheLine)
      __builtin_prefetch(static_cast<char*>(data) + at, 0, 2);
  }

  void write(int64_t offset, int64_t size, const Acc* from) const {
    with_pointer(offset, [&](auto* to) PYREP_ALWAYS {
      for_each_vector<Acc>(0, size, [&](int64_t i, auto lanes) PYREP_ALWAYS { store(to + i, load(from + i), lanes); });
    });
  }

  void clear(int64_t offset, int64_t size) const {
    with_pointer(offset, [&](auto* to) { __builtin_memset(to, 0, size * sizeof *to); });
  }
};

// Every part lays out its workspace alike, so one part's pointer leads to the others' copies.
struct Parts {
  int index, count;
  int64_t bytes;

  template <class T>
  T* copy_in(int part, T* own) const {
    return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(own) + (part - index) * bytes);
  }

  // Adds up the parts' copies of `own`, in order, into `tensor`.
  template <class Acc>
  void write_total(const Acc* own, int64_t size, Tensor<Acc> tensor, int64_t offset) const {
    tensor.with_pointer(offset, [&](auto* to) PYREP_ALWAYS {
      for_each_vector<Acc>(0, size, [&](int64_t i, auto lanes) PYREP_ALWAYS {
        Vec<Acc> total{};
        for (int part = 0; part < count; ++part) total += load(copy_in(part, own) + i);
        store(to + i, total, lanes);
      });
    });
  }
};

}  // namespace pyrep::PYREP_ISA
