// One launch updates a batch of tensors. Their table travels in the kernel's arguments, so nothing
// is copied to the device first, and each block searches it for its chunk.
#include "cuda/pack.cuh"

namespace pyrep::cuda {
namespace {

constexpr int kBatchTensors = 80;
constexpr int64_t kChunk = 16 * kBlock;

struct EmaBatch {
  EmaPair pairs[kBatchTensors];
  int64_t first_chunk[kBatchTensors + 1];
  int count;
  double decay;
  const double* device_decay;
};
static_assert(sizeof(EmaBatch) <= 4096, "the limit on a kernel's arguments");

template <class P>
__device__ void blend_pack(const EmaPair& pair, int64_t at, EmaWeights<float> weights) {
  using T = typename P::Element;
  using Master = Pack<float, P::kSize>;
  auto value = P::load(pair.target, at);
  const auto source = P::load(pair.source, at);
  if (pair.master) {
    const auto master = Master::load(pair.master, at);
    for (int k = 0; k < P::kSize; ++k) value[k] = ema_start(value[k], master[k], float(T(master[k])));
  }
  for (int k = 0; k < P::kSize; ++k) value[k] = ema_blend(value[k], source[k], weights);
  Master::store(pair.master, at, [&](int k) { return value[k]; });
  P::store(pair.target, at, [&](int k) { return value[k]; });
}

template <class T>
__device__ void blend_chunk(const EmaPair& pair, int64_t begin, EmaWeights<float> weights) {
  constexpr int kWide = WidePack<T>::kSize;
  const int64_t end = smaller(begin + kChunk, pair.size);
  const bool aligned = is_aligned(pair.target) && is_aligned(pair.source) && is_aligned(pair.master);
  const int64_t wide_end = aligned ? end - end % kWide : begin;
  for (int64_t at = begin + threadIdx.x * kWide; at < wide_end; at += kBlock * kWide)
    blend_pack<WidePack<T>>(pair, at, weights);
  for (int64_t at = wide_end + threadIdx.x; at < end; at += kBlock) blend_pack<Pack<T, 1>>(pair, at, weights);
}

PYREP_KERNEL ema_kernel(const __grid_constant__ EmaBatch batch) {
  const auto weights = EmaWeights<float>::of(batch.device_decay ? *batch.device_decay : batch.decay);
  for (int64_t chunk = blockIdx.x; chunk < batch.first_chunk[batch.count]; chunk += gridDim.x) {
    int low = 0;
    for (int high = batch.count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (batch.first_chunk[middle] <= chunk) low = middle;
      else high = middle;
    }
    const EmaPair pair = batch.pairs[low];
    const int64_t begin = (chunk - batch.first_chunk[low]) * kChunk;
    if (pair.dtype == DType::bf16) blend_chunk<__nv_bfloat16>(pair, begin, weights);
    else if (pair.dtype == DType::f16) blend_chunk<__half>(pair, begin, weights);
    else blend_chunk<float>(pair, begin, weights);
  }
}

}  // namespace

void ema_update(const EmaUpdate& op, const Launch& launch) {
  for (int64_t first = 0; first < op.count; first += kBatchTensors) {
    EmaBatch batch{};
    batch.count = int(smaller(kBatchTensors, op.count - first));
    batch.decay = op.decay;
    batch.device_decay = op.device_decay;
    for (int i = 0; i < batch.count; ++i) {
      batch.pairs[i] = op.pairs[first + i];
      batch.first_chunk[i + 1] = batch.first_chunk[i] + ceil_div(batch.pairs[i].size, kChunk);
    }
    launch_kernel(ema_kernel, launch, batch.first_chunk[batch.count], 0, batch);
  }
}

}  // namespace pyrep::cuda
