#include "quantized_output.hpp"

#include <algorithm>
#include <iomanip>
#include <limits>
#include <sstream>

#include <secateur/cpu/backend.hpp>

#include "packed_output.hpp"
#include "size_report.hpp"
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

/// The parameters of a tensor, from those of its slabs in order.
class joined_params {
 public:
  void add(const sec::quant_params<>& slab) {
    const std::int64_t count = slab.scales().size();
    scales_.insert(scales_.end(), slab.scales().data(), slab.scales().data() + count);
    zero_points_.insert(zero_points_.end(), slab.zero_points().data(),
                        slab.zero_points().data() + count);
  }

  [[nodiscard]] sec::quant_params<> over(sec::cpu& ex, const grid_choice& choice,
                                         const sec::shape& extents) const {
    const sec::shape units = sec::tiling(extents, choice.per).grid();
    return {ex,
            choice.grid,
            choice.per,
            extents,
            sec::tensor_view{scales_.data(), units},
            sec::tensor_view{zero_points_.data(), units}};
  }

 private:
  std::vector<float> scales_;
  std::vector<float> zero_points_;
};

}  // namespace

void quantized_totals::add(const quantized_totals& other) {
  weights += other.weights;
  scales += other.scales;
  zeros += other.zeros;
  negative_zeros += other.negative_zeros;
  signal += other.signal;
  noise += other.noise;
}

std::string quantized_totals::snr_text() const {
  std::ostringstream snr;
  snr << std::fixed << std::setprecision(1) << snr_db() << " dB";
  return noise == 0 ? "exact" : snr.str();
}

nlohmann::ordered_json quantized_totals::json() const {
  nlohmann::ordered_json figures{{"weights", weights},     {"scales", scales},
                                 {"zeros", zeros},         {"sparsity", share_of(zeros, weights)},
                                 {"squared_error", noise}, {"snr_db", snr_db()}};
  if (form) {
    figures.update({{"form", to_string(*form)}, {"bytes", bytes}});
  }
  return figures;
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
  const sec::any_view whole{values.data(), values.dtype(), extents};
  quantized_totals result;
  std::optional<sec::quant_params<>> params;
  joined_params joined;
  for (std::int64_t row = 0; row < rows; row += slab) {
    extents[0] = std::min(slab, rows - row);
    const sec::any_view before{values.data() + row * row_bytes, values.dtype(), extents};
    const auto bytes = static_cast<std::size_t>(extents[0] * row_bytes);
    buffer_.resize(std::max(buffer_.size(), bytes));
    const sec::any_view after{buffer_.data(), values.dtype(), before.shape()};
    params = engine_.quantize(choice, before, after);
    if (!params || values.dtype() == sec::dtype::float64) {
      require_in_range(before, tensor, row * (values.size() / rows));
    }
    result.add({.weights = before.size(),
                .scales = params.value().scales().size(),
                .zeros = count_zeros(ex_, after),
                .negative_zeros = choice.grid.is_integer() || !out_.changes_tensors()
                                      ? 0
                                      : count_negative_zeros(after),
                .signal = squared_norm(ex_, before),
                .noise = squared_distance(ex_, before, after)});
    if (out_.changes_tensors()) {
      joined.add(*params);
      out_.bar().advance(bytes, tensor.name);
    } else {
      out_.append(tensor, std::span(buffer_).first(bytes));
    }
  }
  if (out_.changes_tensors()) {
    if (slab < rows) {
      params = joined.over(ex_, choice, whole.shape());
    }
    write_codes(tensor, whole, params.value(), result);
  }
  return result;
}

void quantized_output::write_codes(const stored_tensor& tensor, const sec::any_view<>& values,
                                   const sec::quant_params<>& params, quantized_totals& result) {
  // Float grids have a code for -0, which must come back as quantize writes it.
  const packing how{{stored_form::codes, stored_form::bitmask},
                    result.weights - result.zeros + result.negative_zeros,
                    true};
  const packed_record codes = pack_smallest(ex_, tensor, sec::convert(ex_, values, params), how);
  const sec::io::safetensors_file& file = *out_.editor().file_of(tensor.name);
  out_.editor().remove(tensor.name);
  result.form = codes.description().form;
  result.bytes = add_packed(out_, file, codes);
}

void quantized_output::report_size(const safetensors_model& model, nlohmann::ordered_json& total) {
  if (out_.changes_tensors()) {
    const std::int64_t before = file_bytes(model);
    const std::int64_t after = out_.file_bytes();
    total.update(size_figures(before, after));
    out_.note("the packed model takes " + counted(after, "byte") + ", which is " +
              percent(share_of(after, before)) + " of the input");
  }
}

}  // namespace cli
