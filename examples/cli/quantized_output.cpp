#include "quantized_output.hpp"

#include <algorithm>
#include <iomanip>
#include <limits>
#include <sstream>

#include "statistics.hpp"

namespace cli {
namespace {

/// Scales are floats, so a double beyond their range would be clipped.
void require_in_range(const sec::any_view<>& values, const stored_tensor& tensor,
                      std::int64_t first) {
  for (std::int64_t i = 0; i < values.size(); ++i) {
    if (const double value = values[i];
        std::isnan(value) || std::abs(value) > std::numeric_limits<float>::max()) {
      const char* const what = std::isnan(value)   ? "NaN"
                               : std::isinf(value) ? "an infinity"
                                                   : "a value beyond the range of float";
      throw std::runtime_error("tensor \"" + tensor.name + "\" has " + what + " at index " +
                               std::to_string(first + i) +
                               "; leave it out with --exclude or an exclusion");
    }
  }
}

}  // namespace

void quantized_totals::add(const quantized_totals& other) {
  weights += other.weights;
  scales += other.scales;
  zeros += other.zeros;
  signal += other.signal;
  noise += other.noise;
}

std::string quantized_totals::snr_text() const {
  std::ostringstream snr;
  snr << std::fixed << std::setprecision(1) << snr_db() << " dB";
  return noise == 0 ? "exact" : snr.str();
}

nlohmann::ordered_json quantized_totals::json() const {
  return {{"weights", weights},     {"scales", scales},
          {"zeros", zeros},         {"sparsity", share_of(zeros, weights)},
          {"squared_error", noise}, {"snr_db", snr_db()}};
}

quantized_totals quantized_output::write(const stored_tensor& tensor, const sec::any_view<>& values,
                                         const grid_choice& choice) {
  // Where no scale depends on more than one row, the tensor goes through in slabs.
  std::vector<std::int64_t> extents(values.shape().begin(), values.shape().end());
  extents.resize(std::max<std::size_t>(extents.size(), 1), 1);
  const std::int64_t rows = extents[0];
  const std::int64_t row_bytes = values.size() / rows * size_of(values.dtype());
  const bool spans_rows = sec::tiling(extents, choice.per).block()[0] > 1 ||
                          choice.grid == sec::float_grid{sec::float_format::nvfp4};
  const slab_limits most = engine_.slab();
  const std::int64_t slab =
      spans_rows ? rows : std::clamp<std::int64_t>(most.bytes / row_bytes, 1, most.rows);
  quantized_totals result;
  for (std::int64_t row = 0; row < rows; row += slab) {
    extents[0] = std::min(slab, rows - row);
    const sec::any_view before{values.data() + row * row_bytes, values.dtype(), extents};
    const auto bytes = static_cast<std::size_t>(extents[0] * row_bytes);
    buffer_.resize(std::max(buffer_.size(), bytes));
    const sec::any_view after{buffer_.data(), values.dtype(), before.shape()};
    const std::optional<std::int64_t> scales = engine_.quantize(choice, before, after);
    if (!scales || values.dtype() == sec::dtype::float64) {
      require_in_range(before, tensor, row * (values.size() / rows));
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

}  // namespace cli
