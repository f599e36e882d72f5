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

#include "secateur/io/model_editor.hpp"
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

}  // namespace detail

namespace io {

/// The JSON for the "quantization_config" entry of a model's config.json. Keys are the names of
/// modules, such as "model.layers.0.mlp.up_proj". `ignored` are those with a matrix that is left
/// as it is, for engines that want every one accounted for.
[[nodiscard]] inline std::string quantization_config(
    const std::map<std::string, pack_quantized_scheme>& modules,
    const std::vector<std::string>& ignored = {}) {
  using strategy = pack_quantized_scheme::strategy_type;
  std::set<std::tuple<int, bool, std::int64_t>> in_groups;
  for (const auto& [name, scheme] : modules) {
    if (scheme.strategy == strategy::group) {
      in_groups.emplace(scheme.bits, scheme.symmetric, scheme.group_size);
    }
  }
  std::vector<nlohmann::ordered_json> schemes;
  auto groups = nlohmann::ordered_json::object();
  for (auto [name, scheme] : modules) {
    // A row as long as one group has the same tensors either way, and some loaders take only one
    // scheme for a model.
    if (scheme.strategy == strategy::channel &&
        in_groups.contains({scheme.bits, scheme.symmetric, scheme.group_size})) {
      scheme.strategy = strategy::group;
    }
    const nlohmann::ordered_json group = detail::config_group(scheme);
    const auto place = std::find(schemes.begin(), schemes.end(), group) - schemes.begin();
    const std::string key = detail::concat("group_", place);
    if (place == std::ssize(schemes)) {
      groups[key] = schemes.emplace_back(group);
    }
    groups[key]["targets"].push_back(name);
  }
  return detail::json_text({{"quant_method", "compressed-tensors"},
                            {"format", "pack-quantized"},
                            {"quantization_status", "compressed"},
                            {"config_groups", groups},
                            {"ignore", ignored}},
                           2);
}

}  // namespace io

namespace detail {

inline constexpr const char* model_config_name = "config.json";

/// The config.json of a model folder that can be exported.
class model_config {
 public:
  explicit model_config(const io::safetensors_model& model) {
    if (!model.is_folder()) {
      fail(model.entry().string(), " is not a model folder, whose ", model_config_name,
           " must get an entry");
    }
    const std::string where = (model.entry().parent_path() / model_config_name).string();
    model_bounds(model.entry()).require_readable(model_config_name);
    text_ = without_byte_order_mark(mapped_file(where).text());
    json_cursor json(text_);
    std::string type;
    json.members([&](const std::string& key) {
      const json_kind kind = json.peek();
      if (key == "quantization_config") {
        fail(where, " has a quantization_config already");
      } else if (key == "model_type" && kind == json_kind::text) {
        type = json.text();
      } else if (key == "tie_word_embeddings" && kind == json_kind::word) {
        may_tie_ = json.word() != "false";
      } else {
        json.skip();
      }
      last_value_end_ = json.offset();
    });
    json.finish();
    if (!json.ok() || last_value_end_ == 0) {
      fail(where, " is not a model's configuration: ", json.ok() ? "it is empty" : json.fault());
    }
    // compressed-tensors would pass over such layers, and leave them with random weights.
    for (const char* known : {"clvp", "decision_transformer", "gpt2", "imagegpt", "openai-gpt"}) {
      if (type == known) {
        fail(where, ": the layers of ", type,
             " are Conv1D, and compressed-tensors packs only Linear and Embedding");
      }
    }
  }

  /// Whether lm_head may share the weight of the embedding.
  [[nodiscard]] bool may_tie_embeddings() const { return may_tie_; }

  /// The same text, with one more entry.
  [[nodiscard]] std::string with_quantization(std::string_view json) const {
    std::string entry = ",\n  \"quantization_config\": ";
    for (const char letter : json) {
      entry.append(1, letter).append(letter == '\n' ? 2 : 0, ' ');
    }
    return std::string(text_).insert(last_value_end_, entry);
  }

 private:
  std::string text_;
  std::size_t last_value_end_ = 0;
  bool may_tie_ = true;
};

/// The module that a tensor is the weight of; empty if there is none.
inline std::string module_of_weight(const std::string& name) {
  constexpr std::string_view ending = ".weight";
  return name.ends_with(ending) ? name.substr(0, name.size() - ending.size()) : "";
}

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

  void write_config(io::file_batch& batch, const model_config& config,
                    const std::filesystem::path& folder) const {
    std::vector<std::string> ignored;
    std::copy_if(matrices_.begin(), matrices_.end(), std::back_inserter(ignored),
                 [&](const std::string& module) { return !schemes_.contains(module); });
    const std::string text = config.with_quantization(io::quantization_config(schemes_, ignored));
    batch.add(folder / model_config_name, std::as_bytes(std::span(text)));
  }

 private:
  std::map<std::string, pack_quantized_scheme> schemes_;
  std::set<std::string> matrices_{"lm_head"};  // which is in no file when it is tied
};

}  // namespace detail

namespace io {

/// Writes a model folder again with some weights in the `pack-quantized` format, and says so in
/// its config.json. Shards and other files are treated as by `model_writer`. The source and the
/// batch must outlive the writer.
class compressed_tensors_writer {
 public:
  compressed_tensors_writer(file_batch& batch, const safetensors_model& source,
                            const std::filesystem::path& target)
      : batch_(batch),
        source_(source),
        target_(target),
        config_(source),
        editor_(&batch, source, target, {detail::model_config_name}) {}

  /// Puts `weight` in the place of the tensor "MODULE.weight", whose shape and dtype it must have.
  /// The module must be a Linear whose weight nothing shares. `weight` need not outlast the call.
  void replace(const std::string& name, const pack_quantized_tensor<host>& weight) {
    const std::string module = detail::module_of_weight(name);
    const stored_tensor* const old = source_.find(name);
    const safetensors_file* const file = editor_.file_of(name);
    if (module.empty() || old == nullptr || file == nullptr) {
      detail::fail("the model has no weight ", detail::in_quotes(name), " left to replace");
    }
    const dtype type = weight.weight_scale().dtype();
    if (old->floating_dtype() != type || old->view().shape() != weight.weight_shape()) {
      detail::fail("tensor ", detail::in_quotes(name), " is ", old->dtype, " ", old->shape_text(),
                   " but its replacement is for ", type, " ", weight.weight_shape());
    }
    modules_.add(editor_, *file, module, weight);
    editor_.remove(name);
  }

  /// Writes the files. Call it once, before the batch commits.
  void finish() {
    if (modules_.empty()) {
      detail::fail("no weight of ", source_.entry().string(), " was replaced");
    }
    for (const stored_tensor& tensor : source_.tensors()) {
      modules_.mention(tensor.name, tensor.shape.size());
    }
    editor_.finish();
    modules_.write_config(batch_, config_, target_);
  }

 private:
  file_batch& batch_;
  const safetensors_model& source_;
  std::filesystem::path target_;
  detail::model_config config_;
  detail::model_editor editor_;
  detail::pack_quantized_modules modules_;
};

}  // namespace io
}  // namespace SECATEUR_NAMESPACE
