#include <algorithm>
#include <set>
#include <stdexcept>

#include <secateur/cpu/backend.hpp>
#include <secateur/io/compressed_tensors.hpp>

#include "packed_output.hpp"
#include "size_report.hpp"

namespace cli {
namespace {

class export_run {
 public:
  explicit export_run(const export_options& options)
      : options_(options),
        ex_({.threads = options.threads}),
        model_(options.input),
        config_(model_.stored()),
        linear_(checked_weights()),
        out_(model_.stored(), options, rewrite::change::tensors, {sec::detail::model_config_name}) {
  }

  void run() {
    std::vector<packed_model::entry> packed = model_.entries();
    std::erase_if(packed, [](const auto& one) { return one.packed->form() == stored_form::dense; });
    for (const packed_model::entry& tensor : packed) {
      remove_stored(out_, tensor);
    }
    for (const packed_model::entry& tensor : packed) {
      linear_.contains(tensor.unpacked) ? repack(tensor) : unpack(tensor);
    }
    for (const packed_model::entry& tensor : model_.entries()) {
      modules_.mention(tensor.unpacked->name, tensor.unpacked->shape.size());
    }
    restore_plain_files(out_, model_.stored());
    if (!options_.dry_run) {
      modules_.write_config(out_.batch(), config_, options_.output);
    }
    out_.commit();
    if (const std::int64_t others = std::ssize(packed) - std::ssize(linear_); others > 0) {
      out_.note("wrote " + counted(others, "tensor") +
                " unpacked, with the same values; only the codes of linear layers are repacked");
    }
    out_.count_tensors(std::ssize(packed), std::ssize(model_.entries()));
    report_.print(out_, options_, file_bytes(model_.stored()),
                  "Exported " + counted(weights_, "weight"));
  }

 private:
  /// A file does not say what its tensors are, so this goes by the usual names. A loader cannot
  /// tie a packed weight to another, and a router of experts is often no Linear.
  [[nodiscard]] bool looks_linear(const stored_tensor& tensor) const {
    const std::string& name = tensor.name;
    return !matches_any({"*embed*.weight", "*wte.weight", "*wpe.weight"}, name) &&
           !matches_any({"shared.weight", "*.shared.weight", "*.gate.weight", "*.router.weight"},
                        name) &&
           !(config_.may_tie_embeddings() && matches_any({"*lm_head.weight"}, name));
  }

  [[nodiscard]] std::set<const stored_tensor*> checked_weights() const {
    const auto has_codes = [](const auto& one) { return one.packed->grid().has_value(); };
    if (std::none_of(model_.entries().begin(), model_.entries().end(), has_codes)) {
      throw std::runtime_error(options_.input +
                               " holds no codes, and export never quantizes; write them with "
                               "secateur quantize --packed");
    }
    std::set<const stored_tensor*> weights;
    for (const packed_model::entry& one : model_.chosen(options_)) {
      const stored_tensor& tensor = *one.unpacked;
      const bool named = std::ranges::count(options_.include, tensor.name) > 0;
      if (has_codes(one) && tensor.shape.size() == 2 && (named || looks_linear(tensor)) &&
          !sec::detail::module_of_weight(tensor.name).empty()) {
        weights.insert(&tensor);
      }
    }
    if (weights.empty()) {
      throw std::runtime_error(options_.input +
                               " leaves no codes of a linear layer's .weight to export");
    }
    return weights;
  }

  [[nodiscard]] sec::pack_quantized_tensor<> repacked(const packed_model::entry& tensor) {
    const sec::dtype type = tensor.unpacked->floating_dtype().value();
    const sec::quantized_tensor<> codes = tensor.packed->quantized(ex_);
    try {
      sec::detail::require_same_shape("it", sec::shape(tensor.unpacked->shape), "its codes' view",
                                      codes.shape());
      return sec::to_pack_quantized(ex_, codes, type);
    } catch (const sec::error& refusal) {
      throw std::runtime_error(
          "tensor \"" + tensor.unpacked->name + "\": " + std::string(refusal.cause()) +
          "; quantize with another --bits, --per or --scale-dtype, or leave it "
          "unpacked with --exclude");
    }
  }

  void repack(const packed_model::entry& tensor) {
    const std::size_t bytes =
        modules_.add(out_.editor(), *tensor.file,
                     sec::detail::module_of_weight(tensor.unpacked->name), repacked(tensor));
    const std::string grid = to_string(tensor.packed->grid().value());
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

  const export_options& options_;
  sec::cpu ex_;
  packed_model model_;
  sec::detail::model_config config_;
  std::set<const stored_tensor*> linear_;
  rewrite out_;
  sec::detail::pack_quantized_modules modules_;
  size_report report_;
  std::int64_t weights_ = 0;
};

}  // namespace

void run(const export_options& options) { export_run(options).run(); }

}  // namespace cli
