#include "prune/masked_output.hpp"

#include <algorithm>
#include <set>

#include <secateur/secateur.hpp>

#include "input/weight_norm.hpp"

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

sec::mask_view<> mask_for(const stored_tensor& tensor, const sec::mask_view<>& bits) {
  return {bits.data(), bits.byte_count(), extents_of(tensor)};
}

pruned_totals masked_output::write(const stored_tensor& tensor, const sec::mask_view<>& bits) {
  if (const stored_tensor* const gain = gain_of(out_.model().tensors(), tensor)) {
    return write_normed(tensor, *gain, bits, nullptr);
  }
  const sec::dtype type = tensor.floating_dtype().value_or(sec::dtype::float32);
  return outcomes_[&tensor] = measure(tensor.bytes, type, bits, &tensor);
}

void masked_output::write_all(const std::map<const stored_tensor*, sec::mask_view<>>& masks) {
  std::set<const stored_tensor*> done;
  for (const auto& [tensor, bits] : masks) {
    if (const auto gain = masks.find(gain_of(out_.model().tensors(), *tensor));
        gain != masks.end()) {
      write_normed(*tensor, *gain->first, bits, &gain->second);
      done.insert({tensor, gain->first});
    }
  }
  for (const auto& [tensor, bits] : masks) {
    if (!done.contains(tensor)) {
      write(*tensor, bits);
    }
  }
}

pruned_totals masked_output::write_normed(const stored_tensor& direction, const stored_tensor& gain,
                                          const sec::mask_view<>& bits,
                                          const sec::mask_view<>* gain_bits) {
  normed_layer normed(direction, gain);
  if (gain_bits != nullptr) {
    normed.mask_gain(*gain_bits);
  }
  const pruned_totals result =
      measure(normed.weight(), direction.floating_dtype().value(), bits, nullptr);
  normed.prune(ex_, bits);
  normed.write_direction(out_);
  normed.write_gain(out_);
  return outcomes_[&direction] = result;
}

pruned_totals masked_output::measure(std::span<const std::byte> values, sec::dtype type,
                                     const sec::mask_view<>& bits, const stored_tensor* target) {
  const auto width = static_cast<std::size_t>(size_of(type));
  pruned_totals result{.weights = bits.size(), .pruned = sec::count_pruned(ex_, bits)};
  for (std::size_t first = 0; first < values.size(); first += buffer_.size()) {
    const std::size_t bytes = std::min(buffer_.size(), values.size() - first);
    const sec::any_view<> before = flat_view(values.subspan(first, bytes), type);
    const sec::any_view after{buffer_.data(), type, before.shape()};
    const sec::mask_view part{bits.data() + first / width / 8, (before.size() + 7) / 8,
                              before.shape()};
    sec::apply(ex_, part, before, after);
    result.add({.zeros = count_zeros(ex_, after),
                .norm_before = squared_norm(ex_, before),
                .norm_after = squared_norm(ex_, after)});
    if (target != nullptr) {
      out_.append(*target, std::span(buffer_).first(bytes));
    }
  }
  return result;
}

void masked_output::report(const rewrite_options& options) const {
  pruned_totals total;
  table rows{{"tensor", "shape", "sparsity", "norm kept"}};
  json_rows tensors;
  for (const auto& [tensor, result] : outcomes_) {
    total.add(result);
    if (options.json) {
      tensors.push_back(describe(*tensor, result.json()));
    } else {
      rows.push_back({tensor->name, tensor->shape_text(), percent(result.sparsity()),
                      percent(result.norm_kept())});
    }
  }
  rows.push_back(
      {"total", grouped(total.weights), percent(total.sparsity()), percent(total.norm_kept())});
  out_.count_written(std::ssize(outcomes_));
  out_.report(options, tensors, total.json(), rows,
              "Pruned " + grouped(total.pruned) + " of " + counted(total.weights, "weight"));
}

}  // namespace cli
