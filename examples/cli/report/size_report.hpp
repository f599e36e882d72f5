#pragma once

#include <cstdint>
#include <deque>
#include <string>

#include "input/packed_model.hpp"
#include "output/rewrite.hpp"
#include "report/statistics.hpp"

namespace cli {

inline nlohmann::ordered_json size_figures(std::int64_t before, std::int64_t after) {
  return {{"bytes_before", before}, {"bytes_after", after}, {"bytes_saved", before - after}};
}

/// The report of a command that changes how tensors are stored, and not their values.
class size_report {
 public:
  /// `more` are further figures for the JSON. The tensor must outlive the report.
  void add(const stored_tensor& tensor, const std::string& form, std::int64_t before,
           std::int64_t after, const nlohmann::ordered_json& more) {
    nlohmann::ordered_json entry = describe(tensor, more);
    entry.update(size_figures(before, after));
    tensors_.push_back(entry);
    lines_.push_back({&tensor, form, before, after});
  }

  /// Call it after the commit and `count_tensors`. Totals are of whole files, with their headers.
  void print(const rewrite& out, const rewrite_options& options, std::int64_t before,
             const std::string& summary, const nlohmann::ordered_json& more = {}) {
    const std::int64_t after = out.file_bytes();
    nlohmann::ordered_json total = size_figures(before, after);
    if (!more.is_null()) {
      total.update(more);
    }
    table rows{{"tensor", "shape", "form", "bytes before", "bytes after", "size"}};
    if (!options.json) {
      tensors_ = {};  // whose room the table takes
      rows.reserve(lines_.size() + 2);
      for (const line& one : lines_) {
        rows.push_back({one.tensor->name, one.tensor->shape_text(), one.form, grouped(one.before),
                        grouped(one.after), percent(share_of(one.after, one.before))});
      }
    }
    rows.push_back(
        {"all files", "", "", grouped(before), grouped(after), percent(share_of(after, before))});
    out.report(options, tensors_, total, rows, summary, 3);
  }

 private:
  struct line {
    const stored_tensor* tensor;
    std::string form;
    std::int64_t before;
    std::int64_t after;
  };

  json_rows tensors_;
  std::deque<line> lines_;
};

/// The "form" and "grid" of a tensor in a JSON report.
inline nlohmann::ordered_json describe(sec::io::stored_form form,
                                       const std::optional<sec::any_grid>& grid) {
  return {{"form", to_string(form)},
          {"grid", grid ? nlohmann::ordered_json(to_string(*grid)) : nullptr}};
}

}  // namespace cli
