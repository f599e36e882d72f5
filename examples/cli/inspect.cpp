#include <iostream>

#include <secateur/io/file_batch.hpp>

#include "packed_model.hpp"
#include "plot.hpp"
#include "size_report.hpp"
#include "statistics.hpp"
#include "text.hpp"

namespace cli {
namespace {

struct zero_count {
  std::int64_t weights = 0;
  std::int64_t zeros = 0;

  void add(const zero_count& other) {
    weights += other.weights;
    zeros += other.zeros;
  }
  [[nodiscard]] double sparsity() const { return share_of(zeros, weights); }
};

void save_plot(const std::string& path, const std::string& subject, const zero_count& total,
               const std::vector<bar>& bars) {
  const std::string svg = draw_bars("Sparsity of " + subject + ": " + percent(total.sparsity()) +
                                        " of " + counted(total.weights, "weight"),
                                    bars);
  sec::io::file_batch batch;
  batch.add(path, std::as_bytes(std::span(svg)));
  batch.commit();
}

}  // namespace

void run(const inspect_options& options) {
  const packed_model model(options.input);
  require_apart(model.stored(), "--plot", options.plot);
  sec::cpu ex;
  table rows{{"tensor", "dtype", "shape", "form", "bytes", "sparsity"}};
  auto tensors = nlohmann::ordered_json::array();
  zero_count total;
  zero_count matrices;
  std::vector<bar> all_bars;
  std::vector<bar> matrix_bars;
  std::int64_t bytes = 0;
  for (const packed_model::entry& entry : model.entries()) {
    const stored_tensor& tensor = *entry.unpacked;
    const sec::io::packed_tensor& packed = *entry.packed;
    const std::optional<sec::dtype> type = tensor.floating_dtype();
    const zero_count count =
        type ? zero_count{tensor.size(), count_zeros(ex, entry)} : zero_count{};
    total.add(count);
    bytes += packed.byte_count();
    if (count.weights > 0) {
      all_bars.push_back({tensor.name, count.sparsity()});
      if (tensor.shape.size() >= 2) {
        matrices.add(count);
        matrix_bars.push_back(all_bars.back());
      }
    }
    rows.push_back({tensor.name, tensor.dtype, tensor.shape_text(),
                    form_text(packed.form(), packed.grid()), grouped(packed.byte_count()),
                    percent(count.sparsity())});
    tensors.push_back({{"name", tensor.name},
                       {"dtype", tensor.dtype},
                       {"shape", tensor.shape},
                       {"bytes", packed.byte_count()},
                       {"zeros", type ? nlohmann::ordered_json(count.zeros) : nullptr},
                       {"sparsity", count.sparsity()}});
    if (model.is_packed()) {
      tensors.back().update(describe(packed.form(), packed.grid()));
    }
  }
  if (!options.plot.empty()) {
    // Biases and norms would bury the tensors that pruning is about.
    const bool any = !matrix_bars.empty();
    save_plot(options.plot, any ? "the tensors of rank 2 or more" : "all tensors",
              any ? matrices : total, any ? matrix_bars : all_bars);
  }
  if (options.json) {
    const nlohmann::ordered_json report{{"tensors", tensors},
                                        {"total",
                                         {{"weights", total.weights},
                                          {"zeros", total.zeros},
                                          {"sparsity", total.sparsity()},
                                          {"bytes", bytes}}},
                                        {"metadata", model.metadata()}};
    std::cout << report.dump(2, ' ', true) << '\n';
    return;
  }
  rows.push_back(
      {"total", "", grouped(total.weights), "", grouped(bytes), percent(total.sparsity())});
  if (!model.is_packed()) {
    for (std::vector<std::string>& row : rows) {
      row.erase(row.begin() + 3, row.begin() + 5);
    }
  }
  print(std::cout, rows, model.is_packed() ? 4 : 3);
  std::cout << '\n'
            << counted(std::ssize(model.entries()), "tensor") << " and " << counted(bytes, "byte")
            << " of data in " << counted(std::ssize(model.stored().files()), "file") << ".\n";
}

}  // namespace cli
