#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include <secateur/io/mask_file.hpp>
#include <secateur/secateur.hpp>

#include "allocation.hpp"
#include "masked_output.hpp"

namespace cli {
namespace {

class prune_run {
 public:
  explicit prune_run(const prune_options& options)
      : options_(options),
        ex_({.threads = options.threads}),
        engine_(make_engine(ex_, options)),
        model_(open_unpacked(options.input)),
        gradients_(options.gradients.empty()
                       ? nullptr
                       : std::make_unique<safetensors_model>(open_unpacked(options.gradients))),
        weights_(checked_weights()),
        out_(model_, options),
        masked_(ex_, out_) {}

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
    if (!options_.masks.empty() && !options_.dry_run) {
      sec::io::named_masks views;
      for (const auto& [name, bits] : masks_) {
        views.emplace(name, bits.view());
      }
      sec::io::write_masks(out_.batch(), options_.masks, views);
    }
    out_.commit();
    masked_.report(options_);
  }

 private:
  [[nodiscard]] std::vector<const stored_tensor*> checked_weights() const {
    std::vector<const stored_tensor*> weights = select_tensors(model_, options_);
    for (const stored_tensor* weight : weights) {
      require_prunable(options_, *weight, gradients_.get());
    }
    require_apart(model_, gradients_.get(), options_);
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
    return prunes_outputs(options_, weight) ? cli::sibling_bias(model_, weight) : nullptr;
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

  void write(const stored_tensor& tensor, sec::mask<> bits) {
    masked_.write(tensor, bits.view());
    if (!options_.masks.empty()) {
      masks_[tensor.name] = std::move(bits);
    }
  }

  const prune_options& options_;
  sec::cpu ex_;
  std::unique_ptr<engine> engine_;
  safetensors_model model_;
  std::unique_ptr<safetensors_model> gradients_;
  std::vector<const stored_tensor*> weights_;
  rewrite out_;
  masked_output masked_;
  std::map<std::string, sec::mask<>> masks_;
};

}  // namespace

void run(const prune_options& options) { prune_run(options).run(); }

}  // namespace cli
