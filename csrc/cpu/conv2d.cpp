// A convolution is a linear layer over patches, which the matrix tile reads in place through tables
// of offsets. Each part takes a few whole images at a time, so that they stay in cache.
//
// With kPaired, forward pairs neighbouring channels, and the weight's gradient neighbouring images.
#include "cpu/planes.h"
#include "cpu/windows.h"
#include "cpu/winograd.h"
#include "cpu/winograd_backward.h"

namespace pyrep::PYREP_ISA {
namespace {

constexpr int64_t kTile = 96, kChunkBytes = 512 * 1024;

// Turning planes channels last pays if each value is in many products, or if a patch would span many cache lines.
bool reads_in_place(const Conv2d& op) {
  const int64_t products = op.down.outputs * op.across.outputs * op.layer.inputs * op.layer.width;
  const bool scattered = op.layer.inputs >= 1024 && op.down.size * op.across.size >= 16;
  return op.planar && products < 256 * channels_last(op).image && !scattered;
}

// Whether forward takes dot products along the rows of each patch. Planes must be turned for it, which overlap repays.
template <class Acc>
bool takes_dots(const Conv2d& op) {
  const bool overlapping = op.down.kernel * op.across.kernel >= 2.0 * op.down.stride * op.across.stride;
  const bool saves_packing = WeightRows<Acc>(op.layer, op.weight_dtype, 0, op.layer.inputs).in_place().data;
  const int64_t pixels = op.batch * op.down.outputs * op.across.outputs;
  return !op.backward && (overlapping || !reads_in_place(op)) &&
         dots_pay<Acc>(op.layer.width, op.down.kernel, op.across.kernel * op.channels, saves_packing * pixels);
}

// Many planes of a round size would crowd into a few sets of the first cache, so those are copied further apart.
template <class Acc>
ImageSteps planes(const Conv2d& op) {
  const int64_t size = op.down.size * op.across.size, bytes = size * sizeof(Acc);
  const int64_t roundness = smaller(bytes & -bytes, 4096);
  const bool crowded = roundness > kCacheLine && op.channels * roundness > 16384;
  const int64_t step = size + crowded * kCacheLine / sizeof(Acc);
  return {op.channels * step, 1, step};
}

template <class Acc, bool kPaired>
class Part {
  using V = Vec<Acc>;
  static constexpr int kPerWord = 1 + kPaired;

 public:
  Part(const Conv2d& op, Parts parts, Arena& shared, Arena& own)
      : op_(op),
        layer_(op.layer),
        parts_(parts),
        pixels_(op.down.outputs * op.across.outputs),
        image_size_(channels_last(op).image),
        dots_(!kPaired && takes_dots<Acc>(op)),
        in_place_(reads_in_place(op) && !dots_),
        layout_(in_place_ ? planes<Acc>(op) : channels_last(op)),
        chunk_(round_up(ceil_div(kChunkBytes, (image_size_ + pixels_ * layer_.width) * sizeof(Acc)), kPerWord)),
        linear_(layer_, op.weight_dtype, 0, layer_.inputs,
                {.input_grad = !!op.x_grad, .transposed = !op.backward && !dots_, .plain = dots_}, shared, own),
        images_(own, 1, chunk_ * layout_.image + kLanes<Acc>),
        out_(own, op.backward ? chunk_ * pixels_ : kTile, layer_.width),
        bias_(own, 1, layer_.width),
        steps_(own.take<Step>(larger(kTile, layer_.inputs))),
        runs_(own.take<Run>(op.down.kernel)),
        taps_(own.take<int64_t>(op.across.kernel * op.channels)) {
    if (layer_.grads.weight) weight_grad_ = {own, round_up(layer_.inputs, kLanes<Acc>), layer_.width};
    if (op.x_grad) {
      patches_ = {own, kTile, layer_.inputs};
      picked_ = {own, kTile, layer_.width};
      scratch_ = {own, kTile, layer_.width, kPaired};
    }
  }

  void prepare() {
    linear_.prepare(parts_);
    for (int64_t x = 0, tap = 0; x < op_.across.kernel; ++x)
      for (int64_t channel = 0; channel < op_.channels; ++channel)
        taps_[tap++] = x * layout_.pixel + channel * layout_.channel;
    bias_.clear(1);
    if (layer_.values.bias && !op_.backward) weights(layer_.values.bias).read(0, layer_.width, bias_[0]);
  }

  void forward() {
    for_each_chunk([&](int64_t first, int64_t images) {
      const Acc* x = kPaired ? reinterpret_cast<const Acc*>(static_cast<const BFloat16*>(op_.x) + first * image_size_)
                             : widened_images(first, images);
      for_each_window(op_, layout_, [&](Window window) {
        if (is_banded() && !window.clip(band_start(0), band_start(1))) return;
        const Panels<Acc>& weight = linear_.transposed();
        int64_t depth = 0, corners[kTile], outputs[kTile];
        // Offsets count from the first tap, since a corner may lie outside the images.
        int64_t origin = 0;
        Run* end = runs_;
        window.for_each_run([&](int64_t in_image, int64_t in_kernel, int64_t size) {
          if (end == runs_) origin = in_image;
          *end++ = {in_kernel, in_image - origin, size};
          for (int64_t i = 0; i < size && !dots_; i += kPerWord)
            steps_[depth++] = {(in_image - origin + taps_[i]) / kPerWord, (in_kernel + i) / kPerWord * weight.row_step};
        });
        window.for_each_tile(
            images, kTile,
            [&](int64_t row, int64_t corner, int64_t output) {
              corners[row] = end > runs_ ? (corner + origin) / kPerWord : 0;
              outputs[row] = first * pixels_ + output;
            },
            [&](int64_t count) {
              const auto start = Panels<Acc>::repeating(bias_[0]);
              const auto patch = [x, &corners](int64_t row) { return x + corners[row]; };
              if (dots_) multiply_by_dots(patch, count, linear_.plain(), runs_, end, start, out_, layer_.width);
              else
                multiply<kPaired, Acc, true>(
                    {count, layer_.width, depth, {x, 0, 0, corners, steps_}, weight, start, out_});
              write_outputs(outputs, count);
            });
      });
    });
  }

  void backward() {
    if (layer_.grads.weight) weight_grad_.clear(round_up(layer_.inputs, kLanes<Acc>));
    for_each_chunk([&](int64_t first, int64_t images) {
      read_gradients(first * pixels_, images * pixels_);
      for (int64_t row = 0; layer_.grads.bias && row < images * pixels_; row += kTile)
        out_.from(row).add_rows_to(bias_[0], smaller(kTile, images * pixels_ - row));
      if (op_.x_grad) write_input_gradient(first, images);
      if (layer_.grads.weight) add_weight_gradient(first, images);
    });
  }

  void write_gradients() {
    if (parts_.index == 0 && layer_.grads.bias)
      parts_.write_total<Acc>(bias_[0], layer_.width, weights(layer_.grads.bias), 0);
    if (layer_.grads.weight) linear_.write_turned_gradient(weight_grad_, parts_);
  }

 private:
  Tensor<Acc> tensor(const void* data) const { return {const_cast<void*>(data), op_.dtype}; }
  Tensor<Acc> weights(void* data) const { return {data, op_.weight_dtype}; }

  // With more parts than images, each takes a band of every image's output rows. Only forward has so many.
  bool is_banded() const { return parts_.count > op_.batch; }
  int64_t band_start(int later) const { return part_start(op_.down.outputs, parts_.index + later, parts_.count); }

  template <class Visit>
  void for_each_chunk(Visit visit) const {
    const int64_t begin = is_banded() ? 0 : part_start(op_.batch, parts_.index, parts_.count);
    const int64_t end = is_banded() ? op_.batch : part_start(op_.batch, parts_.index + 1, parts_.count);
    for (int64_t first = begin; first < end; first += chunk_) visit(first, smaller(chunk_, end - first));
  }

  const Acc* widened_images(int64_t first, int64_t images) const {
    if (op_.planar && !in_place_) {
      for (int64_t image = 0; image < images; ++image)
        tensor(op_.x).with_pointer((first + image) * image_size_, [&](const auto* planes) {
          read_planes(planes, op_.channels, image_size_ / op_.channels, images_[0] + image * image_size_);
        });
      return images_[0];
    }
    if (layout_.image != image_size_) {
      for (int64_t plane = 0, size = image_size_ / op_.channels; plane < images * op_.channels; ++plane)
        tensor(op_.x).read(first * image_size_ + plane * size, size, images_[0] + plane * layout_.channel);
      return images_[0];
    }
    if (size_of(op_.dtype) == sizeof(Acc)) return static_cast<const Acc*>(op_.x) + first * image_size_;
    tensor(op_.x).read(first * image_size_, images * image_size_, images_[0]);
    return images_[0];
  }

  // Also pairs the outputs' gradients, in place. An odd last image is paired with zeros.
  const Acc* paired_images(int64_t first, int64_t images) const {
    if constexpr (kPaired)
      for (int64_t image = 0; image < images; image += 2) {
        const bool both = image + 1 < images;
        const auto pair = [both](const auto* from, int64_t gap, int64_t size, Acc* to) PYREP_ALWAYS {
          for_each_vector<Acc>(0, size, [&](int64_t i, auto lanes) PYREP_ALWAYS {
            store(to + i, pair_across(load(from + i, lanes), both ? load(from + gap + i, lanes) : V{}), lanes);
          });
        };
        pair(static_cast<const BFloat16*>(op_.x) + (first + image) * image_size_, image_size_, image_size_,
             images_[0] + image / 2 * image_size_);
        for (int64_t pixel = 0; pixel < pixels_; ++pixel)
          pair(out_[image * pixels_ + pixel], pixels_ * out_.step, layer_.width, out_[image / 2 * pixels_ + pixel]);
      }
    return images_[0];
  }

  // Transposed, so that the patches are the factor that is read one value at a time.
  void add_weight_gradient(int64_t first, int64_t images) const {
    const Acc* x = kPaired ? paired_images(first, images) : widened_images(first, images);
    for_each_window(op_, layout_, [&](const Window& window) {
      window.for_each_tile(
          ceil_div(images, kPerWord), kTile,
          [&](int64_t row, int64_t corner, int64_t output) { steps_[row] = {corner, output * out_.step}; },
          [&](int64_t count) {
            window.for_each_run([&](int64_t in_image, int64_t in_kernel, int64_t size) {
              const Rows<Acc> sums = weight_grad_.from(in_kernel);
              multiply<kPaired, Acc, true>(
                  {size, layer_.width, count, {x + in_image, 0, 0, taps_, steps_}, out_, sums, sums});
            });
          });
    });
  }

  void write_input_gradient(int64_t first, int64_t images) const {
    Acc* const sums = images_[0];
    __builtin_memset(sums, 0, images * image_size_ * sizeof(Acc));
    for_each_window(op_, channels_last(op_), [&](const Window& window) {
      const int64_t kernel_row = op_.across.kernel * op_.channels;
      int64_t corners[kTile];
      window.for_each_tile(
          images, kTile,
          [&](int64_t row, int64_t corner, int64_t output) {
            corners[row] = corner;
            picked_.assign(row, out_[output], 1);
          },
          [&](int64_t count) {
            linear_.input_gradient(picked_, count, {}, patches_, scratch_, window.down.first_tap * kernel_row,
                                   smaller(window.down.end_tap * kernel_row, layer_.inputs));
            for (int64_t row = 0; row < count; ++row)
              window.for_each_run([&](int64_t in_image, int64_t in_kernel, int64_t size) PYREP_ALWAYS {
                const Acc* from = patches_[row] + in_kernel;
                Acc* to = sums + (corners[row] + in_image);
                for_each_vector<Acc>(0, size, [=](int64_t i, auto lanes) PYREP_ALWAYS {
                  store(to + i, load(to + i, lanes) + load(from + i, lanes), lanes);
                });
              });
          });
    });
    if (!op_.planar) return tensor(op_.x_grad).write(first * image_size_, images * image_size_, sums);
    for (int64_t image = 0; image < images; ++image)
      tensor(op_.x_grad).with_pointer((first + image) * image_size_, [&](auto* planes) {
        write_planes(sums + image * image_size_, op_.channels, image_size_ / op_.channels, planes);
      });
  }

  __attribute__((noinline)) void write_outputs(const int64_t* pixels, int64_t count) const {
    const ConvOutputs<Acc> outputs(op_);
    tensor(op_.out).with_pointer(0, [&](auto* out) PYREP_ALWAYS {
      for (int64_t row = 0, width = layer_.width; row < count; ++row)
        for_each_vector<Acc>(0, width,
                             [&, from = out_[row], at = pixels[row] * width](int64_t i, auto lanes)
                                 PYREP_ALWAYS { outputs.write(out, at + i, load(from + i), lanes); });
    });
  }

  __attribute__((noinline)) void read_gradients(int64_t first, int64_t count) const {
    const ConvOutputs<Acc> outputs(op_);
    tensor(op_.out).with_pointer(0, [&](const auto* grad) PYREP_ALWAYS {
      for (int64_t row = 0, width = layer_.width; row < count; ++row)
        for_each_vector<Acc>(0, width, [&, to = out_[row]](int64_t i, auto lanes) PYREP_ALWAYS {
          store(to + i, outputs.read_gradient(grad, (first + row) * width + i, lanes));
        });
    });
  }

  const Conv2d& op_;
  const Layer& layer_;
  const Parts parts_;
  const int64_t pixels_, image_size_;
  const bool dots_, in_place_;
  const ImageSteps layout_;  // of the images that are multiplied
  const int64_t chunk_;
  Linear<Acc, kPaired> linear_;
  Rows<Acc> images_, out_, bias_;  // in backward, the last two hold gradients
  Step* const steps_;
  Run* const runs_;
  int64_t* const taps_;  // where the values under one row of the kernel lie, from the first
  Rows<Acc> weight_grad_, patches_, picked_;
  PairScratch<Acc> scratch_;
};

}  // namespace

void conv2d(const Conv2d& op, const Launch& launch) {
  const double work = double(op.batch) * op.down.outputs * op.across.outputs * op.layer.inputs * op.layer.width;
  if (op.dtype == DType::f32 && !reads_in_place(op)) {
    const int count = part_count(launch, op.backward ? op.batch : launch.threads, work, kWorkPerThread);
    if (op.backward ? WinogradBackward<2>::run(op, count) || WinogradBackward<3>::run(op, count)
                    : Winograd<2>::run(op, count) || Winograd<3>::run(op, count))
      return;
  }
  // Forward reads pairs of channels as words, straight from the images.
  const bool pairable =
      !op.planar && (op.backward || (op.channels % 2 == 0 && reinterpret_cast<uintptr_t>(op.x) % 4 == 0));
  with_arithmetic(op.dtype == DType::bf16 && !pairable ? DType::f32 : op.dtype, [&]<class Acc, bool kPaired>() {
    using P = Part<Acc, kPaired>;
    const Phases<P, Conv2d> phases(
        op, part_count(launch, op.backward ? op.batch : larger(op.batch, op.down.outputs), work, kWorkPerThread));
    phases.run(&P::prepare);
    phases.run(op.backward ? &P::backward : &P::forward);
    if (op.backward) phases.run(&P::write_gradients);
  });
}

}  // namespace pyrep::PYREP_ISA
