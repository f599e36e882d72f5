#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "secateur/core/digit_query.hpp"
#include "secateur/mask/mask_view.hpp"
#include "secateur/prune/statistic.hpp"

// What the criterion of a rule declares, and what a pruner gives it. A definition is a struct with
//
//   static constexpr criterion_traits traits;   what it reads, and where it can be used
//   operator()(in), or operator()(ex, in)       the criterion that ranks one tensor in a round
//   measure(batch)                              the criterion whose scores a batch adds to its
//                                               statistic, if it keeps one
//
// A batch is a `criterion_input` for a statistic of gradients, and else an `activation_batch`.

namespace SECATEUR_NAMESPACE {

/// What a criterion's statistic is made from.
enum class statistic_of : std::uint8_t {
  nothing,
  gradients,  ///< One sum for each unit of the weight, from `accumulate`.
  inputs,     ///< One for each input of the layer, from `accumulate_inputs`.
  outputs,    ///< One for each output of the layer, from `accumulate_outputs`.
};

inline std::string to_string(statistic_of source) {
  constexpr const char* names[] = {"nothing", "gradients", "inputs", "outputs"};
  return names[static_cast<std::size_t>(source)];
}

/// The units that a criterion can rank.
enum class ranked_units : std::uint8_t {
  any,                  ///< By default, elements.
  any_default_outputs,  ///< By default, output channels.
  elements,
  channels,  ///< Along any one axis; by default the outputs.
  outputs,
};

/// How the score of a unit follows from those of its parts, when ranks hold shards that cut it.
enum class over_shards : std::uint8_t {
  whole_units,   ///< It does not, so shards must not cut units.
  whole_tensor,  ///< Even other units matter, so there must be no shards.
  sum,
  root_of_squares,
  same,  ///< Each part has the score of the whole.
};

/// Another tensor of the model that a criterion reads.
enum class sibling_use : std::uint8_t {
  none,
  as_it_is,
  /// A vector with an entry for each output channel, which loses the same channels. A vector that
  /// is pruned is by default its own sibling.
  per_output,
};

/// All that a pruner knows of a criterion.
struct criterion_traits {
  statistic_of statistic = statistic_of::nothing;
  ranked_units units = ranked_units::any;
  over_shards shards = over_shards::whole_units;
  /// Whether a round reads the gradient: always if there is no statistic, and with one of
  /// gradients, by ranking what `measure` gives if no batch was accumulated.
  bool reads_gradient = false;
  sibling_use sibling = sibling_use::none;
  /// Where the recipe names no sibling, this literal replaces the last part of the tensor's name.
  std::string_view sibling_name = {};
  /// Whether the statistic goes on growing. Otherwise each round uses it up.
  bool outlasts_rounds = false;
  /// Whether sums of activations may be negative. Otherwise such a checkpoint is refused.
  bool is_signed = true;
  /// Whether the rows of `per_row` must be the outputs.
  bool rows_are_outputs = false;
  /// Whether its rule takes a seed.
  bool is_seeded = false;

  friend bool operator==(const criterion_traits&, const criterion_traits&) = default;
};

namespace detail {

/// A value to the power 0, 1 or 2, where 0 to the power 0 is 0. NaN for an infinity too, since one
/// in a sum would hide all else.
struct finite_power {
  int power;

  SECATEUR_HD constexpr double operator()(double value) const {
    const double low = power == 1 ? value : value != 0 ? 1 : 0;
    return value * 0 == 0 ? (power == 2 ? value * value : low) : value * 0;
  }
};

template <class T, class Function>
struct store_result {
  Function function;
  T* results;

  SECATEUR_HD void operator()(std::int64_t i) const { results[i] = function(i); }
};

/// Where this rank's weights or units find their values, among those of the whole layer.
struct spreading {
  std::int64_t values = 0;
  std::int64_t first = 0;
  secateur::shape shape = {};
  secateur::strides strides = {};
};

}  // namespace detail

/// One batch of a layer's inputs or outputs.
template <memory_space Space = host>
struct activation_batch {
  any_view<Space> values;
  /// One unit for each feature. The scores of `measure` must have these.
  unit features;

  /// For each feature, the number of values that are not zero (0), their sum (1) or the sum of
  /// their squares (2). A NaN or an infinity refuses the batch.
  [[nodiscard]] auto sums_of_power(int power) const {
    if (power < 0 || power > 2) {
      detail::fail("sums_of_power takes 0, 1 or 2, not ", power);
    }
    return summed_score<detail::finite_power, any_view<Space>>(detail::finite_power{power},
                                                               features, values);
  }
};

/// What a criterion is made from, for one tensor of a model. With shards, views are this rank's.
template <memory_space Space = host>
struct criterion_input {
  std::string_view name;
  any_view<Space> weight;
  /// The rule's unit, as it lies in this tensor. The criterion must have it.
  secateur::unit unit;
  /// Unset if nothing is pruned yet. The fields of criteria read pruned elements as 0 by
  /// themselves, but `computed` values must mind them.
  std::optional<mask_view<Space>> kept = {};
  int output_axis = 0;
  int input_axis = 1;
  /// Set for a stack of layers.
  std::optional<int> stack_axis = {};
  /// From the rule's seed and the tensor's name.
  std::uint64_t seed = 0;
  /// `places[u]` is the index of this rank's unit u among those of the whole tensor.
  detail::unit_places places = {};

  // These three are an error if there is none.

  [[nodiscard]] const any_view<Space>& gradient() const { return need(given_gradient, "gradient"); }
  /// If it is `per_output`, in the shape of the grid of units.
  [[nodiscard]] const any_view<Space>& sibling() const { return need(given_sibling, "sibling"); }
  /// One of inputs or outputs is the whole layer's, on every rank.
  [[nodiscard]] const secateur::statistic<Space>& statistic() const {
    return need(given_statistic, "statistic");
  }

  /// Contiguous values, one for each sum of the statistic, as this rank's weights meet them: those
  /// of inputs repeated in the shape of the weight, and others in that of the grid of units.
  [[nodiscard]] any_view<Space> spread(const any_view<Space>& values) const {
    if (values.size() != spreading.values || !values.is_contiguous()) {
      detail::fail("spread needs ", spreading.values, " contiguous values, not shape ",
                   values.shape(), " with strides ", values.strides());
    }
    return {values.space(), values.data() + spreading.first * size_of(values.dtype()),
            values.dtype(), spreading.shape, spreading.strides};
  }

  /// Room for values that the criterion reads, such as the `scores` of another. It lasts as long.
  template <class T, executor Executor>
  [[nodiscard]] SECATEUR_INLINE tensor_view<T, Space> temporary(Executor& ex,
                                                                const shape& extents) const {
    const std::size_t bytes = static_cast<std::size_t>(extents.size()) * sizeof(T);
    void* const data = temporaries->emplace_back(detail::make_buffer<Space>(ex, bytes)).data();
    return {ex.space(), static_cast<T*>(data), extents};
  }

  /// A `temporary` whose element i is `function(i)`, a float or a double.
  template <executor Executor, class Function>
  [[nodiscard]] SECATEUR_INLINE any_view<Space> computed(Executor& ex, const shape& extents,
                                                         const Function& function) const {
    constexpr bool fits = std::is_invocable_r_v<double, const Function&, std::int64_t>;
    static_assert(fits, "secateur: computed needs a const functor from an index to a number");
    if constexpr (fits) {
      using result = std::invoke_result_t<const Function&, std::int64_t>;
      const auto values = temporary<result>(ex, extents);
      detail::backend<Executor>::for_each(
          ex, extents.size(), 4, detail::store_result<result, Function>{function, values.data()});
      return values;
    } else {
      return weight;
    }
  }

  /// The shape of the scores.
  [[nodiscard]] shape grid() const { return tiling(weight.shape(), unit).grid(); }
  /// The criterion that ranks by one value for each unit.
  [[nodiscard]] given_scores<any_view<Space>> ranking_by(const any_view<Space>& values) const {
    return {values, weight.shape(), unit};
  }

  // The pruner's, behind the functions above.
  std::optional<any_view<Space>> given_gradient = {};
  std::optional<any_view<Space>> given_sibling = {};
  const secateur::statistic<Space>* given_statistic = nullptr;
  detail::spreading spreading = {};
  std::vector<detail::buffer<Space>>* temporaries = nullptr;

 private:
  template <class Given>
  const auto& need(const Given& given, const char* what) const {
    if (!given) {
      detail::fail("tensor \"", name, "\" has no ", what, ", which its criterion needs");
    }
    return *given;
  }
};

}  // namespace SECATEUR_NAMESPACE
