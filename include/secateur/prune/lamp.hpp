#pragma once

#include <cstdint>
#include <limits>
#include <string_view>
#include <type_traits>

#include "secateur/prune/definition.hpp"

namespace SECATEUR_NAMESPACE::detail {

/// One layer's weights, from the largest magnitude down, and among equals from the last. Their
/// squares are added in fixed point, so that every executor gives the same bits.
template <class Real, class Space>
struct lamp_order {
  using key = std::make_unsigned_t<bits_of<Real>>;

  any_view<Space> weight;
  const std::uint8_t* kept;
  std::int64_t first;
  std::int64_t count;
  key* keys;
  key* indices;
  std::uint64_t* sums;
  double* scale;
  Real* scores;

  [[nodiscard]] SECATEUR_HD double magnitude_of(std::int64_t rank) const {
    return bit_cast<Real>(static_cast<key>(~keys[rank]));
  }
  /// Relative to the largest, so that none overflows. All are 0 if that is 0 or not finite.
  [[nodiscard]] SECATEUR_HD double square_of(std::int64_t rank) const {
    const double top = magnitude_of(0);
    return top > 0 && top * 0 == 0 ? square{}(magnitude_of(rank) / top) : 0;
  }

  SECATEUR_HD void make_key(std::int64_t i) const {
    const std::int64_t at = first + count - 1 - i;
    const bool is_kept = kept == nullptr || (kept[at / 8] >> at % 8 & 1U) != 0;
    keys[i] = ~bit_cast<key>(magnitude{}(is_kept ? static_cast<Real>(weight[at]) : 0));
    indices[i] = static_cast<key>(at - first);
  }
  /// The squares fall, so those at ranks 0, 1, 3, 7... bound their sum within a factor of 2.
  SECATEUR_HD void choose_scale() const {
    double bound = 1;
    for (std::int64_t run = 2; run <= count; run *= 2) {
      bound += square_of(run - 1) * static_cast<double>(run);
    }
    *scale = static_cast<double>(static_cast<std::int64_t>(0x1p62 / bound));
  }
  /// With no sum, a weight that is not finite scores NaN, and the others 0.
  SECATEUR_HD void make_score(std::int64_t rank) const {
    const auto sum = static_cast<double>(static_cast<std::int64_t>(sums[rank]));
    scores[first + static_cast<std::int64_t>(indices[rank])] =
        static_cast<Real>(sum > 0 ? square_of(rank) * *scale / sum : magnitude_of(rank) * 0);
  }
};

enum class lamp_stage : std::uint8_t { keys, scale, terms, scores };

template <class Order>
struct lamp_step {
  Order order;
  lamp_stage stage;

  SECATEUR_HD void operator()(std::int64_t i) const {
    if (stage == lamp_stage::keys) {
      order.make_key(i);
    } else if (stage == lamp_stage::scale) {
      order.choose_scale();
    } else if (stage == lamp_stage::terms) {
      order.sums[i] = static_cast<std::int64_t>(order.square_of(i) * *order.scale);
    } else {
      order.make_score(i);
    }
  }
};

inline namespace SECATEUR_BASELINE {

template <class Real, class Executor, class Space>
any_view<Space> lamp_scores(Executor& ex, const criterion_input<Space>& in, std::int64_t count) {
  using ops = backend<Executor>;
  using order = lamp_order<Real, Space>;
  const auto scores = in.template temporary<Real>(ex, in.weight.shape());
  typename ops::scratch scratch(ex);
  order layer{in.weight,
              in.kept ? in.kept->data() : nullptr,
              0,
              count,
              scratch.template take<typename order::key>(count),
              scratch.template take<typename order::key>(count),
              scratch.template take<std::uint64_t>(count),
              scratch.template take<double>(1),
              scores.data()};
  for (; layer.first < scores.size(); layer.first += count) {
    ops::for_each(ex, count, 4, lamp_step<order>{layer, lamp_stage::keys});
    ops::sort(ex, layer.keys, layer.indices, count);
    ops::for_each(ex, 1, 1, lamp_step<order>{layer, lamp_stage::scale});
    ops::for_each(ex, count, 4, lamp_step<order>{layer, lamp_stage::terms});
    ops::scan(ex, layer.sums, count);
    ops::for_each(ex, count, 8, lamp_step<order>{layer, lamp_stage::scores});
  }
  return scores;
}

}  // namespace SECATEUR_BASELINE

/// Layer-adaptive magnitudes (Lee et al., 2021): the square of a weight, over the sum of the
/// squares of all in its layer that rank no lower. It is made for a `global` budget.
struct by_lamp {
  static constexpr std::string_view name = "lamp";
  static constexpr criterion_traits traits{.units = ranked_units::elements,
                                           .shards = over_shards::whole_tensor};

  template <class Executor, class Space>
  SECATEUR_INLINE auto operator()(Executor& ex, const criterion_input<Space>& in) const {
    if (in.stack_axis.value_or(0) != 0) {
      fail("lamp needs the layers of \"", in.name, "\" on axis 0, but they are on axis ",
           in.stack_axis.value_or(0));
    }
    const std::int64_t count = in.weight.size() / (in.stack_axis ? in.weight.extent(0) : 1);
    const bool is_wide =
        in.weight.dtype() == dtype::float64 || count > std::numeric_limits<std::uint32_t>::max();
    return in.ranking_by(is_wide ? lamp_scores<double>(ex, in, count)
                                 : lamp_scores<float>(ex, in, count));
  }
};

}  // namespace SECATEUR_NAMESPACE::detail
