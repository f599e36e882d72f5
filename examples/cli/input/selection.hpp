#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "input/roles.hpp"

namespace cli {

/// Refuses an --include or --exclude that matches nothing.
void require_globs_match(const std::vector<stored_tensor>& all, const rewrite_options& options);

std::vector<std::string_view> names_in(const std::vector<stored_tensor>& all);

/// For each name, whether --include and --exclude leave it.
std::vector<bool> left_by_globs(std::vector<std::string_view> names,
                                const rewrite_options& options);

/// What prune and quantize work on. A glob that selects nothing is an error. A normed weight
/// answers to the name of its direction and to "MODULE.weight".
class selection {
 public:
  selection(const model_source& model, const model_roles& roles, const rewrite_options& options);

  /// The weights that the globs leave, and other floating tensors that --include names in full, in
  /// name order.
  [[nodiscard]] const std::vector<layer>& layers() const& { return layers_; }
  [[nodiscard]] std::vector<layer> layers() && { return std::move(layers_); }

  /// Whether --include has its full name.
  [[nodiscard]] bool is_named(const stored_tensor& tensor) const { return marks_of(tensor).named; }
  [[nodiscard]] bool is_excluded(const stored_tensor& tensor) const {
    return marks_of(tensor).excluded;
  }

 private:
  struct marks {
    bool included = false;
    bool named = false;
    bool excluded = false;
  };

  void mark(const model_roles& roles, const rewrite_options& options);
  [[nodiscard]] const marks& marks_of(const stored_tensor& tensor) const {
    return marks_[static_cast<std::size_t>(&tensor - all_.data())];
  }

  const std::vector<stored_tensor>& all_;
  std::vector<marks> marks_;
  std::vector<layer> layers_;
};

/// Refuses a gain that is to be changed by itself beside its weight.
[[noreturn]] void refuse_gain_beside(const layer& weight);

/// Says that these embeddings and heads kept their rows, and that `means` can name them.
std::string spared_note(const std::vector<std::string>& names, const std::string& means);

}  // namespace cli
