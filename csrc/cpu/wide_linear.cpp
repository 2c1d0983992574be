// Parts share out the weight's columns instead of the rows, and take them a cache-sized block at a
// time. So each weight is read once, and each of its gradients is written once.
#include "cpu/linear.h"
#include "cpu/phases.h"

namespace pyrep::PYREP_ISA {
namespace {

constexpr int64_t kBlockBytes = 256 * 1024, kColumnUnit = 64;
constexpr Parts kAlone{0, 1, 0};

// How many columns of the packed factor, which has this many rows, make a block.
template <class Acc>
int64_t block_columns(int64_t rows) {
  return kColumnUnit * larger(1, kBlockBytes / (kColumnUnit * rows * sizeof(Acc)));
}

// Calls visit(first, count) for each block of this part's columns.
template <class Visit>
void for_each_column_block(int64_t columns, int64_t block, const Parts& parts, Visit visit) {
  const int64_t units = ceil_div(columns, kColumnUnit);
  const int64_t end = smaller(columns, kColumnUnit * part_start(units, parts.index + 1, parts.count));
  for (int64_t first = kColumnUnit * part_start(units, parts.index, parts.count); first < end; first += block)
    visit(first, smaller(block, end - first));
}

// Whether x has enough zeros to repay making it the left factor, which costs a transposition of the weight.
template <class Acc, bool kPaired>
bool skips_zeros(const WideLinear& op) {
  const auto value = [&](int64_t row, int64_t column) {
    Acc values[kLanes<Acc>];
    Tensor<Acc>{const_cast<void*>(op.x), op.dtype}.read(row * op.layer.inputs + column, 1, values);
    return values[0];
  };
  const double most_density = kVectorBytes == 32 ? kMostDensity : kMostDensity / 2;
  return !kPaired && kSkipsZeros<Acc> && op.rows > kFewRows && is_sparse(op.rows, op.layer.inputs, value, most_density);
}

template <class Acc, bool kPaired>
class Part {
 public:
  Part(const WideLinear& op, Parts parts, Arena&, Arena& own)
      : op_(op),
        layer_(op.layer),
        parts_(parts),
        uses_{!op.backward, !!op.x_grad, !!layer_.grads.weight, layer_.grads.weight && skips_zeros<Acc, kPaired>(op)},
        block_(block_columns<Acc>(layer_.width)),
        x_(own, op.rows, smaller(block_, layer_.inputs)),
        out_(own, op.rows, layer_.width),
        bias_(own, 1, layer_.width),
        scratch_(own, op.rows, larger(x_.width, layer_.width), kPaired),
        room_(own) {
    linear_at(0, x_.width, own);
  }

  void forward() {
    bool begun = false;
    for_each_block([&](auto& linear, int64_t first) {
      read_inputs(first);
      linear.forward(x_, op_.rows, begun ? out_ : Panels<Acc>{}, out_, scratch_);
      begun = true;
    });
    if (parts_.index || !layer_.values.bias) return;
    Tensor<Acc>{layer_.values.bias, op_.weight_dtype}.read(0, layer_.width, bias_[0]);
    for (int64_t row = 0; row < op_.rows; ++row) out_.add(row, bias_[0]);
  }

  void write_outputs() {
    const int64_t end = part_start(op_.rows, parts_.index + 1, parts_.count);
    for (int64_t row = part_start(op_.rows, parts_.index, parts_.count); row < end; ++row)
      parts_.write_total<Acc>(out_[row], layer_.width, tensor(op_.out), row * layer_.width);
  }

  void backward() {
    for (int64_t row = 0; row < op_.rows; ++row) tensor(op_.out).read(row * layer_.width, layer_.width, out_[row]);
    if (parts_.index == 0 && layer_.grads.bias) {
      bias_.clear(1);
      out_.add_rows_to(bias_[0], op_.rows);
      Tensor<Acc>{layer_.grads.bias, op_.weight_dtype}.write(0, layer_.width, bias_[0]);
    }
    for_each_block([&](auto& linear, int64_t first) {
      if (op_.x_grad) {
        linear.input_gradient(out_, op_.rows, {}, x_, scratch_);
        for (int64_t row = 0; row < op_.rows; ++row)
          tensor(op_.x_grad).write(row * layer_.inputs + first, x_.width, x_[row]);
      }
      if (!layer_.grads.weight) return;
      read_inputs(first);
      const bool in_place = linear.sum_gradient_in_place();
      linear.add_weight_gradient(out_, x_, op_.rows, scratch_);
      if (!in_place) linear.write_weight_gradient(kAlone);
    });
  }

 private:
  Tensor<Acc> tensor(const void* data) const { return {const_cast<void*>(data), op_.dtype}; }

  Linear<Acc, kPaired> linear_at(int64_t first, int64_t count, Arena& room) const {
    return {layer_, op_.weight_dtype, first, count, uses_, room, room};
  }

  template <class Visit>
  void for_each_block(Visit visit) {
    for_each_column_block(layer_.inputs, block_, parts_, [&](int64_t first, int64_t count) {
      Arena room = room_;
      x_.width = count;
      auto linear = linear_at(first, x_.width, room);
      linear.prepare(kAlone);
      visit(linear, first);
    });
  }

  void read_inputs(int64_t first) const {
    for (int64_t row = 0; row < op_.rows; ++row) tensor(op_.x).read(row * layer_.inputs + first, x_.width, x_[row]);
  }

  const WideLinear& op_;
  const Layer& layer_;
  const Parts parts_;
  const LinearUses uses_;
  const int64_t block_;
  Rows<Acc> x_, out_, bias_;
  PairScratch<Acc> scratch_;
  const Arena room_;  // for one block's weights
};

// Forward with the roles swapped, as out^T = W x^T. Then it is x that is packed, and the weight is read where it lies.
template <class Acc, bool kPaired>
class TurnedPart {
  static constexpr int64_t kStrip = 2 * kTileRows;
  static_assert(kStrip < kFewestSparse, "looking for zeros would read past the end of the weight");

 public:
  TurnedPart(const WideLinear& op, Parts parts, Arena&, Arena& own)
      : op_(op),
        width_(op.layer.width),
        parts_(parts),
        block_(block_columns<Acc>(op.rows)),
        sums_(own, round_up(width_, kLanes<Acc>), op.rows),
        strip_(own, kStrip, smaller(block_, op.layer.inputs)),
        scratch_(own, kStrip, strip_.width, kPaired),
        room_(own) {
    x_.inputs = op.layer.inputs;
    x_.width = op.rows;
    x_.values.weight = const_cast<void*>(op.x);
    linear_at(0, strip_.width, own);
  }

  void forward() {
    sums_.clear(round_up(width_, kLanes<Acc>));
    for_each_column_block(x_.inputs, block_, parts_, [&](int64_t first, int64_t count) {
      Arena room = room_;
      const auto linear = linear_at(first, count, room);
      linear.prepare(kAlone);
      const WeightRows<Acc> weight(op_.layer, op_.weight_dtype, first, count);
      const Rows<Acc> in_place = weight.in_place();
      strip_.width = count;
      for (int64_t row = 0; row < width_; row += kStrip) {
        const int64_t rows = smaller(kStrip, width_ - row);
        for (int64_t r = 0; r < rows && !in_place.data; ++r) weight.read(row + r, strip_[r]);
        linear.forward(in_place.data ? in_place.from(row) : strip_, rows, sums_.from(row), sums_.from(row), scratch_);
      }
    });
  }

  void write_outputs() {
    for_each_band<Acc>(width_, parts_, [&](int64_t column, int lanes) {
      Acc bias[kLanes<Acc>] = {};
      if (op_.layer.values.bias) Tensor<Acc>{op_.layer.values.bias, op_.weight_dtype}.read(column, lanes, bias);
      for (int64_t row = 0; row < op_.rows; row += kLanes<Acc>) {
        Vec<Acc> square[kLanes<Acc>];
        turned_total<Acc>(sums_, parts_, column, row, square);
        Tensor<Acc>{op_.out, op_.dtype}.with_pointer(row * width_ + column, [&](auto* out) PYREP_ALWAYS {
          for (int r = 0; r < smaller(kLanes<Acc>, op_.rows - row); ++r)
            store(out + r * width_, square[r] + load(bias), lanes);
        });
      }
    });
  }

 private:
  Linear<Acc, kPaired> linear_at(int64_t first, int64_t count, Arena& room) const {
    return {x_, op_.dtype, first, count, {.forward = true}, room, room};
  }

  const WideLinear& op_;
  const int64_t width_;
  const Parts parts_;
  const int64_t block_;
  Layer x_{};
  Rows<Acc> sums_, strip_;
  PairScratch<Acc> scratch_;
  const Arena room_;  // for one block of x
};

}  // namespace

void wide_linear(const WideLinear& op, const Launch& launch) {
  with_arithmetic(op.dtype, [&]<class Acc, bool kPaired>() {
    using P = Part<Acc, kPaired>;
    const double work = double(op.rows + 16) * op.layer.inputs * op.layer.width;
    const int count = part_count(launch, op.layer.inputs / kColumnUnit, work, kWorkPerThread);
    if (!op.backward && 0 < op.rows && op.rows <= op.layer.width && !skips_zeros<Acc, kPaired>(op)) {
      using T = TurnedPart<Acc, kPaired>;
      const Phases<T, WideLinear> phases(op, count);
      phases.run(&T::forward);
      return phases.run(&T::write_outputs);
    }
    const Phases<P, WideLinear> phases(op, count);
    phases.run(op.backward ? &P::backward : &P::forward);
    if (!op.backward) phases.run(&P::write_outputs);
  });
}

}  // namespace pyrep::PYREP_ISA
