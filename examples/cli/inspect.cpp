#include <iostream>

#include <secateur/io/file_batch.hpp>

#include "plot.hpp"
#include "selection.hpp"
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
  const safetensors_model model(options.input);
  require_apart(model, "--plot", options.plot);
  sec::cpu ex;
  table rows{{"tensor", "dtype", "shape", "sparsity"}};
  auto tensors = nlohmann::ordered_json::array();
  zero_count total;
  zero_count matrices;
  std::vector<bar> all_bars;
  std::vector<bar> matrix_bars;
  std::int64_t bytes = 0;
  for (const stored_tensor& tensor : model.tensors()) {
    const std::optional<sec::dtype> type = tensor.floating_dtype();
    const zero_count count =
        type ? zero_count{tensor.size(), count_zeros(ex, flat_view(tensor.bytes, *type))}
             : zero_count{};
    total.add(count);
    bytes += std::ssize(tensor.bytes);
    if (count.weights > 0) {
      all_bars.push_back({tensor.name, count.sparsity()});
      if (tensor.shape.size() >= 2) {
        matrices.add(count);
        matrix_bars.push_back(all_bars.back());
      }
    }
    rows.push_back({tensor.name, tensor.dtype, tensor.shape_text(), percent(count.sparsity())});
    tensors.push_back({{"name", tensor.name},
                       {"dtype", tensor.dtype},
                       {"shape", tensor.shape},
                       {"bytes", tensor.bytes.size()},
                       {"zeros", type ? nlohmann::ordered_json(count.zeros) : nullptr},
                       {"sparsity", count.sparsity()}});
  }
  if (!options.plot.empty()) {
    // Biases and norms would bury the tensors that pruning is about.
    const bool any = !matrix_bars.empty();
    save_plot(options.plot, any ? "the tensors of rank 2 or more" : "all tensors",
              any ? matrices : total, any ? matrix_bars : all_bars);
  }
  if (options.json) {
    const nlohmann::ordered_json report{
        {"tensors", tensors},
        {"total",
         {{"weights", total.weights},
          {"zeros", total.zeros},
          {"sparsity", total.sparsity()},
          {"bytes", bytes}}},
        {"metadata", model.files().empty() ? sec::io::metadata{} : model.files()[0].metadata()}};
    std::cout << report.dump(2, ' ', true) << '\n';
    return;
  }
  rows.push_back({"total", "", grouped(total.weights), percent(total.sparsity())});
  print(std::cout, rows, 3);
  std::cout << '\n'
            << counted(std::ssize(model.tensors()), "tensor") << " and " << counted(bytes, "byte")
            << " of data in " << counted(std::ssize(model.files()), "file") << ".\n";
}

}  // namespace cli
