#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include <secateur/io/mask_file.hpp>
#include <secateur/secateur.hpp>

#include "allocation.hpp"
#include "rewrite.hpp"
#include "statistics.hpp"

namespace cli {
namespace {

struct pruned_totals {
  std::int64_t weights = 0;
  std::int64_t pruned = 0;
  std::int64_t zeros = 0;  ///< More than `pruned` if the input had zeros that the mask keeps.
  double norm_before = 0;
  double norm_after = 0;

  void add(const pruned_totals& other) {
    weights += other.weights;
    pruned += other.pruned;
    zeros += other.zeros;
    norm_before += other.norm_before;
    norm_after += other.norm_after;
  }
  [[nodiscard]] double sparsity() const { return share_of(zeros, weights); }
  [[nodiscard]] double norm_kept() const { return share_of(norm_after, norm_before); }
  [[nodiscard]] nlohmann::ordered_json json() const {
    return {{"weights", weights},
            {"pruned", pruned},
            {"zeros", zeros},
            {"sparsity", sparsity()},
            {"norm_kept", norm_kept()}};
  }
};

class prune_run {
 public:
  explicit prune_run(const prune_options& options)
      : options_(options),
        ex_({.threads = options.threads}),
        engine_(make_engine(ex_, options)),
        model_(options.input),
        gradients_(options.gradients.empty()
                       ? nullptr
                       : std::make_unique<safetensors_model>(options.gradients)),
        weights_(checked_weights()),
        out_(model_, options) {}

  void run() {
    const std::size_t together = options_.within == scope::global ? weights_.size() : 1;
    for (std::size_t first = 0; first < weights_.size(); first += together) {
      const auto group = std::span(weights_).subspan(first, together);
      out_.bar().advance(0, together > 1 ? "ranking all tensors" : group[0]->name);
      std::vector<sec::mask<>> masks = allocate_masks(*engine_, options_, group, gradients_.get());
      for (std::size_t i = 0; i < together; ++i) {
        if (const stored_tensor* bias = bias_of(*group[i])) {
          write(*bias, sec::channel_mask(ex_, masks[i]));
        }
        write(*group[i], std::move(masks[i]));
      }
    }
    if (!options_.masks.empty()) {
      sec::io::named_masks views;
      for (const auto& [name, bits] : masks_) {
        views.emplace(name, bits.view());
      }
      sec::io::write_masks(out_.batch(), options_.masks, views);
    }
    out_.commit();
    report();
  }

 private:
  [[nodiscard]] std::vector<const stored_tensor*> checked_weights() const {
    std::vector<const stored_tensor*> weights = select_tensors(model_, options_);
    for (const stored_tensor* weight : weights) {
      require_prunable(options_, *weight, gradients_.get());
    }
    require_not_part_of(model_, "--masks", options_.masks);
    if (gradients_) {
      require_not_part_of(*gradients_, "--masks", options_.masks);
      require_not_part_of(*gradients_, "OUT", options_.output);
    }
    if (std::filesystem::path(options_.masks).filename() == "model.safetensors") {
      throw usage_error("--masks " + options_.masks + ": loaders would take it for the model");
    }
    // A bias goes with its weight's channels even if it was included by name.
    std::set<const stored_tensor*> biases;
    for (const stored_tensor* weight : weights) {
      biases.insert(sibling_bias(*weight));
    }
    std::erase_if(weights, [&](const stored_tensor* one) {
      return one->shape.size() == 1 && biases.contains(one);
    });
    return weights;
  }

  [[nodiscard]] const stored_tensor* sibling_bias(const stored_tensor& weight) const {
    constexpr std::string_view ending = "weight";
    return prunes_outputs(options_, weight) && weight.name.ends_with(ending)
               ? model_.find(weight.name.substr(0, weight.name.size() - ending.size()) + "bias")
               : nullptr;
  }

  /// The sibling whose entries go with the weight's channels, if there is one.
  const stored_tensor* bias_of(const stored_tensor& weight) {
    const stored_tensor* const bias = sibling_bias(weight);
    if (bias == nullptr || matches_any(options_.exclude, bias->name) ||
        std::binary_search(weights_.begin(), weights_.end(), bias)) {
      return nullptr;
    }
    if (!bias->floating_dtype() || bias->shape != std::vector{weight.shape[0]}) {
      out_.note(bias->name + " is " + bias->dtype + " " + bias->shape_text() +
                ", not one value for each of the " + std::to_string(weight.shape[0]) +
                " channels of its weight, and was left as it is");
      return nullptr;
    }
    return bias;
  }

  /// Streams a tensor through a buffer that stays in the cache, and measures it on the way.
  void write(const stored_tensor& tensor, sec::mask<> bits) {
    const sec::dtype type = tensor.floating_dtype().value_or(sec::dtype::float32);
    const auto width = static_cast<std::size_t>(size_of(type));
    pruned_totals result{.weights = bits.size(), .pruned = sec::count_pruned(ex_, bits)};
    for (std::size_t first = 0; first < tensor.bytes.size(); first += buffer_.size()) {
      const std::size_t bytes = std::min(buffer_.size(), tensor.bytes.size() - first);
      const sec::any_view<> before = flat_view(tensor.bytes.subspan(first, bytes), type);
      const sec::any_view after{buffer_.data(), type, before.shape()};
      const sec::mask_view part{bits.view().data() + first / width / 8, (before.size() + 7) / 8,
                                before.shape()};
      sec::apply(ex_, part, before, after);
      result.add({.zeros = count_zeros(ex_, after),
                  .norm_before = squared_norm(ex_, before),
                  .norm_after = squared_norm(ex_, after)});
      out_.append(tensor, std::span(buffer_).first(bytes));
    }
    outcomes_[&tensor] = result;
    if (!options_.masks.empty()) {
      masks_[tensor.name] = std::move(bits);
    }
  }

  void report() const {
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
    out_.report(options_, tensors, total.json(), rows,
                "Pruned " + grouped(total.pruned) + " of " + counted(total.weights, "weight"));
  }

  const prune_options& options_;
  sec::cpu ex_;
  std::unique_ptr<engine> engine_;
  safetensors_model model_;
  std::unique_ptr<safetensors_model> gradients_;
  std::vector<const stored_tensor*> weights_;
  rewrite out_;
  std::vector<std::byte> buffer_ = std::vector<std::byte>(std::size_t{2} << 20U);
  std::map<const stored_tensor*, pruned_totals>
      outcomes_;  ///< The model's tensors lie in name order.
  std::map<std::string, sec::mask<>> masks_;
};

}  // namespace

void run(const prune_options& options) { prune_run(options).run(); }

}  // namespace cli
