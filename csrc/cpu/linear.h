// One linear layer over tiles of rows: its three matrix products, and the packing that they need.
// The packed weights are shared by all parts. Each part sums a gradient of its own.
#pragma once

#include "cpu/dots.h"
#include "cpu/sparse.h"
#include "cpu/weight_rows.h"

namespace pyrep::PYREP_ISA {

// Room for the factors of one product, rounded to bfloat16 pairs.
template <class Acc>
struct PairScratch {
  Arena left{}, right{};

  PairScratch() = default;
  PairScratch(Arena& own, int64_t rows, int64_t widest, bool used) {
    if (used)
      for (Arena* room : (Arena*[]){&left, &right}) {
        *room = own;
        Rows<Acc>(own, rows + 1, widest / 2 + 2 * kLanes<Acc>);
      }
  }
};

// Calls visit(first, count) for this part's share of a layer's `width` outputs, a vector's worth at a time.
template <class Acc, class Visit>
void for_each_band(int64_t width, const Parts& parts, Visit visit) {
  const int64_t bands = ceil_div(width, kLanes<Acc>), end = part_start(bands, parts.index + 1, parts.count);
  for (int64_t band = part_start(bands, parts.index, parts.count); band < end; ++band)
    visit(band * kLanes<Acc>, smaller(kLanes<Acc>, width - band * kLanes<Acc>));
}

// Adds up the parts' copies of a square of `sums`, and transposes it.
template <class Acc>
PYREP_INLINE void turned_total(const Panels<Acc>& sums, const Parts& parts, int64_t row, int64_t column,
                               Vec<Acc> (&square)[kLanes<Acc>]) {
  for (int r = 0; r < kLanes<Acc>; ++r) square[r] = Vec<Acc>{};
  for (int part = 0; part < parts.count; ++part)
    for (int r = 0; r < kLanes<Acc>; ++r) square[r] += load(parts.copy_in(part, sums.at(row + r, column)));
  transpose(square);
}

struct LinearUses {
  bool forward = false, input_grad = false, weight_grad = false;
  bool x_is_sparser = false;  // than y_grad, as far as the caller knows
  bool transposed = false;    // the caller multiplies by transposed() itself
  bool plain = false;         // or by plain()
};

template <class Acc, bool kPaired>
class Linear {
 public:
  Linear() = default;
  // Covers `inputs` columns of the layer's weight, from `first_column`.
  Linear(const Layer& layer, DType dtype, int64_t first_column, int64_t inputs, LinearUses uses, Arena& shared,
         Arena& own)
      : layer_(&layer), dtype_(dtype), first_column_(first_column), inputs_(inputs), width_(layer.width), uses_(uses) {
    rows_ = {layer, dtype, first_column, inputs};
    // Blocks of one layer choose alike, so that a smaller one fits in the room of a larger.
    uses_.plain |= uses.forward && !kPaired && dots_pay<Acc>(width_, 1, layer.inputs);
    copies_plain_ = uses_.plain && !rows_.in_place().data;
    if (uses_.plain) plain_ = copies_plain_ ? Rows<Acc>(shared, width_, inputs) : rows_.in_place();
    else if (uses.forward || uses.transposed) transposed_ = {shared, words(inputs), width_};
    if (uses.input_grad) weight_ = {shared, words(width_), inputs};
    // Only the left factor's zeros can be skipped, so then the weight's gradient is summed transposed.
    turned_ = uses.x_is_sparser && !kPaired && width_ >= RowProduct::kFewestColumns;
    if (uses.weight_grad) weight_grad_ = {own, turned_ ? round_up(inputs, kLanes<Acc>) : width_, gradient_columns()};
    finite_bands_ = shared.take<bool>(bands());
    staging_ = {own, kLanes<Acc> + 1, inputs};  // with room to reach past the last
  }

  // Packs this part's share of the weight.
  void prepare(const Parts& parts) const {
    if (!transposed_.data && !copies_plain_ && !uses_.input_grad) return;
    const int64_t most_columns = larger(uses_.forward * width_, uses_.input_grad * inputs_);
    const bool may_skip = kSkipsZeros<Acc> && most_columns >= RowProduct::kFewestColumns;
    for_each_band<Acc>(width_, parts, [&](int64_t first, int64_t count) {
      for (int64_t r = 0; r < kLanes<Acc>; ++r) {
        // A block of columns is a stride that the hardware does not foresee.
        if (first + r + kLanes<Acc> < width_) rows_.prefetch(first + r + kLanes<Acc>);
        if (r < count) rows_.read(first + r, staging_[r]);
        else staging_.fill(r, 0);
      }
      finite_bands_[first / kLanes<Acc>] = may_skip && all_finite(staging_, count, inputs_);
      if (uses_.input_grad) pack_across(staging_, count, weight_, words(first));
      if (transposed_.data) pack_transposed(first);
      for (int64_t r = 0; copies_plain_ && r < count; ++r)
        __builtin_memcpy(plain_[first + r], staging_[r], inputs_ * sizeof(Acc));
    });
  }

  // y = start + x W^T
  void forward(const Rows<Acc>& x, int64_t count, Panels<Acc> start, const Rows<Acc>& y,
               PairScratch<Acc> scratch) const {
    if (uses_.plain) {
      const Run all{0, 0, inputs_};
      return multiply_by_dots([x](int64_t row) { return x[row]; }, count, plain_, &all, &all + 1, start, y, width_);
    }
    multiply_by_weight({count, width_, words(inputs_), along(x, count, scratch.left), transposed_, start, y});
  }

  const Panels<Acc>& transposed() const { return transposed_; }
  const Rows<Acc>& plain() const { return plain_; }

  // x_grad = start + y_grad W, in all columns, or at least in those from `first` to `end`
  void input_gradient(const Rows<Acc>& y_grad, int64_t count, Panels<Acc> start, const Rows<Acc>& x_grad,
                      PairScratch<Acc> scratch, int64_t first = 0, int64_t end = -1) const {
    const Strided<Acc> left = along(y_grad, count, scratch.left);
    first -= first % kPanelWidth<Acc>;
    multiply_by_weight({count, (end < 0 ? inputs_ : end) - first, words(width_), left, weight_.from(0, first),
                        start.from(0, first), Panels<Acc>(x_grad).from(0, first)});
  }

  // For a single part. If the caller's tensor can hold the sums, they go there, and need not be written.
  bool sum_gradient_in_place() {
    const Rows<Acc> rows = rows_.gradient_in_place();
    if (turned_ || !rows.data || inputs_ % kLanes<Acc>) return false;
    weight_grad_ = rows;
    return true;
  }

  // weight_grad += y_grad^T x
  void add_weight_gradient(const Rows<Acc>& y_grad, const Rows<Acc>& x, int64_t count, PairScratch<Acc> scratch) {
    if (!uses_.weight_grad) return;
    const Rows<Acc> left = across(turned_ ? x : y_grad, count, scratch.left);
    const Rows<Acc> right = across(turned_ ? y_grad : x, count, scratch.right);
    const Panels<Acc> start = begun_ ? weight_grad_ : Panels<Acc>{};
    const Strided<Acc> across_rows{left.data, 1, left.step};
    multiply_skipping_zeros<kPaired, Acc>(
        {turned_ ? inputs_ : width_, gradient_columns(), words(count), across_rows, right, start, weight_grad_},
        [&] { return all_finite<kPaired>(right, words(count), gradient_columns()); });
    begun_ = true;
  }

  // Ends a part's sum, which is zero if the part had no rows.
  void close_weight_gradient() const {
    if (uses_.weight_grad && !begun_)
      __builtin_memset(weight_grad_.data, 0, weight_grad_.size(gradient_columns()) * sizeof(Acc));
  }

  // Adds up the parts' gradients, for this part's share of the rows.
  void write_weight_gradient(const Parts& parts) const {
    if (!uses_.weight_grad) return;
    if (turned_) return write_turned_gradient(weight_grad_, parts);
    const int64_t end = part_start(width_, parts.index + 1, parts.count);
    for (int64_t row = part_start(width_, parts.index, parts.count); row < end; ++row)
      for (int64_t column = 0; column < inputs_; column += kPanelWidth<Acc>)
        parts.write_total<Acc>(weight_grad_.at(row, column), smaller(kPanelWidth<Acc>, inputs_ - column),
                               {layer_->grads.weight, dtype_}, row * layer_->inputs + first_column_ + column);
  }

  // The same from sums that are inputs by width, with rows up to a whole vector.
  void write_turned_gradient(const Panels<Acc>& sums, const Parts& parts) const {
    for_each_band<Acc>(width_, parts, [&](int64_t first, int64_t count) {
      for (int64_t k = 0; k < inputs_; k += kLanes<Acc>) {
        Vec<Acc> square[kLanes<Acc>];
        turned_total(sums, parts, k, first, square);
        for (int r = 0; r < kLanes<Acc>; ++r) store(staging_[r] + k, square[r]);
      }
      for (int64_t r = 0; r < count; ++r) rows_.write_gradient(first + r, staging_[r]);
    });
  }

 private:
  int64_t gradient_columns() const { return turned_ ? width_ : inputs_; }

  int64_t bands() const { return ceil_div(width_, kLanes<Acc>); }

  void multiply_by_weight(const Product<Acc>& product) const {
    multiply_skipping_zeros<kPaired>(product, [&] { return !__builtin_memchr(finite_bands_, false, bands()); });
  }

  static int64_t words(int64_t values) { return kPaired ? ceil_div(values, 2) : values; }

  // May work in place.
  static void pack_along(const Acc* from, int64_t size, Acc* to) {
    if constexpr (kPaired) {
      constexpr int64_t kStep = kLanes<Acc>;
      int64_t i = 0;
      for (; i + 2 * kStep <= size; i += 2 * kStep)
        store(to + i / 2, pair_along(load(from + i), load(from + i + kStep)));
      if (i < size)
        store(to + i / 2, pair_along(load(from + i, int(smaller(kStep, size - i))),
                                     load(from + i + kStep, int(larger(0, size - i - kStep)))));
    }
  }

  static void pack_across(const Rows<Acc> from, int64_t count, const Panels<Acc> to, int64_t first_row) {
    for (int64_t row = 0; row < words(count); ++row)
      for (int64_t column = 0; column < from.width; column += kPanelWidth<Acc>) {
        Acc* panel = to.at(first_row + row, column) - column;
        for (int64_t i = column, end = smaller(column + kPanelWidth<Acc>, from.width); i < end; i += kLanes<Acc>) {
          if constexpr (kPaired) {
            const auto second = 2 * row + 1 < count ? load(from[2 * row + 1] + i) : Vec<Acc>{};
            store(panel + i, pair_across(load(from[2 * row] + i), second));
          } else {
            store(panel + i, load(from[row] + i));
          }
        }
      }
  }

  void pack_transposed(int64_t first) const {
    for (int r = 0; r < kLanes<Acc>; ++r) pack_along(staging_[r], inputs_, staging_[r]);
    const int64_t depth = words(inputs_), step = transposed_.row_step;
    Acc* to = transposed_.at(0, first);
    for (int64_t k = 0; k < depth; k += kLanes<Acc>) {
      Vec<Acc> square[kLanes<Acc>];
      for (int r = 0; r < kLanes<Acc>; ++r) square[r] = load(staging_[r] + k);
      transpose(square);
      for (int r = 0; r < kLanes<Acc>; ++r)
        if (k + r < depth) store(to + (k + r) * step, square[r]);
    }
  }

  // Rows as a factor that is summed along each row.
  static Strided<Acc> along(const Rows<Acc>& rows, int64_t count, Arena room) {
    if (!kPaired) return {rows.data, rows.step, 1};
    const Rows<Acc> paired(room, count, words(rows.width));
    for (int64_t row = 0; row < count; ++row) pack_along(rows[row], rows.width, paired[row]);
    return {paired.data, paired.step, 1};
  }

  // Rows as a factor that is summed across rows.
  static Rows<Acc> across(const Rows<Acc>& rows, int64_t count, Arena room) {
    if (!kPaired) return rows;
    const Rows<Acc> paired(room, words(count), rows.width);
    pack_across(rows, count, paired, 0);
    return paired;
  }

  const Layer* layer_ = nullptr;
  DType dtype_{};
  int64_t first_column_ = 0, inputs_ = 0, width_ = 0;
  LinearUses uses_{};
  bool copies_plain_ = false, turned_ = false, begun_ = false;
  bool* finite_bands_ = nullptr;
  Panels<Acc> transposed_, weight_, weight_grad_;
  WeightRows<Acc> rows_;
  Rows<Acc> plain_, staging_;
};

}  // namespace pyrep::PYREP_ISA
