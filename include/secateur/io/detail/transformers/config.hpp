#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "secateur/io/detail/json/fields.hpp"
#include "secateur/io/detail/transformers/loader.hpp"
#include "secateur/packed/pack_quantized.hpp"

// The "quantization_config" of compressed-tensors.

namespace SECATEUR_NAMESPACE::detail {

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

/// The new config.json, for a model that has these modules with a matrix, of which those in
/// `schemes` are packed. Refuses what the loader would not take.
inline std::string config_text(const transformers_loader& loader, const module_schemes& schemes,
                               const std::set<std::string>& matrices) {
  std::vector<std::string> ignored;
  std::copy_if(matrices.begin(), matrices.end(), std::back_inserter(ignored),
               [&](const std::string& module) { return !schemes.contains(module); });
  const bool by_name = loader.must_go_by_name() || config_groups(schemes).size() > 1;
  module_schemes experts;
  module_schemes others;
  for (const auto& [module, scheme] : schemes) {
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
    if (dense_expert != ignored.end() || stacked.size() > 1 || !experts.begin()->second.symmetric) {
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

}  // namespace SECATEUR_NAMESPACE::detail
