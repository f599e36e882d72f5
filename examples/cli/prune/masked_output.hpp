#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include <secateur/mask/mask_view.hpp>

#include "output/rewrite.hpp"
#include "report/statistics.hpp"

namespace cli {

struct pruned_totals {
  std::int64_t weights = 0;
  std::int64_t pruned = 0;
  std::int64_t zeros = 0;  ///< More than `pruned` if the input had zeros that the mask keeps.
  double norm_before = 0;
  double norm_after = 0;

  void add(const pruned_totals& other);
  [[nodiscard]] double sparsity() const { return share_of(zeros, weights); }
  [[nodiscard]] double norm_kept() const { return share_of(norm_after, norm_before); }
  [[nodiscard]] nlohmann::ordered_json json() const;
};

/// Writes tensors under their masks, and measures them on the way.
class masked_output {
 public:
  masked_output(sec::cpu& ex, rewrite& out) : ex_(ex), out_(out) {}

  /// The mask of a direction prunes its normed weight, so the gain is written too.
  pruned_totals write(const stored_tensor& tensor, const sec::mask_view<>& bits);
  /// The same for each, where a gain may have a mask beside its direction's.
  void write_all(const std::map<const stored_tensor*, sec::mask_view<>>& masks);
  /// Of all that was written.
  void report(const rewrite_options& options) const;

 private:
  pruned_totals write_normed(const stored_tensor& direction, const stored_tensor& gain,
                             const sec::mask_view<>& bits, const sec::mask_view<>* gain_bits);
  /// Of the values under the mask, which are written as `target` unless that is null.
  pruned_totals measure(std::span<const std::byte> values, sec::dtype type,
                        const sec::mask_view<>& bits, const stored_tensor* target);

  sec::cpu& ex_;
  rewrite& out_;
  std::vector<std::byte> buffer_ =
      std::vector<std::byte>(std::size_t{2} << 20U);        ///< Stays cached.
  std::map<const stored_tensor*, pruned_totals> outcomes_;  ///< A model's lie in name order.
};

/// The same bits, in the shape that the file gives the tensor.
sec::mask_view<> mask_for(const stored_tensor& tensor, const sec::mask_view<>& bits);

}  // namespace cli
