#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "secateur/io/detail/model_folder/editor.hpp"
#include "secateur/io/detail/transformers/loader.hpp"
#include "secateur/packed/pack_quantized.hpp"

// Model folders in the `pack-quantized` format of compressed-tensors, which transformers loads.

namespace SECATEUR_NAMESPACE {
namespace detail {

inline nlohmann::ordered_json config_group(const pack_quantized_scheme& scheme) {
  using strategy = pack_quantized_scheme::strategy_type;
  constexpr const char* strategies[] = {"tensor", "channel", "group"};
  nlohmann::ordered_json weights{{"type", "int"},
                                 {"num_bits", scheme.bits},
                                 {"symmetric", scheme.symmetric},
                                 {"strategy", strategies[static_cast<int>(scheme.strategy)]},
                                 {"group_size", nullptr},
                                 {"dynamic", false}};
  if (scheme.strategy == strategy::group) {
    weights["group_size"] = scheme.group_size;
  }
  return {{"format", "pack-quantized"},
          {"weights", weights},
          {"input_activations", nullptr},
          {"output_activations", nullptr}};
}

using module_schemes = std::map<std::string, pack_quantized_scheme>;

/// One entry for each scheme, whose targets are the names of its modules.
inline std::vector<nlohmann::ordered_json> config_groups(const module_schemes& modules) {
  using strategy = pack_quantized_scheme::strategy_type;
  std::set<std::tuple<int, bool, std::int64_t>> in_groups;
  for (const auto& [name, scheme] : modules) {
    if (scheme.strategy == strategy::group) {
      in_groups.emplace(scheme.bits, scheme.symmetric, scheme.group_size);
    }
  }
  std::vector<nlohmann::ordered_json> schemes;
  std::vector<nlohmann::ordered_json> groups;
  for (auto [name, scheme] : modules) {
    // A row as long as one group has the same tensors either way, and some loaders take only one
    // scheme for a model.
    if (scheme.strategy == strategy::channel &&
        in_groups.contains({scheme.bits, scheme.symmetric, scheme.group_size})) {
      scheme.strategy = strategy::group;
    }
    const nlohmann::ordered_json group = config_group(scheme);
    const auto place = std::find(schemes.begin(), schemes.end(), group) - schemes.begin();
    if (place == std::ssize(schemes)) {
      groups.push_back(schemes.emplace_back(group));
    }
    (*(groups.begin() + place))["targets"].push_back(name);
  }
  return groups;
}

inline nlohmann::ordered_json config_entry(const std::vector<nlohmann::ordered_json>& groups,
                                           const std::vector<std::string>& ignored) {
  auto named = nlohmann::ordered_json::object();
  for (const nlohmann::ordered_json& group : groups) {
    named[concat("group_", named.size())] = group;
  }
  return {{"quant_method", "compressed-tensors"},
          {"format", "pack-quantized"},
          {"quantization_status", "compressed"},
          {"config_groups", named},
          {"ignore", ignored}};
}

/// Under any scheme for the experts but FP8, transformers drops the dense tensors that it stacks or
/// joins. This one is for the experts, and matches no module.
inline nlohmann::ordered_json dense_experts_group() {
  const nlohmann::ordered_json weights{{"type", "float"}, {"num_bits", 8}, {"strategy", "tensor"}};
  return {{"format", "float-quantized"},
          {"weights", weights},
          {"targets", std::vector<std::string>{"re:(?!)experts are dense"}}};
}

}  // namespace detail

namespace io {

/// The JSON for the "quantization_config" entry of a model's config.json. Keys are the names of
/// modules in the loaded model, such as "model.layers.0.mlp.up_proj". `ignored` are those with a
/// matrix that is left as it is, for engines that want every one accounted for.
[[nodiscard]] inline std::string quantization_config(
    const std::map<std::string, pack_quantized_scheme>& modules,
    const std::vector<std::string>& ignored = {}) {
  return detail::json_text(detail::config_entry(detail::config_groups(modules), ignored), 2);
}

}  // namespace io

namespace detail {

/// Gathers what config.json must say, while the weights go to an editor.
class pack_quantized_modules {
 public:
  /// Returns the bytes of the new tensors.
  std::size_t add(model_editor& editor, const io::safetensors_file& file, const std::string& module,
                  const pack_quantized_tensor<host>& weight) {
    std::size_t bytes = 0;
    const auto put = [&](const char* part, const any_tensor& values) {
      const auto stored = io::stored_tensor::of(module + part, values);
      editor.add(file, stored);
      bytes += stored.bytes.size();
    };
    put(".weight_packed", weight.weight_packed());
    put(".weight_scale", weight.weight_scale());
    put(".weight_shape", tensor_view<const std::int64_t>{weight.weight_shape().begin(), {2}});
    if (const std::optional<any_tensor> zero_points = weight.weight_zero_point()) {
      put(".weight_zero_point", *zero_points);
    }
    schemes_[module] = weight.scheme();
    return bytes;
  }

  /// Tells of a tensor of the model, whether it is added or not.
  void mention(const std::string& name, std::size_t rank) {
    if (const std::string module = module_of_weight(name); rank == 2 && !module.empty()) {
      matrices_.insert(module);
    }
  }

  [[nodiscard]] bool empty() const { return schemes_.empty(); }

  /// The new config.json. Refuses what the loader would not take.
  [[nodiscard]] std::string config_text(const transformers_loader& loader) const {
    std::vector<std::string> ignored;
    std::copy_if(matrices_.begin(), matrices_.end(), std::back_inserter(ignored),
                 [&](const std::string& module) { return !schemes_.contains(module); });
    const bool by_name = loader.must_go_by_name() || config_groups(schemes_).size() > 1;
    module_schemes experts;
    module_schemes others;
    for (const auto& [module, scheme] : schemes_) {
      if (by_name && !(loader.may_go_by_name() && loader.takes_packed_by_name(module))) {
        fail("transformers cannot load ", in_quotes(module), " of ", loader.families(), " packed",
             loader.must_go_by_name() ? "" : " in a model with several schemes; give all one");
      }
      (is_expert(module) ? experts : others)[module] = scheme;
    }

    std::vector<nlohmann::ordered_json> groups = config_groups(others);
    // If a user asks for "dequantize", the first scheme is applied to all. The one with most bits
    // then fails, where another could give wrong values.
    const auto bits = [](const auto& group) { return group["weights"]["num_bits"]; };
    std::sort(groups.begin(), groups.end(),
              [&](const auto& a, const auto& b) { return bits(a) > bits(b); });
    for (nlohmann::ordered_json& group : groups) {
      if (loader.finds_names()) {
        group["targets"] = std::vector{loader.target_for(group["targets"])};
      }
    }
    const auto dense_expert = std::ranges::find_if(ignored, is_expert);
    if (!experts.empty()) {
      std::vector<nlohmann::ordered_json> stacked = config_groups(experts);
      if (dense_expert != ignored.end() || stacked.size() > 1 ||
          !experts.begin()->second.symmetric) {
        fail("transformers loads the experts of ", loader.families(), ", such as ",
             in_quotes(experts.begin()->first), ", packed only if all have one symmetric scheme");
      }
      stacked[0]["targets"] = std::vector<std::string>{R"(re:.*\.experts\.\d+\..*)"};
      groups.push_back(stacked[0]);
    } else if (dense_expert != ignored.end() || loader.joins_tensors()) {
      groups.push_back(dense_experts_group());
    }
    nlohmann::ordered_json entry = config_entry(groups, ignored);
    entry["dequantize"] = !by_name;
    return loader.with_quantization(json_text(entry, 2));
  }

 private:
  module_schemes schemes_;
  std::set<std::string> matrices_{"lm_head"};  // which is in no file when it is tied
};

}  // namespace detail

namespace io {

struct compressed_tensors_options {
  /// Writes a family too that transformers is not known to load with packed weights.
  bool unverified = false;
};

/// Writes a model folder again with some weights in the `pack-quantized` format, and says so in
/// its config.json. Shards and other files are treated as by `model_writer`. The source and the
/// batch must outlive the writer. What transformers would not load is an error that names it.
class compressed_tensors_writer {
 public:
  compressed_tensors_writer(file_batch& batch, const safetensors_model& source,
                            const std::filesystem::path& target,
                            const compressed_tensors_options& options = {})
      : batch_(batch),
        source_(source),
        target_(target),
        loader_(source, options.unverified),
        editor_(&batch, source, target, {detail::model_config_name}) {}

  /// Whether transformers takes that weight packed. It does not take one that it splits, for one.
  [[nodiscard]] bool can_replace(const std::string& name) const {
    const std::string module = detail::module_of_weight(name);
    return !module.empty() && (loader_.must_go_by_name() ? loader_.takes_packed_by_name(module)
                                                         : loader_.takes_packed(module));
  }

  /// Puts `weight` in the place of the tensor "MODULE.weight", whose shape and dtype it must have.
  /// The module must be a Linear whose weight nothing shares. `weight` need not outlast the call.
  void replace(const std::string& name, const pack_quantized_tensor<host>& weight) {
    const std::string module = detail::module_of_weight(name);
    const stored_tensor* const old = source_.find(name);
    const safetensors_file* const file = editor_.file_of(name);
    if (module.empty() || old == nullptr || file == nullptr) {
      detail::fail("the model has no weight ", detail::in_quotes(name), " left to replace");
    }
    if (!can_replace(name)) {
      detail::fail("transformers cannot load ", detail::in_quotes(name), " of ", loader_.families(),
                   " packed");
    }
    const dtype type = weight.weight_scale().dtype();
    if (old->floating_dtype() != type || old->view().shape() != weight.weight_shape()) {
      detail::fail("tensor ", detail::in_quotes(name), " is ", old->dtype, " ", old->shape_text(),
                   " but its replacement is for ", type, " ", weight.weight_shape());
    }
    modules_.add(editor_, *file, module, weight);
    editor_.remove(name);
  }

  /// Writes the files. Call it once, before the batch commits. Experts must all have been replaced,
  /// in one symmetric scheme, or none, and most families take only one scheme.
  void finish() {
    if (modules_.empty()) {
      detail::fail("no weight of ", source_.entry().string(), " was replaced");
    }
    for (const stored_tensor& tensor : source_.tensors()) {
      modules_.mention(tensor.name, tensor.shape.size());
    }
    const std::string config = modules_.config_text(loader_);
    editor_.finish();
    batch_.add(target_ / detail::model_config_name, std::as_bytes(std::span(config)));
  }

 private:
  file_batch& batch_;
  const safetensors_model& source_;
  std::filesystem::path target_;
  detail::transformers_loader loader_;
  detail::model_editor editor_;
  detail::pack_quantized_modules modules_;
};

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
