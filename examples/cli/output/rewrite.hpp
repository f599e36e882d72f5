#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <iostream>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include <secateur/io/detail/model_folder/editor.hpp>
#include <secateur/io/model_writer.hpp>

#include "input/selection.hpp"
#include "report/json_report.hpp"
#include "report/progress.hpp"
#include "report/text.hpp"
#include "signals.hpp"

namespace cli {

/// A tensor's entry in a JSON report.
inline nlohmann::ordered_json describe(const stored_tensor& tensor,
                                       const nlohmann::ordered_json& figures) {
  nlohmann::ordered_json entry{
      {"name", tensor.name}, {"dtype", tensor.dtype}, {"shape", tensor.shape}};
  entry.update(figures);
  return entry;
}

/// The output of a command that writes a model again. Nothing shows at OUT until `commit`.
class rewrite {
 public:
  /// New values go through `append`, and new tensors through `editor`.
  enum class change : std::uint8_t { values, tensors };

  /// `written` names the files beside the model that the caller adds to the batch itself.
  rewrite(const safetensors_model& model, const rewrite_options& options,
          change kind = change::values, const std::vector<std::filesystem::path>& written = {})
      : model_(model), bar_(data_bytes(model)) {
    begin(options, nullptr, kind, written);
  }
  /// For a command that may also write masks.
  rewrite(const safetensors_model& model, const pruning_files& options,
          change kind = change::values)
      : model_(model), bar_(data_bytes(model)) {
    begin(options, &options, kind, {});
  }

  [[nodiscard]] const safetensors_model& model() const { return model_; }
  [[nodiscard]] bool changes_tensors() const { return editor_.has_value(); }
  sec::detail::model_editor& editor() { return editor_.value(); }
  /// Of the safetensors files that the editor has made, once they are committed.
  [[nodiscard]] std::int64_t file_bytes() const { return file_bytes_; }
  /// For a report that lists other tensors than those that changed, or whose input is packed.
  void count_tensors(std::int64_t changed, std::int64_t all) { counts_ = {changed, all}; }
  /// Counts a tensor that changes with another, and has no line in the report.
  void count_follower() { ++followers_; }
  /// For a report whose JSON is made only when it is asked for.
  void count_written(std::int64_t listed) {
    count_tensors(listed + followers_, std::ssize(model_.tensors()));
  }

  sec::io::file_batch& batch() { return batch_; }
  progress& bar() { return bar_; }

  /// Gives the next bytes of a tensor.
  void append(const stored_tensor& tensor, std::span<const std::byte> bytes) {
    if (writer_) {
      writer_->append(tensor.name, bytes);
    }
    bar_.advance(bytes.size(), tensor.name);
  }

  /// Something that the user should know, though the command succeeds.
  void note(std::string text) { notes_.push_back(std::move(text)); }

  /// Copies the tensors that were given no bytes, and puts every file in place.
  void commit() {
    if (editor_) {
      file_bytes_ = static_cast<std::int64_t>(
          editor_->finish([&](const stored_tensor& tensor) { bar_.advance(0, tensor.name); }));
    } else if (writer_) {
      writer_->finish();
    }
    bar_.advance(data_bytes(model_), "saving");
    batch_.commit();
    bar_.clear();
  }

  /// Prints the table and summary, or with --json the report, and the notes.
  void report(const rewrite_options& options, const json_rows& tensors,
              const nlohmann::ordered_json& total, const table& rows, const std::string& summary,
              std::size_t text_columns = 2) const {
    const auto [changed, all] = counts_.value_or(
        std::pair(static_cast<std::int64_t>(tensors.size()), std::ssize(model_.tensors())));
    const std::int64_t unchanged = all - changed;
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start_;
    if (options.json) {
      tensors.print(std::cout, {{"total", total},
                                {"unchanged_tensors", unchanged},
                                {"notes", notes_},
                                {"dry_run", options.dry_run},
                                {"seconds", taken.count()}});
      return;
    }
    print(std::cout, rows, text_columns);
    std::cout << '\n'
              << summary << " in " << counted(changed, "tensor") << "; left "
              << counted(unchanged, "tensor") << " unchanged.\n"
              << (options.dry_run ? "This was a dry run, and wrote nothing.\n"
                                  : "Wrote " + printable(options.output) + " in " +
                                        grouped(std::llround(taken.count() * 1e3)) + " ms.\n");
    for (const std::string& text : notes_) {
      std::cout << "Note: " << printable(text) << ".\n";
    }
  }

 private:
  void begin(const rewrite_options& options, const pruning_files* pruning, change kind,
             const std::vector<std::filesystem::path>& written);
  void note_files_left(const sec::detail::model_target& target);

  static std::size_t data_bytes(const safetensors_model& model) {
    std::size_t total = 0;
    for (const stored_tensor& tensor : model.tensors()) {
      total += tensor.bytes.size();
    }
    return total;
  }

  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  const safetensors_model& model_;
  progress bar_;
  output_batch batch_;
  std::optional<sec::io::model_writer> writer_;      ///< None in a dry run.
  std::optional<sec::detail::model_editor> editor_;  ///< In place of the writer.
  std::int64_t file_bytes_ = 0;
  std::int64_t followers_ = 0;
  std::optional<std::pair<std::int64_t, std::int64_t>> counts_;
  std::vector<std::string> notes_;
};

}  // namespace cli
