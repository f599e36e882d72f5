#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace cli {

/// The `model_type`s in the config.json beside a model's file or index. It has none if there is no
/// such file, or if that is not a configuration of transformers.
class model_families {
 public:
  explicit model_families(const std::filesystem::path& entry);

  /// That of the innermost part of the model that holds the tensor, or empty.
  [[nodiscard]] std::string_view of(std::string_view tensor) const;

 private:
  /// A nested configuration, such as "decoder" or "text_config".
  struct part {
    std::string stem;  ///< What the name of its module starts with.
    std::string family;
    int depth = 0;
  };

  std::string family_;
  std::vector<part> parts_;
};

}  // namespace cli
