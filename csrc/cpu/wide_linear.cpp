// Parts share out the weight's columns instead of the rows, and take them a cache-sized block at a
// time. So each weight is read once, and each of its gradients is written once.
#include "cpu/linear.h"
#include "cpu/phases.h"

namespace pyrep::PYREP_ISA {
namespace {

constexpr int64_t kBlockBytes = 256 * 1024, kColumnUnit = 64;

template <class Acc, bool kPaired>
class Part {
 public:
  Part(const WideLinear& op, Parts parts, Arena&, Arena& own)
      : op_(op),
        layer_(op.layer),
        parts_(parts),
        uses_{!op.backward, !!op.x_grad, !!layer_.grads.weight, layer_.grads.weight && has_sparse_inputs()},
        block_(kColumnUnit * larger(1, kBlockBytes / (kColumnUnit * layer_.width * sizeof(Acc)))),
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
      linear.add_weight_gradient(out_, x_, op_.rows, scratch_);
      linear.write_weight_gradient(kAlone);
    });
  }

 private:
  static constexpr Parts kAlone{0, 1, 0};

  Tensor<Acc> tensor(const void* data) const { return {const_cast<void*>(data), op_.dtype}; }

  bool has_sparse_inputs() const {
    return is_sparse(op_.rows, layer_.inputs, [&](int64_t row, int64_t column) {
      Acc values[kLanes<Acc>];
      tensor(op_.x).read(row * layer_.inputs + column, 1, values);
      return values[0];
    });
  }

  Linear<Acc, kPaired> linear_at(int64_t first, int64_t count, Arena& room) const {
    return {layer_, op_.weight_dtype, first, count, uses_, room, room};
  }

  template <class Visit>
  void for_each_block(Visit visit) {
    const int64_t units = ceil_div(layer_.inputs, kColumnUnit);
    const int64_t end = smaller(layer_.inputs, kColumnUnit * part_start(units, parts_.index + 1, parts_.count));
    for (int64_t first = kColumnUnit * part_start(units, parts_.index, parts_.count); first < end; first += block_) {
      Arena room = room_;
      x_.width = smaller(block_, end - first);
      auto linear = linear_at(first, x_.width, room);
      linear.prepare(kAlone);
      visit(linear, first);
    }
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

}  // namespace

void wide_linear(const WideLinear& op, const Launch& launch) {
  with_arithmetic(op.dtype, [&]<class Acc, bool kPaired>() {
    using P = Part<Acc, kPaired>;
    const double work = double(op.rows + 16) * op.layer.inputs * op.layer.width;
    const Phases<P, WideLinear> phases(op, part_count(launch, op.layer.inputs / kColumnUnit, work, kWorkPerThread));
    phases.run(op.backward ? &P::backward : &P::forward);
    if (!op.backward) phases.run(&P::write_outputs);
  });
}

}  // namespace pyrep::PYREP_ISA
