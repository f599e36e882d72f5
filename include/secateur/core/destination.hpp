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

/// How code that has no CUDA reaches the GPUs. Including gpu.cuh anywhere in a program sets it.
struct gpu_directory {
  int (*count)() = nullptr;
  std::shared_ptr<device_memory> (*open)(device) = nullptr;
};

inline constinit gpu_directory program_gpus;

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
