#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <memory_resource>

#include "secateur/core/destination.hpp"
#include "secateur/core/executor.hpp"
#include "secateur/core/scratch.hpp"
#include "secateur/core/shape.hpp"
#include "secateur/gpu/arena.cuh"
#include "secateur/gpu/context.cuh"

namespace SECATEUR_NAMESPACE {

/// Where a `gpu` executor gets its memory.
struct gpu_options {
  /// Memory on the executor's GPU, which must outlive it and its work. Null means that it
  /// allocates its own.
  void* scratch = nullptr;
  /// The size of `scratch`. `gpu::scratch_bytes` says what is enough.
  std::size_t scratch_bytes = 0;
  /// For state objects and scratch. Null means cudaMallocAsync, or cudaMalloc where there is none.
  std::shared_ptr<gpu_allocator> allocator = nullptr;
};

namespace detail {

/// Sizes that decide which path runs. No result depends on them; tests shrink them to reach every
/// path with small inputs.
struct gpu_tuning {
  std::int64_t most_blocks = 1 << 20;
  std::int64_t least_sampled = 1 << 17;  ///< Fewer keys are counted with no sample.
  std::int64_t spare_band = 1 << 16;     ///< Band entries beyond those that grow with the input.
  double standard_errors = 4;            ///< Half the width of the band around the sampled cut.
  std::uint32_t cached_keys = 2048;      ///< At most this many of a row, or of a task's band.
  std::int64_t* fallbacks = nullptr;     ///< If set, counts the samples that missed the cut.
  std::int64_t long_row = 1 << 17;       ///< From this length on, a few rows share all blocks.
  bool hot_paths = true;
};

/// One launch that a batch holds back.
struct recorded_launch {
  /// Queues `count` kernels of one type, from `on_gpu`, or if that is null one from `on_host`.
  cudaError_t (*queue)(cudaStream_t stream, const recorded_launch& shape, const void* on_host,
                       const void* on_gpu, int count);
  int blocks;
  int threads;
  std::size_t bytes;  ///< Of the kernel.
  bool runs_alone;
};

/// What an executor knows of its open batch. See batch.cuh.
class launch_recorder {
 public:
  virtual ~launch_recorder() = default;

  // These two are for inside a lane.
  virtual void record(const recorded_launch& launch, const void* kernel) = 0;
  virtual void write(const void* from, std::size_t bytes, void* to) = 0;
  /// Queues all that was recorded.
  virtual void flush() = 0;

  /// That of the lane which is open, if one is.
  fault_record* lane_fault = nullptr;
};

struct gpu_state {
  gpu_state(int gpu, cudaStream_t queue, const gpu_options& options)
      : ordinal(gpu),
        stream(queue),
        context(std::make_shared<gpu_context>(gpu, queue, options.allocator)),
        arena(*context, options.scratch, options.scratch_bytes),
        tables(context->heap().pinned()) {
    check_cuda(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, gpu),
               "describe the GPU");
    check_cuda(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu),
               "describe the GPU");
    check_cuda(cudaDeviceGetAttribute(&reads_any_memory, cudaDevAttrPageableMemoryAccess, gpu),
               "describe the GPU");
    require_pointer(options.scratch);
    context->clear_fault();
  }
  gpu_state(const gpu_state&) = delete;
  gpu_state& operator=(const gpu_state&) = delete;
  ~gpu_state() = default;

  [[nodiscard]] bool is_in_lane() const { return batch != nullptr && batch->lane_fault != nullptr; }
  /// Where the kernels that are launched now keep their faults.
  [[nodiscard]] fault_record* fault() const {
    return is_in_lane() ? batch->lane_fault : context->fault();
  }

  void require_ordinal(int found) const {
    if (found != device::current && found != ordinal) {
      fail("the data is on GPU ", found, " but the executor is on GPU ", ordinal);
    }
  }

  /// Asks CUDA where the memory really is, whatever its view says.
  void require_pointer(const void* data) const {
    if (data == nullptr || context->note_use(data)) {
      return;
    }
    const device_guard guard(ordinal);
    cudaPointerAttributes found{};
    check_cuda(cudaPointerGetAttributes(&found, data), "look up a pointer");
    if (found.type == cudaMemoryTypeDevice) {
      require_ordinal(found.device);
    } else if (found.type == cudaMemoryTypeUnregistered && reads_any_memory == 0) {
      fail("a device view points to host memory, which GPU ", ordinal, " cannot read");
    }
  }

  int ordinal;
  cudaStream_t stream;
  int processors = 0;
  int shared_bytes = 0;  ///< The most shared memory that a block can be given.
  int reads_any_memory = 0;
  gpu_tuning tuning;
  std::shared_ptr<gpu_context> context;
  gpu_arena arena;
  pinned_memory tables;
  launch_recorder* batch = nullptr;
  std::uint64_t lanes = 0;        ///< How many have been opened, and so the number of the last.
  std::uint64_t failed_lane = 0;  ///< That of the fault which `wait` threw last.
  scratch_stack host_scratch{std::pmr::new_delete_resource()};
};

struct gpu_access;

}  // namespace detail

/// Queues calls on one stream of one GPU, and leaves the caller's current device as it was. A call
/// waits only to return a host value. One executor serves one calling thread at a time.
///
/// A fault in the data, such as a NaN score, is thrown by the next wait. Until then the
/// executor's calls write nothing, so a bad mask is never applied.
class gpu {
 public:
  using space_type = device;

  /// The default stream of the current GPU.
  gpu() : gpu(device{}) {}
  /// On the stream's GPU.
  explicit gpu(cudaStream_t stream, const gpu_options& options = {})
      : gpu(device_of(stream), stream, options) {}
  explicit gpu(device which, cudaStream_t stream = nullptr, const gpu_options& options = {}) {
    const int ordinal = detail::require_gpu(which);
    const detail::device_guard guard(ordinal);
    if (const int found = device_of(stream).ordinal; found != ordinal) {
      detail::fail("the stream is on GPU ", found, " but the executor is on GPU ", ordinal);
    }
    state_ = std::make_unique<detail::gpu_state>(ordinal, detail::spelled_out(stream), options);
  }

  [[nodiscard]] device space() const { return {state_->ordinal}; }
  /// Work that is queued on it follows that of all calls so far.
  [[nodiscard]] cudaStream_t stream() const {
    if (state_->batch != nullptr) {
      state_->batch->flush();
    }
    return state_->stream;
  }

  /// Returns when the stream is idle. Throws the first fault in the data since the last wait.
  void wait() {
    const detail::device_guard guard(state_->ordinal);
    detail::require_not_capturing(stream(), "wait for a result");
    state_->context->collect();
    if (const detail::fault_record found = state_->context->take_fault(); found.raise) {
      state_->failed_lane = found.lane;
      found.raise(found.report);
    }
  }

  /// The bytes of scratch that the executor has allocated and holds for reuse.
  [[nodiscard]] std::size_t scratch_held() const { return state_->arena.owned_bytes(); }
  /// Gives that scratch back, in stream order. Graphs captured so far must not be launched again.
  void release_scratch() {
    const detail::device_guard guard(state_->ordinal);
    detail::require_not_capturing(stream(), "release scratch");
    state_->arena.release();
    state_->context->collect();
  }

  /// Waits for the whole GPU, and gives back all memory of the objects and executors that are gone.
  static void release_unused(device which = {}) {
    const int ordinal = detail::require_gpu(which);
    const detail::device_guard guard(ordinal);
    detail::gpu_heap::of(ordinal).finish_all_work();
  }

  /// Enough scratch for any call on `tensors` tensors with `elements` elements in all. `units` is
  /// their number of scales or of scores read out, summed or given by unit; it is 0 for single
  /// elements ranked by `level`, `taylor_fo`, `given_scores` or `score`. An observer that searches
  /// groups or blocks of more than 2^21 elements needs 4 bytes more for each element of one.
  template <detail::integer Elements, detail::integer Units = int, detail::integer Tensors = int>
  [[nodiscard]] static std::size_t scratch_bytes(Elements elements, Units units = 0,
                                                 Tensors tensors = 1) {
    const auto count = [](auto value) { return static_cast<std::size_t>(shape{value}.size()); };
    return count(elements) / 2 + 32 * count(units) + 4096 * count(tensors) +
           (std::size_t{12} << 20);
  }

 private:
  friend struct detail::gpu_access;

  static device device_of(cudaStream_t stream) {
    detail::require_gpu({});
    detail::require_not_capturing(stream, "make an executor");
    return {detail::gpu_of(stream)};
  }

  std::unique_ptr<detail::gpu_state> state_;
};

namespace detail {

/// None, if there is no working driver.
inline int count_gpus() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  ignore_failure(result);
  return result == cudaSuccess ? count : 0;
}

inline std::shared_ptr<device_memory> open_gpu(device which) {
  const auto context = std::make_shared<gpu_context>(require_gpu(which));
  context->clear_fault();
  return context;
}

// This makes no call to CUDA.
inline const gpu_directory& listed_gpus = program_gpus = gpu_directory{count_gpus, open_gpu};

template <>
inline constexpr bool is_executor<gpu> = true;

struct gpu_access {
  static gpu_state& state(gpu& ex) { return *ex.state_; }
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
