#include <algorithm>
#include <cmath>
#include <iomanip>
#include <limits>
#include <sstream>

#include "engine.hpp"
#include "rewrite.hpp"
#include "statistics.hpp"

namespace cli {
namespace {

struct quantized_totals {
  std::int64_t weights = 0;
  std::int64_t scales = 0;
  std::int64_t zeros = 0;
  double signal = 0;
  double noise = 0;

  void add(const quantized_totals& other) {
    weights += other.weights;
    scales += other.scales;
    zeros += other.zeros;
    signal += other.signal;
    noise += other.noise;
  }
  [[nodiscard]] double snr_db() const { return 10 * std::log10(signal / noise); }

  [[nodiscard]] std::vector<std::string> row(const std::string& name,
                                             const std::string& shape) const {
    std::ostringstream snr;
    snr << std::fixed << std::setprecision(1) << snr_db() << " dB";
    return {name, shape, grouped(scales), percent(share_of(zeros, weights)),
            noise == 0 ? "exact" : snr.str()};
  }
  [[nodiscard]] nlohmann::ordered_json json() const {
    return {{"weights", weights},     {"scales", scales},
            {"zeros", zeros},         {"sparsity", share_of(zeros, weights)},
            {"squared_error", noise}, {"snr_db", snr_db()}};
  }
};

class quantize_run {
 public:
  explicit quantize_run(const quantize_options& options)
      : options_(options),
        ex_({.threads = options.threads}),
        engine_(make_engine(ex_, options)),
        model_(options.input),
        weights_(select_tensors(model_, options)),
        out_(model_, options) {}

  void run() {
    quantized_totals total;
    table rows{{"tensor", "shape", "scales", "sparsity", "SNR"}};
    auto tensors = nlohmann::ordered_json::array();
    for (const stored_tensor* tensor : weights_) {
      const quantized_totals result = write(*tensor);
      total.add(result);
      rows.push_back(result.row(tensor->name, tensor->shape_text()));
      tensors.push_back(describe(*tensor, result.json()));
    }
    out_.commit();
    rows.push_back(total.row("total", grouped(total.weights)));
    out_.report(
        options_, tensors, total.json(), rows,
        "Quantized " + counted(total.weights, "weight") + " to " + to_string(options_.grid));
  }

 private:
  /// A tensor is a matrix with one row for each index of axis 0. Where no scale depends on more
  /// than one row, it goes through in slabs.
  quantized_totals write(const stored_tensor& tensor) {
    const sec::dtype type = tensor.floating_dtype().value_or(sec::dtype::float32);
    const auto rows = static_cast<std::int64_t>(tensor.shape.size() < 2 ? 1 : tensor.shape[0]);
    const std::int64_t columns = tensor.size() / rows;
    const std::int64_t row_bytes = columns * size_of(type);
    const slab_limits most = engine_->slab();
    const std::int64_t slab =
        options_.spans_rows ? rows : std::clamp<std::int64_t>(most.bytes / row_bytes, 1, most.rows);
    quantized_totals result;
    for (std::int64_t row = 0; row < rows; row += slab) {
      const sec::any_view before{
          tensor.bytes.data() + row * row_bytes, type, {std::min(slab, rows - row), columns}};
      const auto bytes = static_cast<std::size_t>(before.shape()[0] * row_bytes);
      buffer_.resize(std::max(buffer_.size(), bytes));
      const sec::any_view after{buffer_.data(), type, before.shape()};
      const std::optional<std::int64_t> scales = engine_->quantize(options_, before, after);
      if (!scales || type == sec::dtype::float64) {
        require_in_range(before, tensor, row * columns);
      }
      result.add({.weights = before.size(),
                  .scales = scales.value_or(0),
                  .zeros = count_zeros(ex_, after),
                  .signal = squared_norm(ex_, before),
                  .noise = squared_distance(ex_, before, after)});
      out_.append(tensor, std::span(buffer_).first(bytes));
    }
    return result;
  }

  /// Scales are floats, so a double beyond their range would be clipped.
  static void require_in_range(const sec::any_view<>& values, const stored_tensor& tensor,
                               std::int64_t first) {
    for (std::int64_t i = 0; i < values.size(); ++i) {
      if (const double value = values[i];
          std::isnan(value) || std::abs(value) > std::numeric_limits<float>::max()) {
        const char* const what = std::isnan(value)   ? "NaN"
                                 : std::isinf(value) ? "an infinity"
                                                     : "a value beyond the range of float";
        throw std::runtime_error("tensor \"" + tensor.name + "\" has " + what + " at index " +
                                 std::to_string(first + i) + "; leave it out with --exclude");
      }
    }
  }

  const quantize_options& options_;
  sec::cpu ex_;
  std::unique_ptr<engine> engine_;
  safetensors_model model_;
  std::vector<const stored_tensor*> weights_;
  rewrite out_;
  std::vector<std::byte> buffer_;
};

}  // namespace

void run(const quantize_options& options) { quantize_run(options).run(); }

}  // namespace cli
