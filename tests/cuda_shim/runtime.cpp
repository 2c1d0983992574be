// Runs a CUDA grid on one CPU thread. Blocks go one after another, and a block's threads are fibers.
//
// Each warp runs as far as the next barrier before another starts, first to last in one block and
// last to first in the next, so a missing barrier reads stale data whichever way the data flows.
// Shared memory starts as NaNs, and a barrier or shuffle that not all threads reach is an error.
#include <cuda_runtime.h>
#include <sanitizer/asan_interface.h>
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <mutex>

dim3 threadIdx, blockIdx, blockDim, gridDim;

constexpr size_t kMaxSharedBytes = 48 * 1024;  // without opting in to more
namespace pyrep::cuda {
alignas(16) double block_memory[kMaxSharedBytes / sizeof(double)];
}

// The tests read and set these through ctypes.
extern "C" {
__attribute__((visibility("default"))) int shim_launches = 0;
// Every kernel promises to loop past its grid, so a small grid must give the same results.
__attribute__((visibility("default"))) int shim_grid_limit = 0;
}

namespace shim {
namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 64 * 1024;

enum class State { ready, shuffling, at_barrier, done };

struct Fiber {
  void* resume_point[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  State state = State::done;
  uint64_t sent = 0, received = 0;
  int lane_xor = 0;
};

Fiber scheduler, fibers[kMaxThreads];
const std::function<void()>* kernel;
cudaError_t fault;
unsigned blocks_run = 0;

void announce_leaving([[maybe_unused]] const Fiber& to) {
#ifdef __SANITIZE_ADDRESS__
  static void* fake_stack;
  __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
#endif
}

void announce_arrival([[maybe_unused]] const Fiber& at) {
#ifdef __SANITIZE_ADDRESS__
  if (&at == &scheduler) __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
  else __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
#endif
}

void fiber_main();

// Not swapcontext, which makes a system call each time.
__attribute__((noinline, no_sanitize_address)) void jump(Fiber& to, bool fresh) {
  announce_leaving(to);
  if (!fresh) __builtin_longjmp(to.resume_point, 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = const_cast<void*>(to.stack);
  start.uc_stack.ss_size = to.stack_bytes;
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

__attribute__((noinline, no_sanitize_address)) void switch_to(Fiber& from, Fiber& to, bool fresh = false) {
  if (!__builtin_setjmp(from.resume_point)) jump(to, fresh);
  announce_arrival(from);
}

void pause(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  switch_to(self, scheduler);
}

void fiber_main() {
  announce_arrival(fibers[threadIdx.x]);
  for (;;) {
    (*kernel)();
    pause(State::done);
  }
}

void resume(unsigned thread) {
  static std::unique_ptr<char[]> stacks[kMaxThreads];
  Fiber& fiber = fibers[thread];
  const bool fresh = !fiber.stack;
  if (fresh) {
    stacks[thread].reset(new char[kStackBytes]);
    fiber.stack = stacks[thread].get();
    fiber.stack_bytes = kStackBytes;
  }
  threadIdx = dim3(thread, 0, 0);
  switch_to(scheduler, fiber, fresh);
}

unsigned count(State state, unsigned first, unsigned threads) {
  return std::count_if(fibers + first, fibers + first + threads, [&](const Fiber& f) { return f.state == state; });
}

void run_warp(unsigned first, bool reversed) {
  for (;;) {
    for (unsigned i = 0; i < kWarp; ++i) {
      const unsigned thread = first + (reversed ? kWarp - 1 - i : i);
      if (fibers[thread].state != State::done) resume(thread);
    }
    const unsigned shuffling = count(State::shuffling, first, kWarp);
    if (shuffling == 0) return;
    if (shuffling != kWarp) fault = "only part of a warp reached a shuffle";
    for (unsigned lane = 0; lane < kWarp; ++lane)
      fibers[first + lane].received = fibers[first + (lane ^ fibers[first + lane].lane_xor) % kWarp].sent;
  }
}

void run_block(size_t shared_bytes) {
  char* shared = reinterpret_cast<char*>(pyrep::cuda::block_memory);
  std::memset(shared, 0xff, shared_bytes);
  ASAN_POISON_MEMORY_REGION(shared + shared_bytes, kMaxSharedBytes - shared_bytes);
  const unsigned threads = blockDim.x;
  const bool reversed = blocks_run++ % 2;
  for (unsigned thread = 0; thread < threads; ++thread) fibers[thread].state = State::ready;
  for (unsigned waiting = threads; waiting;) {
    for (unsigned first = 0; first < threads; first += kWarp)
      run_warp(reversed ? threads - kWarp - first : first, reversed);
    waiting = count(State::at_barrier, 0, threads);
    if (waiting && waiting != threads) fault = "only part of a block reached a barrier";
  }
  ASAN_UNPOISON_MEMORY_REGION(shared, kMaxSharedBytes);
}

}  // namespace

uint64_t exchange(unsigned mask, uint64_t bits, int lane_xor) {
  if (mask != 0xffffffff) fault = "the shim only shuffles whole warps";
  Fiber& self = fibers[threadIdx.x];
  self.sent = bits;
  self.lane_xor = lane_xor;
  pause(State::shuffling);
  return self.received;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  gridDim = config.gridDim;
  blockDim = config.blockDim;
  if (gridDim.x == 0 || gridDim.x > 0x7fffffff || blockDim.x == 0 || blockDim.x > kMaxThreads ||
      config.dynamicSmemBytes > kMaxSharedBytes)
    return "invalid configuration argument";
  if (gridDim.y * gridDim.z * blockDim.y * blockDim.z != 1 || blockDim.x % kWarp)
    return "the shim only runs rows of whole warps";
  if (shim_grid_limit) gridDim.x = std::min<unsigned>(gridDim.x, shim_grid_limit);
  ++shim_launches;
  kernel = &thread;
  fault = cudaSuccess;
  for (unsigned block = gridDim.x; block-- > 0;) {  // backwards, since CUDA promises no order
    blockIdx = dim3(block, 0, 0);
    run_block(config.dynamicSmemBytes);
  }
  return fault;
}

}  // namespace shim

void __syncthreads() { shim::pause(shim::State::at_barrier); }
