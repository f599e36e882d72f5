#pragma once

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace test {

/// A fresh folder that is removed with its content.
class folder {
 public:
  folder() {
    std::string name = (std::filesystem::temp_directory_path() / "secateur-XXXXXX").string();
    if (::mkdtemp(name.data()) == nullptr) {
      throw std::runtime_error("cannot make a temporary folder");
    }
    root_ = name;
  }
  folder(const folder&) = delete;
  folder& operator=(const folder&) = delete;
  ~folder() {
    std::error_code ignored;
    std::filesystem::remove_all(root_, ignored);
  }

  std::filesystem::path operator/(const std::string& name) const { return root_ / name; }

  void write(const std::string& name, const std::string& content) const {
    std::filesystem::create_directories((root_ / name).parent_path());
    std::ofstream(root_ / name, std::ios::binary) << content;
  }

  [[nodiscard]] std::string read(const std::string& name) const {
    std::string content(std::filesystem::file_size(root_ / name), '\0');
    std::ifstream(root_ / name, std::ios::binary).read(content.data(), std::ssize(content));
    return content;
  }

  /// Every file and folder below, hidden ones too, with the content of each file.
  [[nodiscard]] std::map<std::string, std::string> snapshot() const {
    std::map<std::string, std::string> all;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(root_)) {
      const std::string name = entry.path().lexically_relative(root_).string();
      all[name] = entry.is_regular_file() ? read(name) : "";
    }
    return all;
  }

 private:
  std::filesystem::path root_;
};

template <class T>
std::string raw(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

/// A safetensors file, made without the library.
inline std::string with_header(const std::string& header, const std::string& data = "") {
  return raw<std::uint64_t>({header.size()}).append(header).append(data);
}

struct entry {
  std::string name;  ///< As JSON spells it.
  std::string shape;
  std::string data;
  std::string dtype = "F32";
};

/// In the order given, with no padding, so that tensors are as a rule unaligned.
inline std::string safetensors(const std::vector<entry>& entries) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  std::string data;
  for (const entry& one : entries) {
    header += ",\"" + one.name + R"(":{"dtype":")" + one.dtype + R"(","shape":)" + one.shape +
              R"(,"data_offsets":[)" + std::to_string(data.size()) + "," +
              std::to_string(data.size() + one.data.size()) + "]}";
    data += one.data;
  }
  return with_header(header + "}", data);
}

}  // namespace test
