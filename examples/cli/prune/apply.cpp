#include <map>
#include <set>
#include <stdexcept>

#include <secateur/io/checkpoint.hpp>

#include "prune/masked_output.hpp"

namespace cli {
namespace {

/// The masks that the options leave, each checked against its tensor.
std::map<const stored_tensor*, sec::mask_view<>> match_masks(const model_source& model,
                                                             const sec::io::named_masks& masks,
                                                             const apply_options& options) {
  require_globs_match(model.tensors(), options);
  // A model file has only one name for a shared weight, and any will do.
  std::set<const std::uint8_t*> found;
  std::vector<std::string_view> names;
  for (const auto& [name, bits] : masks) {
    const stored_tensor* const tensor = find_weight(model.tensors(), name);
    found.insert(tensor != nullptr ? bits.data() : nullptr);
    names.emplace_back(tensor != nullptr ? tensor->name : name);
  }
  const std::vector<bool> is_left = left_by_globs(std::move(names), options);
  std::map<const stored_tensor*, sec::mask_view<>> chosen;
  std::size_t position = 0;
  for (const auto& [name, bits] : masks) {
    const stored_tensor* const tensor = find_weight(model.tensors(), name);
    if (!is_left[position++] || (tensor == nullptr && found.contains(bits.data()))) {
      continue;
    }
    if (tensor == nullptr) {
      throw std::runtime_error(options.masks + " has a mask for tensor \"" + name + "\", which " +
                               options.input + " lacks");
    }
    if (view_of(*tensor).shape() != bits.shape()) {
      throw std::runtime_error("the mask has shape " + to_string(bits.shape()) + " but tensor \"" +
                               name + "\" has shape " + tensor->shape_text());
    }
    chosen.emplace(tensor, bits);
  }
  if (chosen.empty()) {
    throw std::runtime_error(options.masks + " has no mask" +
                             (masks.empty() ? "" : " for the tensors that the options leave"));
  }
  return chosen;
}

}  // namespace

void run(const apply_options& options) {
  sec::cpu ex({.threads = options.threads});
  const model_source model = open_unpacked(options.input);
  require_unpacked(sec::io::safetensors_file(options.masks), options.masks);
  const sec::io::checkpoint saved(options.masks);
  require_apart(options.masks, "OUT", options.output);
  const auto chosen = match_masks(model, saved.masks(), options);
  rewrite out(model, options);
  masked_output masked(ex, out);
  masked.write_all(chosen);
  out.commit();
  masked.report(options);
}

}  // namespace cli
