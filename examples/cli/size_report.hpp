#pragma once

#include <cstdint>
#include <string>

#include "packed_model.hpp"
#include "rewrite.hpp"
#include "statistics.hpp"

namespace cli {

inline nlohmann::ordered_json size_figures(std::int64_t before, std::int64_t after) {
  return {{"bytes_before", before}, {"bytes_after", after}, {"bytes_saved", before - after}};
}

/// Of the safetensors files, with their headers.
inline std::int64_t file_bytes(const safetensors_model& model) {
  std::int64_t bytes = 0;
  for (const sec::io::safetensors_file& file : model.files()) {
    bytes += std::ssize(file.bytes());
  }
  return bytes;
}

/// The report of a command that changes how tensors are stored, and not their values.
class size_report {
 public:
  /// `more` are further figures for the JSON.
  void add(const stored_tensor& tensor, const std::string& form, std::int64_t before,
           std::int64_t after, const nlohmann::ordered_json& more) {
    nlohmann::ordered_json entry = describe(tensor, more);
    entry.update(size_figures(before, after));
    tensors_.push_back(entry);
    rows_.push_back({tensor.name, tensor.shape_text(), form, grouped(before), grouped(after),
                     percent(share_of(after, before))});
  }

  /// Call it after the commit. Totals are of whole files, with their headers.
  void print(const rewrite& out, const rewrite_options& options, std::int64_t before,
             const std::string& summary, const nlohmann::ordered_json& more = {}) {
    const std::int64_t after = out.file_bytes();
    nlohmann::ordered_json total = size_figures(before, after);
    if (!more.is_null()) {
      total.update(more);
    }
    rows_.push_back(
        {"all files", "", "", grouped(before), grouped(after), percent(share_of(after, before))});
    out.report(options, tensors_, total, rows_, summary, 3);
  }

 private:
  json_rows tensors_;
  table rows_{{"tensor", "shape", "form", "bytes before", "bytes after", "size"}};
};

/// The "form" and "grid" of a tensor in a JSON report.
inline nlohmann::ordered_json describe(sec::io::stored_form form,
                                       const std::optional<sec::any_grid>& grid) {
  return {{"form", to_string(form)},
          {"grid", grid ? nlohmann::ordered_json(to_string(*grid)) : nullptr}};
}

}  // namespace cli
