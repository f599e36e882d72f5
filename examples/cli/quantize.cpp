#include "quantized_output.hpp"
#include "statistics.hpp"

namespace cli {
namespace {

std::vector<std::string> row_of(const std::string& name, const std::string& shape,
                                const quantized_totals& result) {
  return {name, shape, grouped(result.scales), percent(share_of(result.zeros, result.weights)),
          result.snr_text()};
}

/// One row for each index of axis 0.
sec::any_view<> as_matrix(const stored_tensor& tensor) {
  const auto rows = static_cast<std::int64_t>(tensor.shape.size() < 2 ? 1 : tensor.shape[0]);
  return {tensor.bytes.data(), view_of(tensor).dtype(), {rows, tensor.size() / rows}};
}

class quantize_run {
 public:
  explicit quantize_run(const quantize_options& options)
      : options_(options),
        ex_({.threads = options.threads}),
        engine_(make_engine(ex_, options)),
        model_(open_unpacked(options.input)),
        weights_(select_tensors(model_, options)),
        out_(model_, options),
        quantized_(ex_, *engine_, out_) {}

  void run() {
    quantized_totals total;
    table rows{{"tensor", "shape", "scales", "sparsity", "SNR"}};
    auto tensors = nlohmann::ordered_json::array();
    for (const stored_tensor* tensor : weights_) {
      const quantized_totals result = quantized_.write(*tensor, as_matrix(*tensor), options_);
      total.add(result);
      rows.push_back(row_of(tensor->name, tensor->shape_text(), result));
      tensors.push_back(describe(*tensor, result.json()));
    }
    out_.commit();
    rows.push_back(row_of("total", grouped(total.weights), total));
    nlohmann::ordered_json figures = total.json();
    quantized_.report_size(model_, figures);
    out_.report(
        options_, tensors, figures, rows,
        "Quantized " + counted(total.weights, "weight") + " to " + to_string(options_.grid));
  }

 private:
  const quantize_options& options_;
  sec::cpu ex_;
  std::unique_ptr<engine> engine_;
  safetensors_model model_;
  std::vector<const stored_tensor*> weights_;
  rewrite out_;
  quantized_output quantized_;
};

}  // namespace

void run(const quantize_options& options) { quantize_run(options).run(); }

}  // namespace cli
