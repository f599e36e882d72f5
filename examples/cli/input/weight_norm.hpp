#pragma once

#include <cstddef>
#include <vector>

#include <secateur/cpu/executor.hpp>
#include <secateur/mask/mask_view.hpp>

#include "output/rewrite.hpp"

// Under weight normalisation a file holds a gain g and a direction v, and the layer computes
// g * v / |v|. Pruning and rounding are of that weight.

namespace cli {

class normed_layer {
 public:
  normed_layer(const stored_tensor& direction, const stored_tensor& gain);

  /// In the dtype and shape of the direction.
  [[nodiscard]] std::vector<std::byte> weight() const;
  /// That of the weight, in float64, from those of the direction and the gain.
  [[nodiscard]] std::vector<std::byte> gradient(const stored_tensor& of_direction,
                                                const stored_tensor& of_gain) const;

  /// Sets the gains that the mask prunes to zero.
  void mask_gain(const sec::mask_view<>& bits);
  /// Makes it a layer whose weight is the old one under a mask.
  void prune(sec::cpu& ex, const sec::mask_view<>& bits);
  /// Makes it a layer with this weight. The direction is then the weight itself, unless it returns
  /// false: a filter of zeros needs a direction that is not.
  bool assign(std::vector<std::byte> weight);

  void write_direction(rewrite& out) const;
  void write_gain(rewrite& out) const;

 private:
  [[nodiscard]] std::vector<double> norms_of(std::span<const std::byte> direction) const;
  [[nodiscard]] std::size_t filter_at(std::int64_t index) const {
    return static_cast<std::size_t>(index / run_) % gains_.size();
  }
  bool restore_empty_filters(const std::vector<double>& norms);

  const stored_tensor& direction_;
  const stored_tensor& gain_;
  sec::dtype type_;
  std::int64_t run_;  ///< The elements in a row that share a gain.
  std::vector<double> gains_;
  std::vector<double> old_norms_;
  std::vector<std::byte> new_direction_;
};

}  // namespace cli
