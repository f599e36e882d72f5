#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/core/result.hpp"
#include "secateur/io/detail/json/cursor.hpp"
#include "secateur/io/stored_tensor.hpp"

// Reads and checks the header of a safetensors file. Nothing here raises.

namespace SECATEUR_NAMESPACE::detail {

/// Says what a file is that failed to open as safetensors, if it is a common stand-in.
inline problem other_format(const std::string& path, std::string_view content) {
  if (content.starts_with("version https://git-lfs")) {
    return refusal(path, " is a Git LFS pointer, not the weights; fetch them with `git lfs pull`");
  }
  const bool has_header = content.size() > 8 && content[8] == '{';
  const bool pickle =
      content.size() > 2 && content[0] == '\x80' && content[1] >= 2 && content[1] <= 5;
  if (!has_header && (pickle || content.starts_with("PK\x03\x04"))) {
    return refusal(path,
                   " is a pickle or zip archive, as torch.save writes; convert it to safetensors");
  }
  if (content.starts_with("GGUF")) {
    return refusal(path, " is a GGUF file, not safetensors");
  }
  return {};
}

struct safetensors_content {
  std::size_t data_start = 0;
  std::vector<io::stored_tensor> tensors;  ///< In name order.
  io::metadata metadata;
};

/// What counts towards the limits. The shards of a model share one.
struct header_totals {
  std::size_t bytes = 0;
  std::size_t tensors = 0;
  std::size_t metadata_entries = 0;
};

class header_reader {
 public:
  /// `where` starts each message.
  static result<safetensors_content> read(const std::string& where, std::string_view file,
                                          header_totals& totals) {
    const std::uint64_t length = file.size() < 8 ? 0 : load<std::uint64_t>(file.data());
    if (file.size() < 8 || length > file.size() - 8 || length > io::max_header_bytes) {
      return other_format(where, file).value_or(wrong_length(where, file.size(), length));
    }
    const char* const scope = totals.bytes > 0 ? ", with the shards before it," : "";
    totals.bytes += length;
    if (totals.bytes > io::max_header_bytes) {
      return refusal(where, scope, " has ", totals.bytes, " bytes of headers, and the limit is ",
                     io::max_header_bytes);
    }
    header_reader reader(file, length, totals, scope);
    reader.read_all();
    if (reader.json_.is_malformed()) {
      return other_format(where, file)
          .value_or(refusal(where, " is not a safetensors file: its header is not a JSON object: ",
                            reader.json_.fault(), ", at byte ", 8 + reader.json_.offset()));
    }
    if (!reader.json_.ok()) {
      return refusal(where, reader.json_.fault());
    }
    return std::move(reader.content_);
  }

 private:
  static constexpr std::string_view keys[] = {"dtype", "shape", "data_offsets"};

  header_reader(std::string_view file, std::size_t length, header_totals& totals, const char* scope)
      : json_(file.substr(8, length)),
        data_(std::as_bytes(std::span(file)).subspan(8 + length)),
        totals_(totals),
        scope_(scope) {
    content_.data_start = 8 + length;
  }

  static error wrong_length(const std::string& where, std::size_t size, std::uint64_t length) {
    if (size < 8) {
      return refusal(where, size == 0 ? " is empty" : " is truncated: it has under 8 bytes");
    }
    if (length > io::max_header_bytes) {
      return refusal(where, " is not a safetensors file: its first 8 bytes give a header of ",
                     length, " bytes, and the limit is ", io::max_header_bytes);
    }
    return refusal(where, " is truncated: it has ", size, " bytes but its header alone takes ",
                   length + 8);
  }

  void read_all() {
    bool has_metadata = false;
    json_.members([&](std::string key) {
      if (key != "__metadata__") {
        read_tensor(std::move(key));
      } else if (std::exchange(has_metadata, true)) {
        json_.stop(": __metadata__ is given twice");
      } else {
        read_metadata();
      }
    });
    json_.finish();
    if (json_.ok()) {
      sort_by_name();
      require_exact_cover();
    }
  }

  void count(std::size_t& total, std::size_t limit, const char* what) {
    if (++total > limit) {
      json_.stop(scope_, " has more ", what, " than the limit of ", limit);
    }
  }

  void read_metadata() {
    if (json_.peek() != json_kind::object) {
      if (json_.peek() != json_kind::word || json_.word() != "null") {
        json_.stop(": __metadata__ is not an object");
      }
      return;
    }
    json_.members([&](const std::string& key) {
      count(totals_.metadata_entries, io::max_metadata_entries, "metadata entries");
      if (json_.peek() != json_kind::text) {
        return json_.stop(": the metadata entry ", in_quotes(key), " is not a string");
      }
      std::string value = json_.text();
      if (const auto old = content_.metadata.find(key); old == content_.metadata.end()) {
        content_.metadata.emplace(key, std::move(value));
      } else if (old->second != value) {
        json_.stop(": the metadata entry ", in_quotes(key), " is given twice, with two values");
      }
    });
  }

  template <class... Parts>
  void refuse(const io::stored_tensor& tensor, const Parts&... parts) {
    json_.stop(": tensor ", in_quotes(tensor.name), parts...);
  }

  void read_tensor(std::string name) {
    count(totals_.tensors, io::max_tensors, "tensors");
    io::stored_tensor tensor{std::move(name)};
    read_fields(tensor);
    if (!json_.ok()) {
      return;
    }
    const std::uint64_t size = offsets_[1] - offsets_[0];
    if (const problem found = check_stored_size(tensor, size, "")) {
      return json_.stop(found->cause());
    }
    if (offsets_[1] > data_.size()) {
      return json_.stop(" is truncated: it has ", data_.size(), " bytes of data but tensor ",
                        in_quotes(tensor.name), " ends at byte ", offsets_[1]);
    }
    tensor.bytes = data_.subspan(offsets_[0], size);
    content_.tensors.push_back(std::move(tensor));
  }

  void read_fields(io::stored_tensor& tensor) {
    bool seen[std::size(keys)] = {};
    const auto field = [&](std::size_t place) {
      if (std::exchange(seen[place], true)) {
        refuse(tensor, " has ", keys[place], " twice");
      } else {
        read_field(tensor, place);
      }
    };
    if (json_.peek() == json_kind::object) {
      json_.members([&](const std::string& key) {
        const auto* const found = std::find(std::begin(keys), std::end(keys), key);
        found != std::end(keys) ? field(static_cast<std::size_t>(found - keys)) : json_.skip();
      });
    } else if (json_.peek() == json_kind::list) {
      // The reference reader also takes the three fields as a list.
      std::size_t place = 0;
      json_.items([&] {
        place < std::size(keys) ? field(place++) : refuse(tensor, " has more than three fields");
      });
    }
    for (std::size_t place = 0; place < std::size(keys); ++place) {
      if (!seen[place]) {
        refuse(tensor, " has no ", keys[place]);
      }
    }
  }

  void read_field(io::stored_tensor& tensor, std::size_t place) {
    const auto malformed = [&] { refuse(tensor, " has a malformed ", keys[place]); };
    if (place == 0) {
      if (json_.peek() != json_kind::text) {
        malformed();
      }
      tensor.dtype = json_.text(io::max_name_bytes);
    } else if (place == 1) {
      json_.counts(extents_, io::max_stored_rank, [&] {
        extents_.size() > io::max_stored_rank ? refuse(tensor, too_many_axes()) : malformed();
      });
      tensor.shape = extents_;  // a copy has no spare room
    } else {
      json_.counts(offsets_, 2, malformed);
      if (offsets_.size() != 2 || offsets_[0] > offsets_[1]) {
        malformed();
      }
    }
  }

  /// Readers differ on which of two entries with one name they keep, so those must be the same.
  void sort_by_name() {
    auto& tensors = content_.tensors;
    std::sort(tensors.begin(), tensors.end(), name_order);
    const auto repeats = [&](const io::stored_tensor& a, const io::stored_tensor& b) {
      if (a.name == b.name &&
          (a.dtype != b.dtype || a.shape != b.shape || a.bytes.data() != b.bytes.data())) {
        refuse(a, " is given twice, with two descriptions");
      }
      return a.name == b.name;
    };
    tensors.erase(std::unique(tensors.begin(), tensors.end(), repeats), tensors.end());
  }

  void require_exact_cover() {
    std::vector<const io::stored_tensor*> in_file_order;
    in_file_order.reserve(content_.tensors.size());
    for (const io::stored_tensor& tensor : content_.tensors) {
      in_file_order.push_back(&tensor);
    }
    std::sort(in_file_order.begin(), in_file_order.end(), [](const auto* a, const auto* b) {
      const std::byte* const first = a->bytes.data();
      const std::byte* const second = b->bytes.data();
      return first != second ? first < second : a->bytes.size() < b->bytes.size();
    });
    const std::byte* next = data_.data();
    for (const io::stored_tensor* tensor : in_file_order) {
      if (tensor->bytes.data() != next) {
        return refuse(*tensor,
                      tensor->bytes.data() < next ? " overlaps another" : " follows a gap");
      }
      next += tensor->bytes.size();
    }
    if (const std::byte* const end = data_.data() + data_.size(); next != end) {
      json_.stop(" has ", end - next, " bytes after its last tensor");
    }
  }

  json_cursor json_;
  std::span<const std::byte> data_;
  header_totals& totals_;
  const char* scope_;
  safetensors_content content_;
  std::vector<std::uint64_t> extents_;
  std::vector<std::uint64_t> offsets_;
};

}  // namespace SECATEUR_NAMESPACE::detail
