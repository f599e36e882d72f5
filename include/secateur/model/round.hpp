#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "secateur/model/pruner_state.hpp"
#include "secateur/model/unit_solver.hpp"

namespace SECATEUR_NAMESPACE {

/// What one budget asked of its tensors in a round, in the units or weights that its rule counts.
struct budget_report {
  /// The position of its first rule.
  std::size_t rule = 0;
  std::vector<std::string> tensors = {};
  std::int64_t total = 0;
  std::int64_t target = 0;
  /// Differs from the target only for multiples, groups, whole units that are counted in weights,
  /// or units that were pruned already.
  std::int64_t reached = 0;
};

struct round_report {
  std::int64_t step = 0;
  std::vector<budget_report> budgets = {};
  /// Of the tensors that have a budget. A shared weight counts once.
  std::int64_t weights = 0;
  std::int64_t pruned = 0;
};

namespace detail {
inline namespace SECATEUR_BASELINE {

/// Makes the criteria's inputs, and names the tensor in their errors.
template <class Executor, class Space = space_of<Executor>>
struct criterion_inputs {
  criterion_inputs(Executor& executor, const plan& rules, const model& tensors)
      : ex(executor), planned(rules), views(tensors), gradients(rules.tensors.size()) {
    // Any name of a shared weight may bring its gradient.
    for (std::size_t t = planned.tensors.size(); t-- > 0;) {
      if (planned.tensors[t].pruned_in && counterpart(planned, views, t).gradient) {
        gradients[planned.tensors[t].owner] = counterpart(planned, views, t).gradient;
      }
    }
  }

  criterion_input<Space> operator[](std::size_t t) const {
    const tensor_plan& tensor = planned.tensors[t];
    criterion_input<Space> input{tensor.name,
                                 view_for(ex, tensor.name, counterpart(planned, views, t).values),
                                 planned.unit_at(t)};
    if (const std::optional<any_tensor>& gradient = gradients[t]) {
      about([&] { return "the gradient of " + named(tensor.name); },
            [&] {
              require_same_shape("it", gradient->shape(), "the weight", tensor.shape);
              input.given_gradient = gradient->view(ex.space());
            });
    }
    return input;
  }

  /// Runs and waits for work whose `nan_error` gives a position in `among`.
  template <class Work>
  void naming_nan([[maybe_unused]] const std::vector<std::size_t>& among, const Work& work) const {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
    try {
      work();
      ex.wait();
    } catch (const nan_error& failure) {
      raise_nan(among[failure.tensor()], failure.index());
    }
#else
    work();
    ex.wait();
#endif
  }

  [[noreturn]] void raise_nan(std::size_t t, std::int64_t index) const {
    raise(nan_error(static_cast<std::int64_t>(t), index, planned.tensors[t].name));
  }

  Executor& ex;
  const plan& planned;
  const model& views;
  std::vector<std::optional<any_tensor>> gradients;
};

/// One round. Every pool chooses its units into scratch, and only then do the masks change.
template <class Executor, class Space = space_of<Executor>>
class pruning_round {
 public:
  /// `share_now(target)` says how far each share has come.
  pruning_round(Executor& ex, const plan& planned, tensor_states<Space>& states,
                const model& tensors, std::function<double(double)> share_now)
      : ex_(ex),
        plan_(planned),
        states_(states),
        inputs_(ex, planned, tensors),
        share_now_(std::move(share_now)),
        scratch_(ex),
        bits_(states.size()),
        pruned_(states.size()) {}

  round_report run() {
    ex_.wait();  // so that an earlier fault is not taken for this round's
    stage();
    round_report report;
    for (const pool& one : plan_.pools) {
      report.budgets.push_back(choose(one));
    }
    ops::spread_units(
        ex_, std::ssize(masked_), [&](std::int64_t i) { return pair(i, bits_[masked_[i]].result); },
        true);
    for (const std::size_t t : masked_) {
      states_[t].sums.reset();
      if (has_budget(plan_.rule_of(t))) {
        report.weights += bits_[t].elements;
        report.pruned += secateur::count_pruned(ex_, mask_of(t));
      }
    }
    return report;
  }

 private:
  using ops = backend<Executor>;

  writable_mask_view<Space> mask_of(std::size_t t) { return states_[t].bits.value().view(); }

  unit_bits<writable_mask_view<Space>> pair(std::int64_t i, const std::uint64_t* words) {
    return {plan_.units(masked_[i]), mask_of(masked_[i]), const_cast<std::uint64_t*>(words)};
  }

  /// Finds what is pruned so far, and where each tensor's choice goes.
  void stage() {
    std::int64_t words = 0;
    for (std::size_t t = 0; t < states_.size(); ++t) {
      if (states_[t].bits) {
        masked_.push_back(t);
        words += staged_words(plan_.units(t), selection_mode::tighten);
      }
    }
    auto* staged = scratch_.template take<std::uint64_t>(words);
    for (const std::size_t t : masked_) {
      const tiling units = plan_.units(t);
      selection_bits& own = bits_[t];
      own = selection_bits{units.shape().size(), units.grid().size(), nullptr, nullptr, staged};
      pruned_[t] = secateur::count_pruned(ex_, mask_of(t));
      if (pruned_[t] > 0) {  // or else the keys can be read where they lie
        own.kept_elements = mask_of(t).words();
        own.kept_units =
            units.is_by_elements() ? own.kept_elements : staged + word_count(own.units);
      }
      staged += staged_words(units, selection_mode::tighten);
    }
    const auto own_units = [&](std::size_t t) {
      return bits_[t].kept_units != bits_[t].kept_elements ? bits_[t].kept_units : nullptr;
    };
    ops::find_kept_units(ex_, std::ssize(masked_),
                         [&](std::int64_t i) { return pair(i, own_units(masked_[i])); });
    for (const std::size_t t : masked_) {
      pruned_[t] = own_units(t) ? count_clear(ex_, own_units(t), bits_[t].units) : pruned_[t];
    }
  }

  budget_report choose(const pool& one) {
    const rule& own = plan_.recipe.rules[one.rule];
    budget_report report{one.rule, {}, one.total};
    std::vector<std::size_t> scored;
    bool accumulated = false;
    for (const unit_set& set : one.sets) {
      for (const std::size_t t : set.scored) {
        scored.push_back(t);
        report.tensors.push_back(plan_.tensors[t].name);
        accumulated = accumulated || states_[t].sums;
      }
    }
    std::vector<criterion_input<Space>> inputs;
    std::vector<selection_bits> bits;
    for (const std::size_t t : scored) {
      const auto& sums = states_[t].sums;
      if (accumulated && !sums) {
        fail(named(plan_.tensors[t].name), " had no gradient in any batch since the last round");
      }
      inputs.emplace_back(inputs_[t]).accumulator = sums ? &*sums : nullptr;
      bits.push_back(bits_[t]);
    }
    const auto by = ranker_for<Executor>(own.by, accumulated);
    const auto select = [&](const unit_budget& budget) {
      inputs_.naming_nan(scored, [&] { by->select(ex_, inputs, budget, bits.data()); });
    };

    if (const auto* const rows = std::get_if<per_row>(&own.budget)) {
      select(per_row{share_now_(rows->share()), rows->axis()});
    } else if (const auto* const pattern = std::get_if<n_of_m>(&own.budget)) {
      const int m = pattern->m();
      const auto going =
          sparsity{share_now_(1 - static_cast<double>(pattern->n()) / m)}.count_of(m);
      select(n_of_m{m - going, m, pattern->axis().value_or(plan_.input_axis(scored[0]))});
    } else {
      std::vector<count_limits> limits;
      report.target = target_now(one, limits);
      report.reached = one.on_host ? solve(one, *by, inputs, limits, report.target)
                                   : allow_for_pruned(scored, limits, report.target);
      if (!one.on_host) {
        select(limited_count{report.reached, limits});
      }
      return report;
    }
    report.reached = report.target = count_clear(ex_, bits[0].result, bits[0].units);
    return report;
  }

  /// Floors rise with the schedule. What lies above them never exceeds what will at the end, so no
  /// round can put the last one out of reach.
  std::int64_t target_now(const pool& one, std::vector<count_limits>& limits) const {
    const double share = std::visit(
        [&]<class Budget>(const Budget& budget) {
          if constexpr (std::is_base_of_v<share_budget, Budget>) {
            return budget.share();
          } else {
            return static_cast<double>(one.target) / static_cast<double>(one.total);
          }
        },
        plan_.recipe.rules[one.rule].budget);
    const double now = share_now_(share);
    std::int64_t most = one.target;
    for (const unit_set& set : one.sets) {
      limits.push_back(set.limits(now == share ? 1 : now / share));
      most -=
          set.counted(set.limits().least, one.count) - set.counted(limits.back().least, one.count);
    }
    return now == share ? most : std::min(most, sparsity{now}.count_of(one.total));
  }

  /// What is pruned already stays so, beyond any limit. Returns the count to prune.
  std::int64_t allow_for_pruned(const std::vector<std::size_t>& scored,
                                std::vector<count_limits>& limits, std::int64_t target) const {
    std::int64_t least = 0;
    for (std::size_t i = 0; i < scored.size(); ++i) {
      const std::int64_t gone = pruned_[scored[i]];
      least += std::max(limits[i].least, gone);
      // Those units rank first anyway, and selection is faster with no floor.
      limits[i] = count_limits{limits[i].least > gone ? limits[i].least : 0,
                               std::max(limits[i].most, gone)};
    }
    return std::max(least, target);
  }

  /// A channel is gone if any of its tensors has lost it.
  void add_losses(scored_units& sum, std::size_t t) {
    if (const selection_bits& own = bits_[t]; own.kept_units != nullptr) {
      std::vector<std::uint64_t> kept(word_count(own.units));
      ops::read_bytes(ex_, own.kept_units, mask_bytes(own.units), kept.data());
      for (std::int64_t u = 0; u < own.units; ++u) {
        sum.pruned[u] = sum.pruned[u] || (kept[u / 64] >> u % 64 & 1U) == 0;
      }
    }
  }

  void add_scores(scored_units& sum, std::size_t t, const ranker<Executor>& by,
                  const criterion_input<Space>& input, counting count) {
    const selection_bits& own = bits_[t];
    const tiling units = plan_.units(t);
    typename ops::scratch scratch(ex_);
    auto* const staged = scratch.template take<double>(own.units);
    by.write_scores(ex_, input, own, tensor_view{ex_.space(), staged, units.grid()});
    std::vector<double> scores(own.units);
    ops::read_bytes(ex_, staged, scores.size() * sizeof(double), scores.data());
    add_losses(sum, t);
    for (std::int64_t u = 0; u < own.units; ++u) {
      if (!sum.pruned[u] && std::isnan(sum.scores[u] += scores[u])) {
        inputs_.raise_nan(t, u);
      }
      if (count == counting::weights) {
        sum.weights[u] += weights_in(units, u);
      }
    }
  }

  static std::int64_t weights_in(const tiling& units, std::int64_t unit) {
    std::int64_t size = 1;
    for (int axis = units.grid().rank(); axis-- > 0; unit /= units.grid()[axis]) {
      const std::int64_t first = unit % units.grid()[axis] * units.block()[axis];
      size *= std::min(units.block()[axis], units.shape()[axis] - first);
    }
    return size;
  }

  std::int64_t solve(const pool& one, const ranker<Executor>& by,
                     const std::vector<criterion_input<Space>>& inputs,
                     const std::vector<count_limits>& limits, std::int64_t target) {
    std::vector<scored_units> sets;
    auto input = inputs.begin();
    for (const unit_set& set : one.sets) {
      const auto size = static_cast<std::size_t>(set.units);
      scored_units sum{std::vector<double>(size),
                       std::vector<bool>(size),
                       std::vector<std::int64_t>(one.count == counting::weights ? size : 0),
                       set.groups,
                       set.step,
                       set.limits()};
      if (one.sets.size() == 1 && one.target < one.total && set.step > 1) {
        // Rounding to a multiple should not be what empties a tensor.
        sum.limits.most = std::min(sum.limits.most, set.units - set.step);
      }
      for (const std::size_t t : set.scored) {
        add_scores(sum, t, by, *input++, one.count);
      }
      for (const std::size_t t : set.followers) {
        add_losses(sum, t);
      }
      sets.push_back(std::move(sum));
    }
    const std::int64_t reached = target == one.target
                                     ? solve_units(sets, target)
                                     : solve_part_way(sets, one.target, limits, target);
    for (std::size_t s = 0; s < sets.size(); ++s) {
      const unit_set& set = one.sets[s];
      std::vector<std::uint64_t> kept(word_count(set.units));
      for (std::int64_t u = 0; u < set.units; ++u) {
        kept[u / 64] |= std::uint64_t{!sets[s].pruned[u]} << u % 64;
      }
      std::uint64_t* const chosen = bits_[set.scored[0]].result;
      ops::write_bytes(ex_, kept.data(), mask_bytes(set.units), chosen);
      for (const auto* members : {&set.scored, &set.followers}) {
        for (const std::size_t t : *members) {
          bits_[t].result = chosen;
        }
      }
    }
    return reached;
  }

  Executor& ex_;
  const plan& plan_;
  tensor_states<Space>& states_;
  criterion_inputs<Executor> inputs_;
  std::function<double(double)> share_now_;
  typename ops::scratch scratch_;
  std::vector<std::size_t> masked_;
  std::vector<selection_bits> bits_;
  std::vector<std::int64_t> pruned_;  ///< The units of each tensor that are gone already.
};

}  // namespace SECATEUR_BASELINE
}  // namespace detail
}  // namespace SECATEUR_NAMESPACE
