#include <algorithm>
#include <cctype>
#include <map>
#include <set>
#include <stdexcept>

#include <secateur/cpu/backend.hpp>
#include <secateur/io/compressed_tensors.hpp>

#include "export/export_plan.hpp"
#include "input/roles.hpp"
#include "pack/packed_output.hpp"
#include "report/size_report.hpp"

namespace cli {
namespace {

/// As "layers.*.up.weight, head.weight": names that differ only in their numbers are given once.
std::string as_patterns(const std::vector<std::string>& names) {
  std::map<std::string, std::vector<const std::string*>> alike;
  for (const std::string& name : names) {
    std::string pattern;
    for (const char letter : name) {
      const bool is_digit = std::isdigit(static_cast<unsigned char>(letter)) != 0;
      if (!is_digit || !pattern.ends_with('*')) {
        pattern += is_digit && pattern.ends_with('.') ? '*' : letter;
      }
    }
    alike[pattern].push_back(&name);
  }
  std::string text;
  for (const auto& [pattern, members] : alike) {
    text += (text.empty() ? "" : ", ") + (members.size() > 1 ? pattern : *members.front());
  }
  return text;
}

class export_run {
 public:
  explicit export_run(const export_options& options)
      : options_(options),
        ex_({.threads = options.threads}),
        model_(options.input),
        roles_(model_.unpacked(), model_.stored().entry()),
        loader_(model_.stored(), options.unverified),
        plan_(checked_plan()),
        out_(model_.stored(), options, rewrite::change::tensors, {sec::detail::model_config_name}) {
  }

  void run() {
    std::vector<packed_model::entry> packed = model_.entries();
    std::erase_if(packed, [](const auto& one) { return one.packed->form() == stored_form::dense; });
    for (const packed_model::entry& tensor : packed) {
      remove_stored(out_, tensor);
    }
    for (const packed_model::entry& tensor : packed) {
      schemes_.contains(tensor.unpacked) ? repack(tensor) : unpack(tensor);
    }
    for (const packed_model::entry& tensor : model_.entries()) {
      modules_.mention(tensor.unpacked->name, tensor.unpacked->shape.size());
    }
    restore_plain_files(out_, model_.stored());
    const std::string config = modules_.config_text(loader_);
    if (!options_.dry_run) {
      out_.batch().add(std::filesystem::path(options_.output) / sec::detail::model_config_name,
                       std::as_bytes(std::span(config)));
    }
    out_.commit();
    for (const auto& [why, names] : dense_) {
      out_.note("wrote " + counted(std::ssize(names), "tensor") +
                " dense, with the same values, since " + why + ": " + as_patterns(names));
    }
    if (plan_.widened() > 0) {
      out_.note("wrote " + counted(plan_.widened(), "tensor") +
                " in a wider scheme, with the same values, since transformers takes one scheme for "
                "these layers of " +
                loader_.families());
    }
    out_.count_tensors(std::ssize(packed), std::ssize(model_.entries()));
    report_.print(out_, options_, file_bytes(model_.stored()),
                  "Exported " + counted(weights_, "weight"));
  }

 private:
  /// The shapes that a head must have to share the weight of an embedding.
  [[nodiscard]] std::set<std::vector<std::uint64_t>> tied_shapes() const {
    std::set<std::vector<std::uint64_t>> shapes;
    for (const packed_model::entry& one : model_.entries()) {
      if (loader_.may_tie_embeddings() && one.unpacked->shape.size() == 2 &&
          roles_.of(*one.unpacked).kind == sec::layer_kind::embedding) {
        shapes.insert(one.unpacked->shape);
      }
    }
    return shapes;
  }

  /// Why a matrix is not among the linear layers, which other consumers pack too; null if it is.
  [[nodiscard]] const char* why_no_layer(const stored_tensor& tensor, sec::layer_kind kind,
                                         bool fits_embedding) const {
    if (kind == sec::layer_kind::transposed_linear) {
      return "they are Conv1D, or otherwise stored [in, out], and the format packs rows of outputs";
    }
    if (kind != sec::layer_kind::linear && kind != sec::layer_kind::head) {
      return no_linear;
    }
    if (kind == sec::layer_kind::head && loader_.may_tie_embeddings() &&
        (fits_embedding || is_language_head(tensor))) {
      return "they may be tied to an embedding";
    }
    return matches_any({"*.gate.weight", "*.router.weight"}, tensor.name) &&
                   !sec::detail::is_expert(tensor.name)
               ? "a router of experts is often no Linear"
               : nullptr;
  }

  static bool is_language_head(const stored_tensor& tensor) {
    return tensor.name.ends_with("lm_head.weight");
  }

  /// The linear layers that have codes. The other packed tensors go to `dense_`.
  [[nodiscard]] std::vector<export_layer> find_layers() {
    std::set<const stored_tensor*> chosen;
    for (const packed_model::entry& one : model_.chosen(options_)) {
      chosen.insert(one.unpacked);
    }
    const std::set<std::string> named(options_.include.begin(), options_.include.end());
    const std::set<std::vector<std::uint64_t>> tied = tied_shapes();
    std::vector<export_layer> layers;
    for (const packed_model::entry& one : model_.entries()) {
      const stored_tensor& tensor = *one.unpacked;
      if (one.packed->form() == stored_form::dense) {
        continue;
      }
      const char* why = !one.packed->grid()         ? "they hold no codes"
                        : !chosen.contains(&tensor) ? "--include or --exclude leaves them out"
                        : tensor.shape.size() != 2 || !tensor.name.ends_with(".weight") ? no_linear
                                                                                        : nullptr;
      if (why == nullptr) {
        const sec::layer_kind kind = roles_.of(tensor).kind;
        why = why_no_layer(tensor, kind, tied.contains(tensor.shape));
        if (why == nullptr || named.contains(tensor.name)) {
          layers.push_back({&tensor, scheme_of(one),
                            kind == sec::layer_kind::head && !is_language_head(tensor),
                            why != nullptr});
          continue;
        }
      }
      dense_[why].push_back(tensor.name);
    }
    return layers;
  }

  [[nodiscard]] export_plan checked_plan() {
    const auto has_codes = [](const auto& one) { return one.packed->grid().has_value(); };
    if (std::none_of(model_.entries().begin(), model_.entries().end(), has_codes)) {
      throw std::runtime_error(options_.input +
                               " holds no codes, and export never quantizes; write them with "
                               "secateur quantize --packed");
    }
    std::vector<export_layer> layers = find_layers();
    const auto is_expert = [](const stored_tensor* one) {
      return one->shape.size() == 2 && one->name.ends_with(".weight") &&
             sec::detail::is_expert(one->name);
    };
    const bool all_experts =
        std::ranges::count_if(layers, is_expert, &export_layer::weight) ==
        std::ranges::count_if(model_.entries(), is_expert, &packed_model::entry::unpacked);
    export_plan plan(loader_, std::move(layers), all_experts);
    for (const export_layer& layer : plan.layers()) {
      if (layer.why_dense.empty()) {
        schemes_[layer.weight] = layer.scheme;
      } else {
        dense_[layer.why_dense].push_back(layer.weight->name);
      }
    }
    if (schemes_.empty()) {
      std::string message = options_.input + " leaves no codes of a linear layer's .weight in " +
                            loader_.families() + " to export";
      for (const auto& [why, names] : dense_) {
        message += "; " + as_patterns(names) + " would stay dense, since " + why;
      }
      throw std::runtime_error(message + "; secateur unpack writes a model that loads");
    }
    return plan;
  }

  [[nodiscard]] sec::pack_quantized_scheme scheme_of(const packed_model::entry& tensor) {
    const sec::quantized_tensor<> codes = tensor.packed->quantized(ex_);
    try {
      sec::detail::require_same_shape("it", sec::shape(tensor.unpacked->shape), "its codes' view",
                                      codes.shape());
      return sec::detail::pack_quantized_scheme_of(codes,
                                                   tensor.unpacked->floating_dtype().value());
    } catch (const sec::error& refusal) {
      throw std::runtime_error(
          "tensor \"" + tensor.unpacked->name + "\": " + std::string(refusal.cause()) +
          "; quantize with another --bits, --per or --scale-dtype, or leave it "
          "unpacked with --exclude");
    }
  }

  void repack(const packed_model::entry& tensor) {
    const sec::pack_quantized_tensor<> weight = sec::to_pack_quantized(
        ex_, tensor.packed->quantized(ex_), tensor.unpacked->floating_dtype().value(),
        schemes_.at(tensor.unpacked));
    const std::size_t bytes = modules_.add(
        out_.editor(), *tensor.file, sec::detail::module_of_weight(tensor.unpacked->name), weight);
    const sec::any_grid own = tensor.packed->grid().value();
    const int bits = weight.scheme().bits;
    const std::string grid = bits == own.bits() ? to_string(own) : "int" + std::to_string(bits);
    weights_ += tensor.packed->size();
    report_.add(*tensor.unpacked, grid + " pack-quantized", tensor.packed->byte_count(),
                static_cast<std::int64_t>(bytes), {{"form", "pack-quantized"}, {"grid", grid}});
    out_.bar().advance(static_cast<std::size_t>(tensor.packed->byte_count()),
                       tensor.unpacked->name);
  }

  void unpack(const packed_model::entry& tensor) {
    add_unpacked(ex_, out_, tensor);
    report_.add(*tensor.unpacked, "dense", tensor.packed->byte_count(),
                tensor.packed->size() * size_of(tensor.unpacked->floating_dtype().value()),
                describe(stored_form::dense, {}));
  }

  static constexpr const char* no_linear = "they are not the weights of linear layers";

  const export_options& options_;
  sec::cpu ex_;
  packed_model model_;
  model_roles roles_;
  sec::detail::transformers_loader loader_;
  std::map<const stored_tensor*, sec::pack_quantized_scheme> schemes_;  ///< Of what stays packed.
  std::map<std::string, std::vector<std::string>> dense_;  ///< The other names, by their reason.
  export_plan plan_;
  rewrite out_;
  sec::detail::pack_quantized_modules modules_;
  size_report report_;
  std::int64_t weights_ = 0;
};

}  // namespace

void run(const export_options& options) { export_run(options).run(); }

}  // namespace cli
