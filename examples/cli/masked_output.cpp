#include "masked_output.hpp"

#include <algorithm>

#include <secateur/secateur.hpp>

namespace cli {

void pruned_totals::add(const pruned_totals& other) {
  weights += other.weights;
  pruned += other.pruned;
  zeros += other.zeros;
  norm_before += other.norm_before;
  norm_after += other.norm_after;
}

nlohmann::ordered_json pruned_totals::json() const {
  return {{"weights", weights},
          {"pruned", pruned},
          {"zeros", zeros},
          {"sparsity", sparsity()},
          {"norm_kept", norm_kept()}};
}

pruned_totals masked_output::write(const stored_tensor& tensor, const sec::mask_view<>& bits) {
  const sec::dtype type = tensor.floating_dtype().value_or(sec::dtype::float32);
  const auto width = static_cast<std::size_t>(size_of(type));
  pruned_totals result{.weights = bits.size(), .pruned = sec::count_pruned(ex_, bits)};
  for (std::size_t first = 0; first < tensor.bytes.size(); first += buffer_.size()) {
    const std::size_t bytes = std::min(buffer_.size(), tensor.bytes.size() - first);
    const sec::any_view<> before = flat_view(tensor.bytes.subspan(first, bytes), type);
    const sec::any_view after{buffer_.data(), type, before.shape()};
    const sec::mask_view part{bits.data() + first / width / 8, (before.size() + 7) / 8,
                              before.shape()};
    sec::apply(ex_, part, before, after);
    result.add({.zeros = count_zeros(ex_, after),
                .norm_before = squared_norm(ex_, before),
                .norm_after = squared_norm(ex_, after)});
    out_.append(tensor, std::span(buffer_).first(bytes));
  }
  return outcomes_[&tensor] = result;
}

void masked_output::report(const rewrite_options& options) const {
  pruned_totals total;
  table rows{{"tensor", "shape", "sparsity", "norm kept"}};
  auto tensors = nlohmann::ordered_json::array();
  for (const auto& [tensor, result] : outcomes_) {
    total.add(result);
    rows.push_back({tensor->name, tensor->shape_text(), percent(result.sparsity()),
                    percent(result.norm_kept())});
    tensors.push_back(describe(*tensor, result.json()));
  }
  rows.push_back(
      {"total", grouped(total.weights), percent(total.sparsity()), percent(total.norm_kept())});
  out_.report(options, tensors, total.json(), rows,
              "Pruned " + grouped(total.pruned) + " of " + counted(total.weights, "weight"));
}

}  // namespace cli
