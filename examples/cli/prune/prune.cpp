#include <algorithm>
#include <deque>
#include <set>

#include <secateur/io/mask_file.hpp>

#include "prune/allocation.hpp"
#include "prune/masked_output.hpp"

namespace cli {
namespace {

class prune_run {
 public:
  explicit prune_run(const prune_options& options)
      : options_(options),
        ex_({.threads = options.threads}),
        engine_(make_engine(ex_, options)),
        model_(open_unpacked(options.input)),
        roles_(model_),
        gradients_(options.gradients.empty()
                       ? nullptr
                       : std::make_unique<model_source>(open_unpacked(options.gradients))),
        weights_(checked_weights()),
        out_(model_, options),
        masked_(ex_, out_) {}

  void run() {
    const std::size_t together = options_.within == scope::global ? weights_.size() : 1;
    for (std::size_t first = 0; first < weights_.size(); first += together) {
      const auto group = std::span(weights_).subspan(first, together);
      out_.bar().advance(0, together > 1 ? "ranking all tensors" : group[0].name);
      auto masks = masks_of(ex_, *engine_, options_, group, roles_, gradients_.get());
      for (const layer& weight : group) {
        for (const stored_tensor* follower : {weight.bias, weight.scales, weight.scales_bias}) {
          if (follower != nullptr) {
            write(*follower, std::move(masks.at(follower->name)));
          }
        }
        write(*weight.tensor, std::move(masks.at(weight.name)));
      }
    }
    if (!masks_.empty()) {
      sec::io::write_masks(out_.batch(), options_.masks, masks_);
    }
    out_.commit();
    for (std::string& text : notes_) {
      out_.note(std::move(text));
    }
    masked_.report(options_);
  }

 private:
  /// Each has a bias only if that goes with its channels.
  [[nodiscard]] std::vector<layer> checked_weights() {
    const selection chosen(model_, roles_, options_);
    std::vector<layer> weights;
    std::vector<std::string> spared;
    std::set<const stored_tensor*> followers;
    std::set<const stored_tensor*> scales;
    for (const layer& given : chosen.layers()) {
      const bool has_entries =
          given.kind == sec::layer_kind::embedding || given.kind == sec::layer_kind::head;
      if (has_entries && options_.by_channels() && !chosen.is_named(*given.tensor)) {
        spared.push_back(given.name);
        continue;
      }
      layer& weight = weights.emplace_back(options_.axis ? roles_.as_stored(*given.tensor) : given);
      if (has_entries && options_.by_channels()) {
        weight.kind = sec::layer_kind::linear;  // whose channels are the entries
      }
      require_prunable(options_, weight, gradients_.get());
      if (options_.by.traits().sibling == sec::sibling_use::per_output) {
        find_scales(weight, chosen);
        scales.insert({weight.scales, weight.scales_bias});
      }
      if (!bias_follows(weight, chosen) || !followers.insert(weight.bias).second) {
        weight.bias = nullptr;
      }
    }
    if (weights.empty()) {
      throw std::runtime_error("pruning channels would erase whole tokens or classes of " +
                               listed(spared) + "; to ask for that, --include the full name");
    }
    if (!spared.empty()) {
      notes_.push_back(spared_note(spared, "--include"));
    }
    require_apart(model_, gradients_.get(), options_);
    // A bias or scales go with their weight's channels even if they were included by name.
    followers.merge(scales);
    std::erase_if(weights, [&](const layer& one) { return followers.contains(one.tensor); });
    return weights;
  }

  /// A vector is its own scales.
  void find_scales(layer& weight, const selection& chosen) const {
    if (weight.extents.rank() == 1) {
      weight.bias = roles_.bias_beside(*weight.tensor);
      return;
    }
    weight.scales = roles_.scales_after(weight);
    if (weight.scales == nullptr || chosen.is_excluded(*weight.scales)) {
      throw std::runtime_error(options_.by.name() + " ranks " + named(weight.name) +
                               " by the scales of the normalisation after it, " +
                               (weight.scales != nullptr
                                    ? "which are excluded; exclude both or neither"
                                    : "which the names do not tell; state them in the \"siblings\" "
                                      "of a --recipe, or exclude it"));
    }
    const stored_tensor* const bias = roles_.bias_beside(*weight.scales);
    weight.scales_bias = bias != nullptr && !chosen.is_excluded(*bias) ? bias : nullptr;
  }

  bool bias_follows(const layer& weight, const selection& chosen) {
    const stored_tensor* const bias = weight.bias;
    const std::int64_t outputs =
        bias != nullptr && !chosen.is_excluded(*bias) ? outputs_ranked(options_, weight) : 0;
    if (outputs == 0) {
      return false;
    }
    const std::size_t most_axes = weight.axes().batch ? 2 : 1;
    if (!bias->floating_dtype() || bias->size() != outputs || bias->shape.empty() ||
        bias->shape.size() > most_axes) {
      notes_.push_back(bias->name + " is " + bias->dtype + " " + bias->shape_text() +
                       ", not one value for each of the " + std::to_string(outputs) +
                       " channels of its weight, and was left as it is");
      return false;
    }
    return true;
  }

  void write(const stored_tensor& tensor, sec::mask<> bits) {
    masked_.write(tensor, bits.view());
    if (!options_.masks.empty() && !options_.dry_run) {
      masks_.emplace(tensor.name, mask_for(tensor, kept_.emplace_back(std::move(bits)).view()));
    }
  }

  const prune_options& options_;
  sec::cpu ex_;
  std::unique_ptr<engine> engine_;
  model_source model_;
  model_roles roles_;
  std::unique_ptr<model_source> gradients_;
  std::vector<std::string> notes_;
  std::vector<layer> weights_;
  rewrite out_;
  masked_output masked_;
  std::deque<sec::mask<>> kept_;
  sec::io::named_masks masks_;
};

}  // namespace

void run(const prune_options& options) { prune_run(options).run(); }

}  // namespace cli
