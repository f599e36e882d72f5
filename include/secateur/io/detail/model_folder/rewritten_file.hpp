#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "secateur/io/detail/files/spool_file.hpp"
#include "secateur/io/detail/model_folder/layout.hpp"
#include "secateur/io/safetensors_file.hpp"

// One file of a model that is written again.

namespace SECATEUR_NAMESPACE::detail {

/// Bytes in the spool.
struct spooled_run {
  std::uint64_t offset = 0;
  std::uint64_t count = 0;
};

/// A new tensor, whose bytes come from `make` or else from the spool.
struct new_tensor {
  io::stored_tensor tensor;
  std::vector<spooled_run> runs = {};
  std::function<std::vector<std::byte>()> make = {};
};

struct rewritten_file {
  const io::safetensors_file* old = nullptr;
  io::file_batch::file* out = nullptr;  ///< Null in a dry run.
  io::metadata text = {};
  bool is_changed = false;

  /// Returns where the bytes end.
  std::uint64_t write(std::uint64_t offset, std::span<const std::byte> bytes) const {
    if (out != nullptr) {
      out->write(offset, bytes);
    }
    return offset + bytes.size();
  }

  /// Returns the size of the file.
  std::uint64_t write_anew(const std::vector<const io::stored_tensor*>& held,
                           const std::map<std::string_view, const new_tensor*>& fresh,
                           spool_file* spool,
                           const std::function<void(std::string_view)>& on_tensor) const {
    std::vector<io::stored_tensor> tensors;
    tensors.reserve(held.size());
    for (const io::stored_tensor* tensor : held) {
      tensors.push_back(*tensor);
    }
    const std::string header = new_header(*old, tensors, text);
    std::uint64_t offset = write(0, std::as_bytes(std::span(header)));
    const auto take = [&](std::span<const std::byte> bytes) { offset = write(offset, bytes); };
    for (const io::stored_tensor& tensor : tensors) {
      const std::uint64_t end = offset + data_bytes_of(tensor);
      if (const auto found = fresh.find(tensor.name); found == fresh.end()) {
        take(tensor.bytes);
      } else if (found->second->make) {
        const std::vector<std::byte> bytes = found->second->make();
        raise_if(check_stored_size(tensor, bytes.size(), old->path().string()));
        take(bytes);
      } else if (spool != nullptr) {
        for (const spooled_run& part : found->second->runs) {
          spool->read(part.offset, part.count, take);
        }
      }
      offset = end;
      if (on_tensor) {
        on_tensor(tensor.name);
      }
    }
    return offset;
  }
};

}  // namespace SECATEUR_NAMESPACE::detail
