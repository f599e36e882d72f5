#pragma once

#include <cstddef>
#include <cstring>
#include <memory>

#include "secateur/core/buffer.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

// These stand for an executor in a call of `to`, which only allocates and copies.

struct host_destination {
  using space_type = host;

  [[nodiscard]] static host space() { return {}; }
  [[nodiscard]] static buffer<host> allocate(std::size_t bytes) { return buffer<host>(bytes); }
  [[nodiscard]] static buffer<host> copy_of(const void* data, std::size_t bytes) {
    buffer<host> copy(bytes);
    if (bytes > 0) {
      std::memcpy(copy.data(), data, bytes);
    }
    return copy;
  }
};

struct gpu_destination {
  using space_type = device;

  [[nodiscard]] device space() const { return memory->space(); }
  [[nodiscard]] buffer<device> allocate(std::size_t bytes) const { return {memory, bytes}; }
  [[nodiscard]] buffer<device> copy_of(const void* data, std::size_t bytes) const {
    buffer<device> copy(memory, bytes);
    if (bytes > 0) {
      memory->copy(data, bytes, copy.data());
    }
    return copy;
  }

  std::shared_ptr<device_memory> memory;
};

template <class T>
concept destination = std::same_as<T, host_destination> || std::same_as<T, gpu_destination>;

template <destination To>
inline constexpr bool is_executor<To> = true;

inline namespace SECATEUR_BASELINE {

template <destination To>
struct backend<To> {
  static auto make_buffer(To& to, std::size_t bytes) { return to.allocate(bytes); }
};

}  // namespace SECATEUR_BASELINE

struct gpu_set_access;

}  // namespace detail

/// The GPUs that state can be put on, as a value that any compiler can hold. The default has none;
/// `all_gpus()`, in gpu.cuh, has the machine's.
class gpu_set {
 public:
  /// They are numbered from 0.
  [[nodiscard]] int size() const { return size_; }

 private:
  friend struct detail::gpu_set_access;

  int size_ = 0;
  std::shared_ptr<detail::device_memory> (*open_)(device) = nullptr;
};

namespace detail {

struct gpu_set_access {
  static gpu_set make(int size, std::shared_ptr<device_memory> (*open)(device)) {
    gpu_set result;
    result.size_ = size;
    result.open_ = open;
    return result;
  }

  /// The set must hold that GPU.
  static gpu_destination open(const gpu_set& gpus, device which) { return {gpus.open_(which)}; }
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
