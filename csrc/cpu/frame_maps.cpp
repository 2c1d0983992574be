// A frame's first convolution is the background's, plus a stamp of the kernel for each value that
// differs. That is cheap enough to do again in every phase, so no hidden map ever leaves the cache.
// Parts take runs of frames, and one vector of hidden channels at a time.
#include "cpu/phases.h"

namespace pyrep::PYREP_ISA {
namespace {

template <class Acc>
class Part {
  using V = Vec<Acc>;
  static constexpr int kWidth = kLanes<Acc>;

  // A place in a padded plane, and one in the stamps.
  struct Source {
    int64_t at, stamp;
  };
  struct Change {
    Source source;
    Acc amount;
  };
  // Pixels outside every patch have an extra tap, whose weights are zero.
  struct Pixel {
    int32_t at, cell, tap;
  };

 public:
  Part(const FrameMaps& op, Parts parts, Arena& shared, Arena& own)
      : op_(op),
        parts_(parts),
        step_(op.width + op.kernel - 1),
        area_(step_ * (op.height + op.kernel - 1)),
        pixel_count_(op.height * op.width),
        frame_size_(pixel_count_ * op.channels),
        cells_((op.height / op.patch) * (op.width / op.patch)),
        stamp_size_(op.channels * op.kernel * op.kernel),
        taps_(op.patch * op.patch),
        groups_(ceil_div(op.hidden, kWidth)),
        samples_(double(op.batch) * pixel_count_),
        centres_(shared.take<V>(groups_)),
        stamps_(own.take<V>(stamp_size_)),
        mixing_(own.take<V>((taps_ + 1) * op.outputs)),
        base_(own.take<V>(area_)),
        plane_(own.take<V>(area_)),
        grad_plane_(own.take<V>(op.backward * area_)),
        grad_total_(own.take<V>(op.backward * area_)),
        sums_(own.take<V>(cells_ * op.outputs)),
        stamp_grads_(own.take<V>(op.backward * groups_ * stamp_size_)),
        mixing_grads_(own.take<V>(op.backward * groups_ * (taps_ + 1) * op.outputs)),
        totals_(own.take<double>(2 * groups_ * kWidth)),
        sources_(own.take<Source>(op.width * op.channels)),
        changes_(own.take<Change>(frame_size_ + 1)),
        pixels_(own.take<Pixel>(pixel_count_)) {}

  void sum_moments() {
    for_each_group([&] {
      // Sums of squares keep their digits if they are taken from near the mean.
      V centre{};
      visit(0, [&](Pixel, V y) PYREP_ALWAYS { centre += y; });
      centre /= Acc(pixel_count_);
      if (!parts_.index) centres_[group_] = centre;
      sum_pairs([&](int64_t, Pixel, V y, V& sum, V& squares) PYREP_ALWAYS {
        sum += y - centre;
        squares += (y - centre) * (y - centre);
      });
    });
  }

  void write_moments() {
    if (parts_.index) return;
    Acc* moments = static_cast<Acc*>(op_.moments);
    for (int64_t c = 0; c < op_.hidden; ++c) {
      const double offset = total(0, c) / samples_, variance = total(1, c) / samples_ - offset * offset;
      moments[c] = centres_[c / kWidth][c % kWidth] + offset;
      moments[op_.hidden + c] = variance < 0 ? 0 : variance;
    }
  }

  void forward() {
    for_each_group([&] {
      const Norm norm = group_norm();
      const int64_t outputs = op_.outputs;
      V* __restrict sums = sums_, * __restrict mixing = mixing_;
      for (int64_t frame = first_frame(0); frame < first_frame(1); ++frame) {
        clear(sums, cells_ * outputs);
        visit(frame, [&](Pixel pixel, V y) PYREP_ALWAYS {
          const V before = norm.affine(norm.normal(y)), active = before * norm.slope_at(before);
          for (int64_t o = 0; o < outputs; ++o)
            sums[pixel.cell * outputs + o] += active * mixing[pixel.tap * outputs + o];
        });
        Acc* out = maps_of(frame);
        for (int64_t o = 0; o < outputs; ++o)
          for (int64_t cell = 0; cell < cells_; ++cell, ++out)
            *out = (group_ ? *out : 0) + sum_lanes<Acc>(only(sums[cell * outputs + o], lanes()));
      }
    });
  }

  void sum_late_gradients() {
    for_each_group([&] {
      const Norm norm = group_norm();
      const int64_t outputs = op_.outputs, cells = cells_;
      V* __restrict mixing_grads = mixing_grads_ + group_ * (taps_ + 1) * outputs;
      clear(mixing_grads, (taps_ + 1) * outputs);
      sum_pairs([&](int64_t frame, Pixel pixel, V y, V& shift_grad, V& scale_grad) PYREP_ALWAYS {
        const V normal = norm.normal(y), before = norm.affine(normal), slope = norm.slope_at(before);
        const Acc* grads = maps_of(frame) + pixel.cell;
        const V grad = slope * active_gradient(grads, pixel);
        for (int64_t o = 0; o < outputs; ++o)
          mixing_grads[pixel.tap * outputs + o] += grads[o * cells] * (before * slope);
        shift_grad += grad;
        scale_grad += grad * normal;
      });
    });
  }

  void sum_first_gradient() {
    for_each_group([&] {
      const Norm norm = group_norm();
      V mean_grad{}, mean_product{}, *stamp_grads = stamp_grads_ + group_ * stamp_size_;
      for (int lane = 0; lane < lanes(); ++lane) {
        mean_grad[lane] = total(0, group_ * kWidth + lane) / samples_;
        mean_product[lane] = total(1, group_ * kWidth + lane) / samples_;
      }
      V* __restrict grad_plane = grad_plane_, * __restrict grad_total = grad_total_;
      clear(stamp_grads, stamp_size_);
      clear(grad_plane, area_);
      clear(grad_total, area_);
      for (int64_t frame = first_frame(0); frame < first_frame(1); ++frame) {
        const Acc* grads = maps_of(frame);
        visit(frame, [&](Pixel pixel, V y) PYREP_ALWAYS {
          const V normal = norm.normal(y);
          const V grad = norm.slope_at(norm.affine(normal)) * active_gradient(grads + pixel.cell, pixel);
          grad_plane[pixel.at] = norm.scale * norm.inverse * (grad - mean_grad - normal * mean_product);
          grad_total[pixel.at] += grad_plane[pixel.at];
        });
        apply_changes<true>(grad_plane, stamp_grads);
      }
      list_background();
      apply_changes<true>(grad_total, stamp_grads);
    });
  }

  void write_gradients() {
    if (parts_.index) return;
    const auto put = [](void* grad, int64_t at, double value) { static_cast<Acc*>(grad)[at] = Acc(value); };
    const FrameMaps::Weights& grads = op_.grads;
    for (int64_t c = 0; c < op_.hidden; ++c) {
      const auto summed = [&](V* own, int64_t size, int64_t at) {
        double sum = 0;
        for (int part = 0; part < parts_.count; ++part)
          sum += parts_.copy_in(part, own)[c / kWidth * size + at][c % kWidth];
        return sum;
      };
      if (grads.shift) put(grads.shift, c, total(0, c));
      if (grads.scale) put(grads.scale, c, total(1, c));
      for (int64_t i = 0; grads.first && i < stamp_size_; ++i)
        put(grads.first, c * stamp_size_ + flipped(i), summed(stamp_grads_, stamp_size_, i));
      for (int64_t i = 0; grads.second && i < taps_ * op_.outputs; ++i)
        put(grads.second, mixing_index(i) + c * taps_, summed(mixing_grads_, (taps_ + 1) * op_.outputs, i));
    }
  }

 private:
  struct Norm {
    V mean, inverse, scale, shift, slope;
    PYREP_ALWAYS V normal(V y) const { return (y - mean) * inverse; }
    PYREP_ALWAYS V affine(V normal) const { return normal * scale + shift; }
    PYREP_ALWAYS V slope_at(V before) const { return before > 0 ? splat(Acc(1)) : slope; }
  };

  static void clear(V* values, int64_t count) { __builtin_memset(values, 0, count * sizeof(V)); }
  int lanes() const { return int(smaller(kWidth, op_.hidden - group_ * kWidth)); }
  int64_t first_frame(int later) const { return part_start(op_.batch, parts_.index + later, parts_.count); }
  Acc* maps_of(int64_t frame) const { return static_cast<Acc*>(op_.out) + frame * op_.outputs * cells_; }
  int64_t mixing_index(int64_t i) const { return i % op_.outputs * op_.hidden * taps_ + i / op_.outputs; }

  // A stamp is the kernel turned by half a circle.
  int64_t flipped(int64_t i) const {
    const int64_t size = op_.kernel * op_.kernel;
    return i / size * size + size - 1 - i % size;
  }

  double total(int which, int64_t channel) const {
    double sum = 0;
    for (int part = 0; part < parts_.count; ++part) sum += parts_.copy_in(part, totals_)[2 * channel + which];
    return sum;
  }

  // One value for each of the group's channels.
  V gather(const void* values, int64_t first, int64_t step) const {
    V found{};
    for (int lane = 0; lane < lanes(); ++lane)
      found[lane] = static_cast<const Acc*>(values)[first + (group_ * kWidth + lane) * step];
    return found;
  }

  Norm group_norm() const {
    V inverse = gather(op_.moments, op_.hidden, 1);
    for (int lane = 0; lane < lanes(); ++lane) inverse[lane] = 1 / __builtin_sqrt(inverse[lane] + op_.eps);
    return {gather(op_.moments, 0, 1), inverse, gather(op_.values.scale, 0, 1), gather(op_.values.shift, 0, 1),
            splat(Acc(op_.slope))};
  }

  PYREP_ALWAYS V active_gradient(const Acc* grads, Pixel pixel) const {
    V sum{};
    for (int64_t o = 0; o < op_.outputs; ++o) sum += grads[o * cells_] * mixing_[pixel.tap * op_.outputs + o];
    return sum;
  }

  template <class Body>
  void for_each_group(Body body) {
    const int64_t margin = op_.kernel / 2, patch = op_.patch, across = op_.width / patch;
    for (int64_t i = 0; i < op_.width * op_.channels; ++i)
      sources_[i] = {i / op_.channels, i % op_.channels * op_.kernel * op_.kernel};
    for (int64_t i = 0; i < pixel_count_; ++i) {
      const int64_t y = i / op_.width, x = i % op_.width, cell = y / patch * across + x / patch;
      const bool inside = x / patch < across && cell < cells_;
      pixels_[i] = {int32_t((y + margin) * step_ + x + margin), int32_t(inside ? cell : 0),
                    int32_t(inside ? y % patch * patch + x % patch : taps_)};
    }
    for (group_ = 0; group_ < groups_; ++group_) {
      for (int64_t i = 0; i < stamp_size_; ++i) stamps_[i] = gather(op_.values.first, flipped(i), stamp_size_);
      clear(mixing_, (taps_ + 1) * op_.outputs);
      for (int64_t i = 0; i < taps_ * op_.outputs; ++i) mixing_[i] = gather(op_.values.second, mixing_index(i), taps_);
      clear(base_, area_);
      list_background();
      apply_changes<false>(base_, stamps_);
      __builtin_memcpy(plane_, base_, area_ * sizeof(V));
      body();
    }
  }

  void list_background() {
    change_count_ = 0;
    for (int64_t y = 0, size = op_.width * op_.channels; y < op_.height; ++y)
      for (int64_t i = 0; i < size; ++i) note(y, i, op_.background[y * size + i]);
  }

  void list_changes(const uint8_t* frame) {
    change_count_ = 0;
    for (int64_t y = 0, size = op_.width * op_.channels; y < op_.height; ++y) {
      const uint8_t *row = frame + y * size, *usual = op_.background + y * size;
      for (int64_t first = 0; first < size; first += 8) {
        if (first + 8 <= size && !__builtin_memcmp(row + first, usual + first, 8)) continue;
        for (int64_t i = first; i < smaller(first + 8, size); ++i) note(y, i, row[i] - usual[i]);
      }
    }
  }

  PYREP_ALWAYS void note(int64_t y, int64_t i, int difference) {
    changes_[change_count_] = {{y * step_ + sources_[i].at, sources_[i].stamp}, difference * (Acc(1) / 255)};
    change_count_ += difference != 0;
  }

  // Adds the stamps to the plane or, for the gradient, the plane to the stamps.
  template <bool kGradient>
  void apply_changes(V* plane, V* stamps) const {
    op_.kernel == 9 ? apply_changes<kGradient, 9>(plane, stamps) : apply_changes<kGradient, 1>(plane, stamps);
  }

  // kRun places of the plane stay in registers while all of one pixel's changes pass.
  template <bool kGradient, int kRun>
  void apply_changes(V* __restrict plane, V* __restrict stamps) const {
    const int64_t step = step_, kernel = kRun > 1 ? kRun : op_.kernel;
    for (const Change *first = changes_, *end = first + change_count_, *next = first; first < end; first = next) {
      while (next < end && next->source.at == first->source.at) ++next;
      for (int64_t y = 0; y < kernel; ++y)
        for (int64_t x = 0; x < kernel; x += kRun) {
          V *window = plane + first->source.at + y * step + x, run[kRun];
#pragma GCC unroll 9
          for (int i = 0; i < kRun; ++i) run[i] = window[i];
          for (const Change* change = first; change < next; ++change) {
            const Acc amount = change->amount;
            V* stamp = stamps + change->source.stamp + y * kernel + x;
#pragma GCC unroll 9
            for (int i = 0; i < kRun; ++i) {
              if constexpr (kGradient) stamp[i] += amount * run[i];
              else run[i] += amount * stamp[i];
            }
          }
#pragma GCC unroll 9
          for (int i = 0; i < kRun * !kGradient; ++i) window[i] = run[i];
        }
    }
  }

  // Calls body(pixel, its first convolution) for each of a frame's pixels, and end_row() after each row.
  template <class Body, class EndRow>
  PYREP_ALWAYS void visit(int64_t frame, Body body, EndRow end_row) {
    list_changes(op_.frames + frame * frame_size_);
    apply_changes<false>(plane_, stamps_);
    V* __restrict plane = plane_, * __restrict base = base_;
    for (const Pixel *pixel = pixels_, *end = pixel + pixel_count_; pixel < end; end_row())
      for (const Pixel* row_end = pixel + op_.width; pixel < row_end; ++pixel) {
        body(*pixel, plane[pixel->at]);
        plane[pixel->at] = base[pixel->at];
      }
  }
  template <class Body>
  PYREP_ALWAYS void visit(int64_t frame, Body body) {
    visit(frame, body, [] {});
  }

  // Sums two values over this part's frames: by row, then by frame, then in double.
  template <class Add>
  PYREP_ALWAYS void sum_pairs(Add add) {
    double* totals = totals_ + 2 * group_ * kWidth;
    __builtin_memset(totals, 0, 2 * kWidth * sizeof(double));
    for (int64_t frame = first_frame(0); frame < first_frame(1); ++frame) {
      V row[2] = {}, whole[2] = {};
      const auto end_row = [&]() PYREP_ALWAYS {
        for (int i = 0; i < 2; ++i) whole[i] += row[i], row[i] = V{};
      };
      visit(frame, [&](Pixel pixel, V y) PYREP_ALWAYS { add(frame, pixel, y, row[0], row[1]); }, end_row);
      for (int i = 0; i < 2 * kWidth; ++i) totals[i] += whole[i % 2][i / 2];
    }
  }

  const FrameMaps& op_;
  const Parts parts_;
  const int64_t step_, area_, pixel_count_, frame_size_, cells_, stamp_size_, taps_, groups_;
  const double samples_;
  V *const centres_, *const stamps_, *const mixing_;
  V *const base_, *const plane_, *const grad_plane_, *const grad_total_;  // with margins that stamps may spill into
  V *const sums_, *const stamp_grads_, *const mixing_grads_;
  double* const totals_;
  Source* const sources_;
  Change* const changes_;
  Pixel* const pixels_;
  int64_t group_ = 0, change_count_ = 0;
};

template <class Acc>
void run(const FrameMaps& op, const Launch& launch) {
  using P = Part<Acc>;
  const double work = 16.0 * op.batch * op.height * op.width * op.hidden;
  const Phases<P, FrameMaps> phases(op, part_count(launch, op.batch, work, kWorkPerThread));
  if (!op.backward) {
    phases.run(&P::sum_moments);
    phases.run(&P::write_moments);
    return phases.run(&P::forward);
  }
  phases.run(&P::sum_late_gradients);
  if (op.grads.first) phases.run(&P::sum_first_gradient);
  phases.run(&P::write_gradients);
}

}  // namespace

void frame_maps(const FrameMaps& op, const Launch& launch) {
  op.dtype == DType::f64 ? run<double>(op, launch) : run<float>(op, launch);
}

}  // namespace pyrep::PYREP_ISA
