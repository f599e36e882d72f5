#pragma once

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/io/detail/transformers/layer_tensors.hpp"
#include "secateur/io/detail/transformers/scheme_choice.hpp"
#include "secateur/io/model_writer.hpp"
#include "secateur/model/describe/model.hpp"

// Model folders in the formats of compressed-tensors, which transformers loads.

namespace SECATEUR_NAMESPACE::io {

/// The JSON for the "quantization_config" entry of a model's config.json. Keys are the names of
/// modules in the loaded model, such as "model.layers.0.mlp.up_proj". `ignored` are those with a
/// matrix that is left as it is, for engines that want every one accounted for.
[[nodiscard]] inline std::string quantization_config(
    const std::map<std::string, pack_quantized_scheme>& modules,
    const std::vector<std::string>& ignored = {}) {
  detail::module_schemes schemes;
  for (const auto& [name, scheme] : modules) {
    schemes[name] = compressed_tensors_scheme{scheme};
  }
  return detail::json_text(detail::config_entry(detail::config_groups(schemes), ignored), 2);
}

/// For `compressed_tensors_writer`.
struct compressed_tensors_options {
  /// Writes a family too that transformers is not known to load with packed weights.
  bool unverified = false;
};

/// Writes a model folder again with some weights in a format of compressed-tensors, and says so in
/// its config.json. Shards and other files are treated as by `model_writer`. The source and the
/// batch must outlive the writer. What transformers would not load is an error that names it.
class compressed_tensors_writer {
 public:
  compressed_tensors_writer(file_batch& batch, const safetensors_model& source,
                            const std::filesystem::path& target,
                            const compressed_tensors_options& options = {})
      : loader_(source, options.unverified),
        own_(std::make_unique<model_writer>(batch, source, target, writing())),
        files_(own_.get()) {}

  /// Through a writer of your own, which may change other tensors too. It must have the options of
  /// `writing()`, or those of a dry run of them, and outlive this one.
  explicit compressed_tensors_writer(model_writer& files,
                                     const compressed_tensors_options& options = {})
      : loader_(files.source(), options.unverified), files_(&files) {}

  [[nodiscard]] static model_writer_options writing() {
    return model_writer_options{.changes_tensors = true, .own_files = {detail::model_config_name}};
  }

  /// Whether transformers takes that weight packed. It does not take one that it splits, for one.
  [[nodiscard]] bool can_replace(const std::string& name) const {
    const std::string module = detail::module_of_weight(name);
    return !module.empty() && (loader_.must_go_by_name() ? loader_.takes_packed_by_name(module)
                                                         : loader_.takes_packed(module));
  }

  /// Puts `weight` in the place of the tensor "MODULE.weight", whose shape and dtype it must have.
  /// The module must be a Linear whose weight nothing shares. `weight` need not outlast the call.
  /// Returns the bytes of the new tensors.
  std::int64_t replace(const std::string& name, const pack_quantized_tensor<host>& weight) {
    const dtype type = weight.weight_scale().dtype();
    if (require_replaceable(name, weight.weight_shape()) != type) {
      refuse_replacement(name, type, " ", weight.weight_shape());
    }
    detail::layer_tensors tensors(detail::module_of_weight(name), type);
    tensors.add_weight(weight);
    return put(name, tensors, compressed_tensors_scheme{weight.scheme()});
  }

  /// Likewise from codes on any grid. `scheme` is their `compressed_tensors_scheme_of`, or a
  /// plan's.
  template <executor Executor>
  SECATEUR_INLINE std::int64_t replace(Executor& ex, const std::string& name,
                                       const quantized_tensor<host>& weight,
                                       compressed_tensors_scheme scheme) {
    const dtype type = require_replaceable(name, weight.shape());
    const any_grid& grid = weight.params().grid();
    const tiling units = weight.params().view(weight.shape()).units();
    const compressed_tensors_scheme own = detail::about_tensor(
        name, [&] { return compressed_tensors_scheme_of(grid, units, type, scheme.inputs); });
    const bool is_packed = scheme.format() == "pack-quantized";
    if (!detail::holds_weights(scheme, own) || !(is_packed || detail::holds_weights(own, scheme))) {
      detail::fail("that scheme of ", scheme.format(), " does not hold ", detail::in_quotes(name),
                   ", which is ", detail::scheme_text(grid, units));
    }
    detail::layer_tensors tensors(detail::module_of_weight(name), type);
    if (!is_packed) {
      tensors.add_weight(weight, own);
      return put(name, tensors, own);
    }
    const pack_quantized_tensor<host> packed = to_pack_quantized(ex, weight, type, scheme);
    tensors.add_weight(packed);
    scheme.group_size = packed.scheme().group_size;
    return put(name, tensors, scheme);
  }

  /// Writes the files. Call it once, before the batch commits. Experts must all have been replaced,
  /// in one symmetric scheme, or none, and most families take only one scheme. `on_tensor` is as
  /// for `model_writer::finish`.
  void finish(const std::function<void(std::string_view)>& on_tensor = {}) {
    if (schemes_.empty()) {
      detail::fail("no weight of ", files_->source().entry().string(), " was replaced");
    }
    std::set<std::string> matrices{"lm_head"};  // which is in no file when it is tied
    for (const stored_tensor* tensor : files_->tensors()) {
      if (std::string module = detail::module_of_weight(tensor->name);
          tensor->shape.size() == 2 && !module.empty()) {
        matrices.insert(std::move(module));
      }
    }
    files_->write_file(detail::model_config_name, detail::config_text(loader_, schemes_, matrices));
    files_->finish(on_tensor);
  }

 private:
  /// The dtype of a weight that may be replaced.
  [[nodiscard]] dtype require_replaceable(const std::string& name, const shape& extents) const {
    const std::string module = detail::module_of_weight(name);
    const stored_tensor* const old = files_->find(name);
    if (module.empty() || old == nullptr || schemes_.contains(module)) {
      detail::fail("the model has no weight ", detail::in_quotes(name), " left to replace");
    }
    if (!can_replace(name)) {
      detail::fail("transformers cannot load ", detail::in_quotes(name), " of ", loader_.families(),
                   " packed");
    }
    const std::optional<dtype> type = old->floating_dtype();
    if (!type || shape(old->shape) != extents) {
      refuse_replacement(name, extents);
    }
    return *type;
  }

  template <class... Parts>
  [[noreturn]] void refuse_replacement(const std::string& name, const Parts&... given) const {
    const stored_tensor& old = *files_->find(name);
    detail::fail("tensor ", detail::in_quotes(name), " is ", old.dtype, " ", old.shape_text(),
                 " but its replacement is for ", given...);
  }

  std::int64_t put(const std::string& name, detail::layer_tensors& tensors,
                   const compressed_tensors_scheme& scheme) {
    if (scheme.inputs) {
      tensors.add_inputs(*scheme.inputs);
    }
    files_->replace(name, tensors.all());
    schemes_[detail::module_of_weight(name)] = scheme;
    std::int64_t bytes = 0;
    for (const stored_tensor& one : tensors.all()) {
      bytes += std::ssize(one.bytes);
    }
    return bytes;
  }

  detail::transformers_loader loader_;
  std::unique_ptr<model_writer> own_;
  model_writer* files_;
  detail::module_schemes schemes_;
};

/// A tensor of a model that is to be exported.
struct export_tensor {
  const stored_tensor* tensor = nullptr;  ///< Its name, dtype and shape, as it is unpacked.
  layer_kind kind = layer_kind::linear;
  /// The grid of its codes, and what shares a scale. Without them it is not to be packed.
  std::optional<any_grid> grid = {};
  std::optional<tiling> scale_units = {};
  /// Packs a matrix even if its kind or name tells against that.
  bool is_forced = false;
  /// How its layer rounds its inputs, if it does.
  std::optional<input_scale> inputs = {};
};

/// Which quantized tensors transformers takes packed, and in which schemes: docs/export.md has the
/// rules. A `compressed_tensors_writer` accepts the result.
class compressed_tensors_plan {
 public:
  /// Reads config.json, and refuses the families that the writer does.
  explicit compressed_tensors_plan(const safetensors_model& source,
                                   const compressed_tensors_options& options = {})
      : loader_(source, options.unverified) {}

  /// Decides for the tensors with codes, from a list of all that the model has. Codes of a linear
  /// layer that the format cannot hold are an error that names the tensor.
  void choose(const std::vector<export_tensor>& all) {
    std::set<std::vector<std::uint64_t>> embeddings;
    std::int64_t experts_left = 0;
    for (const export_tensor& one : all) {
      if (one.kind == layer_kind::embedding && one.tensor->shape.size() == 2) {
        embeddings.insert(one.tensor->shape);
      }
      experts_left += is_module_matrix(one) && detail::is_expert(one.tensor->name) ? 1 : 0;
    }
    std::map<std::string, std::string> dense;
    std::vector<detail::export_layer> layers;
    for (const export_tensor& one : all) {
      if (!one.grid || !one.scale_units) {
        continue;
      }
      const std::string& name = one.tensor->name;
      const char* const why = why_no_layer(one, embeddings.contains(one.tensor->shape));
      if (why != nullptr && !(one.is_forced && is_module_matrix(one))) {
        dense[name] = why;
        continue;
      }
      layers.push_back({one.tensor, detail::about_tensor(name, [&] { return scheme_of(one); }),
                        one.kind == layer_kind::head && !is_language_head(name), why != nullptr});
      experts_left -= detail::is_expert(name) ? 1 : 0;
    }
    const detail::scheme_choice choice(loader_, std::move(layers), experts_left == 0);
    schemes_.clear();
    dense_ = std::move(dense);
    widened_ = choice.widened();
    for (const detail::export_layer& layer : choice.layers()) {
      if (layer.why_dense.empty()) {
        schemes_[layer.weight->name] = layer.scheme;
      } else {
        dense_[layer.weight->name] = layer.why_dense;
      }
    }
  }

  /// By the name of each tensor to pack, the last argument for the writer's `replace`. That of an
  /// expert has no `inputs`, since transformers does not round those.
  [[nodiscard]] const std::map<std::string, compressed_tensors_scheme>& schemes() const {
    return schemes_;
  }
  /// By the name of each other tensor with codes, why it stays dense: "they may be tied to ...".
  [[nodiscard]] const std::map<std::string, std::string>& dense() const { return dense_; }
  /// How many tensors get a wider scheme than their own, which keeps their values.
  [[nodiscard]] std::int64_t widened() const { return widened_; }
  /// The `model_type`s of the model and of its parts, as "llava, llama, clip_vision_model".
  [[nodiscard]] std::string families() const { return loader_.families(); }

 private:
  static bool is_module_matrix(const export_tensor& one) {
    return one.tensor->shape.size() == 2 && one.tensor->name.ends_with(".weight");
  }
  static bool is_language_head(const std::string& name) { return name.ends_with("lm_head.weight"); }

  /// Why a tensor is not among the linear layers, which other consumers pack too; null if it is.
  [[nodiscard]] const char* why_no_layer(const export_tensor& one, bool fits_embedding) const {
    const std::string& name = one.tensor->name;
    if (is_module_matrix(one) && one.kind == layer_kind::transposed_linear) {
      return "they are Conv1D, or otherwise stored [in, out], and the format packs rows of outputs";
    }
    if (!is_module_matrix(one) ||
        (one.kind != layer_kind::linear && one.kind != layer_kind::head)) {
      return "they are not the weights of linear layers";
    }
    if (one.kind == layer_kind::head && loader_.may_tie_embeddings() &&
        (fits_embedding || is_language_head(name))) {
      return "they may be tied to an embedding";
    }
    const bool routes = name.ends_with(".gate.weight") || name.ends_with(".router.weight");
    return routes && !detail::is_expert(name) ? "a router of experts is often no Linear" : nullptr;
  }

  static compressed_tensors_scheme scheme_of(const export_tensor& one) {
    const std::optional<dtype> type = one.tensor->floating_dtype();
    if (!type) {
      detail::fail("it is ", one.tensor->dtype, ", which no codes unpack to");
    }
    const tiling& units = one.scale_units.value();
    detail::require_same_shape("it", shape(one.tensor->shape), "its codes' view", units.shape());
    return compressed_tensors_scheme_of(one.grid.value(), units, *type, one.inputs);
  }

  detail::transformers_loader loader_;
  std::map<std::string, compressed_tensors_scheme> schemes_;
  std::map<std::string, std::string> dense_;
  std::int64_t widened_ = 0;
};

}  // namespace SECATEUR_NAMESPACE::io
