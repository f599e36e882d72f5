#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "secateur/model/describe/model.hpp"
#include "secateur/model/run/limited_selection.hpp"
#include "secateur/prune/taylor.hpp"

namespace SECATEUR_NAMESPACE {

/// What a criterion is made from, for one tensor of a model.
template <memory_space Space = host>
struct criterion_input {
  std::string_view name;
  any_view<Space> weight;
  /// The rule's unit, as it lies in this tensor. The criterion must have it.
  secateur::unit unit;
  std::optional<any_view<Space>> given_gradient = {};
  /// Null unless the rule ranks by Taylor scores and the pruner has accumulated some.
  const taylor_accumulator<Space>* accumulator = nullptr;

  /// An error if the model gave none.
  [[nodiscard]] const any_view<Space>& gradient() const {
    if (!given_gradient) {
      detail::fail(detail::named(name), " has no gradient, which its criterion needs");
    }
    return *given_gradient;
  }
};

namespace detail {

using unit_budget = std::variant<limited_count, row_count, n_of_m>;

/// A criterion, with its type erased, for one kind of executor.
template <class Executor>
class ranker {
 public:
  using space = typename Executor::space_type;

  virtual ~ranker() = default;
  /// Writes each `bits[t].result`.
  virtual void select(Executor& ex, std::span<const criterion_input<space>> inputs,
                      const unit_budget& budget, const selection_bits* bits) const = 0;
  virtual void write_scores(Executor& ex, const criterion_input<space>& input,
                            const selection_bits& bits, const any_view<space>& out) const = 0;
};

inline namespace SECATEUR_BASELINE {

template <class Executor, class Make>
class ranker_by final : public ranker<Executor> {
 public:
  using space = typename Executor::space_type;

  explicit ranker_by(Make make) : make_(std::move(make)) {}

  void select(Executor& ex, std::span<const criterion_input<space>> inputs,
              const unit_budget& budget, const selection_bits* bits) const override {
    std::vector<decltype(made(inputs[0]))> criteria;
    criteria.reserve(inputs.size());
    for (const criterion_input<space>& input : inputs) {
      criteria.push_back(made(input));
    }
    std::visit(
        [&](const auto& one) {
          choose_units(ex, criteria.data(), std::ssize(criteria), one, bits);
        },
        budget);
  }

  void write_scores(Executor& ex, const criterion_input<space>& input, const selection_bits& bits,
                    const any_view<space>& out) const override {
    const auto by = made(input);
    backend<Executor>::write_scores(ex, field_of(by), out, bits);
  }

 private:
  [[nodiscard]] auto made(const criterion_input<space>& input) const {
    auto by = make_(input);
    if (const tiling wanted(input.weight.shape(), input.unit); !(by.units() == wanted)) {
      fail("the criterion for ", named(input.name), " has units of shape ", by.units().block(),
           " in ", by.shape(), ", but the rule's are ", wanted.block(), " in ", wanted.shape());
    }
    return by;
  }

  Make make_;
};

}  // namespace SECATEUR_BASELINE

enum class built_in : std::uint8_t {
  level,
  l1,
  l2,
  fpgm,
  taylor,
  taylor_square_of_sum,
  wanda,
  none
};

inline constexpr std::string_view built_in_names[] = {
    "level", "l1", "l2", "fpgm", "taylor", "taylor_square_of_sum", "wanda"};

struct criterion_access;

}  // namespace detail

/// The criterion of a rule: a built-in one by its name, or one from `make_criterion`.
class any_criterion {
 public:
  /// "level", "l1", "l2", "fpgm", "taylor", "taylor_square_of_sum" or "wanda".
  any_criterion(std::string_view name = "level") : name_(name) {
    std::string known;
    for (std::size_t i = 0; i < std::size(detail::built_in_names); ++i) {
      kind_ = name == detail::built_in_names[i] ? static_cast<detail::built_in>(i) : kind_;
      known += detail::concat(i > 0 ? ", " : "", detail::built_in_names[i]);
    }
    if (kind_ == detail::built_in::none) {
      detail::fail("there is no criterion \"", name, "\"; those built in are ", known,
                   ", and one of your own needs a criterion_table");
    }
  }
  any_criterion(const char* name) : any_criterion(std::string_view(name)) {}

  [[nodiscard]] const std::string& name() const { return name_; }
  /// Whether it ranks by gradients that a pruner can accumulate.
  [[nodiscard]] bool is_taylor() const {
    return kind_ == detail::built_in::taylor || kind_ == detail::built_in::taylor_square_of_sum;
  }

  /// Whether it ranks by inputs, which a pruner must be shown.
  [[nodiscard]] bool is_wanda() const { return kind_ == detail::built_in::wanda; }

  friend bool operator==(const any_criterion&, const any_criterion&) = default;

 private:
  friend struct detail::criterion_access;

  std::string name_;
  detail::built_in kind_ = detail::built_in::none;
  /// Each is null, or the `ranker` for the executor of that space.
  std::shared_ptr<const void> on_host_;
  std::shared_ptr<const void> on_device_;
};

/// The caller's own criteria, by which recipes and checkpoints can name them.
using criterion_table = std::vector<any_criterion>;

namespace detail {

struct criterion_access {
  static built_in kind(const any_criterion& by) { return by.kind_; }

  static any_criterion called(std::string name) {
    for (const std::string_view taken : built_in_names) {
      if (name == taken) {
        fail("the criterion \"", name, "\" is built in; give yours another name");
      }
    }
    any_criterion result;
    result.name_ = std::move(name);
    result.kind_ = built_in::none;
    return result;
  }

  template <class Executor, class Criterion>
  static auto& code(Criterion& by) {
    return std::is_same_v<typename Executor::space_type, host> ? by.on_host_ : by.on_device_;
  }
};

/// The axis of a tiling by channels. One channel is the whole tensor, along any axis of extent 1.
inline int channel_axis(const tiling& units) {
  const shape& grid = units.grid();
  const shape& block = units.block();
  return static_cast<int>(grid.size() > 1
                              ? std::max_element(grid.begin(), grid.end()) - grid.begin()
                              : std::min_element(block.begin(), block.end()) - block.begin());
}

inline taylor_form form_of(const any_criterion& by) {
  return criterion_access::kind(by) == built_in::taylor ? taylor_form::sum_of_squares
                                                        : taylor_form::square_of_sum;
}

inline namespace SECATEUR_BASELINE {

template <class Executor, class Make>
std::shared_ptr<const ranker<Executor>> make_ranker(const Make& make) {
  return std::make_shared<const ranker_by<Executor, Make>>(make);
}

template <class Executor, class Input = criterion_input<typename Executor::space_type>>
auto gradient_ranker(taylor_form form) {
  return make_ranker<Executor>(
      [form](const Input& in) { return taylor_fo{in.weight, in.gradient(), in.unit, form}; });
}

template <class Executor, class Input = criterion_input<typename Executor::space_type>>
std::shared_ptr<const ranker<Executor>> ranker_for(const any_criterion& by, bool accumulated) {
  switch (criterion_access::kind(by)) {
    case built_in::level:
      return make_ranker<Executor>([](const Input& in) { return level{in.weight}; });
    case built_in::l1:
      return make_ranker<Executor>([](const Input& in) { return l1{in.weight, in.unit}; });
    case built_in::l2:
      return make_ranker<Executor>([](const Input& in) { return l2{in.weight, in.unit}; });
    case built_in::fpgm:
      return make_ranker<Executor>([](const Input& in) {
        return fpgm{in.weight, channels{channel_axis(tiling(in.weight.shape(), in.unit))}};
      });
    case built_in::taylor:
    case built_in::taylor_square_of_sum:
      return accumulated
                 ? make_ranker<Executor>([](const Input& in) { return taylor_fo{*in.accumulator}; })
                 : gradient_ranker<Executor>(form_of(by));
    case built_in::wanda:
      // With the norms in the gradient's place it ranks as |w * g| does, and adds no kernel.
      return gradient_ranker<Executor>(taylor_form::sum_of_squares);
    case built_in::none:
      break;
  }
  const std::shared_ptr<const void>& code = criterion_access::code<Executor>(by);
  if (!code) {
    fail("the criterion \"", by.name(), "\" was not made for this kind of executor; name it in ",
         "make_criterion<cpu, gpu>");
  }
  return std::static_pointer_cast<const ranker<Executor>>(code);
}

}  // namespace SECATEUR_BASELINE
}  // namespace detail

inline namespace SECATEUR_BASELINE {

/// The caller's own criterion for rules, built for the executors named. `make(criterion_input)`
/// returns a `score`, `summed_score`, `given_scores` or any other criterion.
template <executor... Executors, class Make>
[[nodiscard]] any_criterion make_criterion(std::string name, const Make& make) {
  static_assert(sizeof...(Executors) > 0, "secateur: name an executor, as in make_criterion<cpu>");
  using access = detail::criterion_access;
  any_criterion result = access::called(std::move(name));
  ((access::code<Executors>(result) = detail::make_ranker<Executors>(make)), ...);
  return result;
}

}  // namespace SECATEUR_BASELINE
}  // namespace SECATEUR_NAMESPACE
