#pragma once

#include <cstddef>
#include <cstdint>
#include <fstream>
#include <span>
#include <string>
#include <vector>

#include <secateur/core/result.hpp>

namespace engine {

/// Images or labels in the IDX format of MNIST: equally long records of bytes.
class idx_file {
 public:
  static secateur::result<idx_file> read(const std::string& path, std::size_t rank) {
    idx_file made;
    std::ifstream in(path, std::ios::binary);
    for (char block[1 << 16]; in.read(block, sizeof block).gcount() > 0;) {
      made.bytes_.insert(made.bytes_.end(), block, block + in.gcount());
    }
    if (!in.eof()) {
      return secateur::error("cannot read " + path);
    }
    made.header_ = 4 * (1 + rank);
    bool is_sound = made.bytes_.size() > made.header_ && made.word(0) == 0x800 + rank;
    // Dividing cannot overflow.
    std::size_t left = made.bytes_.size() - made.header_;
    for (std::size_t axis = 1; is_sound && axis <= rank; ++axis) {
      is_sound = made.word(axis) > 0 && left % made.word(axis) == 0;
      left /= is_sound ? made.word(axis) : 1;
    }
    if (!is_sound || left != 1) {
      return secateur::error(path + " is not an unpacked IDX file of bytes with rank " +
                             std::to_string(rank));
    }
    return made;
  }

  [[nodiscard]] std::size_t size() const { return word(1); }
  [[nodiscard]] std::span<const std::uint8_t> operator[](std::size_t index) const {
    const std::size_t length = (bytes_.size() - header_) / size();
    return std::span(bytes_).subspan(header_ + index * length, length);
  }

 private:
  idx_file() = default;

  /// Of the header, which is big-endian.
  [[nodiscard]] std::size_t word(std::size_t index) const {
    std::size_t value = 0;
    for (const std::uint8_t byte : std::span(bytes_).subspan(4 * index, 4)) {
      value = value << 8U | byte;
    }
    return value;
  }

  std::vector<std::uint8_t> bytes_;
  std::size_t header_ = 0;
};

}  // namespace engine
