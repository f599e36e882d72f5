#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "secateur/core/result.hpp"

namespace SECATEUR_NAMESPACE {
namespace detail {

/// What `errno` says.
inline error file_error(const char* action, const std::filesystem::path& path, int code = errno) {
  return refusal("cannot ", action, " ", path.string(), ": ",
                 std::generic_category().message(code));
}

[[noreturn]] inline void fail_on_file(const char* action, const std::filesystem::path& path,
                                      int code = errno) {
  detail::raise(file_error(action, path, code));
}

class descriptor {
 public:
  explicit descriptor(int number = -1) : number_(number) {}
  descriptor(descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  descriptor& operator=(descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~descriptor() {
    if (number_ >= 0) {
      ::close(number_);
    }
  }

  [[nodiscard]] int get() const { return number_; }
  /// False, with `errno`, if it reports a failed write, as a network file system may.
  bool close() { return ::close(std::exchange(number_, -1)) == 0 || errno == EINTR; }

 private:
  int number_;
};

/// A whole file, read-only. Copies share the mapping. Renaming another file over it is harmless.
class mapped_file {
 public:
  explicit mapped_file(const std::filesystem::path& path) : mapped_file(try_open(path).value()) {}

  static result<mapped_file> try_open(const std::filesystem::path& path) {
    // Without O_NONBLOCK, opening a pipe would wait for a writer instead of being refused.
    const descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    struct stat status{};
    if (file.get() < 0 || ::fstat(file.get(), &status) != 0) {
      return file_error("read", path);
    }
    if (!S_ISREG(status.st_mode)) {
      return refusal("cannot read ", path.string(), ": it is not a regular file");
    }
    const auto size = static_cast<std::size_t>(status.st_size);
    if (size == 0) {
      return mapped_file(nullptr, 0);
    }
    void* const data = ::mmap(nullptr, size, PROT_READ, MAP_SHARED, file.get(), 0);
    if (data == MAP_FAILED) {
      return file_error("map", path);
    }
    return mapped_file({data, [size](void* mapped) { ::munmap(mapped, size); }}, size);
  }

  /// Content that no file holds.
  explicit mapped_file(const std::shared_ptr<std::string>& content)
      : data_(content, content->data()), size_(content->size()) {}

  [[nodiscard]] std::span<const std::byte> bytes() const {
    return {static_cast<const std::byte*>(data_.get()), size_};
  }
  [[nodiscard]] std::string_view text() const {
    return {static_cast<const char*>(data_.get()), size_};
  }

 private:
  mapped_file(std::shared_ptr<void> data, std::size_t size) : data_(std::move(data)), size_(size) {}

  std::shared_ptr<void> data_;
  std::size_t size_ = 0;
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
