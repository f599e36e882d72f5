#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "secateur/model/describe/layer.hpp"
#include "secateur/model/describe/name_words.hpp"

// A file does not say what its tensors are. Shapes decide where they can, and else the names that
// transformers, timm and torchvision use.

namespace SECATEUR_NAMESPACE {

/// What `guess_kinds` takes a tensor to be.
struct kind_guess {
  layer_kind kind = layer_kind::other;
  /// Set if nothing tells `kind` from this one, which has its inputs and outputs the other way.
  std::optional<layer_kind> or_else = {};
};

namespace detail {

/// Weighs the evidence on one tensor of rank 2 or more.
class kind_finder {
 public:
  kind_finder(std::string name, const shape& extents, std::string_view family,
              const shape_lookup& shape_of)
      : name_(std::move(name)),
        extents_(extents),
        family_(family),
        shape_of_(shape_of),
        is_bare_(last_part(name_) != "weight"),
        owner_(is_bare_ ? name_ : outside_adapters(parent_of(name_))),
        bias_(shape_of(bias_name(name_))) {
    // The members of a list are called what the list is.
    for (path_ = inside_wrappers(owner_); !path_.empty() && index_in(last_part(path_));) {
      path_ = parent_of(path_);
    }
  }
  kind_finder(const kind_finder&) = delete;
  kind_finder& operator=(const kind_finder&) = delete;
  ~kind_finder() = default;

  [[nodiscard]] kind_guess find() const {
    const name_words words(last_part(path_));
    if (const std::optional<layer_kind> kind = known()) {
      return {*kind};
    }
    if (is_stacked_bias()) {
      return {layer_kind::bias};
    }
    if (is_bare_ ? is_auxiliary(words) : is_norm(words)) {
      return {layer_kind::auxiliary};
    }
    if (extents_.rank() == 2) {
      return is_embedding(words) ? kind_guess{layer_kind::embedding}
             : is_head(words)    ? kind_guess{layer_kind::head}
                                 : of_matrix();
    }
    if (extents_.rank() == 3 && is_stack()) {
      return of_stack();
    }
    if (is_kernel() && extents_.rank() > 2) {  // its outputs are last, where no kind has them
      return {layer_kind::convolution, layer_kind::transposed_convolution};
    }
    return {extents_.rank() > 5    ? layer_kind::other
            : is_transposed(words) ? layer_kind::transposed_convolution
                                   : layer_kind::convolution};
  }

 private:
  /// As Flax and Keras call a weight.
  [[nodiscard]] bool is_kernel() const {
    return last_part(name_) == "kernel" || name_.ends_with("/kernel") ||
           name_.ends_with("/kernel:0");
  }

  /// Layouts that only the code of their model tells.
  [[nodiscard]] std::optional<layer_kind> known() const {
    const auto is = [&](int rank, name_list endings) {
      return extents_.rank() == rank && ends_with_any(name_, endings);
    };
    if ((is_kernel() && extents_.rank() == 2) ||
        is(2, {"experts.mlp.w2", "gate_kernel", "shared_up_proj", "shared_down_proj",
               "text_projection", "visual.proj", "prompts_visual_projection",
               "mm_input_projection_weight", "rel_logits_proj.proj"}) ||
        is(3, {"rel_attn.q", "rel_attn.k", "rel_attn.v", "rel_attn.r", "attention.r_kernel"})) {
      return layer_kind::transposed_linear;
    }
    if (is(3, {"input_gate_weight", "recurrent_gate_weight", "codebooks_head.weight"}) ||
        (family_ == "convbert" && is(3, {"dense.weight"}))) {
      return layer_kind::stacked_transposed_linear;
    }
    if (is(3, {"x_proj_weight", "dt_proj_weight", "input_linear.weight", "output_linear.weight"})) {
      return layer_kind::stacked_linear;
    }
    if (is(3, {"rel_attn.o"})) {
      return layer_kind::linear;
    }
    return {};
  }

  [[nodiscard]] bool has_bias_of(std::int64_t outputs) const { return bias_ == shape{outputs}; }

  [[nodiscard]] bool is_stacked_bias() const {
    if (extents_.rank() != 2 || !name_.ends_with("bias")) {
      return false;
    }
    const std::string stem = name_.substr(0, name_.size() - 4);
    std::optional<shape> weight = shape_of_(stem + "weight");
    if (!weight && stem.ends_with('_')) {
      weight = shape_of_(stem.substr(0, stem.size() - 1));
    }
    return weight && weight->rank() == 3 && (*weight)[0] == extents_[0];
  }

  /// Of a parameter or buffer with a name of its own.
  [[nodiscard]] bool is_auxiliary(const name_words& words) const {
    if (words.end_in({"weight", "proj", "projs", "projection"})) {
      return false;
    }
    // These broadcast over a batch, or over all but the channels.
    const bool broadcasts = extents_.rank() > 2 && extents_.rank() <= 5 &&
                            name_.find('.') != std::string::npos &&
                            (extents_[0] == 1 || extents_[0] == extents_.size());
    return broadcasts ||
           words.has({"bias",     "biases",    "mask",       "scale",     "scales",  "zeros",
                      "zero",     "absmax",    "gamma",      "beta",      "alpha",   "gain",
                      "log",      "token",     "tokens",     "cls",       "class",   "pos",
                      "position", "positions", "positional", "pe",        "ape",     "rel",
                      "relative", "rope",      "freq",       "freqs",     "cos",     "sin",
                      "table",    "latent",    "latents",    "queries",   "probe",   "prompt",
                      "decay",    "slope",     "mean",       "std",       "var",     "temperature",
                      "integer",  "features",  "pointer",    "codebook",  "filter",  "mel",
                      "window",   "fb",        "pad",        "translate", "anchors", "grid"}) ||
           ends_with_any(name_, {"mamba.D", "mixer.D", "projector.query", "message_input.query"}) ||
           (has_table_word(words) && !is_bare_table());
  }

  static bool has_table_word(const name_words& words) {
    return words.has(
        {"emb", "embs", "embd", "embed", "embeds", "embedding", "embeddings", "embedder"});
  }

  [[nodiscard]] bool is_bare_table() const {
    return extents_.rank() == 2 && !name_words(parent_of(name_)).has({"codebook", "quantizer"}) &&
           is_one_of(last_part(name_),
                     {"emb", "embed", "embedding", "embeddings", "new_embedding"});
  }

  /// A norm over several axes has a weight for each element, and a bias of the same shape.
  [[nodiscard]] bool is_norm(const name_words& words) const {
    return bias_ ? *bias_ == extents_ && extents_[0] > 1
                 : words.end_in({"norm", "layernorm", "rmsnorm", "ln", "grn"});
  }

  [[nodiscard]] bool is_embedding(const name_words& words) const {
    if (is_bare_ || bias_) {
      return is_bare_ && is_bare_table();
    }
    if (words.has({"proj", "projection", "projector", "dense", "linear", "fc", "out", "patch",
                   "mapping", "head", "to"})) {
      return false;
    }
    return has_table_word(words) ||
           words.end_in({"wte", "wpe", "token", "tokens", "codebook", "lut"}) ||
           ends_with_any(parent_of(path_), {"embeddings", "embedding_dict"}) ||
           last_part(path_).starts_with("HashBucket") ||
           ends_with_any(path_,
                         {"shared", "relative_attention_bias", "bias_values", "pe_k", "query_feat",
                          "reference_points", "transformer.w", "vte", "norm.scale", "norm.shift"});
  }

  [[nodiscard]] bool is_head(const name_words& words) const {
    if (is_bare_) {
      return false;
    }
    if (const std::optional<int> index = index_in(last_part(owner_))) {
      // Of a sequence of layers only the last gives the classes.
      bool last = ends_with_any(path_, {"classifier", "head", "mlp_head"});
      for (int later = *index + 1; last && later <= *index + 8; ++later) {
        last = !shape_of_(concat(prefix_of(owner_), later, ".weight"));
      }
      return last || words.end_in({"heads"});
    }
    if (ends_with_any(path_, {"predictions.decoder", "lm_head.decoder", "lm_head.out_proj",
                              "classifier.out_proj", "classification_head.out_proj",
                              "pred_layer.proj", "head.decoder", "head.fc", "head.fc2", "head.l",
                              "head.linear", "transformer.ff_out"})) {
      return !is_in_a_list();
    }
    // Blocks use these names too, for layers of their own.
    return (words.end_in({"head", "classifier", "classif", "logits", "unembed"}) ||
            ends_with_any(
                path_, {"embed_out", "output_projection", "transformer.output_layer", "last_linear",
                        "vocab_projector", "lm_loss", "head_dist", "qa_outputs", "score",
                        "seq_relationship", "model.output", "model.fc"}) ||
            is_one_of(path_, {"output", "fc", "proj_out", "decoder"})) &&
           !is_in_a_list();
  }

  [[nodiscard]] bool is_in_a_list() const {
    for (std::string_view rest = path_; !rest.empty(); rest = parent_of(rest)) {
      if (index_in(last_part(rest))) {
        return true;
      }
    }
    return false;
  }

  /// GPT-2's Conv1D is a linear layer that is stored [in, out]. Other families give its names to
  /// true linear layers.
  [[nodiscard]] kind_guess of_matrix() const {
    const auto is = [](bool transposed) {
      return kind_guess{transposed ? layer_kind::transposed_linear : layer_kind::linear};
    };
    // A bias of one value fits any number of outputs.
    if (!has_bias_of(1) && has_bias_of(extents_[0]) != has_bias_of(extents_[1])) {
      return is(has_bias_of(extents_[1]));
    }
    if (family_.starts_with("ernie4_5_vl") && name_.find("mlp.gate.weight") != std::string::npos) {
      return is(true);
    }
    if (is_bare_ || !ends_with_any(owner_, {"c_attn", "q_attn", "kv_attn", "c_fc", "c_proj"})) {
      return is(false);
    }
    // The block's other layers lie the same way, and some are not square.
    const std::string module(prefix_of(owner_));
    const std::string block(prefix_of(parent_of(owner_)));
    for (const std::string& layer : {module + "c_attn.", module + "c_fc.", block + "mlp.c_fc.",
                                     block + "mlp.c_proj.", block + "attn.c_attn."}) {
      const std::string stored = shape_of_(layer + "weight") ? layer : layer + "base_layer.";
      const std::optional<shape> weight = shape_of_(stored + "weight");
      const std::optional<shape> bias = shape_of_(stored + "bias");
      if (weight && weight->rank() == 2 && (*weight)[0] != (*weight)[1] && bias) {
        return is(bias == shape{(*weight)[1]});
      }
    }
    if (!family_.empty()) {
      return is(starts_with_any(family_, {"gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "clvp",
                                          "decision_transformer", "btlm", "jais"}) &&
                family_ != "jais2");
    }
    // Without biases, the fused queries, keys and values are still wider than their input.
    for (const std::string& layer : {module + "c_attn.weight", block + "attn.c_attn.weight"}) {
      if (const auto weight = shape_of_(layer);
          weight && weight->rank() == 2 && (*weight)[0] != (*weight)[1]) {
        return is((*weight)[1] > (*weight)[0]);
      }
    }
    // A Conv1D always has a bias.
    if (!bias_ || shape_of_(module + "q_proj.weight")) {
      return is(false);
    }
    return {layer_kind::linear, layer_kind::transposed_linear};
  }

  [[nodiscard]] bool is_stack() const {
    return (!bias_ || bias_->rank() == 2) &&
           (bias_ || name_words(name_).has({"expert", "experts", "moe"}) ||
            ends_with_any(name_, {"gate_up_proj", "gate_proj", "up_proj", "down_proj"})) &&
           !name_words(last_part(path_)).has({"conv"});
  }

  /// The width of the model, from the router beside a stack of experts.
  [[nodiscard]] std::optional<std::int64_t> routed_width() const {
    std::string_view module = owner_;
    for (int up = 0; up < 3; ++up, module = parent_of(module)) {
      for (const char* router : {"gate.weight", "router.weight", "router.layer.weight"}) {
        if (const auto found = shape_of_(concat(prefix_of(module), router));
            found && found->rank() == 2 && (*found)[0] == extents_[0]) {
          return (*found)[1];
        }
      }
    }
    return {};
  }

  /// Where an expert's gate and up projections are one matrix, it has twice as many outputs as the
  /// down projection has inputs.
  [[nodiscard]] std::optional<bool> is_fused_transposed() const {
    constexpr std::pair<std::string_view, std::string_view> pairs[] = {
        {"gate_up_proj", "down_proj"},
        {"gate_and_up_projs", "down_projs"},
        {"fc1", "fc2"},
        {"w13_weight", "w2_weight"},
        {"w13", "w2"},
        {"w1", "w2"}};
    const std::string_view own = last_part(owner_);
    for (const auto& [first, second] : pairs) {
      if (own != first && own != second) {
        continue;
      }
      const auto up = shape_of_(concat(prefix_of(owner_), first, is_bare_ ? "" : ".weight"));
      const auto down = shape_of_(concat(prefix_of(owner_), second, is_bare_ ? "" : ".weight"));
      for (const int out : {1, 2}) {
        if (up && down && up->rank() == 3 && down->rank() == 3 &&
            (*up)[out] == 2 * (*down)[3 - out] && (*up)[3 - out] == (*down)[out]) {
          return out == 2;
        }
      }
    }
    return {};
  }

  [[nodiscard]] kind_guess of_stack() const {
    const auto is = [](bool transposed) {
      return kind_guess{transposed ? layer_kind::stacked_transposed_linear
                                   : layer_kind::stacked_linear};
    };
    const bool square = extents_[1] == extents_[2];
    if (bias_ && !square) {
      return is((*bias_)[1] == extents_[2]);
    }
    if (const std::optional<bool> transposed = is_fused_transposed()) {
      return is(*transposed);
    }
    if (starts_with_any(family_, {"gpt_oss", "llama4", "aria", "ergo", "openai_privacy_filter"})) {
      return is(true);
    }
    const std::string_view own = last_part(owner_);
    const bool narrows = starts_with_any(own, {"down", "fc2", "w2", "wo"});
    if (const std::optional<std::int64_t> width = routed_width();
        !square && (width == extents_[1] || width == extents_[2]) &&
        (narrows || starts_with_any(own, {"gate", "up", "fc1", "w1", "w3", "wi"}))) {
      return is((width == extents_[2]) == narrows);
    }
    // The layout of transformers' own experts. The files of Qwen3-VL come in both.
    if (!family_.empty() && !family_.starts_with("qwen3_vl") &&
        (own.ends_with("_proj") || own.ends_with("_weight"))) {
      return is(false);
    }
    return {layer_kind::stacked_linear, layer_kind::stacked_transposed_linear};
  }

  /// Of a convolution.
  [[nodiscard]] bool is_transposed(const name_words& words) const {
    if (bias_ && bias_->rank() == 1 && extents_[0] != extents_[1] && extents_[1] > 0) {
      return (*bias_)[0] != extents_[0] && (*bias_)[0] % extents_[1] == 0;
    }
    // A norm has the width of the layer before it. One beside a layer may come first instead.
    if (extents_[0] != extents_[1]) {
      const std::string_view module = prefix_of(owner_);
      const std::optional<int> index = index_in(last_part(owner_));
      const auto next =
          index ? shape_of_(concat(module, *index + 1, ".running_mean")) : std::nullopt;
      if (next == shape{extents_[0]} || next == shape{extents_[1]}) {
        return next == shape{extents_[1]};
      }
      if (last_part(owner_) == "conv" &&
          shape_of_(concat(module, "bn.running_mean")) == shape{extents_[0]}) {
        return false;
      }
    }
    if (words.has({"deconv", "convt", "convtr", "convtranspose", "transpose", "transposed"}) ||
        (words.has({"conv"}) && words.end_in({"t", "tr"}))) {
      return true;
    }
    // A convolution that keeps the size has an odd kernel, so an even one here enlarges.
    return extents_[extents_.rank() - 1] % 2 == 0 &&
           (name_words(name_).has({"up", "ups", "upconv", "upsample", "upsampler", "upsampling",
                                   "upscale", "resize", "fpn"}) ||
            (family_ == "depth_pro" && extents_[2] == 2));
  }

  std::string name_;
  shape extents_;
  std::string_view family_;
  const shape_lookup& shape_of_;
  bool is_bare_;            ///< Whether it is called anything but "weight".
  std::string_view owner_;  ///< Its module, or its own name if it is bare.
  std::string_view path_;   ///< The same, without wrappers and the indices at its end.
  std::optional<shape> bias_;
};

}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
